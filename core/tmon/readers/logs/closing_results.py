"""Notices results whose place is only that of the line before them, with nothing to bear that out."""

from __future__ import annotations

from ...common import metric_names as names
from ...common.masking import masked
from ...events import Metric
from ...events.files import Place, place_in_words
from .doubts import Doubts
from .pairs import FILLER
from .records import LogRecord

_MAX_FORMS = 1000
_QUOTED_CHARACTERS = 70
_PLAIN = FILLER | names.SPLITS.keys() | names.word_set("model network images samples examples total overall")


class ClosingResults:
    """One for each log.

    A kind of line that comes at several places is a part of training, and so is of the place above it. One that comes
    at one place only may be about anything, such as another model. It is trusted only if it says no more than its
    split and its names, and nothing else in the log could be what it measures.
    """

    def __init__(self, doubts: Doubts) -> None:
        self._doubts = doubts
        self._places: dict[object, Place | None] = {}  # By kind of line. None once it has come at several.

    def see(self, metrics: list[Metric], record: LogRecord, is_apart: bool) -> None:
        """Takes a line's values. `is_apart` says that they may be of other weights than the last that were trained."""
        if not record.is_unplaced or record.bar:
            return
        results = [metric for metric in metrics if names.is_objective(metric.metric)]
        if not results:
            return
        kind = record.label, results[0].split, results[0].metric
        place = results[0].place
        if kind not in self._places and len(self._places) >= _MAX_FORMS:
            return
        if self._places.setdefault(kind, place) != place:
            if self._places[kind] is not None:
                self._places[kind] = None
                for metric in results:
                    self._doubts.settle("one-off", metric)
        elif is_apart or record.split_is_inferred or not _is_plain(record.label, results[0].metric):
            for metric in results:
                if metric.split != "train":
                    self._doubts.add("one-off", metric, _worded(metric))


def _is_plain(label: tuple[str, ...], name: str) -> bool:
    return all(
        word in _PLAIN or names.without_split(word)[1].removeprefix("predict_") in name for word in label
    )


def _worded(metric: Metric) -> str:
    line = " ".join(masked(metric.text.partition("\n")[0]).split())
    quoted = line if len(line) <= _QUOTED_CHARACTERS else f"{line[:_QUOTED_CHARACTERS]}…"
    return (
        f"The {metric.split} {metric.metric} is shown at {place_in_words(metric)} only because it follows that, and "
        f'may be of other weights or other data. {metric.source} has "{quoted}".'
    )
