"""Means of the objective's terms by epoch: those given to `tmon.log`, and the loss that we watch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ...common.wording import counted
from ...events import WATCHED, Metric

_MAX_MEANS = 20_000
_STEPS_PER_ROW = 100  # For the watched loss of a job that has no epochs.


class _Key(NamedTuple):
    """What one mean is taken over."""

    source: str  # WATCHED for the loss passed to backward, and empty for a value that the job has logged.
    split: str
    metric: str
    epoch: int | None
    row: int | None  # Without an epoch: the step of a logged value, or the index of the watched loss's row.


class Term(NamedTuple):
    """The metric, split and epoch that a logged value belongs to."""

    split: str
    metric: str
    epoch: int | None
    whole: bool = False  # The value is the epoch's, and not one more to average.


@dataclass(slots=True)
class _Mean:
    """The running mean of one term, and the last step that added to it."""

    total: float = 0.0
    count: int = 0
    step: int | None = None


class Objectives:
    """Keeps the means. The job's threads add to them and the probe's takes them, with only atomic operations."""

    def __init__(self) -> None:
        self._means: dict[_Key, _Mean] = {}
        self._changed: dict[_Key, None] = {}

    def add(self, term: Term, step: int | None, value: float) -> None:
        if term.epoch is None and step is None:
            return
        key = _Key("", term.split, term.metric, term.epoch, step if term.epoch is None else None)
        if term.whole:
            self._means.pop(key, None)
        self._add(key, step, value)

    def add_watched_loss(self, epoch: int | None, step: int, value: float) -> None:
        row = step // _STEPS_PER_ROW if epoch is None else None
        self._add(_Key(WATCHED, "train", "loss", epoch, row), step, value)

    def _add(self, key: _Key, step: int | None, value: float) -> None:
        mean = self._means.get(key)
        if mean is None:
            if len(self._means) >= _MAX_MEANS:
                oldest = next(iter(self._means))
                self._means.pop(oldest, None)
                self._changed.pop(oldest, None)
            mean = self._means[key] = _Mean()
        mean.total += value
        mean.count += 1
        mean.step = step
        self._changed[key] = None

    def resend(self) -> None:
        self._changed.update(dict.fromkeys(list(self._means)))

    def forget_watched(self) -> None:
        for key in list(self._means):
            if key.source == WATCHED:
                self._means.pop(key, None)

    def forget_epochs(self) -> None:
        for key in list(self._means):
            if key.epoch is not None:
                self._means.pop(key, None)

    def take_changed(self) -> list[Metric]:
        metrics = []
        for key in list(self._changed):
            self._changed.pop(key, None)
            mean = self._means.get(key)
            if mean is None or not mean.count:
                continue
            source, split, name, epoch, row = key
            step = mean.step
            if source == WATCHED:
                how = f"The mean of the loss passed to backward, on the {counted(mean.count, 'step')} watched"
                if row is not None:
                    step = row * _STEPS_PER_ROW
                    how += f" from step {step:,} to {mean.step:,}"
            else:
                how = f"The mean of {counted(mean.count, 'value')} that the job logged"
            value = mean.total / mean.count
            running = epoch is not None
            metrics.append(Metric("", epoch, step, split, name, value, source, f"{how}.", running=running))
        return metrics
