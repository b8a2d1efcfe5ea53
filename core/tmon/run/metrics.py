"""The logged numbers of every run."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from ..common import metric_names as names
from ..common.metric_names import higher_is_better
from ..events import WATCHED, Metric
from ..events.files import SO_FAR, JudgedBy, MetricColumn, MetricUpdate, Purge, Rewind, Rival
from .implausible_losses import scatters_about_zero, without_placeholders
from .metric_history import ENDING_PARTS, MetricHistory, Track, ended_at
from .metric_sheet import SPLITS, Sheet, best_of, judged_split
from .series import NoisySeries

_Key = tuple[str, str]  # Split and metric.


class _RunMetrics:
    """One run's histories. A job and its files may give the same metric, so each origin has its own."""

    def __init__(self) -> None:
        self.watched: dict[_Key, MetricHistory] = {}  # The loss as the probe saw it.
        self.reported: dict[_Key, MetricHistory] = {}  # What the job's trainer or `tmon.log` told the probe.
        self.logged: dict[_Key, MetricHistory] = {}  # From files.
        self.step_losses = NoisySeries()  # Of each step that the probe saw.
        self.judged_by: JudgedBy | None = None
        self.is_rival = False  # It is one of the runs in a folder, which are ranked against each other.
        self.sheets: dict[tuple[str, bool], Sheet] = {}
        self.bests: dict[str, Metric | None] = {}

    def changed(self) -> None:
        self.sheets.clear()
        self.bests.clear()
        vars(self).pop("shown", None)
        vars(self).pop("priorities", None)

    @cached_property
    def shown(self) -> dict[_Key, MetricHistory]:
        """The history to show for each metric, which is its longest.

        The loss that the probe saw is shown only if the job logs none.
        """
        shown: dict[_Key, MetricHistory] = {}
        for key, history in (*self.reported.items(), *self.logged.items()):
            if len(history) > len(shown.get(key, ())) and not _only_prints(history, shown.get(key)):
                shown[key] = history
        logs_loss = any(split == "train" and names.is_main_objective(metric) for split, metric in shown)
        return shown if logs_loss else {**self.watched, **shown}

    def history(self, split: str, metric: str) -> MetricHistory | None:
        """Returns a metric's history, or that of another name for it, so that `loss_epoch` stands for `loss`."""
        others = [metric, f"{metric}_epoch", f"{metric}_step", *names.synonyms(metric)]
        if names.is_main_objective(metric) and metric != "objf" and (metric == "loss" or split == "train"):
            others += [name for _, name in self.shown if names.is_main_objective(name) and name != "objf"]
        elif metric in ("lr", "learning_rate"):
            others += [name for _, name in self.shown if names.is_learning_rate(name)]
        return next((self.shown[split, name] for name in others if (split, name) in self.shown), None)

    def ending(self, metric: str) -> Metric | None:
        """Returns where the train value ended, in a run of one epoch."""
        history = self.history("train", metric)
        if history is None or history not in self.watched.values():
            return history.ending() if history else None
        track = history.by_epoch()
        if len(track.values) > 1 or not history.all_have_epochs or len(self.step_losses) < 2:
            return None
        mean = self.step_losses.means(ENDING_PARTS)[-1]
        return ended_at(track.metric(0), math.nan if mean is None else mean)

    @cached_property
    def priorities(self) -> dict[str, tuple[bool, int]]:
        """The sort key of each metric. The lowest is that of the metric which best tells which checkpoint to keep."""
        return {metric: self._priority(metric) for _, metric in self.shown}

    def _priority(self, metric: str) -> tuple[bool, int]:
        if self.judged_by is not None and metric == self.judged_by.metric:
            return False, -1
        validated = ("valid", metric) in self.shown or len(self.shown.get(("test", metric), ())) > 1
        if self.is_policy_loss(metric):
            return names.UNDIRECTED
        lacks_validation, rank = names.prominence(metric, validated)
        return lacks_validation, (rank + 1 if self._is_also_by_epoch(metric) else rank)

    def _is_also_by_epoch(self, metric: str) -> bool:
        """Whether it samples single batches, as Lightning's `loss_step` does, and several epochs' means are logged."""
        if not metric.endswith("_step") or not names.is_objective(metric):
            return False
        means = f"{metric.removesuffix('_step')}_epoch"
        return any(len(self.shown.get((split, means), ())) > 1 for split in SPLITS)

    def is_logged_loss(self, metric: str) -> bool:
        is_logged = any((split, metric) in self.logged for split in SPLITS)
        return is_logged and names.is_loss(metric) and higher_is_better(metric) is False

    def is_policy_loss(self, metric: str) -> bool:
        """Whether a logged train loss with no validation behaves as that of reinforcement learning does."""
        history = self.logged.get(("train", metric))
        if history is None or ("valid", metric) in self.shown or not self.is_logged_loss(metric):
            return False
        return scatters_about_zero(history.by_step().values)


def _only_prints(logged: MetricHistory, reported: MetricHistory | None) -> bool:
    """Whether a log only repeats, without step numbers, what the job's trainer has told the probe."""
    if not reported:
        return False
    printed = logged.by_step()
    own = reported.by_step()
    first = printed.values[0], own.values[0]
    if printed.steps[0] is not None or own.steps[0] is None or first[0] is None or first[1] is None:
        return False
    return math.isclose(first[0], first[1], rel_tol=1e-3) and printed.epochs[-1] <= own.epochs[-1] + 1


class MetricStore:
    """Takes metrics as they come, and gives them back by epoch or by step."""

    def __init__(self, capacity: int = 2**17) -> None:
        self.capacity = capacity
        self._order: Sequence[str] = ()
        self._runs: dict[str, _RunMetrics] = {}
        self._listed: list[str] | None = None  # What `runs` returns, until something changes.

    def list_in_order(self, runs: Iterable[str]) -> None:
        """Fixes the order of these runs, whichever of them is read first."""
        self._order = list(dict.fromkeys([*self._order, *runs]))
        self._listed = None

    def add(self, metric: Metric) -> None:
        run = self._changing(metric.run)
        if metric.from_file:
            origin = run.logged
        elif metric.source == WATCHED:
            origin = run.watched
        else:
            origin = run.reported
        self._history(origin, metric).add(metric)

    def add_watched_losses(self, run: str, losses: Mapping[int, float]) -> None:
        """Adds the losses of steps that have no epoch, as the probe saw them."""
        steps = sorted(losses)
        blanks = [""] * len(steps)
        values = [losses[step] for step in steps]
        column = MetricColumn(
            run, "train", "loss", SO_FAR, [None] * len(steps), steps, None, values, blanks, blanks
        )
        self._history(self._changing(run).watched, column).extend(column)

    def apply(self, update: MetricUpdate) -> None:
        run = self._changing(update.run)
        match update:
            case MetricColumn():
                self._history(run.logged, update).extend(update)
            case Rewind() if history := run.logged.get((update.split, update.metric)):
                history.rewind(update.place, update.inclusive)
            case Purge():
                for history in run.logged.values():
                    history.purge(update.step)
            case JudgedBy():
                run.judged_by = update
            case Rival():
                run.is_rival = True

    def watch_losses(self, run: str, losses: NoisySeries) -> None:
        """Takes the curve of a job's steps, which says where its loss ended."""
        self._changing(run).step_losses = losses

    def forget(self, run: str) -> None:
        """Drops all that came from a run's files."""
        own = self._changing(run)
        own.logged = {}
        own.judged_by = None
        own.is_rival = False

    def forget_probed(self, run: str, only_by_epoch: bool = False) -> None:
        """Drops what a run's probes have given."""
        own = self._changing(run)
        for origin in (own.watched, own.reported):
            for key, history in list(origin.items()):
                if not only_by_epoch or max(history.by_step().epochs) > -math.inf:
                    del origin[key]

    def runs(self) -> list[str]:
        """The runs, in the order in which they were given. Those of a folder come last, the best first."""
        if self._listed is None:
            given = self._given()
            rivals = [run for run in given if self._runs[run].is_rival]
            self._listed = [run for run in given if not self._runs[run].is_rival]
            self._listed += self._ranked(rivals, None)
        return list(self._listed)

    @property
    def run_count(self) -> int:
        """The number of runs. This is quicker than `runs`, which may have to rank them."""
        return len(self._given() if self._listed is None else self._listed)

    def ranking(self, metric: str | None = None) -> dict[str, Metric | None]:
        """Every run with its best value, the best first. By default, of the metric that most are judged by."""
        return self._ranked(self._given(), metric)

    def best(self, run: str, metric: str) -> Metric | None:
        """The best of every validation, also within epochs.

        In a run without any, the best of the epochs' train values, or where its only epoch ended.
        """
        own = self._runs[run]
        if metric not in own.bests:
            own.bests[metric] = self._find_best(run, metric)
        return own.bests[metric]

    def _find_best(self, run: str, metric: str) -> Metric | None:
        own = self._runs[run]
        tracks = {}
        for split in SPLITS:
            if history := own.history(split, metric):
                by_step = split != "train" and history.all_have_epochs
                tracks[split] = history.by_step() if by_step else history.by_epoch()
        columns = {split: track.values for split, track in tracks.items()}
        if own.is_logged_loss(metric):
            columns = {split: without_placeholders(values) for split, values in columns.items()}
        judged = judged_split(columns)
        at = best_of(columns.get(judged, ()), self.direction(run, metric))
        if at is None:
            return None
        ending = own.ending(metric) if judged == "train" else None
        if ending is not None and math.isfinite(ending.value or 0.0):
            return ending
        return tracks[judged].metric(at)

    def metrics(self, run: str | None = None) -> list[str]:
        """Returns the names of the metrics. The one that says best which checkpoint to keep comes first."""
        priorities: dict[str, tuple[bool, int]] = {}
        for name in self._given() if run is None else self._runs.keys() & {run}:
            for metric, priority in self._runs[name].priorities.items():
                priorities[metric] = min(priority, priorities.get(metric, priority))
        return sorted(priorities, key=priorities.__getitem__)

    def knows_objective(self, run: str) -> bool:
        """Whether the run has a metric that is known to say which of its checkpoints is best."""
        return any(
            self.direction(run, metric) is not None or self.is_policy_loss(run, metric)
            for metric in self.metrics(run)[:1]
        )

    def rival_losses(self, run: str, metric: str) -> list[str]:
        """The other losses that have as good a claim as this one, in a run that names no total loss."""
        own = self._runs[run]
        if not names.is_loss(metric) or names.is_main_objective(metric):
            return []
        others = (name for name in self.metrics(run) if name != metric and names.is_loss(name))
        return [name for name in others if own.priorities[name] == own.priorities.get(metric)]

    def is_policy_loss(self, run: str, metric: str) -> bool:
        """Whether a loss has no direction because its values scatter about 0."""
        return self._runs[run].is_policy_loss(metric) and self.direction(run, metric) is None

    def histories(self, run: str) -> dict[_Key, MetricHistory]:
        """A run's histories, by split and metric."""
        return self._runs[run].shown if run in self._runs else {}

    def logged(self, run: str) -> dict[_Key, MetricHistory]:
        """The histories that came from a run's files, whatever its job's probe has given."""
        return self._runs[run].logged if run in self._runs else {}

    def rows(self, by_step: bool = False, metric: str | None = None) -> list[Metric]:
        """One for each value: by epoch, or by step for a metric that has no epochs."""
        rows = []
        for run in self.runs():
            order = {name: i for i, name in enumerate(self.metrics(run))}
            placed = []
            for (split, name), history in self.histories(run).items():
                if metric not in (None, name):
                    continue
                track = history.by_step() if by_step else history.by_epoch()
                rank = SPLITS.index(split) if split in SPLITS else len(SPLITS), order[name]
                placed += [
                    ((math.inf if epoch == -math.inf else epoch, within, rank), track.metric(i))
                    for i, (epoch, within) in enumerate(zip(track.epochs, track.withins))
                ]
            rows += [row for _, row in sorted(placed, key=lambda entry: entry[0])]
        return rows

    def sheet(self, run: str, metric: str, by_step: bool = False) -> Sheet:
        own = self._runs[run]
        if (metric, by_step) not in own.sheets:
            tracks = {
                split: history.by_step() if by_step else history.by_epoch()
                for split in SPLITS
                if (history := own.history(split, metric))
            }
            ending = None if by_step else own.ending(metric)
            own.sheets[metric, by_step] = Sheet(
                run, tracks, self.direction(run, metric), ending, own.is_logged_loss(metric)
            )
        return own.sheets[metric, by_step]

    def latest(self, run: str, split: str, metric: str) -> Metric | None:
        history = self._runs[run].history(split, metric) if run in self._runs else None
        return history.by_step().metric(-1) if history else None

    def tracks(self, run: str, split: str, metric: str) -> list[Track]:
        """Every value of one split: as it is shown, and then as the job told the probe, if that is another."""
        own = self._runs[run]
        histories = dict.fromkeys([own.history(split, metric), own.reported.get((split, metric))])
        return [history.by_step() for history in histories if history]

    def direction(self, run: str, metric: str) -> bool | None:
        """Whether higher is better."""
        own = self._runs[run]
        if own.judged_by is not None and metric == own.judged_by.metric:
            return own.judged_by.higher_is_better
        if metric == "xent":  # A log-probability in Kaldi, and a loss everywhere else.
            return any(name == "objf" for _, name in own.shown)
        return None if own.is_policy_loss(metric) else higher_is_better(metric)

    def _given(self) -> list[str]:
        """Returns the runs that have any metric, in the order in which the user gave them."""
        return [run for run in dict.fromkeys((*self._order, *self._runs)) if self.histories(run)]

    def _ranked(self, runs: list[str], metric: str | None) -> dict[str, Metric | None]:
        """Returns the runs with their best values, the best first. Each split and metric is ranked by itself."""
        defaults = {run: self.metrics(run)[0] for run in runs}
        counts = Counter(sorted(defaults.values(), key=self.metrics().index) if runs else ())
        shared = metric or max(counts, key=counts.__getitem__, default="")
        bests = {run: self.best(run, shared) for run in runs}
        # A run that lacks the commonest metric is ranked by its own, after the runs that have it.
        others = {run: self.best(run, defaults[run]) for run in runs if bests[run] is None and not metric}
        bests |= others

        def standing(run: str) -> tuple[object, ...]:
            best = bests[run]
            if best is None or best.value is None:
                return (True,)
            own_metric = defaults[run] if run in others else ""
            split = ("valid", "test", "train").index(best.split)
            value = -best.value if self.direction(run, best.metric) else best.value
            return False, own_metric, split, value

        return {run: bests[run] for run in sorted(runs, key=standing)}

    def _changing(self, name: str) -> _RunMetrics:
        """Returns a run's metrics for the caller to change, and drops all that was cached about them."""
        run = self._runs.get(name) or self._runs.setdefault(name, _RunMetrics())
        run.changed()
        self._listed = None
        return run

    def _history(self, origin: dict[_Key, MetricHistory], of: Metric | MetricColumn) -> MetricHistory:
        key = of.split, of.metric
        if key not in origin:
            origin[key] = MetricHistory(of.run, *key, self.capacity)
        return origin[key]
