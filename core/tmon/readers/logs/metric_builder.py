"""Turns the records of one file into metrics, and says of each whether it is a batch or stands for its epoch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

from ...common import metric_names as names
from ...common.epochs import epoch_of_last_step, is_mid_epoch
from ...common.wording import listed
from ...events import Event, Fact, Metric
from ...events.files import (
    BATCH,
    REDRAW,
    SO_FAR,
    WHOLE_RUN_LOSS,
    MetricColumn,
    Rewind,
    place_in_words,
    place_of,
)
from ..base.relaunches import Relaunches
from .bulk_reader import Bulk
from .cell_fits import CellFits
from .epoch_numbering import EpochNumbering
from .mixed_series import MixedSeries
from .records import LogRecord

_SUMMARY_AUTHORITY = 3
_MAX_LAST_REDRAWS = 3  # A bar that has reached its end may still change its figure, but not so often.
_TRAINER_METRICS = {"loss", "learning_rate"}  # On each train line of Hugging Face's Trainer.


@dataclass(slots=True)
class _Latest:
    """The last value that was filed under one split and metric."""

    metric: Metric
    authority: int
    lines: int  # Of its epoch, so far.
    one_per_epoch: bool | None  # None until the first epoch is over.
    record: LogRecord
    names_split: bool


class MetricBuilder:
    """Converts a log's records to metrics. Of two lines that give one value, it picks the better."""

    def __init__(self, run: str) -> None:
        self.relaunches = Relaunches()
        self.mixed = MixedSeries()
        self.cells = CellFits()
        self.numbering = EpochNumbering()
        self.was_redundant = False  # The last record only repeats the metrics of a lower rank.
        # The last record's results that were dropped for those of another line.
        self.outranked: list[float] = []
        self._run = run
        # By the metrics of a line: the lowest rank that prints them, how often it has, and where it last did.
        self._lowest_ranks: dict[object, tuple[int, int, object]] = {}
        self._latest: dict[tuple[str, str], _Latest] = {}
        self._fractional = False  # Epochs come as 0.5, 1.0, 1.5.
        self._whole_run_losses: list[float] = []
        # The names whose split is in doubt, and whether they are even if the log marks that name as validation's too.
        self._unmarked: dict[str, bool] = {}
        self._first_epoch: int | None = None
        self._after_fit: Metric | None = None  # The last validation, if it has an epoch with no training.
        self._replaced_passes = 0
        self._hidden: Metric | None = None  # The first value that another took the place of.
        self._hidden_is_bare = False  # It is a score, and its rival names neither a split nor a step.
        # The first evaluation value that may be one batch's, and whether a progress bar gave it. None once another
        # line has given that metric.
        self._from_batches: dict[tuple[str, str], tuple[Metric, bool] | None] = {}
        # Of the last record, by their place in its values.
        self._filed: list[tuple[int, Metric]] | None = None

    def file(self, record: LogRecord, source: str, line: str) -> list[Event]:
        self._filed = None
        self.outranked = []
        if self._repeats_a_lower_rank(record):
            return []
        if any(entry[:2] == ("train", "runtime") for entry in record.values):
            # Hugging Face closes with a `train_loss` that is no epoch's.
            self.relaunches.finish(record.epoch)
            means = [value for split, metric, value in record.values if (split, metric) == ("train", "loss")]
            self._whole_run_losses = means
            return [Fact(self._run, WHOLE_RUN_LOSS, f"{mean:g}") for mean in means]
        if self.relaunches.is_finished and self._repeats_the_whole_run(record):
            return []
        epoch, fraction, remark = self._place(record)
        if self._first_epoch is None:
            self._first_epoch = epoch
        text = f"{line}\n{remark}" if remark else line
        trains = any(
            split in (None, "train") and names.is_main_objective(name) for split, name, _ in record.values
        )
        starts_over = (
            trains and not record.placed_by_context and self.relaunches.is_from_scratch(record.epoch)
        )
        begins_fit = self.cells.begins_fit(record)
        starts_over |= begins_fit
        self.numbering.see(record, source)
        if starts_over:
            self._latest.clear()
        filed = []
        seen = set()
        whole = True
        for i, (named, name, value) in enumerate(record.values):
            split = "train" if named is None or names.is_learning_rate(name) else named
            if (split, name) in seen or not names.is_worth_listing(name):
                continue
            seen.add((split, name))
            follows_training = self.relaunches.is_finished and record.placed_by_context
            self.relaunches.is_finished &= split != "train" or follows_training
            authority = _authority(record, names_split=named is not None)
            last = self._latest.get((split, name))
            earlier = last if last and last.metric.epoch == epoch else None
            is_outranked = earlier is not None and self._is_outranked(record, authority, earlier)
            if (
                earlier
                and is_outranked
                and split == "train"
                and _are_unlike_summaries(record, named, earlier)
            ):
                self.mixed.see_unmarked_rival(earlier.metric, value, source)
            if is_outranked and not (record.bar or record.partial):
                self.outranked.append(value)
            if is_outranked or (last and record.repeats_old_values and _is_stale(last.metric, value)):
                whole = False
                continue
            once = None if last is None else last.one_per_epoch
            if once is None and last and not earlier:
                once = last.lines == 1
            covers = SO_FAR
            if split == "train" and names.is_averaged(name) and not names.is_running_average(name):
                covers = _covers(record, authority, earlier, fraction is not None, bool(once))
            metric = Metric(
                self._run, epoch, record.step, split, name, value, source, text, covers, fraction, True
            )
            self._look_for_doubts(metric, record, named, earlier)
            if last and split == "valid":
                self._after_fit = metric if _follows_the_fit(metric, last.metric) else None
            self._latest[split, name] = _Latest(
                metric, authority, earlier.lines + 1 if earlier else 1, once, record, named is not None
            )
            if named is None and (follows_training or self._may_be_validation(name, record)):
                self._unmarked.setdefault(name, False)
            if named is None and last is None and self._comes_late(name, record, epoch):
                self._unmarked[name] = True
            filed.append((i, metric))
        self._filed = filed if whole else None
        metrics = [metric for _, metric in filed]
        voided = self.relaunches.start_over(metrics[0]) if starts_over and metrics else []
        kept = self.cells.opening if begins_fit else []
        self.cells.see(metrics)
        return [*voided, *kept, *self.relaunches.see(metrics, record.rank, record.may_be_sorted), *metrics]

    def _look_for_doubts(
        self, metric: Metric, record: LogRecord, named: str | None, earlier: _Latest | None
    ) -> None:
        """Takes a value that is being filed, with the last one of the same series and epoch."""
        series = metric.split, metric.metric
        if earlier and metric.split == "train" and record.follows_batches and earlier.metric.covers != SO_FAR:
            earlier = None  # A summary is no rival of the last batch.
        authority = _authority(record, names_split=named is not None)
        is_one_batch = _is_evaluations_batch(record) and not record.running
        if earlier and _hides(metric, earlier, authority, record):
            if is_one_batch:
                self._from_batches.setdefault(series, (metric, record.bar))
            elif self._hidden is None:
                self._hidden = earlier.metric
                is_score = not names.is_loss(metric.metric)
                self._hidden_is_bare = is_score and named is None and record.step_is_inferred
        is_shown = earlier is None or metric.place >= earlier.metric.place
        if is_shown and not is_one_batch and self._from_batches.get(series):
            self._from_batches[series] = None
        if earlier and record.bar and _ends_another_pass(metric, record, earlier):
            self._replaced_passes += 1
            if self._replaced_passes == _MAX_LAST_REDRAWS and self._hidden is None:
                self._hidden = earlier.metric
        if metric.split != "train" or record.bar:
            return
        has_its_own_note = names.is_evaluative(metric.metric)
        if record.is_under_evaluation and not has_its_own_note:
            self.mixed.see_under_evaluation(metric)
        if earlier and _are_unlike_summaries(record, named, earlier):
            self.mixed.see_unmarked_rival(metric, earlier.metric.value, earlier.metric.source)
        if record.running:
            return
        if earlier and earlier.authority == authority and earlier.record.label != record.label:
            self.mixed.see_rival(earlier.metric, earlier.record.label, metric, record.label)
        if metric.epoch is not None:
            self.mixed.see(metric, record)

    def withdraw(self, record: LogRecord) -> list[Rewind]:
        """Voids an evaluation that was filed at its step alone, so that it can be filed with its epoch."""
        place = place_of(None, record.step)
        series = [(split, name) for split, name, _ in record.values if split in ("valid", "test")]
        return [Rewind(self._run, split, name, place, inclusive=True) for split, name in series if split]

    def _may_be_validation(self, name: str, record: LogRecord) -> bool:
        """Whether a value that names no split is in doubt. A score is surely training's only beside a train loss."""
        if (
            names.is_evaluative(name)
            or names.is_in_another_script(name)
            or names.may_abbreviate_validation(name)
        ):
            return True
        if not names.is_objective(name) or names.is_reward(name):
            return False
        if names.is_loss(name):
            return _follows_validation(name, record)
        splits = {split for split, _, _ in record.values}
        if {"train", "valid"} <= splits:
            return True
        if any(split in (None, "train") and names.is_loss(other) for split, other, _ in record.values):
            return False
        is_beside_evaluation = any(
            own is None and names.is_evaluative(other) for own, other, _ in record.values
        )
        return is_beside_evaluation or "valid" in splits or ("train", "loss") in self._latest

    def _comes_late(self, name: str, record: LogRecord, epoch: int | None) -> bool:
        """Whether a new score comes after the first epoch, with no place of its own, as a closing test's does."""
        is_score = names.is_objective(name) and not (names.is_loss(name) or names.is_reward(name))
        return is_score and record.placed_by_context and epoch not in (None, self._first_epoch)

    def _repeats_the_whole_run(self, record: LogRecord) -> bool:
        """Whether it is the closing `train_loss` again, as the Trainer's `log_metrics` prints it."""
        losses = [value for split, name, value in record.values if (split, name) == ("train", "loss")]
        pairs = zip(losses, self._whole_run_losses)
        return any(math.isclose(loss, mean, abs_tol=1e-4) for loss, mean in pairs)

    def file_more(self, record: LogRecord, bulk: Bulk, sources: Sequence[str]) -> list[MetricColumn] | None:
        """Converts lines of the same form as the last record. Returns None if they must be read one by one."""
        epochs = bulk.epochs
        steps = bulk.steps
        values = bulk.values
        lines = list(map(str.strip, bulk.lines))
        if not self._filed or (record.repeats_old_values and any(m.split != "train" for _, m in self._filed)):
            return None
        first = self._filed[0][1]
        count = len(lines)
        whole: list[int | None] = [first.epoch] * count
        fractions = None
        texts = [f"{line}\n{record.remark}" for line in lines] if record.remark else lines
        if epochs is not None and (isinstance(record.epoch, int) or not self._fractional):
            if not all(map(float.is_integer, epochs)) or (
                isinstance(record.epoch, int) and self._fractional and not steps
            ):
                return None
            whole = list(map(int, epochs))
        elif epochs is not None:
            rounded = list(map(epoch_of_last_step, epochs, repeat(first.epoch or 0)))
            whole = [*rounded]
            fractions = None if steps else [epoch - up + 1 for epoch, up in zip(epochs, rounded)]
            texts = [_with_remark(*each, record.remark) for each in zip(lines, epochs, rounded)]
        covers = {metric.covers for _, metric in self._filed if names.is_averaged(metric.metric)}
        if steps is None and fractions is None and covers != {BATCH} and len(set(whole)) < count:
            return None
        own_steps: Sequence[int | None] = steps or [None] * count
        columns = [
            MetricColumn(
                self._run, m.split, m.metric, m.covers, whole, own_steps, fractions, values[i], sources, texts
            )
            for i, m in self._filed
        ]
        for column in columns:
            latest = self._latest[column.split, column.metric]
            if latest.one_per_epoch is None and whole[-1] != first.epoch:
                latest.one_per_epoch = latest.lines + whole.count(first.epoch) == 1
            if whole[-1] != first.epoch:
                latest.lines = 0
            latest.lines += whole.count(whole[-1])
            latest.metric = column.at(-1)
            self.relaunches.see_column(column, record.rank)
        return columns

    @property
    def unmarked_note(self) -> str:
        """A note on the metrics that are shown as train, but may be validation."""
        evaluated = {name for split, name in self._latest if split != "train"}
        doubtful = [name for name, is_late in self._unmarked.items() if is_late or name not in evaluated]
        return unmarked_note(doubtful)

    @property
    def closing_note(self) -> str:
        if self._after_fit is None:
            return ""
        return (
            f"The validation of {place_in_words(self._after_fit)} comes one step after that of the epoch before, so it "
            "probably follows training. It may be of other weights or other data."
        )

    @property
    def bar_note(self) -> str:
        first = next(filter(None, self._from_batches.values()), None)
        if first is None:
            return ""
        metric, is_bar = first
        what = "figure of a progress bar" if is_bar else "of an evaluation's batch lines"
        return (
            f"The {metric.split} {metric.metric} is the last {what}, as at {metric.source}. "
            "It may be that of one batch."
        )

    @property
    def hidden_note(self) -> str:
        hidden = self._hidden
        if hidden is None:
            return ""
        if hidden.covers == REDRAW:
            return (
                f"A progress bar starts again after {hidden.source}, and no new epoch is named. "
                "Its passes are mixed, and the last value of each step is shown."
            )
        doubt = " They name no split, and may be an evaluation's." if self._hidden_is_bare else ""
        return (
            f"Several lines give the {hidden.split} {hidden.metric} of {place_in_words(hidden)}, the first at "
            f"{hidden.source}. In such a case the last one is shown.{doubt}"
        )

    def _repeats_a_lower_rank(self, record: LogRecord) -> bool:
        """Whether to drop a record.

        Of ranks that share a file, the lowest gives the values. Any of them may give a NaN.
        """
        metrics = tuple(value[:2] for value in record.values)
        place = (record.epoch, record.step)
        rank, lines, last_place = self._lowest_ranks.get(metrics, (record.rank, 0, place))
        if record.rank <= rank:
            self._lowest_ranks[metrics] = record.rank, (lines + 1 if record.rank == rank else 1), place
        repeats = record.rank > rank and all(math.isfinite(value) for _, _, value in record.values)
        # What comes only once may be the line's number, and no rank.
        self.was_redundant = repeats and lines > 1
        return self.was_redundant or (repeats and place == last_place)

    def _place(self, record: LogRecord) -> tuple[int | None, float | None, str]:
        """Returns the whole epoch, how far into it a record without a step is, and a remark on that."""
        if record.epoch is None:
            return None, None, record.remark
        starts_training = repr(record.epoch) == "0.0" and _is_trainers_batch(record)
        epoch = epoch_of_last_step(record.epoch, first=1 if starts_training else 0)
        self._fractional |= starts_training or is_mid_epoch(record.epoch)
        fraction = record.epoch - epoch + 1 if self._fractional and record.step is None else None
        return epoch, fraction, _with_remark("", record.epoch, epoch, record.remark).strip()

    def _is_outranked(self, record: LogRecord, authority: int, earlier: _Latest) -> bool:
        """Whether an earlier line of the same epoch gave a better value for this metric."""
        step = earlier.metric.step
        if self.relaunches.is_finished and step == record.step and earlier.metric.fraction in (None, 1.0):
            return True  # An evaluation after training may be of the best checkpoint, and not of the last.
        return authority < earlier.authority and (
            step == record.step or (step is None and earlier.authority >= _SUMMARY_AUTHORITY)
        )


def unmarked_note(metrics: Sequence[str]) -> str:
    verb = "is" if len(metrics) == 1 else "are"
    note = f"The log names no split for {listed(metrics)}, which {verb} shown as train but may be validation."
    return note if metrics else ""


def _follows_the_fit(metric: Metric, last: Metric) -> bool:
    """Whether a validation has the place that Lightning gives to one after `fit`: the next epoch and the next step."""
    if last.epoch is None or last.step is None:
        return False
    has_longer_epochs = last.step > 2 * (last.epoch + 1)
    return has_longer_epochs and (metric.epoch, metric.step) == (last.epoch + 1, last.step + 1)


def _is_trainers_batch(record: LogRecord) -> bool:
    """Whether a record may be a train line of Hugging Face's Trainer, whose epoch 0.0 is a rounded fraction."""
    validates = any(split == "valid" for split, _, _ in record.values)
    return not validates and {name for _, name, _ in record.values} >= _TRAINER_METRICS


def _authority(record: LogRecord, names_split: bool) -> int:
    """Ranks the lines that give one value: an epoch's summary, then a batch line, then a progress bar.

    Within each kind, `train loss` ranks above a bare `loss`.
    """
    if record.bar or _is_evaluations_batch(record):
        return 0
    is_summary = record.step is None and not record.placed_by_context
    authority = _SUMMARY_AUTHORITY if is_summary else 1
    return authority + 1 if names_split else authority


def _follows_validation(name: str, record: LogRecord) -> bool:
    """Whether a bare value comes after one of validation's on a printed line that marks nothing as train."""
    splits = [split for split, _, _ in record.values]
    if not record.label or "train" in splits or "valid" not in splits:
        return False
    return (None, name) in [value[:2] for value in record.values[splits.index("valid") :]]


def _ends_another_pass(metric: Metric, bar: LogRecord, earlier: _Latest) -> bool:
    """Whether a finished bar gives another loss than the finished bar before it, with no epoch to tell them apart."""
    old = earlier.metric
    are_finished = earlier.record.bar and not (bar.repeats_old_values or earlier.record.repeats_old_values)
    is_replaced = metric.epoch is None and metric.place == old.place and metric.value != old.value
    return are_finished and is_replaced and names.is_main_objective(metric.metric)


def _is_evaluations_batch(record: LogRecord) -> bool:
    is_counted = record.bar or record.partial
    return is_counted and all(split in ("valid", "test") for split, _, _ in record.values)


def _are_unlike_summaries(record: LogRecord, named: str | None, earlier: _Latest) -> bool:
    """Whether two lines sum up one epoch's training, and only one of them says that it is training's."""
    if earlier.names_split == (named is not None):
        return False
    if earlier.names_split and not names.is_loss(earlier.metric.metric):  # Such as "Saving with acc 0.9".
        return False
    marked, bare = (earlier.record, record) if earlier.names_split else (record, earlier.record)
    has_own_step = marked.step is not None and not marked.step_is_inferred
    if "batch" in bare.label:
        return False
    is_once = earlier.lines == 1 or earlier.record.step is None or not earlier.record.step_is_inferred
    return is_once and not (has_own_step or marked.bar) and bare.step is None and not bare.placed_by_context


def _hides(metric: Metric, earlier: _Latest, authority: int, record: LogRecord) -> bool:
    """Whether a value replaces a different one that has as good a claim to its place."""
    old = earlier.metric
    if authority != earlier.authority:
        return False
    if (record.bar or record.partial) and metric.split != "train":
        is_same_pass = record.bar or (old.place == metric.place and not record.running)
        differs = old.value != metric.value and names.is_objective(metric.metric)
        return is_same_pass and differs and (record.placed_by_context or not record.bar)
    if record.bar:
        return names.is_loss(metric.metric) and metric.place < old.place
    is_same_kind = (
        record.label == earlier.record.label and record.step is not None and not record.step_is_inferred
    )
    is_average = record.running and not (is_same_kind or earlier.record.running)
    sums_up = is_average or (earlier.record.partial and not record.partial)
    if old.place != metric.place or sums_up:
        return False
    has_a_step = record.step is not None and (record.placed_by_context or not record.step_is_inferred)
    is_replaced = metric.split != "train" or has_a_step  # Batches that have no step are all kept.
    differs = not math.isclose(old.value or 0.0, metric.value or 0.0, rel_tol=0.01, abs_tol=0.005)
    return is_replaced and differs and names.is_objective(metric.metric)


def _is_stale(last: Metric, value: float) -> bool:
    return value == last.value and (last.split != "train" or last.metric.endswith("_epoch"))


def _covers(record: LogRecord, authority: int, earlier: _Latest | None, fractional: bool, once: bool) -> str:
    """Returns whether a train value is a batch's, a bar's or a summary.

    `earlier` is the last value of the same epoch, and `once` says that each epoch has one line.
    """
    if record.running or record.follows_batches:
        return SO_FAR
    if record.bar:
        return REDRAW
    if record.epoch is None or fractional:
        return BATCH
    if earlier and earlier.metric.covers != REDRAW:
        sums_up = record.step is None and (earlier.metric.step is not None or earlier.metric.covers == SO_FAR)
        if sums_up or authority > earlier.authority:
            return SO_FAR
    return SO_FAR if record.step is None and once else BATCH


def _with_remark(line: str, epoch: float, whole: int, remark: str) -> str:
    if is_mid_epoch(epoch) or whole != round(epoch):
        remark = f"{remark} Epoch {epoch:g} lies within epoch {whole}.".lstrip()
    return f"{line}\n{remark}" if remark else line
