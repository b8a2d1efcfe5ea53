"""A record is the named numbers of one line, row or JSON object. This files them under epochs and steps."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..events import Event, Fact, Metric
from . import metric_names as names
from .numerals import parse_number

_SPLIT_FIELDS = ("split", "phase", "mode", "stage", "set", "subset", "type", "event", "dataset", "prefix")
_NAME_FIELDS = ("metric", "name", "key", "tag")
_LARGEST_POSITION = 2**53


@dataclass(frozen=True)
class MidEpochMetric(Metric):
    """From a log that gives a fractional epoch and no step."""


@dataclass
class Record:
    values: list[tuple[str | None, str, float]] = field(default_factory=list)  # Split, metric, value.
    epoch: float | None = None
    step: int | None = None
    placed_by_context: bool = False
    bar: bool = False  # A progress bar's redraw.
    repeats_old_values: bool = False  # Lightning shows the last validation on every line until the next.
    incomplete: bool = False  # One of its cells could not be read.
    remark: str = ""

    @property
    def placed(self) -> bool:
        return self.epoch is not None or self.step is not None

    @property
    def has_objective(self) -> bool:
        return any(names.is_objective(metric) for _, metric, _ in self.values)


def is_position(number: float) -> bool:
    return 0 <= number < _LARGEST_POSITION


def from_fields(fields: Iterable[tuple[str, object]], split: str | None = None) -> Record:
    """From the columns of a row or the members of an object. Numbers may be in quotes."""
    record = Record()
    steps: dict[int, int] = {}
    numbers = []
    long_name = None
    for key, value in fields:
        own_split, name = names.without_split(key)
        if isinstance(value, str):
            word = value.strip().lower()
            if name in _SPLIT_FIELDS:
                split = names.SPLITS.get(word) or names.without_split(word)[0] or split
            elif name in _NAME_FIELDS:
                long_name = word
            # An epoch or step may come as "3/10".
            value = parse_number(word.partition("/")[0] if names.is_epoch(name) or "step" in name else word)
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or (isinstance(value, int) and abs(value) > 1e300)
        ):
            continue
        if names.is_epoch(name):
            record.epoch = value if is_position(value) else record.epoch
        elif (kind := names.step_kind(name)) is not None:
            if is_position(value) and value == int(value):
                steps.setdefault(kind, int(value))
        else:
            numbers.append((own_split, name, float(value)))
    record.step = steps[min(steps)] if steps else None
    for own_split, name, number in numbers:
        if name == "value" and long_name:
            own_split, name = names.without_split(long_name)
        record.values.append((own_split or split, name, number))
    return record


class Filer:
    """Turns the records of one file into metrics. Of two lines that give one value, it picks the better."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._last: dict[tuple[str, str], tuple[int | None, int | None, int, float]] = {}

    def file(self, record: Record, source: str, line: str) -> list[Event]:
        metrics = {metric for _, metric, _ in record.values}
        if any(entry[:2] == ("train", "runtime") for entry in record.values):
            # Hugging Face closes with a `train_loss` that is no epoch's.
            means = [value for split, metric, value in record.values if (split, metric) == ("train", "loss")]
            return [Fact(self._run, "mean train loss of the whole run", f"{mean:g}") for mean in means]
        epoch = None if record.epoch is None else math.ceil(record.epoch - 1e-9)
        remark = record.remark
        if record.epoch is not None and epoch is not None:
            if repr(record.epoch) == "0.0" and {"loss", "learning_rate"} <= metrics:
                epoch = 1  # Hugging Face rounds its first steps' epoch down to 0.0.
            if abs(record.epoch - epoch) > 1e-9:
                remark = f"{remark} Epoch {record.epoch:g} lies within epoch {epoch}.".strip()
        text = f"{line}\n{remark}" if remark else line
        events: list[Event] = []
        seen = set()
        for named_split, metric, value in record.values:
            split = "train" if named_split is None or names.is_learning_rate(metric) else named_split
            if (split, metric) in seen or not names.is_worth_listing(metric):
                continue
            seen.add((split, metric))
            if self._is_outranked(record, epoch, split, metric, value, named_split is not None):
                continue
            if (
                record.step is None
                and record.epoch is not None
                and epoch is not None
                and record.epoch < epoch
            ):
                fraction = record.epoch - epoch + 1
                events.append(
                    MidEpochMetric(
                        self._run, epoch, None, split, metric, value, source, text, fraction=fraction
                    )
                )
            else:
                events.append(Metric(self._run, epoch, record.step, split, metric, value, source, text))
        return events

    def _is_outranked(
        self, record: Record, epoch: int | None, split: str, metric: str, value: float, named: bool
    ) -> bool:
        """An epoch's summary beats a batch line, which beats a bar; `train loss` beats a bare `loss`."""
        summary = record.step is None and not record.placed_by_context
        rank = 0 if record.bar else 1 + named + 2 * summary
        if last := self._last.get((split, metric)):
            last_epoch, last_step, last_rank, last_value = last
            if (
                record.repeats_old_values
                and value == last_value
                and (split != "train" or metric.endswith("_epoch"))
            ):
                return True
            same_place = epoch == last_epoch and (
                last_step == record.step or (last_step is None and last_rank > 2)
            )
            if same_place and rank < last_rank:
                return True
        self._last[split, metric] = epoch, record.step, rank, value
        return False
