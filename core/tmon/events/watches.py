"""The user's watchpoints, and the values that have met them in a job."""

from __future__ import annotations

from .base import RankFact
from .declaring import value_class


@value_class
class Watchpoint:
    """A user's own rule, as it was typed."""

    text: str
    name: str = ""
    severity: str = "warning"


@value_class
class WatchedValue(RankFact):
    """The most extreme value that has met a watchpoint's condition.

    Samples and steps may be lost to a slow viewer, and a recording thins samples. This always arrives.
    """

    rank: int
    step: int
    watchpoint: Watchpoint
    tensor: str | None  # None for a field of the steps.
    condition: int  # Its position among the watchpoint's conditions.
    value: float
    first_step: int  # The first on which any of the conditions was met.

    @property
    def part(self) -> tuple[Watchpoint, str | None]:
        return self.watchpoint, self.tensor
