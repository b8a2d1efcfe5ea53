"""Tells a notebook's cell that begins another fit from one that goes on with the last."""

from __future__ import annotations

from collections.abc import Sequence

from ...common import metric_names as names
from ...events import Metric
from .records import LogRecord

_MAX_FORMS = 100
_MAX_KEPT = 100
_LONGEST_GAP = 3  # In intervals between train values.


class CellFits:
    """One for each log. A cell goes on with a fit only in that fit's form of line, from where it stopped."""

    def __init__(self) -> None:
        self.opening: list[Metric] = []  # What this cell has given before it trains, such as a baseline.
        self._has_trained = True  # In this cell. A log that is no notebook has no cell that ends.
        self._forms: set[object] = set()
        self._last: LogRecord | None = None
        self._interval = 0  # In steps.

    def end_cell(self) -> None:
        self._has_trained = False
        self.opening = []

    def see(self, metrics: Sequence[Metric]) -> None:
        if not self._has_trained and len(self.opening) < _MAX_KEPT:
            self.opening += metrics

    def begins_fit(self, record: LogRecord) -> bool:
        """Takes each record, and says whether it is the first with a train loss of another fit."""
        losses = [
            name for split, name, _ in record.values if split in (None, "train") and names.is_loss(name)
        ]
        last = self._last
        # Steps alone, after epochs, may count the batches of an evaluation.
        if not losses or (last is not None and last.epoch is not None and record.epoch is None):
            return False
        form = record.epoch is None, record.label, losses[0]
        begins = last is not None and not self._has_trained and not self._goes_on(record, last, form)
        if begins:
            self._forms.clear()
        if len(self._forms) < _MAX_FORMS:
            self._forms.add(form)
        if record.step is not None:
            before = 0 if begins or last is None else last.step or 0
            self._interval = max(0 if begins else self._interval, record.step - before)
        self._has_trained = True
        self._last = record
        return begins

    def _goes_on(self, record: LogRecord, last: LogRecord, form: object) -> bool:
        if form not in self._forms:
            return False
        if record.epoch is not None and last.epoch is not None:
            return record.epoch > 1 or (record.epoch, record.step or 0) > (last.epoch, last.step or 0)
        return 0 < (record.step or 0) - (last.step or 0) <= _LONGEST_GAP * max(1, self._interval)
