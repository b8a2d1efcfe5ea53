"""Facts that explain a job's speed, besides its step rows."""

from __future__ import annotations

from typing import NamedTuple

from .base import RankFact, RankState
from .declaring import value_class
from .stacks import StackFrame

# The kinds of work that a sample of the training thread's stack can tell from the rest of its phase.
CHECKPOINT = "checkpoint"
COLLECTIVE = "collective"
COMPILE = "compile"
GC = "gc"
PREFETCH = "prefetch"  # It waits for another thread, which reads a DataLoader.


@value_class
class Loader(RankState):
    """The DataLoader that the job waits for longest."""

    rank: int
    workers: int
    cores: int  # This rank's share of those that the job may use.
    starts_anew: bool  # The job takes each batch from a new pass, as `next(iter(loader))` does.
    first_line: StackFrame | None = None  # That of the dataset's `__getitem__` or `__iter__`.
    persistent_workers: bool = False
    source: str | None = None  # The `file:line` that made it, if the probe was there by then.


@value_class
class LoadingLine(RankState):
    """The line that was seen most often in samples of the stack while batches were being loaded."""

    rank: int
    line: StackFrame
    share: float  # Of the samples.
    # py-spy took them. The probe's own need the GIL, so they drift to the next line that releases it.
    from_outside: bool = False

    @property
    def part(self) -> bool:
        return self.from_outside


class SampledTime(NamedTuple):
    """The time that samples of the training thread's stack have found in one phase, at one kind of work."""

    phase: str  # data, generate, forward, backward, optimizer, validation, or loop for the rest.
    kind: str  # One of the kinds above, or empty for any other work.
    seconds: float
    line_s: float = 0.0  # The part of it on the commonest line.
    line: StackFrame | None = None
    inside: str = ""  # The function of torch or of Python in which that line was seen most often.
    library_function: str = ""  # The innermost one outside torch that holds over half of that line's time.


@value_class
class StackSamples(RankState):
    """Where the training thread has been on all the steps watched so far. The times are the host's."""

    rank: int
    steps: int
    times: tuple[SampledTime, ...]


@value_class
class PassWaits(RankFact):
    """What one step has waited for. Each replaces the one of 16 measurements before."""

    rank: int
    step: int
    slot: int
    exchange_s: float = 0.0  # In backward, after its last gradient. Ranks wait for each other there.
    # The shares of forward, of backward and of the loop's own code in which the GPU only kept up with the host.
    forward_idle: float | None = None
    backward_idle: float | None = None
    loop_idle: float | None = None

    @property
    def part(self) -> int:
        return self.slot


@value_class
class Workload(RankFact):
    """The training thread's running totals at the end of a step, and the conditions under which it runs."""

    rank: int
    step: int
    running_s: float  # On a core.
    queued_s: float  # Waiting for a core.
    nodes: int  # Of autograd's graphs.
    trained: int  # The number of parameters that need a gradient.
    # Of the time of the cores that the job may use, lately: the part that was not idle, and that of other processes.
    busy_share: float | None = None
    others_share: float | None = None
    # What viewers ask of the probe.
    forced: bool = False  # They ask for samples whatever the cost, as `--every` does.
    budget: float = 0.0


@value_class
class Compiled(RankState):
    """torch.compile has compiled one function, once or more, since the last such event."""

    rank: int
    function: str
    file: str
    line: int
    times: tuple[float, ...]  # When each compilation began, by the clock of `Step.time`.
    seconds: float = 0.0  # Of them all.
    reason: str = ""  # Why no earlier compilation would do for the last.
    source: str | None = None  # The user's line that the reason is about, or else the function's.
    gave_up: bool = False

    @property
    def part(self) -> tuple[str, int]:
        return self.file, self.line
