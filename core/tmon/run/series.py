"""Histories of numbers that stay small however long the run is."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import mul, ne

Point = tuple[float, float]

_MIN_TO_SMOOTH = 16
_NOISY = 0.15  # A curve that turns at fewer of its points than this, such as a schedule, is left as it is.
_OUTLIER = 6  # Median deviations from the median.
_SMOOTHED_POINTS = 96
_WINDOWS = 14  # How many windows of smoothing fit side by side into a curve.


class Series:
    """A curve of at most `capacity` points. Old ones are thinned so that spikes and non-finite points survive."""

    __slots__ = ("_capacity", "steps", "values")

    def __init__(self, capacity: int = 512) -> None:
        self._capacity = capacity
        self.steps = array("d")
        self.values = array("d")

    def __len__(self) -> int:
        return len(self.values)

    def points(self) -> list[Point]:
        return list(zip(self.steps, self.values))

    def add(self, step: float, value: float) -> None:
        """Adds a point, and drops any from this step on. A restart repeats steps, and its values replace the old."""
        self._make_room(step)
        self.steps.append(step)
        self.values.append(value)

    def _make_room(self, step: float) -> None:
        if self.steps and step <= self.steps[-1]:
            self._truncate(bisect_left(self.steps, step))
        elif len(self.values) >= self._capacity:
            self._keep(self._worth_keeping())

    def _truncate(self, count: int) -> None:
        del self.steps[count:], self.values[count:]

    def _keep(self, places: list[int]) -> None:
        self.steps = array("d", [self.steps[i] for i in places])
        self.values = array("d", [self.values[i] for i in places])

    def _worth_keeping(self) -> list[int]:
        """The newest points, and of each stretch of the rest its lowest, highest and first non-finite point."""
        old = len(self.values) - max(1, min(len(self.values), self._capacity) // 4)
        stretches = max(1, self._capacity // 8)
        first = self.steps[0]
        width = (self.steps[old] - first) / stretches
        edges = [bisect_left(self.steps, first + at * width, 0, old) for at in range(stretches)]
        kept = {0, *range(old, len(self.values))}
        for start, end in pairwise([*edges, old]):
            kept.update(start + at for at in extremes(self.values[start:end]))
        return sorted(kept)


class NoisySeries(Series):
    """A Series that can be smoothed.

    Thinning keeps the extremes, whose average is not the average of the run. So each point also holds the mean
    and the number of the finite values that it stands for.
    """

    __slots__ = ("_counts", "_means")

    def __init__(self, capacity: int = 512) -> None:
        super().__init__(capacity)
        self._means = array("d")
        self._counts = array("d")

    @classmethod
    def of(cls, steps: Sequence[float], values: Sequence[float], stretches: int = 256) -> NoisySeries:
        """A series of points in order.

        Of each stretch of a long curve, it keeps the extremes and a non-finite value.
        """
        series = cls(5 * stretches + 1)
        size = len(values) // stretches + 1
        for start in range(0, len(values), size):
            part = values[start : start + size]
            finite = _finite(part)
            kept = extremes(part)
            if start == 0:
                kept.add(0)
            elif start + size >= len(values):
                kept.add(len(part) - 1)
            mean = sum(finite) / len(finite) if finite else 0.0
            for at in sorted(kept):
                series.steps.append(steps[start + at])
                series.values.append(part[at])
                series._means.append(mean)
                series._counts.append(len(finite) / len(kept))
        return series

    def add(self, step: float, value: float) -> None:
        self._make_room(step)
        self.put(step, value)

    def put(self, step: float, value: float) -> None:
        """Sets the value of one step, and leaves later steps as they are."""
        if len(self) >= self._capacity:
            self._keep(self._worth_keeping())
        at = bisect_left(self.steps, step)
        end = at + 1 if at < len(self) and self.steps[at] == step else at
        finite = math.isfinite(value)
        self.steps[at:end] = array("d", [step])
        self.values[at:end] = array("d", [value])
        self._means[at:end] = array("d", [value if finite else 0.0])
        self._counts[at:end] = array("d", [1.0 if finite else 0.0])

    def extend(self, steps: Sequence[float], values: Sequence[float]) -> None:
        """Sets the values of many steps, which are in rising order."""
        start = bisect_right(steps, self.steps[-1]) if self.steps else 0
        for step, value in zip(steps[:start], values[:start]):
            self.put(step, value)
        new = values[start:]
        self.steps.extend(steps[start:])
        self.values.extend(new)
        if math.isfinite(sum(new)):
            self._means.extend(new)
            self._counts.extend(array("d", [1.0]) * len(new))
        else:
            self._means.extend(value if math.isfinite(value) else 0.0 for value in new)
            self._counts.extend(map(math.isfinite, new))
        if len(self) > self._capacity:
            self._keep(self._worth_keeping())

    def forget_from(self, step: float) -> None:
        self._truncate(bisect_left(self.steps, step))

    def after(self, earlier: NoisySeries) -> NoisySeries:
        """Returns a series of the points of `earlier` that come before this one, followed by this one's."""
        count = bisect_left(earlier.steps, self.steps[0]) if self.steps else len(earlier)
        joined = NoisySeries(self._capacity + count)
        joined.steps = earlier.steps[:count] + self.steps
        joined.values = earlier.values[:count] + self.values
        joined._means = earlier._means[:count] + self._means
        joined._counts = earlier._counts[:count] + self._counts
        return joined

    def _truncate(self, count: int) -> None:
        super()._truncate(count)
        del self._means[count:], self._counts[count:]

    def _keep(self, places: list[int]) -> None:
        spans = list(pairwise([*places, len(self)]))
        self._means = array("d", [_mean(self._means[a:b], self._counts[a:b]) for a, b in spans])
        self._counts = array("d", [sum(self._counts[a:b]) for a, b in spans])
        super()._keep(places)

    def means(self, count: int) -> list[float | None]:
        """Returns the mean of each of `count` equal stretches of steps, or None where one holds no finite value."""
        if not self.steps:
            return []
        first = self.steps[0]
        width = (self.steps[-1] - first) / count
        edges = [*(bisect_left(self.steps, first + i * width) for i in range(count)), len(self)]
        return [
            _mean(self._means[a:b], self._counts[a:b]) if any(self._counts[a:b]) else None
            for a, b in pairwise(edges)
        ]

    def smoothed(self) -> list[Point]:
        """A moving average with no lag. Empty where the points are too few or too even to need one.

        Each point lies on the straight line that best fits its window, so the ends follow a steep curve.
        """
        rises = [b > a for a, b in pairwise(self.values) if a != b]
        if len(self) < _MIN_TO_SMOOTH or sum(map(ne, rises, rises[1:])) < len(self) * _NOISY:
            return []
        steps = self.steps
        reach = (steps[-1] - steps[0]) / _WINDOWS / 2
        count = min(len(self), _SMOOTHED_POINTS)
        wanted = (steps[0] + (steps[-1] - steps[0]) * i / (count - 1) for i in range(count))
        points = []
        for at in dict.fromkeys(min(bisect_left(steps, step), len(self) - 1) for step in wanted):
            start = min(bisect_left(steps, steps[at] - reach), max(0, at - 3))
            end = max(bisect_right(steps, steps[at] + reach), at + 4)
            if self._counts[at]:
                offsets = [step - steps[at] for step in steps[start:end]]
                points.append((steps[at], _fit(offsets, self._means[start:end], self._counts[start:end])))
        return points


def _finite(values: Sequence[float]) -> Sequence[float]:
    return values if math.isfinite(sum(values)) else list(filter(math.isfinite, values))


def extremes(values: Sequence[float]) -> set[int]:
    """Returns the indices of the lowest value, the highest, and the first that is not finite."""
    finite = _finite(values)
    places = {values.index(min(finite)), values.index(max(finite))} if finite else set()
    if len(finite) < len(values):
        places.add(next(at for at, value in enumerate(values) if not math.isfinite(value)))
    return places


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    total = sum(weights) or 1.0
    mean: float = sum(map(mul, values, weights)) / total
    if math.isfinite(mean):
        return mean
    return sum(value * (weight / total) for value, weight in zip(values, weights))  # The sum has overflowed.


def _fit(offsets: Sequence[float], values: Sequence[float], weights: Sequence[float]) -> float:
    """The least-squares line's height at offset 0, kept within the range of the values.

    Outliers are pulled in first, or one spike would be drawn as a plateau as wide as the window.
    """
    counted = sorted(value for value, weight in zip(values, weights) if weight)
    middle = counted[len(counted) // 2]
    reach = _OUTLIER * sorted(abs(value - middle) for value in counted)[len(counted) // 2]
    values = [min(max(value, middle - reach), middle + reach) for value in values]
    centre = _mean(offsets, weights)
    level = _mean(values, weights)
    leverage = [(offset - centre) * weight for offset, weight in zip(offsets, weights)]
    spread = sum(map(mul, leverage, offsets))
    height = level - centre * sum(map(mul, leverage, values)) / spread if spread > 1e-9 else level
    return min(max(height, counted[0]), counted[-1]) if math.isfinite(height) else level
