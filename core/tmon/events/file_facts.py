"""What readers find in logs and checkpoints for the rules to judge, beside metrics and tensors."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from .base import Event
from .declaring import value_class
from .endings import Ended, JobError
from .files import Metric
from .summary import Summary


@value_class
class Unsupervised(Event):
    """The run's trainer is known to be one whose loss need not fall, as in reinforcement learning."""

    run: str


@value_class
class NonFiniteLoss(Event):
    """The first training loss of a run's logs that is NaN or Inf. It replaces the run's last such event."""

    run: str
    standing: Metric | None
    replaced: Metric | None  # The first one that a relaunch has made void.


@value_class
class ScalesLogged(Event):
    """Batches have ended under a GradScaler with these scales."""

    run: str
    scales: Sequence[float]


@value_class
class ErrorFileFound(Event):
    """A Kaldi directory holds the file that its scripts leave when training fails."""

    run: str


@value_class
class NonFiniteHistogram(Event):
    """The first of a run's TensorBoard histograms that holds NaN or Inf."""

    run: str
    tensor: str
    step: int
    path: str
    lasts: bool  # The latest histogram of that tensor holds them too.


# ---- How a log ends ----


class Reporter(enum.Enum):
    """Who says in a log that a process has ended."""

    PROCESS = "process"  # In its own traceback.
    LAUNCHER = "launcher"  # torchrun, DeepSpeed, Accelerate, srun, mpirun or a shell.
    SCHEDULER = "scheduler"
    MEMORY_LIMIT = "memory limit"  # The scheduler, for the kernel's out-of-memory killer.
    WATCHDOG = "watchdog"  # NCCL's.
    TRACKER = "tracker"  # W&B or MLflow, in its record of the run.
    UNKNOWN = "unknown"  # The log only ends in a line that looks like an error.


@value_class
class LoggedEnding:
    """One traceback or line that tells of a process's end. Its secrets are masked."""

    reporter: Reporter
    ended: Ended
    rank: int | None
    source: str  # `file:line`
    text: str
    reason: str = ""  # The scheduler's, the collective that timed out, or the error before an exit.
    # False for a traceback that stops short of the top, which a handler may have printed.
    uncaught: bool = True
    handled: JobError | None = None  # The first exception of its chain.

    @property
    def may_be_an_effect(self) -> bool:
        """Whether another rank's failure would bring it about."""
        if self.ended.error is not None:
            return self.ended.error.lost_a_peer
        return self.reporter in (Reporter.LAUNCHER, Reporter.WATCHDOG)


class LoggedPlace(NamedTuple):
    """A point in training."""

    words: str
    step: int | None


@value_class
class LogEnded(Event):
    """The endings after which one log has no more training, in order. It replaces that log's last such event."""

    run: str
    endings: Sequence[LoggedEnding]
    latest: LoggedPlace | None  # Of the log's last value.
    goes_on: bool = False  # More output follows them than a dying process gives.


@value_class
class RunEnded(Event):
    """The logs of a run that have endings. It replaces the run's last such event."""

    run: str
    logs: Sequence[LogEnded]
    earlier: Sequence[LogEnded]  # Those whose names or times suggest that the job was launched again.


# ---- What icefall logs between its batch lines ----


class LogLine(NamedTuple):
    """A line of a log, and where it stands."""

    text: str
    source: str  # `file:line`
    time: str  # As the log prints it, or empty.
    place: str  # The latest epoch and batch, in words, or empty.


@value_class
class WhiteningLogged(Event):
    """A Whiten module has printed its metric."""

    run: str
    line: LogLine
    module: str | None
    groups: str
    channels: str
    metric: float
    limit: float


@value_class
class ClippingLogged(Event):
    """The optimizer has printed how many of the recent batches it clipped."""

    run: str
    line: LogLine
    percent: float


@value_class
class DominantParameter(Event):
    """The optimizer has named the parameter with the largest share of the gradient norm."""

    run: str
    parameter: str
    share: str  # As it was printed.


@value_class
class NonFiniteLogged(Event):
    """A line of --inf-check has named a tensor that is not finite."""

    run: str
    line: LogLine
    tensor: str


@value_class
class SmallScaleLogged(Event):
    """icefall has warned that the grad scale is small."""

    run: str
    line: LogLine
    scale: float


# ---- Checkpoints ----


class StoredRole(enum.Enum):
    """What a tensor of a checkpoint that holds NaN or Inf is to the run."""

    WEIGHT = "weight"
    MASK = "mask"
    OPTIMIZER = "optimizer state"
    OTHER = "other"


class StoredNonFinite(NamedTuple):
    """A tensor of a checkpoint that holds NaN or Inf."""

    name: str
    role: StoredRole
    summary: Summary


@value_class
class CheckpointScanned(Event):
    """Every tensor of a checkpoint has been searched for NaN and Inf."""

    run: str
    tensor_count: int
    non_finite: Sequence[StoredNonFinite]
