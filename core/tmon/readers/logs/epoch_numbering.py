"""Notices when two kinds of line give the same epoch different numbers."""

from __future__ import annotations

from .records import LogRecord

_LINES_TO_JUDGE = 3  # Later lines of a form may be read in bulk, and so out of order.
_MAX_FORMS = 100


class EpochNumbering:
    """One for each log. It holds each line that sums up an epoch against the batch line or bar before it."""

    def __init__(self) -> None:
        self._batch: tuple[float, str] | None = None  # The last one's epoch and source.
        # By form: how far its first lines were ahead of the batches, and what to say of the first.
        self._leads: dict[object, tuple[list[float | None], str]] = {}

    def see(self, record: LogRecord, source: str) -> None:
        epoch = record.epoch
        if not isinstance(epoch, int) or not record.has_objective:
            return
        if record.bar or (record.step is not None and not record.step_is_inferred):
            if any(split in (None, "train") for split, _, _ in record.values):
                self._batch = epoch, source
            return
        if record.placed_by_context or len(self._leads) >= _MAX_FORMS:
            return
        form = record.label, tuple(value[:2] for value in record.values)
        if form not in self._leads:
            self._leads[form] = [], self._worded(epoch, source)
        leads, _ = self._leads[form]
        if len(leads) < _LINES_TO_JUDGE:
            leads.append(None if self._batch is None else epoch - self._batch[0])

    def _worded(self, epoch: int, source: str) -> str:
        if self._batch is None:
            return ""
        return (
            f"{source} names epoch {epoch}, but follows the batches of epoch {self._batch[0]}, at {self._batch[1]}. "
            "The two kinds of line seem to count epochs differently, so a row may hold values of two epochs."
        )

    @property
    def note(self) -> str:
        return next((note for leads, note in self._leads.values() if set(leads) in ({1}, {-1})), "")
