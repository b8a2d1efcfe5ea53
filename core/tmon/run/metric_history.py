"""The values of one metric in one split of one run."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress, islice, pairwise
from operator import and_, lt, ne
from typing import Any, NamedTuple

from ..events import WATCHED, Metric
from ..events.files import BATCH, REDRAW, SO_FAR, MetricColumn, Place
from .series import extremes

_BUCKET = 32
_REDRAWS_TO_JUDGE = 12
_EPOCHS_TO_VOTE = 15
ENDING_PARTS = 10  # Where a run ended is the mean of the last of this many parts of it.


class Track(NamedTuple):
    """A metric's values in the order of training, by epoch or by step, as parallel lists."""

    epochs: Sequence[float]  # With `withins`, each value's Place.
    withins: Sequence[float]
    steps: Sequence[int | None]
    values: Sequence[float | None]
    metric: Callable[[int], Metric]  # One value, with the line that it came from.

    def place(self, at: int) -> Place:
        return self.epochs[at], self.withins[at]

    def find(self, place: Place, search: Callable[..., int]) -> int:
        """Returns the index of a place. `search` is `bisect_left` or `bisect_right`."""
        start = bisect_left(self.epochs, place[0])
        stop = bisect_right(self.epochs, place[0])
        return search(self.withins, place[1], start, stop)


class _EpochValue(NamedTuple):
    """What stands for an epoch: one point, or the mean of several, of which `at` is the last."""

    epoch: float
    at: int
    value: float | None
    averaged: int


class MetricHistory:
    """The logged values of one metric, sorted by their place in training, which is an epoch and a step within it.

    They are kept in columns, since a log may hold millions. Beyond `capacity` values, the older ones are thinned.
    Each epoch's value and the extremes survive that.
    """

    def __init__(self, run: str, split: str, metric: str, capacity: int) -> None:
        self.names = run, split, metric
        self.thinned = False
        self._capacity = capacity
        self._epochs: list[float] = []
        self._withins: list[float] = []
        self._steps: list[int | None] = []
        self._values: list[float | None] = []
        self._covers: list[str] = []
        self._sources: list[str] = []
        self._texts: list[str] = []
        self._columns: tuple[list[Any], ...] = (
            *(self._epochs, self._withins, self._steps, self._values),
            *(self._covers, self._sources, self._texts),
        )
        self._all = Track(self._epochs, self._withins, self._steps, self._values, self._metric)
        self._absences: dict[Place, str] = {}  # Of the few points that have no value.
        self._thinned_batches: dict[float, tuple[float, int]] = {}  # By epoch: their sum and their count.
        self._bar_votes: dict[float, bool] = {}  # By epoch: whether its bar seems to show a running average.
        self._epoch_values: list[_EpochValue] = []  # Of the first epochs. The rest are worked out when asked.

    def __len__(self) -> int:
        return len(self._values)

    def latest_values(self, count: int) -> list[float | None]:
        return self._values[-count:]

    @property
    def all_have_epochs(self) -> bool:
        return self._epochs[:1] != [-math.inf]

    def add(self, metric: Metric) -> None:
        """Adds a point. It replaces the point at its place, unless both are batches that the log does not number."""
        place = metric.place
        start = len(self)
        stop = start
        if start and place <= self._all.place(-1):
            start = self._all.find(place, bisect_left)
            stop = self._all.find(place, bisect_right)
            batches = metric.step is None and stop > start and self._covers[stop - 1] == BATCH
            if batches and (metric.covers == BATCH or stop - start > 1):
                start = stop
            start = max(start, stop - 1)
        if metric.value is None:
            self._absences[place] = metric.absence
        source = "" if metric.source == WATCHED else metric.source
        point = *place, metric.step, metric.value, metric.covers, source, metric.text
        for column, item in zip(self._columns, point):
            column[start:stop] = (item,)
        self._changed_from(place[0])

    def extend(self, new: MetricColumn) -> None:
        unnumbered = new.steps[0] is None and new.covers == BATCH
        if new.fractions and not unnumbered and len(set(new.fractions)) < len(new.fractions):
            # Many lines share a rounded epoch, and the last of them counts.
            places = list(zip(new.epochs, new.fractions))
            for i in compress(range(len(places)), map(ne, places, [*places[1:], None])):
                self.add(new.at(i))
            return
        count = len(new.values)
        first = new.place(0)
        if len(self) and (first < self._all.place(-1) or (first == self._all.place(-1) and not unnumbered)):
            for i in range(count):
                self.add(new.at(i))
            return
        epochs = [-math.inf] * count if new.epochs[0] is None else new.epochs
        withins = new.steps if new.steps[0] is not None else new.fractions or [math.inf] * count
        parts = epochs, withins, new.steps, new.values, [new.covers] * count, new.sources, new.texts
        for column, part in zip(self._columns, parts):
            column += part
        self._changed_from(first[0])

    def rewind(self, place: Place, inclusive: bool) -> None:
        """Drops the points beyond a place. Those with epochs and those without are not compared."""
        start = self._all.find(place, bisect_left if inclusive else bisect_right)
        stop = len(self) if place[0] != -math.inf else bisect_right(self._epochs, -math.inf)
        if start < stop:
            for column in self._columns:
                del column[start:stop]
            if place[0] != -math.inf:
                self._thinned_batches = {e: kept for e, kept in self._thinned_batches.items() if e < place[0]}
            self._changed_from(place[0])

    def purge(self, step: int) -> None:
        """Drops the points from this step on."""
        at = next((i for i, own in enumerate(self._steps) if own is not None and own >= step), None)
        if at is not None:
            self.rewind(self._all.place(at), inclusive=True)

    def by_epoch(self) -> Track:
        """One value for each epoch, or for each step if the metric has no epochs."""
        epochs = self._epochs
        if (
            epochs
            and epochs[0] != -math.inf
            and not self.thinned
            and all(map(lt, epochs, islice(epochs, 1, None)))
        ):
            return Track(epochs, [math.inf] * len(self), self._steps, self._values, self._metric)
        rows = self._epoch_values
        start = bisect_right(self._epochs, rows[-1].epoch if rows else -math.inf)
        while start < len(self):
            stop = bisect_right(self._epochs, self._epochs[start], start)
            rows.append(self._epoch_value(start, stop))
            start = stop
        if not rows:
            return self.by_step()
        rows = list(rows)
        whole, places, values, _ = zip(*rows)
        steps = [self._steps[at] for at in places]
        return Track(whole, [math.inf] * len(rows), steps, values, lambda i: self._epoch_metric(rows[i]))

    def ending(self) -> Metric | None:
        """Returns where a run of one epoch ended, if that epoch's value is a mean and so says little of its end."""
        if not self._values or self._epochs[0] == -math.inf or self._epochs[0] != self._epochs[-1]:
            return None
        row = self._epoch_value(0, len(self))
        if row.averaged < 2:
            return None
        kind = self._covers[row.at]
        values: list[Any] = [value for value, covers in zip(self._values, self._covers) if covers == kind]
        last = values[-max(1, row.averaged // ENDING_PARTS) :]
        return ended_at(self._metric(row.at), sum(last) / len(last))

    def by_step(self) -> Track:
        loose = bisect_right(self._epochs, -math.inf)
        if 0 < loose < len(self):
            kept = [*range(loose), *self._not_among_steps(loose)]
            epochs, withins, own_steps, values = ([column[at] for at in kept] for column in self._columns[:4])
            return Track(epochs, withins, own_steps, values, lambda i: self._metric(kept[i]))
        return self._all

    def _not_among_steps(self, loose: int) -> list[int]:
        """Of the points with epochs, those that the first `loose` points, which have none, do not repeat.

        A Kaldi epoch is one of its iterations. Where one file counts only steps, another's epochs say the same.
        """
        steps = set(self._steps[:loose])
        last = self._withins[loose - 1]
        own_file = self._sources[loose - 1].rpartition(":")[0] or self._sources[loose - 1]
        return [
            at
            for at, step in enumerate(self._steps[loose:], loose)
            if step not in steps
            and (self._sources[at].startswith(own_file) or self._values[at] is None or (step or 0) > last)
        ]

    def _changed_from(self, epoch: float) -> None:
        """Drops the cached values of this epoch and later ones, and thins the history if it is full."""
        rows = self._epoch_values
        while rows and rows[-1].epoch >= epoch:
            rows.pop()
        if self._bar_votes:
            self._bar_votes = {voter: vote for voter, vote in self._bar_votes.items() if voter < epoch}
        if len(self) > self._capacity:
            self._thin()

    def _metric(self, at: int) -> Metric:
        run, split, name = self.names
        epoch, within, step, value, covers, source, text = (column[at] for column in self._columns)
        fraction = within if step is None and within != math.inf else None
        epoch = None if epoch == -math.inf else epoch
        absence = self._absences.get(self._all.place(at), "") if value is None else ""
        return Metric(run, epoch, step, split, name, value, source, text, covers, fraction, absence=absence)

    def _epoch_metric(self, row: _EpochValue) -> Metric:
        last = self._metric(row.at)
        if row.averaged < 2:
            return last
        text = f"The mean of the epoch's {row.averaged:,} logged values. The last is from:\n{last.text}"
        return Metric(last.run, last.epoch, last.step, last.split, last.metric, row.value, last.source, text)

    def _epoch_value(self, start: int, stop: int) -> _EpochValue:
        """An epoch's last summary or running average; else the mean of its batches; else what its bar showed."""
        epoch = self._epochs[start]
        if self._covers[stop - 1] == SO_FAR:
            return _EpochValue(epoch, stop - 1, self._values[stop - 1], 1)
        covers = self._covers[start:stop]
        kind = SO_FAR if SO_FAR in covers else BATCH if BATCH in covers else REDRAW
        last = stop - 1 - covers[::-1].index(kind)
        values: list[Any] = self._values[start:stop]
        if covers.count(kind) < len(covers):
            values = list(compress(values, map(kind.__eq__, covers)))
        total, count = self._thinned_batches.get(epoch, (0.0, 0))
        count += len(values)
        if kind == SO_FAR or count == 1 or (kind == REDRAW and self._shows_running_average(epoch, values)):
            return _EpochValue(epoch, last, self._values[last], 1)
        return _EpochValue(epoch, last, float(f"{sum(values, total) / count:.12g}"), count)

    def _shows_running_average(self, epoch: float, values: list[float]) -> bool:
        """Whether an epoch's bar does. One epoch's figures may deceive, so the first epochs vote."""
        if "batch" in self.names[2]:
            return False
        votes = self._bar_votes
        if len(values) >= _REDRAWS_TO_JUDGE and epoch not in votes and len(votes) < _EPOCHS_TO_VOTE:
            votes[epoch] = _is_running_average(values)
        counted = [vote for voter, vote in votes.items() if voter <= epoch]
        return 2 * sum(counted) >= len(counted)

    def _thin(self) -> None:
        """Of every few old points, keeps the lowest, the highest and the first that is not finite."""
        self.thinned = True
        old = len(self) // 2
        values: list[Any] = self._values
        kept = {0}
        for start in range(0, old, _BUCKET):
            bucket = values[start : min(start + _BUCKET, old)]
            if None in bucket:
                bucket = [math.nan if value is None else value for value in bucket]
            kept.update(start + at for at in extremes(bucket))
        # An epoch's mean must not change, so the batches that are dropped are added up.
        dropped = [True] * old
        for at in kept:
            dropped[at] = False
        start = bisect_right(self._epochs, -math.inf)
        while start < old:
            stop = bisect_right(self._epochs, self._epochs[start], start)
            row = self._epoch_value(start, stop)
            kept.add(min(row.at, old - 1))
            dropped[min(row.at, old - 1)] = False
            kind = self._covers[row.at]
            if kind != SO_FAR:
                wanted = map(and_, dropped[start:stop], map(kind.__eq__, self._covers[start:stop]))
                lost = list(compress(values[start:stop], wanted))
                total, count = self._thinned_batches.get(row.epoch, (0.0, 0))
                self._thinned_batches[row.epoch] = sum(lost, total), count + len(lost)
            start = stop
        order = sorted(kept)
        for column in self._columns:
            column[:old] = map(column.__getitem__, order)
        self._epoch_values.clear()
        self._capacity = max(self._capacity, len(self) * 5 // 4)  # Each point may be an epoch of its own.


def ended_at(last: Metric, value: float) -> Metric:
    text = f"Where the run ended: the mean of the last tenth of its values. The last is from:\n{last.text}"
    return replace(last, value=float(f"{value:.12g}"), text=text)


def _is_running_average(values: list[float]) -> bool:
    """Whether a bar shows a running average, which moves less and less, and not each batch's own figure."""
    if len(set(values[:-1])) == 1:  # Lightning shows the last epoch's mean until this one's is known.
        return True
    moves = [after - before for before, after in pairwise(values)]
    jitter = [abs(after - before) for before, after in pairwise(moves)]
    part = len(jitter) // 4
    early = sum(jitter[:part])
    late = sum(jitter[-part:])
    return late <= early / 4 or late < part * abs(values[-1]) / 200
