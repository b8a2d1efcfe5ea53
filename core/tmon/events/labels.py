"""Facts about the labels of a classifier. They hold counts, and no example's label."""

from __future__ import annotations

from .base import RankFact
from .declaring import value_class


@value_class
class ClassRuns(RankFact):
    """How the classes follow each other in the inspected batches of a DataLoader that does not shuffle.

    A run is a stretch of examples of one class, which may go on from one batch to the next.
    """

    rank: int
    step: int
    dataset: str = ""  # The name of its class.
    is_iterable: bool = False
    batch_size: int = 0
    examples: int = 0
    changes: int = 0  # How often an example's class differed from that of the example before.
    longest_runs: tuple[int, ...] = ()  # Of each of the two classes with the longest runs, longest first.
    first_step: int = 0
    source: str | None = None  # The line that draws the batches.

    @property
    def part(self) -> str:
        return ""
