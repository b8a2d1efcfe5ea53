"""Facts about the random numbers that a job draws. A `source` is the `file:line` of the job's own code."""

from __future__ import annotations

from typing import NamedTuple

from .base import RankFact
from .declaring import value_class


class Draw(NamedTuple):
    """A call of a dropout function that drew random numbers."""

    module: str  # The innermost one that was running.
    is_layer: bool  # That module is itself a dropout layer.
    function: str  # As torch names it.
    source: str | None


@value_class
class EvalPasses(RankFact):
    """What the first few passes of a module in eval mode have drawn."""

    rank: int
    step: int
    module: str
    is_random: bool = False  # The first pass drew random numbers, so later ones are traced.
    traced: int = 0  # How many of those have been.
    draws: tuple[Draw, ...] = ()  # The dropouts that drew on each of them.
    repeats_a_batch: bool = False  # One batch was passed twice in a row.
    has_dropout_in_train_mode: bool = False  # The job has switched one of the module's layers back on.
    obstacle: str = ""  # Why the passes cannot be traced: `compiled`, `profiled`, `threads` or `device`.

    @property
    def part(self) -> str:
        return self.module


@value_class
class WorkerDraws(RankFact):
    """A random generator went through the same states in two of a DataLoader's workers, for different examples."""

    rank: int
    step: int
    dataset: str  # Its class.
    generator: str  # Where it is held, as in `dataset.transform.rng`.
    workers: int
    across_workers: bool  # Two workers of one pass were alike.
    across_passes: bool  # Two passes with different base seeds were.
    source: str | None = None

    @property
    def part(self) -> tuple[str, str]:
        return self.dataset, self.generator
