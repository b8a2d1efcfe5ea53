"""Tells a notebook's cell that begins another fit from one that goes on with the last."""

from __future__ import annotations

from ...common import metric_names as names
from .records import LogRecord

_MAX_FORMS = 100
_NEAR = 0.05  # Of how far a fit's loss has moved.
_LONGEST_GAP = 3  # In intervals between train values.


class CellFits:
    """One for each log. A cell goes on with a fit only in that fit's form of line, from near where it stopped."""

    def __init__(self) -> None:
        self._has_trained = True  # In this cell. A log that is no notebook has no cell that ends.
        self._forms: set[object] = set()
        self._last: LogRecord | None = None
        self._interval = 0  # The longest, in steps. Lines that are read in bulk make it seem longer.
        self._first: LogRecord | None = None  # Of the fit.

    def end_cell(self) -> None:
        self._has_trained = False

    @property
    def follows_fit(self) -> bool:
        """Whether the last train value was in an earlier cell."""
        return self._last is not None and not self._has_trained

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
        if begins or last is None:
            self._forms.clear()
            self._first = record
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
        step = record.step or 0
        reached = last.step or 0
        if step > reached:
            return step - reached <= _LONGEST_GAP * max(1, self._interval)
        # It may resume a late checkpoint, if its loss is near where the fit ended.
        first = self._first or last
        is_late = 2 * step >= reached > 2 * (first.step or 0)
        return is_late and abs(_loss(record) - _loss(last)) < _NEAR * abs(_loss(first) - _loss(last))


def _loss(record: LogRecord) -> float:
    return next(
        value for split, name, value in record.values if split in (None, "train") and names.is_loss(name)
    )
