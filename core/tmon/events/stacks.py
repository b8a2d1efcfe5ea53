"""Where a job's threads are."""

from __future__ import annotations

from .base import ProbeEvent, RankState
from .declaring import value_class


@value_class
class StackFrame:
    """One call of a Python function."""

    file: str
    line: int
    function: str

    @property
    def source(self) -> str:
        """As a finding's `source` gives it."""
        return f"{self.file}:{self.line}"


@value_class
class ThreadStack:
    """One thread's calls, innermost first."""

    name: str
    frames: tuple[StackFrame, ...]
    training: bool = False  # It runs the training loop.


@value_class
class Pause:
    """A time without steps. Its moments are by the clock of the job's host."""

    since: float
    still_since: float  # From then on, the training thread has not moved.
    patience_s: float  # After so long without a move, the job counts as stalled.
    step: int | None = None  # The last one, if tmon has seen any.
    chore: str = ""  # The healthy work that it seems to be at, such as `saving`, which is given more time.
    on_gpu: bool = False  # Any line may then be waiting for the device, and through it for other ranks.


@value_class
class Stack(RankState):
    """The threads of one process. It is sent while steps have stopped, and with no threads once they go on."""

    rank: int
    pid: int
    time: float
    threads: tuple[ThreadStack, ...] = ()
    worker: bool = False  # The process is a helper of that rank, such as a DataLoader's worker.
    pause: Pause | None = None
    world: int = 1  # How many ranks the job has, on all its hosts.
    stopped: bool = False  # By a signal, as after Ctrl-Z.

    @property
    def part(self) -> int:
        return self.pid

    @property
    def still_s(self) -> float:
        return self.time - self.pause.still_since if self.pause else 0.0

    @property
    def stuck(self) -> bool:
        return self.pause is not None and self.still_s >= self.pause.patience_s

    @property
    def frames(self) -> tuple[StackFrame, ...]:
        """The training thread's, or in a worker the main thread's."""
        first = self.threads[0].frames if self.worker and self.threads else ()
        return next((thread.frames for thread in self.threads if thread.training), first)


@value_class
class StackAnswer(ProbeEvent):
    """A probe's threads, for the viewer whose request has this id and asks for `stack`."""

    id: str
    threads: tuple[ThreadStack, ...]
