"""The logged numbers of every run, as epoch tables and curves."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ..events import Metric
from ..events.files import MetricUpdate
from ..formats.metric_names import higher_is_better, is_learning_rate, is_main_objective, prominence
from .metric_history import MetricHistory

__all__ = ["EpochRow", "MetricStore", "digits", "higher_is_better"]

SPLITS = ("train", "valid", "test")
_Place = tuple[float, float]


@dataclass(frozen=True)
class EpochRow:
    run: str
    epoch: int | None
    step: int | None
    train: Metric | None
    valid: Metric | None
    test: Metric | None
    gap: float | None  # valid - train
    # These two follow the valid values; without any, repeated test values, or else the train values.
    change: float | None
    best: bool


class MetricStore:
    def __init__(self, capacity: int = 2**17) -> None:
        self.order: Sequence[str] = ()  # Of the runs, whichever is read first.
        self._capacity = capacity
        self._runs: dict[str, dict[tuple[str, str], MetricHistory]] = {}
        self._tables: dict[str, dict[tuple[str, bool], list[EpochRow]]] = {}  # Each run's, until it changes.

    def add(self, metric: Metric) -> None:
        if metric.run not in self._runs:
            self._runs = {
                name: self._runs.get(name, {})
                for name in (*self.order, *self._runs, metric.run)
                if name in (*self._runs, metric.run)
            }
        histories = self._runs[metric.run]
        key = metric.split, metric.metric
        if key not in histories:
            histories[key] = MetricHistory(metric, self._capacity)
        histories[key].add(metric)
        self._tables.pop(metric.run, None)

    def apply(self, update: MetricUpdate) -> None:
        """No source sends one yet."""

    def forget(self, run: str, only: tuple[str, str] | None = None) -> None:
        """A whole run, or `only` one split and metric of it."""
        kept = {key: history for key, history in self._runs.get(run, {}).items() if only not in (None, key)}
        if kept:
            self._runs[run] = kept
        else:
            self._runs.pop(run, None)
        self._tables.pop(run, None)

    def runs(self) -> list[str]:
        return list(self._runs)

    def metrics(self, run: str | None = None) -> list[str]:
        """The most objective-like first, and among equals those that were validated."""
        keys = [key for name, histories in self._runs.items() if run in (None, name) for key in histories]
        validated = {metric for split, metric in keys if split == "valid"}
        return sorted(dict.fromkeys(m for _, m in keys), key=lambda m: (prominence(m), m not in validated))

    def rows(self, by_step: bool = False) -> list[Metric]:
        """One for each value: by epoch, or by step for a metric that has no epochs."""
        rows = []
        for run, histories in self._runs.items():
            order = {metric: i for i, metric in enumerate(self.metrics(run))}
            placed = [
                (_place(metric, by_step), _split_order(split), order[name], metric)
                for (split, name), history in histories.items()
                for metric in (history.by_step() if by_step else history.by_epoch())
            ]
            rows += [entry[3] for entry in sorted(placed, key=lambda entry: entry[:3])]
        return rows

    def table(self, metric: str, by_step: bool = False) -> list[EpochRow]:
        rows = []
        for run in self._runs:
            tables = self._tables.setdefault(run, {})
            if (metric, by_step) not in tables:
                tables[metric, by_step] = self._table(run, metric, by_step)
            rows += tables[metric, by_step]
        return rows

    def curve(self, run: str, split: str, metric: str) -> list[tuple[float, float]]:
        history = self._history(run, split, metric)
        return history.curve() if history else []

    def latest(self, run: str, split: str, metric: str) -> Metric | None:
        history = self._history(run, split, metric)
        return history.latest if history else None

    def _history(self, run: str, split: str, metric: str) -> MetricHistory | None:
        """Or that of another name for it, so that `train_loss_epoch` stands beside `val_loss`."""
        histories = self._runs.get(run, {})
        if history := histories.get((split, metric)):
            return history
        others = [f"{metric}_epoch", f"{metric}_step"]
        if metric == "loss":
            others += [name for _, name in histories if is_main_objective(name) and name != "objf"]
        elif metric in ("lr", "learning_rate"):
            others += [name for _, name in histories if is_learning_rate(name)]
        return next((histories[split, name] for name in others if (split, name) in histories), None)

    def _table(self, run: str, metric: str, by_step: bool) -> list[EpochRow]:
        cells: dict[_Place, dict[str, Metric]] = {}
        for split in SPLITS:
            if history := self._history(run, split, metric):
                for value in history.by_step() if by_step else history.by_epoch():
                    cells.setdefault(_place(value, by_step), {})[split] = value
        ordered = [cells[place] for place in sorted(cells)]
        columns = {split: [_value(row.get(split)) for row in ordered] for split in SPLITS}
        # One closing test does not say which epoch was best, but some scripts call validation a test.
        tested = sum(value is not None for value in columns["test"]) > 1
        choices = ("valid", "test", "train") if tested else ("valid", "train", "test")
        judged = next(
            (columns[s] for s in choices if any(v is not None for v in columns[s])), columns["train"]
        )
        best = _best(judged, self._direction(run, metric))
        rows = []
        previous = None
        for i, row in enumerate(ordered):
            train, valid, current = columns["train"][i], columns["valid"][i], judged[i]
            rows.append(
                EpochRow(
                    run,
                    next(iter(row.values())).epoch,
                    max((value.step for value in row.values() if value.step is not None), default=None),
                    row.get("train"),
                    row.get("valid"),
                    row.get("test"),
                    gap=None if train is None or valid is None else valid - train,
                    change=None if current is None or previous is None else current - previous,
                    best=i == best,
                )
            )
            previous = previous if current is None else current
        return rows

    def _direction(self, run: str, metric: str) -> bool | None:
        if metric == "xent":  # A log-probability in Kaldi, and a loss everywhere else.
            return any(name == "objf" for _, name in self._runs[run])
        return higher_is_better(metric)


def digits(values: Iterable[float | None], least: int = 4, most: int = 8) -> int:
    """How many significant digits tell each of these values from the next."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    needed = least
    for a, b in pairwise(finite):
        if f"{a:.{most}g}" != f"{b:.{most}g}":
            while f"{a:.{needed}g}" == f"{b:.{needed}g}":
                needed += 1
    return needed


def _place(metric: Metric, by_step: bool) -> _Place:
    within = math.inf if metric.fraction is None else metric.fraction
    if metric.epoch is not None and not by_step:
        return metric.epoch, 0
    return math.inf if metric.epoch is None else metric.epoch, within if metric.step is None else metric.step


def _split_order(split: str) -> int:
    return SPLITS.index(split) if split in SPLITS else len(SPLITS)


def _value(metric: Metric | None) -> float | None:
    return metric.value if metric else None


def _best(values: list[float | None], higher: bool | None) -> int | None:
    finite = [(-v if higher else v, i) for i, v in enumerate(values) if v is not None and math.isfinite(v)]
    return min(finite)[1] if finite and higher is not None else None
