"""A history of one number that stays small however long the run is."""

from __future__ import annotations

import math
from array import array


class Series:
    """At most `capacity` points. Old ones are thinned so that spikes and non-finite points survive."""

    __slots__ = ("_capacity", "steps", "values")

    def __init__(self, capacity: int = 512) -> None:
        self._capacity = capacity
        self.steps = array("d")
        self.values = array("d")

    def __len__(self) -> int:
        return len(self.values)

    def add(self, step: float, value: float) -> None:
        while self.steps and step <= self.steps[-1]:  # A restart repeats steps, and the later run wins.
            self.steps.pop()
            self.values.pop()
        self.steps.append(step)
        self.values.append(value)
        if len(self.values) > self._capacity:
            self._thin()

    def _thin(self) -> None:
        old = len(self.values) * 3 // 4
        buckets = max(1, self._capacity // 8)
        first = self.steps[0]
        width = (self.steps[old] - first) / buckets
        groups: dict[int, list[int]] = {}
        for i in range(old):
            groups.setdefault(int((self.steps[i] - first) / width), []).append(i)
        kept = {0, *range(old, len(self.values))}
        for group in groups.values():
            finite = [i for i in group if math.isfinite(self.values[i])]
            if finite:
                kept |= {min(finite, key=self.values.__getitem__), max(finite, key=self.values.__getitem__)}
            kept.update([i for i in group if not math.isfinite(self.values[i])][:1])
        order = sorted(kept)
        self.steps = array("d", [self.steps[i] for i in order])
        self.values = array("d", [self.values[i] for i in order])
