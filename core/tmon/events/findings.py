"""What the rules have found, and how much they have checked."""

from __future__ import annotations

from .base import ProbeEvent, RankState
from .batches import Example
from .declaring import value_class

SEVERITIES = ("error", "warning", "info")

# Topics of notes that code acts on.
FAULT = "fault"  # The probe has failed, so what came after was not checked.
RECORDING = "recording"  # A recording could not be written.


@value_class
class Finding(ProbeEvent):
    """A fault that a rule has found. A later finding with the same `key` replaces this one."""

    rule: str
    severity: str
    message: str  # A whole sentence: what, where, since when, the likely cause.
    tensor: str | None = None
    step: int | None = None  # The first step it was seen on.
    last_step: int | None = None
    rank: int | None = None
    run: str = ""
    variant: str = ""  # Tells apart findings of one rule on one tensor.
    size: float = 0.0  # How badly, for ranking within a severity.
    # Limits.
    dim: int | None = None
    count: int | None = None
    total: int | None = None
    worst: float | None = None
    limit: float | None = None
    trend: tuple[float, ...] = ()
    channels: tuple[int, ...] = ()
    # Non-finite values.
    phase: str | None = None
    op: str | None = None
    module: str | None = None
    source: str | None = None  # `file:line`, in the user's code or in a log.
    exact: bool | None = None
    repro: str | None = None
    weights_harmed: bool | None = None
    details: tuple[str, ...] = ()  # Lines for the detail view.
    spread: bool = False  # The value came in from another rank.
    from_file: bool = False  # It is from a run's files, and not from its probe.
    # The example that shows the mistake, and its step if that is not `step`.
    micro_batch: int | None = None
    row: int | None = None
    example_step: int | None = None
    examples: tuple[Example, ...] = ()  # The worst rows of a step with a spike or a NaN.
    # What kind of row this is.
    cleared: bool = False  # It has stopped holding, and stays as information.
    unchecked: bool = False  # It says that a check could not be made.
    provisional: bool = False  # The check is expected to be possible on the next step.
    cause: str = ""  # Findings with the same cause are shown under one heading, which this names.
    launch: int = 1  # Which launch of the job it is about. The viewer sets it.
    # The parts of `message`. A recording of format 1 or 2 gives only the first.
    seen: str = ""  # What was seen.
    effect: str = ""  # What that does to the run, or what it means.
    fix: str = ""  # What to do about it.
    names_rank: bool = False  # Its words open with its rank, so that need not be put before them.
    # A listener judged it earlier. It stands only where the facts behind it are missing.
    stored: bool = False

    @property
    def key(self) -> tuple[str, str, str | None, str, int]:
        return self.run, self.rule, self.tensor, self.variant, self.launch


COUNTED_FROM_ATTACH = "steps"  # The topic of the note that the probe's step numbers are not the job's own.


@value_class
class Note(ProbeEvent):
    """What a reader must know so as not to be misled. It replaces the note of its topic; no text clears it."""

    run: str
    topic: str
    text: str
    from_file: bool = False  # It is about a running job's log.


@value_class
class Check(RankState):
    """How far one kind of check has got, so that an all-clear claims only what was checked."""

    rank: int
    kind: str  # In words, as the headline lists it: `NaN`, `tensors`, `loop`, `loss`, `data`, `memory`...
    # `done`: it has run, whatever it found. `pending`: it needs more steps. `blind`: it cannot run.
    state: str
    remark: str = ""  # A sentence: why it is pending or blind, or how it is limited.

    @property
    def part(self) -> str:
        return self.kind


ALL_FACTS = "*"


@value_class
class FactsMissing(RankState):
    """Some facts of this rank did not reach this reader, so the listener's findings on them stand."""

    rank: int
    kinds: tuple[str, ...]  # Names of event classes, or ALL_FACTS for a viewer that came late.

    @property
    def part(self) -> tuple[str, ...]:
        return self.kinds


@value_class
class TaskFailed(RankState):
    """A task of the probe raised an exception and was switched off, so its facts no longer come."""

    rank: int
    task: str
    error: str  # The exception, and where it was raised.
    kinds: tuple[str, ...] = ()  # The names of the event classes that it sends.

    @property
    def part(self) -> str:
        return self.task
