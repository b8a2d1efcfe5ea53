"""Hands the watchpoints their values: from each rank, from a launch as a whole, and from files."""

from __future__ import annotations

from ...events import (
    WATCHED,
    DiagnosticsRead,
    Event,
    Metric,
    MetricColumn,
    PooledNorms,
    Sample,
    TensorsRead,
    Unread,
    WatchedValue,
)
from ...events.measurements import measurements_of
from ...feed.watch_syntax import STEP_FIELDS, Condition, Watch, spelling
from ..base import Scope, StepRow
from .base import WatchRule
from .matches import rule_name
from .stored_tensors import measured, stored_tensors, unread

_SPLIT_WORDS = {"train": ("train",), "valid": ("valid", "val", "eval", "validation"), "test": ("test",)}


class RankWatches(WatchRule):
    """A condition of the user's, given with --watch or in a rules file, holds."""

    name = "watchpoint"
    needs = (Sample,)
    uses = (Unread, WatchedValue)

    def __init__(self) -> None:
        super().__init__()
        self._unread: dict[str, Unread] = {}
        self._judged_unread: object = None

    def on_step(self, step: StepRow) -> None:
        self.matches.has_figures = True
        if self.config.watchpoints:
            self.judge_step(step)

    def on_amended_step(self, step: StepRow) -> None:
        self.on_step(step)

    def on_fact(self, fact: Sample | Unread | WatchedValue) -> None:
        if isinstance(fact, WatchedValue):
            self._take_hit(fact)
            return
        self.matches.has_tensors = True
        if isinstance(fact, Unread):
            self._unread[fact.reason] = fact
            self._judged_unread = None
        elif fact.training:
            self.matches.sampled_all |= fact.completes
            for tensor in measurements_of(fact, self.watches.on) if self.watches.on_tensors else ():
                self.judge_tensor(tensor.name, fact.step, measured(tensor))

    def _take_hit(self, hit: WatchedValue) -> None:
        """Reports what a probe saw, unless the sample or the step that showed it has already been judged here."""
        watch = Watch(hit.watchpoint)
        condition = watch.conditions[hit.condition]
        if hit.tensor is None:
            self.matches.on_run.add((hit.watchpoint, condition))
        else:
            self.matches.on_tensors.add(hit.watchpoint)
        known = self.known(watch, hit.tensor)
        fields = {"first": hit.first_step}
        if known is not None:
            worst = hit.value if known.worst is None or known.limit != condition.threshold else known.worst
            if (known.step or 0) > hit.first_step:
                self.withdraw(hit.tensor, hit.watchpoint.text, rule_name(hit.watchpoint))
            elif condition.worse(worst, hit.value) == worst:
                return
            fields["last_step"] = max(hit.step, known.last_step or 0)
        self.report_hit(watch, hit.tensor, condition, hit.value, hit.step, **fields)

    def review(self) -> None:
        if self._judged_unread is not self.watches:
            self._judged_unread = self.watches
            for fact in self._unread.values():
                for name in fact.names:
                    self.judge_tensor(name, self.context.step or 0, unread(fact.reason))
        super().review()


class _MetricWatches(WatchRule):
    """Judges logged metrics. A watchpoint that is added later is applied to those that have come already."""

    uses = (Event,)

    def __init__(self) -> None:
        super().__init__()
        self._applied = self.config.watchpoints
        self._conditions: dict[tuple[str, str], list[tuple[Watch, Condition]]] = {}

    def on_fact(self, fact: Event) -> None:
        if not isinstance(fact, Metric | MetricColumn):
            return
        self.matches.has_figures = True
        if isinstance(fact, Metric):
            self._judge_metric(fact)
        elif self._conditions_on(fact.split, fact.metric):
            for at in range(len(fact.values)):
                self._judge_metric(fact.at(at))

    def _conditions_on(self, split: str, metric: str) -> list[tuple[Watch, Condition]]:
        found = self._conditions.get((split, metric))
        if found is None:
            self.matches.metrics.add(f"{split}_{metric}")
            names = _names_of(split, metric)
            found = [(watch, each) for watch, each in self.watches.on_run if spelling(each.quantity) in names]
            self._conditions[split, metric] = found
        return found

    def _judge_metric(self, metric: Metric) -> None:
        if (
            metric.value is not None and metric.source != WATCHED
        ):  # The probe's own loss is judged by its steps.
            for watch, condition in self._conditions_on(metric.split, metric.metric):
                self.judge_figure(watch, condition, metric.value, metric.step, metric)

    def review(self) -> None:
        if self._applied != self.config.watchpoints:
            self._applied = self.config.watchpoints
            self._conditions = {}
            for metric in self.run.metrics.rows(by_step=True) if self.watches.on_run else ():
                if metric.run == self.context.name and self._is_own(metric):
                    self._judge_metric(metric)
        super().review()

    def _is_own(self, metric: Metric) -> bool:
        """Returns whether this instance judges the metric. A job's launch and its logs each have one."""
        is_of_a_job = any(store.launch.run == metric.run and store.ranks for store in self.run.launches)
        return self.context.of_files == (metric.from_file or not is_of_a_job)


class LaunchWatches(_MetricWatches):
    """A condition of the user's, given with --watch or in a rules file, holds."""

    name = "watchpoint"
    scope = Scope.LAUNCH

    def on_fact(self, fact: Event) -> None:
        if isinstance(fact, PooledNorms):
            for step in fact.steps:
                self.judge_step(step, only="grad_norm")
        else:
            super().on_fact(fact)


class FileWatches(_MetricWatches):
    """A condition of the user's, given with --watch or in a rules file, holds."""

    name = "watchpoint"
    scope = Scope.FILES

    def __init__(self) -> None:
        super().__init__()
        self._has_tensors = False
        self._judged_tensors: object = None

    def on_fact(self, fact: Event) -> None:
        if isinstance(fact, DiagnosticsRead | TensorsRead):
            self._has_tensors = True
            self.matches.has_tensors = True
            self._judged_tensors = None
        else:
            super().on_fact(fact)

    def review(self) -> None:
        is_new = self._has_tensors and self._judged_tensors is not self.watches
        if is_new and self.watches.on_tensors and self.run.loading is None:
            self._judged_tensors = self.watches
            for name, measure in stored_tensors(self.run, self.context.name, self.watches):
                self.judge_tensor(name, None, measure)
        super().review()


def _names_of(split: str, metric: str) -> set[str]:
    """Returns the names that a metric goes by: with its split before or after it, or bare.

    A bare field of a step, such as `loss`, is of training.
    """
    name = spelling(metric)
    words = _SPLIT_WORDS.get(split, (split,))
    bare = {name} if split == "train" or name not in STEP_FIELDS else set()
    return bare | {f"{word}_{name}" for word in words} | {f"{name}_{word}" for word in words}
