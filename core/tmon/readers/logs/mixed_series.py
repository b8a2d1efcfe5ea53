"""Notices when the train values of one name are probably not one series."""

from __future__ import annotations

import math
from collections import Counter
from itertools import pairwise

from ...common import metric_names as names
from ...events import Metric
from ...events.files import BATCH, place_in_words
from .records import LogRecord

_OPENING_VALUES = 6  # So many lines of a form are read in full before the rest are read in bulk.
_MAX_FITS = 3
_SHOWN_WORDS = 8


class MixedSeries:
    """One for each log. Values at one place are taken for an epoch's batches, and this says when they may not be."""

    def __init__(self) -> None:
        self._labelled = ""
        self._openings: dict[str, list[Metric]] = {}  # By name: the first values with an epoch and no step.
        self._last_epoch: int | None = None

    def see_rival(self, old: Metric, old_label: tuple[str, ...], new: Metric, label: tuple[str, ...]) -> None:
        """Takes two train values of one name and epoch, from lines of one kind that are labelled differently."""
        if self._labelled or old.place != new.place or not names.is_objective(new.metric):
            return
        if not _differ(old.value, new.value):
            return
        first, second = (" ".join(words[-_SHOWN_WORDS:]) for words in (old_label, label))
        self._labelled = (
            f'Lines labelled "{first}" and "{second}" both give the {new.metric} of {place_in_words(new)}, '
            f"the first at {old.source}. They are mixed as train values, but may be validation or separate models."
        )

    def see_unmarked_rival(self, shown: Metric, value: float | None, source: str) -> None:
        """Takes an epoch's train value and one that is dropped for it, of which only one is marked as train."""
        if not self._labelled and names.is_objective(shown.metric) and _differ(shown.value, value):
            self._labelled = (
                f"The train {shown.metric} of {place_in_words(shown)} is taken from {shown.source}. {source} gives "
                "another value for it, which is left out. One of the two names no split, and may be validation."
            )

    def see_under_evaluation(self, metric: Metric) -> None:
        """Takes a value that is shown as train only because its line names no split."""
        if not self._labelled and names.is_objective(metric.metric):
            self._labelled = (
                f"{metric.source} names no split, and follows the start of an evaluation. "
                f"Its {metric.metric} is shown as train, but may be validation."
            )

    def see(self, metric: Metric, record: LogRecord) -> None:
        """Takes each train value that has an epoch."""
        has_own_place = metric.fraction is not None or (
            record.step is not None and not record.step_is_inferred
        )
        if has_own_place or not names.is_main_objective(metric.metric):
            return
        self._last_epoch = metric.epoch
        opening = self._openings.setdefault(metric.metric, [])
        if len(opening) < _OPENING_VALUES:
            opening.append(metric)

    @property
    def note(self) -> str:
        return self._labelled or next(filter(None, map(self._repeated_epoch, self._openings.values())), "")

    def _repeated_epoch(self, opening: list[Metric]) -> str:
        """Returns a note if the first epoch has several values, and no later epoch has.

        A log whose only epoch is a late one is as doubtful, since it may give the last epoch of many fits.
        """
        first, *later = Counter(metric.epoch for metric in opening).values()
        repeats = opening[:first]
        are_averaged = all(metric.covers == BATCH for metric in repeats)
        has_one_each = set(later) <= {1} if later else opening[0].epoch == self._last_epoch
        differ = len({metric.value for metric in repeats}) > 1
        is_one_late_epoch = opening[0].epoch == self._last_epoch and (self._last_epoch or 0) > 1
        # An epoch's batches come line after line. Fits print something else between them, or are few.
        is_one_stretch = first > _MAX_FITS and not later and _are_adjacent(repeats)
        if not (are_averaged and differ and (is_one_late_epoch or (has_one_each and not is_one_stretch))):
            return ""
        return (
            f"Epoch {repeats[0].epoch} has several values of the train {repeats[0].metric}, the first at "
            f"{repeats[0].source}. They are averaged, but may be from separate fits or launches."
        )


def _are_adjacent(metrics: list[Metric]) -> bool:
    """Whether any of these values stands on the line after that of the one before. So do all that have no line."""
    lines = [metric.source.rpartition(":")[2] for metric in metrics]
    if not all(map(str.isdecimal, lines)):
        return True
    return any(after - before <= 1 for before, after in pairwise(map(int, lines)))


def _differ(first: float | None, second: float | None) -> bool:
    return not math.isclose(first or 0.0, second or 0.0, rel_tol=0.01)
