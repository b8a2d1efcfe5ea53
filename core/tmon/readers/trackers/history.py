"""Turns the rows of a tracker's history into metrics."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from ...common import metric_names as names
from ...events import Ended, Ending, Event
from ...events.file_facts import LogEnded, LoggedEnding, LoggedPlace, Reporter
from ...events.files import JudgedBy
from ..base.relaunches import Series
from ..logs.metric_builder import MetricBuilder
from ..logs.records import LogRecord, is_position
from ..logs.trainers import Trainer

_SHOWN = 2000


class TrackedHistory:
    """Files each row as a log's line is filed, under the same names and the same trainer profiles.

    A row is one call such as `wandb.log`. Its step is the trainer's own if it logs one, and otherwise the
    tracker's.
    """

    def __init__(self, run: str) -> None:
        self.trainer = Trainer()
        self.has_values = False
        self._run = run
        self._builder = MetricBuilder(run)
        self._epoch: float | None = None
        self._own_step: int | None = None
        self._epoch_is_over = False  # The latest epoch was logged with a validation.
        # By the keys of a row: whether such rows take the epoch, and the step, of the row before.
        self._inherits: dict[frozenset[str], tuple[bool, bool]] = {}
        self._evaluated: set[tuple[object, ...]] = set()  # By Hugging Face, since the last train row.
        self._closing_evaluation = ""
        self._latest: LogRecord | None = None

    @property
    def series(self) -> Collection[Series]:
        """The splits and names of all the values that it has given."""
        return self._builder.relaunches.series

    def notes(self) -> dict[str, str]:
        return self._builder.notes() | {"evaluated again": self._closing_evaluation}

    def file(self, row: Mapping[str, float], step: int, source: str) -> list[Event]:
        keys = frozenset(row)  # W&B writes them in no fixed order.
        if keys not in self._inherits:
            for key in row:
                self.trainer.recognise(key)
        # Hugging Face's closing `train_loss` gets the prefix of every other train value.
        fields = [(key.replace("train/train_", "train_"), value) for key, value in row.items()]
        record = self.trainer.convert(fields)
        validates = any(split in ("valid", "test") for split, _, _ in record.values)
        if validates and self._is_of_another_trainer(record):
            return []
        self._place(record, keys, step, validates)
        if record.step is None or self._evaluates_again(record, validates):
            return []
        text = "  ".join([f"{key}={value:.10g}" for key, value in row.items()])
        events = self._builder.file(record, source, text[:_SHOWN])
        if events:
            self.has_values = True
            self._latest = record
        return events

    def ended(self, endings: Sequence[LoggedEnding]) -> LogEnded:
        latest = self._latest
        place = LoggedPlace(latest.place_in_words, latest.step) if latest else None
        return LogEnded(self._run, endings, place)

    def new_judge(self) -> Iterator[JudgedBy]:
        yield from self.trainer.new_judge(self._run, self.series)

    def _place(self, record: LogRecord, keys: frozenset[str], step: int, validates: bool) -> None:
        """Gives a row the epoch and the step that it lacks.

        Many scripts log the epoch only when it ends, so the rows that follow are not of that epoch. A kind of
        row therefore takes the last epoch only if its first one came while an epoch was under way.
        """
        is_new = keys not in self._inherits
        if is_new:
            under_way = self._epoch is not None and (validates or not self._epoch_is_over)
            self._inherits[keys] = under_way, self._own_step is not None
        takes_epoch, takes_step = self._inherits[keys]
        if record.epoch is not None:
            self._epoch = record.epoch
            self._epoch_is_over = validates
        elif takes_epoch:
            record.epoch = self._epoch
            record.remark = "The epoch is that of an earlier row."
        if record.step == 0 and self._own_step == 0 and validates and not is_new and is_position(step):
            record.step = step  # A new Trainer for each round, as in federated learning, never counts past 0.
        elif record.step is not None:
            self._own_step = record.step
        elif takes_step:
            record.step = self._own_step
        elif is_position(step):
            record.step = step
            record.step_is_inferred = True

    def _is_of_another_trainer(self, record: LogRecord) -> bool:
        """Whether an evaluation is at step 0 of no epoch after training has begun, as that of a new Trainer is."""
        if record.step != 0 or record.epoch is not None or not self._own_step or self._epoch is None:
            return False
        self._closing_evaluation = (
            f"An evaluation at step 0 follows step {self._own_step:,}, and is left out. "
            "It may be of other data or other weights."
        )
        return True

    def _evaluates_again(self, record: LogRecord, validates: bool) -> bool:
        """Whether Hugging Face evaluates a step for the second time, as it does on a test set after training."""
        if not validates:
            if any(names.is_objective(name) for _, name, _ in record.values) and not _closes(record):
                self._evaluated.clear()
            return False
        timed = [(record.step, split, name) for split, name, _ in record.values if name.endswith("runtime")]
        if timed and self._evaluated.issuperset(timed):
            self._closing_evaluation = (
                f"Step {record.step:,} was evaluated again, perhaps on other data or with the best weights. "
                "Only its first evaluation is shown."
            )
            return True
        self._evaluated.update(timed)
        return False


def failure(words: str, source: str, code: int | None = None) -> LoggedEnding:
    """Returns the ending for a run that its tracker has marked as failed."""
    return LoggedEnding(Reporter.TRACKER, Ended(0, 0.0, Ending.EXITED, code=code), None, source, words)


def _closes(record: LogRecord) -> bool:
    return any(value[:2] == ("train", "runtime") for value in record.values)
