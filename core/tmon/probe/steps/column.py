"""Lets one formula work out a figure for one step, or for many steps at once."""

from __future__ import annotations

from itertools import repeat
from operator import add, sub
from typing import Any, TypeAlias


class Column(list[float]):
    """One figure of many steps. It adds and subtracts element by element, with no Python call for each step.

    The other operand is a column of the same length, or the 0 with which a sum begins.
    """

    def __add__(self, other: Any) -> Column:  # type: ignore[override]
        return Column(map(add, self, other)) if other else self

    def __sub__(self, other: Any) -> Column:
        return Column(map(sub, self, other)) if other else self

    __radd__ = __iadd__ = __add__


Seconds: TypeAlias = Any  # A float for one step, or a Column for many.


def at_least_zero(seconds: Seconds) -> Seconds:
    if type(seconds) is not Column:
        return max(0.0, seconds)
    return seconds if min(seconds) >= 0 else Column(map(max, repeat(0.0), seconds))
