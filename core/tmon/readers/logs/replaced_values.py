"""Notices when a value takes the place of another that has as good a claim to it."""

from __future__ import annotations

import re

from ...common import metric_names as names
from ...events import Metric
from ...events.files import REDRAW, place_in_words
from ..base.relaunches import Series
from .doubts import Doubts
from .numerals import are_alike
from .records import Filed

_FIGURE = re.compile(r"-?\d*\.\d+(?:e[-+]?\d+)?")
_FEW_REDRAWS = 24  # A bar is drawn up to twice for each count.
_MAX_LAST_REDRAWS = 3  # A bar that has reached its end may still change its figure, but not so often.


class ReplacedValues:
    """One for each log."""

    def __init__(self, doubts: Doubts) -> None:
        self._doubts = doubts
        self._replaced_passes = 0
        # The series whose values are known to be no single batches.
        self._summed_up: set[Series] = set()

    def see(self, new: Filed, last: Filed | None, earlier: Filed | None) -> None:
        """Takes a value, the last one of its series, and that one again if it is a rival within the same epoch."""
        metric = new.metric
        if last and metric.split == "valid":
            self._doubts.settle("after fit", metric)
            if _follows_the_fit(metric, last.metric):
                self._doubts.add("after fit", metric, _after_fit(metric))
            elif new.record.repeats_an_evaluation and metric.metric == "loss":
                self._doubts.add("after fit", metric, _repeated(metric))
        if not names.is_objective(metric.metric):
            return
        if new.record.is_evaluations_batch and not new.record.running:
            self._see_evaluations_batch(new, earlier)
        elif earlier:
            self._see_rival(new, earlier)
        if earlier and _replaces_a_finished_bar(new, earlier):
            self._see_finished_bar(new, earlier)
        if metric.split == "train" and metric.epoch is not None:
            self._see_train_value(new)
        if last and _goes_back(new, last):
            self._doubts.add("gone back", metric, _gone_back(metric))

    def _see_evaluations_batch(self, new: Filed, earlier: Filed | None) -> None:
        metric = new.metric
        if (metric.split, metric.metric) in self._summed_up or names.is_running_average(metric.metric):
            return
        # Lightning shows a whole validation's value in training's bar.
        is_own_bar = new.record.bar and not names.SPLITS.keys().isdisjoint(new.record.label)
        if is_own_bar or (earlier and _hides(new, earlier)):
            self._doubts.add("one batch", metric, _one_batch(new))

    def _see_rival(self, new: Filed, earlier: Filed) -> None:
        metric = new.metric
        record = new.record
        if _hides(new, earlier):
            self._doubts.add("bar again" if record.bar else "hidden", metric, _hidden(new, earlier.metric))
        elif metric.split != "train" and record.running and not earlier.record.running:
            self._doubts.settle("hidden", metric)  # Those were the batches that this line sums up.
        is_shown = metric.split != "train" and metric.place >= earlier.metric.place
        if is_shown and self._doubts.is_in_epoch("one batch", metric):
            self._sum_up(metric)

    def _see_finished_bar(self, new: Filed, earlier: Filed) -> None:
        """Takes a value that replaces another bar's. It may be of a pass with no epoch, or of another stage."""
        metric = new.metric
        may_be_a_pass = metric.epoch is None and names.is_main_objective(metric.metric)
        self._replaced_passes += may_be_a_pass
        is_another_pass = may_be_a_pass and self._replaced_passes >= _MAX_LAST_REDRAWS
        if is_another_pass or _description(metric) != _description(earlier.metric):
            self._doubts.add("bar again", metric, _hidden(new, earlier.metric))

    def _see_train_value(self, new: Filed) -> None:
        """Notices a bar that is all there is of an epoch, and is drawn too seldom to show what its figure is."""
        metric = new.metric
        if (metric.split, metric.metric) in self._summed_up:
            return
        if metric.covers == REDRAW and new.lines < _FEW_REDRAWS:
            self._doubts.add("one batch", metric, _one_batch(new))
        else:
            self._sum_up(metric)

    def _sum_up(self, metric: Metric) -> None:
        self._doubts.settle("one batch", metric)
        self._summed_up.add((metric.split, metric.metric))


def _hides(new: Filed, earlier: Filed) -> bool:
    metric = new.metric
    record = new.record
    old = earlier.metric
    if new.authority != earlier.authority:
        return False
    if (record.bar or record.partial) and metric.split != "train":
        is_same_pass = record.bar or (old.place == metric.place and not record.running)
        differs = old.value != metric.value
        return is_same_pass and differs and (record.placed_by_context or not record.bar)
    if record.bar:
        return names.is_loss(metric.metric) and metric.place < old.place
    is_same_kind = (
        record.label == earlier.record.label and record.step is not None and not record.step_is_inferred
    )
    is_average = record.running and not (is_same_kind or earlier.record.running)
    sums_up = (is_average and earlier.lines > 1) or (earlier.record.partial and not record.partial)
    if old.place != metric.place or sums_up:
        return False
    if metric.split == "train":
        has_a_step = record.step is not None and (record.placed_by_context or not record.step_is_inferred)
        if is_average or not has_a_step:  # Batches with no step are all kept.
            return False
    elif record.label == earlier.record.label and not record.running:
        return old.value != metric.value  # One kind of line rounds in one way.
    return not are_alike(old.value, metric.value)


def _replaces_a_finished_bar(new: Filed, earlier: Filed) -> bool:
    """Whether two finished bars give different values for one place."""
    are_finished = all(each.record.bar and not each.record.repeats_old_values for each in (new, earlier))
    return (
        are_finished and new.metric.place == earlier.metric.place and new.metric.value != earlier.metric.value
    )


def _description(metric: Metric) -> str:
    """Returns the text before a value's bar, without its figures."""
    return _FIGURE.sub("", metric.text.partition("%|")[0])


def _goes_back(new: Filed, last: Filed) -> bool:
    """Whether a result lies in an earlier epoch than the last of its series, or at an earlier step if it has none."""
    if new.record.may_be_sorted or new.record.bar:
        return False
    if new.metric.epoch is not None and last.metric.epoch is not None:
        return new.metric.epoch < last.metric.epoch
    return new.metric.epoch == last.metric.epoch and new.metric.place < last.metric.place


def _follows_the_fit(metric: Metric, last: Metric) -> bool:
    """Whether a validation has the place that Lightning gives to one after `fit`: the next epoch and the next step."""
    if last.epoch is None or last.step is None:
        return False
    has_longer_epochs = last.step > 2 * (last.epoch + 1)
    return has_longer_epochs and (metric.epoch, metric.step) == (last.epoch + 1, last.step + 1)


def _hidden(new: Filed, old: Metric) -> str:
    if old.covers == REDRAW:
        return (
            f"A progress bar starts again after {old.source}, and no new epoch is named. "
            "Its passes are mixed, and the last value of each step is shown."
        )
    is_bare = not (names.is_loss(old.metric) or new.names_split) and new.record.step_is_inferred
    doubt = " They name no split, and may be an evaluation's." if is_bare else ""
    return (
        f"Several lines give the {old.split} {old.metric} of {place_in_words(old)}, the first at "
        f"{old.source}. In such a case the last one is shown.{doubt}"
    )


def _one_batch(new: Filed) -> str:
    metric = new.metric
    what = "figure of a progress bar" if new.record.bar else "of an evaluation's batch lines"
    return (
        f"The {metric.split} {metric.metric} is the last {what}, as at {metric.source}. "
        "It may be that of one batch."
    )


def _gone_back(metric: Metric) -> str:
    return (
        f"The {metric.split} {metric.metric} goes back to {place_in_words(metric)}, at {metric.source}, with no train "
        "loss to show a relaunch. Its values replace the earlier ones, but may be of another fit or other data."
    )


def _after_fit(metric: Metric) -> str:
    return (
        f"The validation of {place_in_words(metric)} comes one step after that of the epoch before, so it "
        "probably follows training. It may be of other weights or other data."
    )


def _repeated(metric: Metric) -> str:
    return f"The last validation, at {metric.source}, repeats an earlier one, and may be of reloaded weights."
