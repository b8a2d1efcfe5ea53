"""Records: what the readers of text, tables and JSON all turn their lines into."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ...common import metric_names as names
from ...events import Metric
from .numerals import parse_number

_SPLIT_FIELDS = names.word_set("split phase mode stage set subset type _type event dataset prefix")
_LABEL_FIELDS = frozenset((*_SPLIT_FIELDS, "model", "head", "task", "run", "method", "experiment"))
_NAME_FIELDS = ("metric", "name", "key", "tag")
_LARGEST_POSITION = 2**53
_LARGEST_INTEGER = 1e300  # A float cannot hold a much larger one.


Value = tuple[str | None, str, float]  # The split, where the log names it; the metric; the number.
Fields = Iterable[tuple[str, object]]


class UnreadableLineError(Exception):
    """The line looks like data and cannot be read."""


@dataclass
class LogRecord:
    """The named numbers of one line, row or JSON object, and where in training they were logged."""

    values: list[Value] = field(default_factory=list)
    epoch: float | None = None
    step: int | None = None
    placed_by_context: bool = False  # Its epoch is that of an earlier line.
    step_is_inferred: bool = False  # Its step is that of an earlier line, or a count.
    is_unplaced: bool = False  # Its own line names neither an epoch nor a step.
    split_is_inferred: bool = False  # Its split is that of an earlier line.
    bar: bool = False  # A progress bar's redraw.
    partial: bool = False  # It counts the batches of a pass that is under way.
    running: bool = False  # It gives the epoch's average so far, and not one batch.
    repeats_old_values: bool = False  # Lightning shows the last validation on every line until the next.
    incomplete: bool = False  # One of its cells could not be read.
    tentative: bool = False  # It names no known objective, and counts only if more lines like it come.
    may_be_sorted: bool = False  # A table's row: a spreadsheet may have put it out of order.
    is_misplaced: bool = False  # It has an objective, at an epoch or step that no run can reach.
    is_under_evaluation: bool = False  # It names no split, and follows an evaluation's heading or batches.
    repeats_an_evaluation: bool = False  # Its validation loss is exactly an earlier one, but not the last.
    follows_batches: bool = False  # It gives as train, with no counter, a name that batch lines have given.
    rank: int = 0  # Of the process that printed it.
    line: int = 0  # Its number, in a file of text.
    remark: str = ""
    label: tuple[str, ...] = ()  # The words that say what it is about, such as a data set's name.

    def count_as(self, step: int, why: str) -> None:
        self.step = step
        self.step_is_inferred = True
        self.remark = why

    def place_at(self, epoch: float | None, step: int | None) -> None:
        """Gives it the place of an earlier line."""
        self.epoch = epoch
        self.step = step
        self.placed_by_context = True
        self.is_unplaced = True
        self.step_is_inferred = step is not None
        self.remark = f"{self.remark} The place is that of an earlier line.".strip()

    @property
    def placed(self) -> bool:
        return self.epoch is not None or self.step is not None

    @property
    def place_in_words(self) -> str:
        epoch = "" if self.epoch is None else f"epoch {self.epoch:g}"
        step = "" if self.step is None else f"step {self.step:,}"
        return ", ".join(filter(None, (epoch, step)))

    @property
    def has_objective(self) -> bool:
        return any(names.is_objective(metric) for _, metric, _ in self.values)

    @property
    def is_evaluations_batch(self) -> bool:
        is_counted = self.bar or self.partial
        return is_counted and all(split in ("valid", "test") for split, _, _ in self.values)


@dataclass(slots=True)
class Filed:
    """One value of a record, as it has been filed under its split and metric."""

    metric: Metric
    authority: int  # Of two lines that give one value, the one with more is shown.
    lines: int  # Of its epoch, so far.
    one_per_epoch: bool | None  # None until the first epoch is over.
    record: LogRecord
    names_split: bool


Converter = Callable[[Fields, str | None], LogRecord]  # As `from_fields`.


def is_position(number: float) -> bool:
    return 0 <= number < _LARGEST_POSITION


def from_fields(fields: Fields, split: str | None = None) -> LogRecord:
    """Returns a record from the columns of a row or the members of an object. Numbers may be in quotes."""
    record = LogRecord()
    steps: dict[int, int] = {}
    numbers = []
    long_name = None
    bad_epochs: list[float] = []
    bad_steps: list[float] = []
    for key, value in fields:
        own_split, name = names.without_split(key)
        if isinstance(value, str):
            word = value.strip().lower()
            if name in _SPLIT_FIELDS:
                split = names.SPLITS.get(word) or names.without_split(word)[0] or split
            elif name in _NAME_FIELDS:
                long_name = word
            if name in _LABEL_FIELDS and word not in names.SPLITS:
                record.label += (word,)
            # An epoch or step may come as "3/10".
            is_place = names.is_epoch(name) or names.step_kind(name) is not None
            value = parse_number(word.partition("/")[0] if is_place else word)
        if isinstance(value, bool) or not isinstance(value, int | float):
            continue
        if names.is_epoch(name):
            if not is_position(value):
                bad_epochs.append(value)
            elif record.epoch is None or not name.startswith("episode"):
                record.epoch = value
        elif (kind := names.step_kind(name)) is not None:
            if not is_position(value):
                bad_steps.append(value)
            elif value == int(value):
                steps.setdefault(kind, int(value))
        elif isinstance(value, float) or abs(value) <= _LARGEST_INTEGER:
            numbers.append((own_split, name, float(value)))
    record.step = steps[min(steps)] if steps else None
    for own_split, name, number in numbers:
        if name == "value" and long_name:
            own_split, name = names.without_split(long_name)
        record.values.append((own_split or split, name, number))
    if (bad_epochs or bad_steps) and record.has_objective:
        unmet = (bad_epochs if record.epoch is None else []) + (bad_steps if record.step is None else [])
        # Beside a usable epoch or step, -1 and NaN only say that the other is unknown.
        record.is_misplaced = not record.placed or any(value < -1 or value > 0 for value in unmet)
    return record
