"""The values of one metric in one split of one run."""

from __future__ import annotations

import math
from bisect import bisect_left
from itertools import pairwise
from operator import itemgetter

from ..events import Metric
from ..formats.records import MidEpochMetric

# Epoch (-inf for none), place within it, step, value, source, text. A Metric would take three times the room.
_Point = tuple[float, float, int | None, float | None, str, str]
_place = itemgetter(0, 1)
_BUCKET = 8


class MetricHistory:
    """Every epoch's value, and at most `capacity` points between them."""

    def __init__(self, first: Metric, capacity: int) -> None:
        self._names = first.run, first.split, first.metric
        self._capacity = capacity
        self._points: list[_Point] = []
        self.epochs: dict[int, Metric] = {}  # The last to come, so that a restart wins.
        self.latest = first

    def add(self, metric: Metric) -> None:
        if metric.value is not None or self.latest.value is None:
            self.latest = metric
        if metric.epoch is not None:
            self.epochs[metric.epoch] = metric
        within = math.inf if metric.fraction is None else metric.fraction
        point = (
            -math.inf if metric.epoch is None else metric.epoch,
            within if metric.step is None else metric.step,
            metric.step,
            metric.value,
            metric.source,
            metric.text,
        )
        points, place = self._points, _place(point)
        if not points or _place(points[-1]) < place:
            points.append(point)
        else:
            at = bisect_left(points, place, key=_place)
            points[at : at + (_place(points[at]) == place)] = [point]
        if len(points) > self._capacity:
            self._thin()

    def by_epoch(self) -> list[Metric]:
        return [self.epochs[epoch] for epoch in sorted(self.epochs)] if self.epochs else self.by_step()

    def by_step(self) -> list[Metric]:
        run, split, name = self._names
        metrics: list[Metric] = []
        for epoch, within, step, value, source, text in self._distinct():
            fields = run, None if epoch == -math.inf else int(epoch), step, split, name, value, source, text
            metrics.append(
                MidEpochMetric(*fields, fraction=within) if step is None and within < 1 else Metric(*fields)
            )
        return metrics

    def curve(self) -> list[tuple[float, float]]:
        """Against the step where steps count on through the epochs, and otherwise against the epoch."""
        points = [
            (e, within, step, value) for e, within, step, value, _, _ in self._distinct() if value is not None
        ]
        stepped = [(float(step), value) for _, _, step, value in points if step is not None]
        enough = len(stepped) >= max(len(points) / 2, len(self.epochs))
        if enough and all(a[0] < b[0] for a, b in pairwise(stepped)):
            return stepped
        longest = max((step for step, _ in stepped), default=0) + 1
        return [
            (epoch - 1 + (min(within, 1.0) if step is None else step / longest), value)
            for epoch, within, step, value in points
            if epoch != -math.inf
        ]

    def _distinct(self) -> list[_Point]:
        """A Kaldi epoch is one of its iterations, which is not listed twice."""
        if not self.epochs or self._points[0][0] != -math.inf:
            return self._points
        loose = {point[2] for point in self._points if point[0] == -math.inf}
        return [point for point in self._points if point[0] == -math.inf or point[2] not in loose]

    def _thin(self) -> None:
        """Of every few old points, keeps the lowest, the highest and the first that is not finite."""
        old = len(self._points) // 2
        kept = {0}
        for start in range(0, old, _BUCKET):
            values = {i: self._points[i][3] for i in range(start, min(start + _BUCKET, old))}
            finite = [(value, i) for i, value in values.items() if value is not None and math.isfinite(value)]
            if finite:
                kept |= {min(finite)[1], max(finite)[1]}
            kept.update(
                [i for i, value in values.items() if value is not None and not math.isfinite(value)][:1]
            )
        self._points[:old] = [self._points[i] for i in sorted(kept)]
