"""Facts about what kind of training a job does. Many rules share them."""

from __future__ import annotations

from .base import RankFact, RankState
from .declaring import value_class
from .endings import JobError


@value_class
class PrimaryOptimizer(RankFact):
    """From this step on, a row's own loss, learning rate and gradient norm are those of this optimizer."""

    rank: int
    step: int
    name: str  # As `OtherUpdate.name` would give it.
    serial: int  # Tells it from an earlier optimizer of the same name, such as that of the previous fold.


@value_class
class TrainingSetup(RankFact):
    """How the job updates its weights, so that advice can fit it."""

    rank: int
    step: int
    optimizer_class: str  # Of the primary optimizer, inside any wrappers.
    clips: bool  # The job has been seen to clip its gradients.

    @property
    def part(self) -> str:
        return "setup"


@value_class
class ReinforcementLearning(RankFact):
    """The job does reinforcement learning, so its losses leap and its steps vary in length in a healthy run."""

    rank: int
    step: int

    @property
    def part(self) -> str:
        return "job"


@value_class
class ThreadFailed(RankState):
    """An exception has ended the training thread, and the process goes on."""

    rank: int
    step: int
    error: JobError


@value_class
class DeviceFailed(RankState):
    """The probe has met an error of the GPU. It is sticky, so the job meets it too, at its next call."""

    rank: int
    step: int
    reason: str  # The first line of the error.
