"""A result that is still on its device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Finish = Callable[[Sequence[float]], Sequence[float]]


class DeviceValues(NamedTuple):
    """One-dimensional tensors of our own, and what turns their joined values into the result on the host."""

    parts: Sequence[Tensor]
    finish: Finish

    @property
    def length(self) -> int:
        return sum(map(Tensor.numel, self.parts))

    def now(self) -> Sequence[float]:
        """Waits for the device, and returns the result."""
        return self.finish([value for part in self.parts for value in part.tolist()])


def unchanged(values: Sequence[float]) -> Sequence[float]:
    return values


def column_sums(width: int) -> Finish:
    """Adds up rows of `width` values."""
    return lambda values: [sum(values[column::width], 0.0) for column in range(width)]


def joined(readings: Sequence[DeviceValues]) -> DeviceValues:
    """Joins several into one, whose result is theirs, end to end."""
    steps = [(reading.length, reading.finish) for reading in readings]

    def finish(values: Sequence[float]) -> Sequence[float]:
        results: list[float] = []
        at = 0
        for length, finish_one in steps:
            results += finish_one(values[at : at + length])
            at += length
        return results

    return DeviceValues([part for reading in readings for part in reading.parts], finish)
