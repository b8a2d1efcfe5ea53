"""Notices when the train values of one name are probably not one series."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

from ...common import metric_names as names
from ...events import Metric
from ...events.files import BATCH, place_in_words
from .doubts import Doubts
from .numerals import are_alike
from .records import Filed, LogRecord

_OPENING_VALUES = 6  # So many lines of a form are read in full before the rest are read in bulk.
_MAX_FITS = 3
_SHOWN_WORDS = 8
_TOPICS = ("labelled", "unmarked rival", "under evaluation", "after summary")


class MixedSeries:
    """One for each log. Values at one place are taken for an epoch's batches, and this says when they may not be."""

    def __init__(self, doubts: Doubts) -> None:
        self._doubts = doubts
        self._openings: dict[str, list[Filed]] = {}  # By name: the first values with an epoch and no step.
        self._last_epoch: int | None = None
        # The last train loss, if it is the only one of its epoch and has no step.
        self._summary: Metric | None = None

    def see(self, new: Filed, earlier: Filed | None) -> None:
        """Takes each value, with the last one of the same series and epoch."""
        metric = new.metric
        record = new.record
        if metric.split != "train" or record.bar or not names.is_objective(metric.metric):
            return
        if record.is_under_evaluation and not names.is_evaluative(metric.metric):
            self._doubts.add("under evaluation", metric, _under_evaluation(metric))
        if earlier and _are_unlike_summaries(record, new.names_split, earlier):
            self._see_unmarked_rival(metric, earlier.metric.value, earlier.metric.source)
        if record.running:
            return
        if earlier and earlier.authority == new.authority and earlier.record.label != record.label:
            self._see_labelled_rival(earlier, new)
        if metric.epoch is not None:
            self._see_order(new)
            self._see_opening(new)

    def see_outranked(
        self, shown: Filed, record: LogRecord, names_split: bool, value: float, source: str
    ) -> None:
        """Takes a value that is dropped for an earlier one."""
        if shown.metric.split == "train" and _are_unlike_summaries(record, names_split, shown):
            self._see_unmarked_rival(shown.metric, value, source)

    def see_relaunch(self, first: Metric) -> None:
        self._summary = None
        self._openings = {
            name: kept for name, kept in self._openings.items() if kept[0].metric.place < first.place
        }

    @property
    def note(self) -> str:
        repeats = map(self._repeated_epoch, self._openings.values())
        return next(filter(None, (*map(self._doubts.note, _TOPICS), *repeats)), "")

    def _see_labelled_rival(self, earlier: Filed, new: Filed) -> None:
        old = earlier.metric
        if old.place != new.metric.place or are_alike(old.value, new.metric.value):
            return
        first, second = (" ".join(each.record.label[-_SHOWN_WORDS:]) for each in (earlier, new))
        text = (
            f'Lines labelled "{first}" and "{second}" both give the {old.metric} of {place_in_words(old)}, '
            f"the first at {old.source}. They are mixed as train values, but may be validation or separate models."
        )
        self._doubts.add("labelled", old, text)

    def _see_unmarked_rival(self, shown: Metric, value: float | None, source: str) -> None:
        """Takes an epoch's train value and one that is dropped for it, of which only one is marked as train."""
        if names.is_objective(shown.metric) and not are_alike(shown.value, value):
            text = (
                f"The train {shown.metric} of {place_in_words(shown)} is taken from {shown.source}. {source} gives "
                "another value for it, which is left out. One of the two names no split, and may be validation."
            )
            self._doubts.add("unmarked rival", shown, text)

    def _see_order(self, new: Filed) -> None:
        """Notices batches with no split that come after their epoch's training has been summed up."""
        metric = new.metric
        summary = self._summary
        if new.names_split and names.is_loss(metric.metric):
            is_summary = new.lines == 1 or new.record.follows_batches
            self._summary = metric if is_summary and new.record.step is None else None
            if summary and not is_summary and summary.epoch == metric.epoch:
                self._doubts.settle_all("after summary")
        is_batch = new.record.partial or (new.lines > 2 and new.record.step is None)
        if summary and summary.epoch == metric.epoch and is_batch and not new.names_split:
            self._doubts.add("after summary", metric, _after_summary(metric, summary))

    def _see_opening(self, new: Filed) -> None:
        metric = new.metric
        has_own_step = new.record.step is not None and not new.record.step_is_inferred
        if metric.fraction is not None or has_own_step or not names.is_main_objective(metric.metric):
            return
        self._last_epoch = metric.epoch
        opening = self._openings.setdefault(metric.metric, [])
        if len(opening) < _OPENING_VALUES:
            opening.append(new)

    def _repeated_epoch(self, opening: list[Filed]) -> str:
        """Returns a note if the first epoch has several values, and no later epoch has.

        A log whose only epoch is a late one is as doubtful, since it may give the last epoch of many fits.
        """
        first, *later = Counter(each.metric.epoch for each in opening).values()
        repeats = opening[:first]
        head = repeats[0].metric
        are_averaged = all(each.metric.covers == BATCH for each in repeats)
        has_one_each = set(later) <= {1} if later else head.epoch == self._last_epoch
        differ = len({each.metric.value for each in repeats}) > 1
        is_one_late_epoch = head.epoch == self._last_epoch and (self._last_epoch or 0) > 1
        # An epoch's batches come line after line. Fits print something else between them, or are few.
        are_adjacent = any(new.record.line - old.record.line <= 1 for old, new in pairwise(repeats))
        is_one_stretch = first > _MAX_FITS and not later and are_adjacent
        if not (are_averaged and differ and (is_one_late_epoch or (has_one_each and not is_one_stretch))):
            return ""
        return (
            f"Epoch {head.epoch} has several values of the train {head.metric}, the first at "
            f"{head.source}. They are averaged, but may be from separate fits or launches."
        )


def _are_unlike_summaries(record: LogRecord, names_split: bool, earlier: Filed) -> bool:
    """Whether two lines sum up one epoch's training, and only one of them says that it is training's."""
    if earlier.names_split == names_split:
        return False
    if earlier.names_split and not names.is_loss(earlier.metric.metric):  # Such as "Saving with acc 0.9".
        return False
    marked, bare = (earlier.record, record) if earlier.names_split else (record, earlier.record)
    has_own_step = marked.step is not None and not marked.step_is_inferred
    if "batch" in bare.label:
        return False
    is_once = earlier.lines == 1 or earlier.record.step is None or not earlier.record.step_is_inferred
    return is_once and not (has_own_step or marked.bar) and bare.step is None and not bare.placed_by_context


def _under_evaluation(metric: Metric) -> str:
    return (
        f"{metric.source} names no split, and follows the start of an evaluation. "
        f"Its {metric.metric} is shown as train, but may be validation."
    )


def _after_summary(metric: Metric, summary: Metric) -> str:
    return (
        f"{metric.source} names no split, and follows its epoch's train loss at {summary.source}. "
        f"Its {metric.metric} is counted as train, but may be that of a validation's batch."
    )
