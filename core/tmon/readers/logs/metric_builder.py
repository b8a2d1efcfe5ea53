"""Turns the records of one file into metrics, and says of each whether it is a batch or stands for its epoch."""

from __future__ import annotations

import math
from collections.abc import Sequence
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
    place_of,
)
from ..base.relaunches import Relaunches, Series
from .bulk_reader import Bulk
from .cell_fits import CellFits
from .closing_results import ClosingResults
from .doubts import Doubts
from .epoch_numbering import EpochNumbering
from .mixed_series import MixedSeries
from .records import Filed, LogRecord, Value
from .replaced_values import ReplacedValues

_SUMMARY_AUTHORITY = 3
_MAX_VALID_LOSSES = 10_000
_TELLING_DECIMALS = 7  # Two losses do not agree in more by chance.
_PRINTED_DECIMALS = 4  # As the Trainer's `log_metrics` and most scripts round.
_TRAINER_METRICS = {"loss", "learning_rate"}  # On each train line of Hugging Face's Trainer.


class MetricBuilder:
    """Converts a log's records to metrics. Of two lines that give one value, it picks the better."""

    def __init__(self, run: str) -> None:
        self.relaunches = Relaunches()
        self._doubts = Doubts()
        self._mixed = MixedSeries(self._doubts)
        self._replaced = ReplacedValues(self._doubts)
        self._closing = ClosingResults(self._doubts)
        self.cells = CellFits()
        self.numbering = EpochNumbering()
        self.was_redundant = False  # The last record only repeats the metrics of a lower rank.
        # The last record's results that were dropped for those of another line.
        self.outranked: list[float] = []
        self._run = run
        # By the metrics of a line: the lowest rank that prints them, how often it has, and where it last did.
        self._lowest_ranks: dict[object, tuple[int, int, object]] = {}
        self._latest: dict[tuple[str, str], Filed] = {}
        self._fractional = False  # Epochs come as 0.5, 1.0, 1.5.
        self._whole_run_losses: list[float] = []
        self._valid_losses: set[float] = set()
        self._first_epoch: int | None = None
        # Of the last record, by their place in its values.
        self._filed: list[tuple[int, Metric]] | None = None

    def file(self, record: LogRecord, source: str, line: str) -> list[Event]:
        self._filed = None
        self.outranked = []
        if self._repeats_a_lower_rank(record):
            return []
        if any(entry[:2] == ("train", "runtime") for entry in record.values):
            # Hugging Face closes with a `train_loss` that is no epoch's.
            return self._finish(record, source)
        if self.relaunches.is_finished:
            if self._repeats_the_whole_run(record):
                return []
            record.values = list(map(_with_predictions_as_test, record.values))
        if self._evaluates_an_earlier_checkpoint(record, source):
            return []
        epoch, fraction, remark = self._place(record)
        if self._first_epoch is None:
            self._first_epoch = epoch
        text = f"{line}\n{remark}" if remark else line
        trains = any(
            split in (None, "train") and names.is_main_objective(name) for split, name, _ in record.values
        )
        starts_over = (
            trains
            and not record.placed_by_context
            and self.relaunches.is_from_scratch(record.epoch, record.step)
        )
        starts_over |= self.cells.begins_fit(record)
        self.numbering.see(record, source)
        if starts_over:
            self._latest.clear()
        filed = []
        pairs = []
        seen: dict[Series, float] = {}
        repeated = set()
        whole = True
        for i, (named, name, value) in enumerate(record.values):
            split = "train" if named is None or names.is_learning_rate(name) else named
            if (split, name) in seen or not names.is_worth_listing(name):
                self.outranked.append(value)
                if seen.get((split, name), value) != value and value % 1:
                    repeated.add((split, name))
                continue
            seen[split, name] = value
            follows_training = self.relaunches.is_finished and record.placed_by_context
            self.relaunches.is_finished &= split != "train" or follows_training
            authority = _authority(record, names_split=named is not None)
            last = self._latest.get((split, name))
            earlier = last if last and last.metric.epoch == epoch else None
            is_outranked = earlier is not None and self._is_outranked(record, authority, earlier)
            if earlier and is_outranked:
                self._mixed.see_outranked(earlier, record, named is not None, value, source)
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
            lines = earlier.lines + 1 if earlier else 1
            new = Filed(metric, authority, lines, once, record, named is not None)
            self._latest[split, name] = new
            pairs.append((new, last, follows_training))
            filed.append((i, metric))
        self._filed = filed if whole else None
        metrics = [metric for _, metric in filed]
        before = self.relaunches.see(metrics, record.rank, record.may_be_sorted, starts_over)
        if before:
            self._forget(before, metrics[0])
        for new, last, follows_training in pairs:
            self._look_for_doubts(new, None if before else last, follows_training)
            if (new.metric.split, new.metric.metric) in repeated:
                text = f"{source} gives the {new.metric.metric} several times, and only the first is shown."
                self._doubts.add("repeated", new.metric, text)
        is_apart = self.cells.follows_fit and (
            self.relaunches.count > 0 or "valid" in {m.split for m in metrics}
        )
        self._closing.see(metrics, record, is_apart)
        return [*before, *metrics]

    def _finish(self, record: LogRecord, source: str) -> list[Event]:
        """Takes the Trainer's closing summary."""
        means = [value for split, metric, value in record.values if (split, metric) == ("train", "loss")]
        before: list[Event] = []
        # A job that resumes a finished run has a mean of 0.
        if means and means[0] > 0 and not self._repeats_the_whole_run(record):
            summary = Metric(
                self._run, self._place(record)[0], record.step, "train", "loss", means[0], source
            )
            before = self.relaunches.see_summary(summary, record.epoch)
            if before:
                self._forget(before, summary)
        self.relaunches.finish(record.epoch)
        self._whole_run_losses = means or self._whole_run_losses
        return [*before, *(Fact(self._run, WHOLE_RUN_LOSS, f"{mean:g}") for mean in means)]

    def _forget(self, events: list[Event], first: Metric) -> None:
        """Forgets the values that a relaunch voids, and the doubts about them. `first` is the new launch's."""
        self._doubts.settle_all("gone back")
        self._valid_losses.clear()
        self._mixed.see_relaunch(first)
        for rewind in (event for event in events if isinstance(event, Rewind)):
            self._doubts.void(rewind)
            latest = self._latest.get((rewind.split, rewind.metric))
            if latest and latest.metric.source != first.source and rewind.voids(latest.metric):
                del self._latest[rewind.split, rewind.metric]

    def _look_for_doubts(self, new: Filed, last: Filed | None, follows_training: bool) -> None:
        """Takes a value that has been filed, with the last one of its series in this launch."""
        metric = new.metric
        record = new.record
        earlier = last if last and last.metric.epoch == metric.epoch else None
        if earlier and metric.split == "train" and record.follows_batches and earlier.metric.covers != SO_FAR:
            earlier = None  # A summary is no rival of the last batch.
        self._replaced.see(new, last, earlier)
        self._mixed.see(new, earlier)
        if new.names_split or not names.is_averaged(metric.metric):
            return
        if follows_training or self._may_be_validation(metric.metric, record):
            self._doubts.add("unmarked", metric)
        if last is None and self._comes_late(metric.metric, record, metric.epoch):
            self._doubts.add("late", metric)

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

    def _evaluates_an_earlier_checkpoint(self, record: LogRecord, source: str) -> bool:
        """Whether a validation gives an earlier loss again, as after training under `load_best_model_at_end`."""
        loss = next(
            (value for split, name, value in record.values if (split, name) == ("valid", "loss")), None
        )
        if loss is None:
            return False
        last = self._latest.get(("valid", "loss"))
        if last and loss in self._valid_losses and _only_follows(record, last.metric, loss):
            if self.relaunches.is_finished:
                text = f"The evaluation at {source} repeats an earlier one, as of reloaded weights, and is left out."
                self._doubts.add("reloaded", last.metric, text)
                return True
            record.repeats_an_evaluation = loss != round(loss, _TELLING_DECIMALS)
        if len(self._valid_losses) < _MAX_VALID_LOSSES:
            self._valid_losses.update((loss, round(loss, _PRINTED_DECIMALS)))
        return False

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

    def notes(self) -> dict[str, str]:
        """Returns the caveats that go with the values, by topic."""
        # A name that the log marks as validation's too is surely training's where it has no mark, unless it is late.
        evaluated = {name for split, name in self._latest if split != "train"}
        unmarked = [name for name in self._doubts.names("unmarked") if name not in evaluated]
        return {
            "relaunch": self.relaunches.note,
            "unmarked": unmarked_note(list(dict.fromkeys([*unmarked, *self._doubts.names("late")]))),
            "hidden": self._doubts.note("bar again", "hidden", "gone back", "repeated"),
            "closing": self._doubts.note("reloaded", "after fit", "one-off"),
            "bar": self._doubts.note("one batch"),
            "mixed": self._mixed.note,
            "numbering": self.numbering.note,
        }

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

    def _is_outranked(self, record: LogRecord, authority: int, earlier: Filed) -> bool:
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


def _with_predictions_as_test(value: Value) -> Value:
    """Hugging Face's example scripts close with their test set's results, under names such as `predict_loss`."""
    _, name, number = value
    return ("test", name.removeprefix("predict_"), number) if name.startswith("predict_") else value


def _only_follows(record: LogRecord, last: Metric, loss: float) -> bool:
    """Whether an evaluation has no train values, lies no earlier than the last one, and has another loss."""
    trains = any(split in (None, "train") and names.is_objective(name) for split, name, _ in record.values)
    own = record.epoch or 0, record.step or math.inf
    is_earlier = own[0] <= (last.epoch or 0) - 1 or own[1] < (last.step or 0)
    differs = round(last.value or 0.0, _PRINTED_DECIMALS) != round(loss, _PRINTED_DECIMALS)
    return differs and not (trains or is_earlier)


def _is_trainers_batch(record: LogRecord) -> bool:
    """Whether a record may be a train line of Hugging Face's Trainer, whose epoch 0.0 is a rounded fraction."""
    validates = any(split == "valid" for split, _, _ in record.values)
    return not validates and {name for _, name, _ in record.values} >= _TRAINER_METRICS


def _authority(record: LogRecord, names_split: bool) -> int:
    """Ranks the lines that give one value: an epoch's summary, then a batch line, then a progress bar.

    Within each kind, `train loss` ranks above a bare `loss`.
    """
    if record.bar or record.is_evaluations_batch:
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


def _is_stale(last: Metric, value: float) -> bool:
    return value == last.value and (last.split != "train" or last.metric.endswith("_epoch"))


def _covers(record: LogRecord, authority: int, earlier: Filed | None, fractional: bool, once: bool) -> str:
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
