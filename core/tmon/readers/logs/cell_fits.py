"""Tells a notebook's cell that begins another fit from one that goes on with the last."""

from __future__ import annotations

from ...common import metric_names as names
from .records import LogRecord

_MAX_FORMS = 100
_INTERVALS_TO_JUDGE = 3
_LONGEST_GAP = 3  # In intervals between train values.
_EARLIEST_RESUME = 10  # Likewise.


class CellFits:
    """One for each log. A cell goes on with a fit only in that fit's form of line, from near where it stopped."""

    def __init__(self) -> None:
        self._has_trained = True  # In this cell. A log that is no notebook has no cell that ends.
        self._forms: set[object] = set()
        self._last: LogRecord | None = None
        self._intervals: list[int] = []  # The fit's first, in steps. Later lines may be read in bulk.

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
        if begins:
            self._forms.clear()
            self._intervals.clear()
        if len(self._forms) < _MAX_FORMS:
            self._forms.add(form)
        if record.step is not None and len(self._intervals) < _INTERVALS_TO_JUDGE:
            before = 0 if begins or last is None else last.step or 0
            self._intervals += [record.step - before] if record.step > before else []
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
        interval = max(self._intervals, default=1)
        resumes = step >= max(_EARLIEST_RESUME * interval, reached / 2)  # From a checkpoint.
        return (step > reached or resumes) and step - reached <= _LONGEST_GAP * interval
