"""Consecutive rows of a logged run, kept as columns, since a log may have millions of rows."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from operator import sub
from typing import Any, NamedTuple

from ..run.metric_history import Track
from ..run.metric_sheet import pick
from .base import LogRow

# The steps that an epoch stands for, where a log does not count its steps on through the epochs.
_STEPS_OF_AN_EPOCH = 30


class Curve(NamedTuple):
    """The finite values of one column, and the row of each."""

    values: Sequence[float]
    rows: Sequence[int]
    row_count: int

    def first_from(self, row: int) -> int:
        """Returns the index of the first value in this row or a later one."""
        return row if len(self.rows) == self.row_count else bisect_left(self.rows, row)

    def row_of(self, index: int) -> int:
        """Returns the row of a value, or the end of the table for an index past the last value."""
        return self.rows[index] if index < len(self.rows) else self.row_count


class LogTable:
    """Makes a `LogRow` only when it is asked for one, so that the rows which all rules skip cost little."""

    def __init__(
        self,
        tracks: Mapping[str, Track],
        indices: Mapping[str, Sequence[int | None]],
        rows_before: int,
        previous: LogRow | None,
    ) -> None:
        """`tracks` and `indices` are keyed by the field of Step.

        `indices` gives, for each row, the index of its value in the track, or None if it has none.
        `previous` is the last of the `rows_before` rows that came before this table.
        """
        self._tracks = tracks
        self._indices = indices
        self._rows_before = rows_before
        self._steps = self._from_any_track("steps")
        self._epochs = self._from_any_track("epochs")
        self._columns = {name: pick(track.values, indices[name]) for name, track in tracks.items()}
        lrs = self._columns.get("lr")
        if lrs is not None and None in lrs:  # A learning rate holds until it is logged again.
            earlier = previous.lr if previous else None
            self._columns["lr"] = list(accumulate([earlier, *lrs], _last_known))[1:]
        self._spans = self._count_spans(previous)
        self._curves: dict[str, Curve] = {}

    def __len__(self) -> int:
        return len(self._steps)

    def row(self, at: int) -> LogRow:
        number = self._steps[at]
        figures: dict[str, Any] = {name: column[at] for name, column in self._columns.items()}
        step = self._rows_before + at if number is None else number
        row = LogRow(step, 0.0, epoch=_whole_epoch(self._epochs[at]), **figures)
        row.numbered = number is not None
        row.span = self._spans[at]
        for name, indices in self._indices.items():
            index = indices[at]
            if index is not None:
                row.origin = (self._tracks[name], index)
                break
        return row

    def curve(self, field: str) -> Curve:
        """Returns the finite values of a field of Step. There are none if the log lacks the field."""
        if field not in self._curves:
            values: list[Any] = self._columns.get(field, [])
            rows: Sequence[int] = range(len(values))
            if None in values or not math.isfinite(sum(values)):
                rows = [at for at, value in enumerate(values) if value is not None and math.isfinite(value)]
                values = pick(values, rows)
            self._curves[field] = Curve(values, rows, len(self))
        return self._curves[field]

    def steps_in(self, start: int, stop: int) -> int:
        """Returns the number of training steps that these rows stand for."""
        return sum(self._spans[start:stop])

    def _from_any_track(self, column: str) -> list[Any]:
        """Returns the steps or the epochs of the rows, each from the first track that has a value in the row."""
        first, *others = self._tracks
        items = pick(getattr(self._tracks[first], column), self._indices[first])
        if not isinstance(self._indices[first], range):
            lacking = [at for at, index in enumerate(self._indices[first]) if index is None]
            for at in lacking:
                name = next(name for name in others if self._indices[name][at] is not None)
                items[at] = getattr(self._tracks[name], column)[self._indices[name][at]]
        return items

    def _count_spans(self, previous: LogRow | None) -> list[int]:
        """Returns, for each row, the number of steps since the row before it."""
        if not self._steps:
            return []
        steps: list[Any] = [previous.step if previous and previous.numbered else None, *self._steps]
        epochs = [previous.epoch if previous else _whole_epoch(self._epochs[0]), *self._epochs]
        if None in self._steps:
            spans = [0 if None in pair else pair[1] - pair[0] for pair in pairwise(steps)]
        else:
            first = 0 if steps[0] is None else self._steps[0] - steps[0]
            spans = [first, *map(sub, self._steps[1:], self._steps)]
        for at in [at for at, span in enumerate(spans) if span < 1]:
            spans[at] = 1 if epochs[at] == epochs[at + 1] else _span_of_epochs(epochs[at], epochs[at + 1])
        return spans


def _span_of_epochs(earlier: float | None, later: float | None) -> int:
    epochs = (_whole_epoch(later) or 0) - (_whole_epoch(earlier) or 0)
    return max(1, _STEPS_OF_AN_EPOCH * epochs)


def _whole_epoch(epoch: float | None) -> int | None:
    return None if epoch is None or epoch == -math.inf else int(epoch)


def _last_known(earlier: float | None, later: float | None) -> float | None:
    return earlier if later is None else later
