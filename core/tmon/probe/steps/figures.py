"""The numbers of one turn of the loop, from which its step's row is made."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

# A figure that no row has: the seconds that the step's FLOPs would take at the GPU's peak speed.
AT_PEAK_S = "at_peak_s"
_MFU_DIGITS = 4


def utilization(at_peak_s: float | None, seconds: float | None) -> float | None:
    """Returns a step's model FLOPs utilization (MFU)."""
    return round(at_peak_s / seconds, _MFU_DIGITS) if at_peak_s and seconds else None


class OwnFigures(NamedTuple):
    """The part of a turn's numbers that is one optimizer's."""

    loss: float | None
    grad_norm: float | None


@dataclass(slots=True)
class TurnFigures:
    """The numbers of one turn, as `turn.source.attached(TurnFigures)`. Tasks fill them in."""

    loss: float | None = None
    scale: float | None = None
    grad_norm: float | None = None
    grad_square_share: float | None = None
    skipped: bool = False
    # Each optimizer's name and rate.
    rates: dict[Hashable, tuple[str, float | None]] = field(default_factory=dict)
    own: dict[Hashable, OwnFigures] = field(default_factory=dict)  # Where each has a backward of its own.

    def of(self, key: Hashable) -> OwnFigures | TurnFigures:
        return self.own.get(key, self)

    def first_of(self, primary: Hashable) -> Hashable:
        """The optimizer that the turn goes under: the primary one if it took part, and else the first that did."""
        return primary if primary in self.rates else next(iter(self.rates), None)
