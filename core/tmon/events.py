"""The seam between sources and screens: every source yields these, and they fold into one Run.

`run` tells apart the things that are shown side by side: a file, a directory, a job.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .store.diagnostics import DiagnosticsIndex

SEVERITIES = ("error", "warning", "info")
# The source of the loss that the probe works out by itself. A loss that the job logs takes its place.
WATCHED = "watched"
PHASES = ("data", "forward", "backward", "optimizer")


class Event:
    """Something that a source has learnt."""


@dataclass(frozen=True)
class Finding(Event):
    """Something out of bounds. A later finding with the same `key` replaces this one."""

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

    @property
    def key(self) -> tuple[str, str, str | None, str]:
        return self.run, self.rule, self.tensor, self.variant


@dataclass(frozen=True)
class Metric(Event):
    """One logged number. A later one for the same run, epoch, step, split and metric replaces it."""

    run: str
    epoch: int | None
    step: int | None
    split: str  # train, valid or test
    metric: str
    value: float | None  # None where it was expected and is absent; `text` then says why.
    source: str = ""  # `file:line`
    text: str = ""  # The line that it was read from, or how it was worked out.


@dataclass(frozen=True)
class Fact(Event):
    """A setting or property of a run, such as Kaldi's num-jobs."""

    run: str
    name: str
    value: str


@dataclass(frozen=True)
class Note(Event):
    """What a reader must know so as not to be misled. It replaces the note of its topic; no text clears it."""

    run: str
    topic: str
    text: str


@dataclass(frozen=True)
class Unreadable(Event):
    """A line that looks like data and could not be read."""

    run: str
    source: str  # `file:line`
    text: str


@dataclass(frozen=True)
class Progress(Event):
    run: str
    done_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Reset(Event):
    """The run's files were truncated or replaced: all that came from them is void, and is sent again."""

    run: str


@dataclass(frozen=True)
class DiagnosticsRead(Event):
    """The tensors of an icefall diagnostics file, as far as it has been read."""

    run: str
    index: DiagnosticsIndex


class Layout(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: str
    stride: tuple[int, ...]
    device: str


class Op(NamedTuple):
    """One op of a traced step. A tuple, since a step has thousands and the job pays for each."""

    number: int
    phase: str
    op: str  # As `aten.addmm.default`.
    module: str | None
    source: str | None  # For a backward op, the line of the forward op that it differentiates.
    args: str  # The arguments that are not tensors.
    inputs: list[Layout]
    outputs: list[Layout]
    forward: int | None  # For a backward op, the number of its forward op.
    summaries: list[list[float] | None]  # Packed, one for each output, if they were asked for.
    files: list[str | None]  # In a dump, where each output is kept.


@dataclass(frozen=True)
class Trace(Event):
    """Consecutive ops of one step. The step's trace is whole once a part with `last` has come."""

    step: int
    epoch: int | None
    rank: int
    ops: list[Op]
    position: int = 0  # How many of the step's ops came in earlier parts.
    last: bool = True


@dataclass(frozen=True)
class Difference:
    """One op, in two dumps."""

    step: int
    index: int
    op: str
    module: str | None
    status: str  # equal, differs, only_a or only_b
    max_diff: float | None = None
    num_different: int | None = None
    phase: str = ""
    source: str | None = None
    rank: int = 0
    remark: str = ""
    file_a: str | None = None
    file_b: str | None = None


@dataclass(frozen=True)
class Compared(Event):
    """More of the comparison of two dumps, in execution order."""

    differences: list[Difference]


@dataclass(frozen=True)
class Hello(Event):
    """A process that trains introduces itself."""

    rank: int
    world: int
    pid: int
    host: str
    command: str
    torch: str
    started: float  # When the probe began to watch. A later launch of the same rank replaces an earlier one.


@dataclass(frozen=True)
class Status(Event):
    """The probe's heartbeat."""

    rank: int
    time: float
    step: int | None
    activity: str  # One of PHASES, or `validation`.
    idle_s: float  # Since the job last called a module, backward or an optimizer.
    cost: float | None  # All of the probe's work, as a share of the job's own time.
    check_cost: float | None  # The part of that which is spent on every step.
    budget: float
    period: int  # Steps until every tensor has been refreshed.
    backend: str
    tracing: str  # Why ops are being traced; empty when they are not.


@dataclass(frozen=True)
class Step:
    step: int
    time: float
    seconds: float | None
    forward_s: float | None  # Before backward: the part of a step in which ranks do not wait for each other.
    epoch: int | None
    loss: float | None
    lr: float | None
    grad_norm: float | None
    scale: float | None
    skipped: bool


@dataclass(frozen=True)
class Steps(Event):
    rank: int
    steps: list[Step]


@dataclass(frozen=True)
class Sample(Event):
    """Summaries of tensors on one step, in columns. `rows` holds them packed, one after another."""

    rank: int
    step: int
    time: float
    training: bool
    names: list[str]
    types: list[str]
    shapes: list[tuple[int, ...]]
    dtypes: list[str]
    remarks: list[str]  # `shard`, `2 calls`, `compiled`, or empty.
    rows: bytes


@dataclass(frozen=True)
class Detail(Event):
    """A closer look at the tensor that a viewer has selected."""

    rank: int
    step: int
    name: str
    histogram: list[int]
    channel_dim: int | None
    channels: dict[str, list[float]]
    offset: int
    values: list[float]


@dataclass(frozen=True)
class Fingerprint(Event):
    """Checksums of the parameters that must be the same on every rank of `group`."""

    rank: int
    step: int
    clock: int  # Equal on ranks that are at the same point of training.
    group: str
    names: list[str]
    sums: list[int]


@dataclass(frozen=True)
class Done(Event):
    """A request or a task has run its course."""

    rank: int
    id: str
    path: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Ended(Event):
    rank: int
    time: float
    how: str
    detached: bool = False  # The job goes on, unwatched.


@dataclass(frozen=True)
class Link(Event):
    """How the viewer is connected to a job."""

    pid: int
    level: str  # `sleeping probe`, `injected` or `logs only`.
    waiting: str = ""  # What for, until the probe answers.
    refusal: str = ""  # Why there is no probe, and the command that would get one.


@dataclass(frozen=True)
class Load(Event):
    """What a job's processes use."""

    cpu_pct: float | None
    memory_bytes: int
    gpu_pct: float | None = None
    gpu_memory_bytes: int | None = None
