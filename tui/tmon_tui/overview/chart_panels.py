"""The charts that a run has, most wanted first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product

from tmon.common.metric_names import higher_is_better, is_grad_norm, is_learning_rate, is_reward
from tmon.common.wording import number
from tmon.events import Finding, Metric, Steps
from tmon.events.files import WATCHED
from tmon.events.findings import COUNTED_FROM_ATTACH
from tmon.report.tables.findings import MARKS
from tmon.report.tables.spark import NOT_FINITE
from tmon.run.ranks import Rank
from tmon.run.run import Run
from tmon.run.series import NoisySeries

from ..boxes import box
from ..charts import AxisMark, Curve, noisy, plot
from ..epoch_curves import curves_of
from ..paced import Paced
from ..text import Line, fitted, length, line, plain
from . import facts
from .chart_choice import BOOKKEEPING, worth_charting
from .compared_curves import compared_runs, has_steps, short_keys, step_curves
from .logged_loss import LoggedLoss, logged_loss

_MAX_METRICS = 9
_MAX_NAMED = 2  # With more runs than this, their ranking is the key to the charts.
_WITH_UNITS = ("memory_bytes", "device_memory_bytes", "seconds")
_ALSO_WATCHED = ("lr", "learning_rate", "grad_norm", "epoch")
_REST = 200

Curves = tuple[Sequence[Curve], str]  # And what their x axis counts.


@dataclass
class ChartPanel:
    """A chart in a frame. Its curves are worked out only if it is drawn."""

    title: list[Line]  # Its parts, most wanted first.
    curves: Callable[[], Curves]
    figure: tuple[str, str] | None = None  # The key in `facts.of_steps` of the figure that its title gives.
    marks: Sequence[AxisMark] = ()  # At steps.
    keyed: bool = True  # Its title names its curves.
    # Its curves are of different runs, so their names are shortened and never left out.
    compares: bool = False

    def draw(self, width: int, height: int, log: bool | None) -> list[Line]:
        curves, x_name = self.curves()
        name = self.figure[1] if self.figure else ""
        unit = facts.CHARTED[name][1] if name in _WITH_UNITS else None
        marks = self.marks if x_name == "step" else ()
        drawn = plot(curves, width - 2, height - 2, log if unit is None else False, x_name, marks, unit)
        keys = [curve.key for curve in curves if curve.name and curve.points]
        parts = [*self.title, *(keys if self.keyed and not self.compares else ())]
        foot = None
        if drawn is not None:
            flaw = line(f"{NOT_FINITE} not finite" if drawn.not_finite else "", "error")
            parts[1:1] = [line("log" if drawn.log else "", "faint"), flaw]
            foot = drawn.axis
        if length(parts[0]) > width - 4 and len(parts[0]) > 2:  # The figure's age matters more than the axis.
            rest = plain(parts[0][2:]).lstrip(", ")
            parts[0] = parts[0][:2]
            foot = line(f" {rest} ".ljust(width - 2, "─"), "faint")
        ranked = list(enumerate(parts))
        if self.compares and self.keyed:
            ranked.append((0, short_keys(curves, width - 6 - length(parts[0]))))
        title = fitted(ranked, width - 4)
        return box(title, drawn.rows if drawn else [], width, height, foot)


class ChartPanels:
    """Makes the panels. It keeps the curves of logs, which may hold a hundred thousand points each."""

    def __init__(self) -> None:
        self._logged_loss: Paced[LoggedLoss] = Paced(_REST)
        self._worth: Paced[list[str]] = Paced(_REST)
        self._logged: dict[str, Paced[Curves]] = defaultdict(lambda: Paced(_REST))

    def of(self, run: Run, rank: int | None, findings: Sequence[Finding]) -> list[ChartPanel]:
        # The worst are put last, so that they are drawn over the others.
        marks = [
            AxisMark(f.step, MARKS[f.severity], f.severity) for f in findings[::-1] if f.step is not None
        ]
        process = run.rank(rank)
        if names := compared_runs(run):
            return self._of_recordings(run, names, rank)
        if process is None or process.latest is None:
            panels = self._of_logs(run, self._worth_charting(run))
            if panels and len(run.metrics.runs()) == 1:
                panels[0].marks = marks
            return panels
        version = (
            run.version(Metric),
            bool(len(process.curves.of("loss"))),
            len(process.curves.epoch_ends),
        )
        same_count = all(topic != COUNTED_FROM_ATTACH for _, topic in run.notes)
        logged = self._logged_loss.get(
            (id(run), id(process), same_count),
            version,
            lambda: logged_loss(run.metrics, process, same_count),
        )
        drawn = f"curve of rank {min(run.ranks)}" if rank is None and len(run.ranks) > 1 else ""
        panels = [
            _loss_panel(process, figure, logged, marks, drawn)
            if key == ("", "loss")
            else _own_panel(process, figure, key)
            for key, figure in facts.of_steps(run, rank).items()
        ]
        # Another optimizer's loss matters as much as the first one's.
        panels.sort(key=lambda panel: panel.figure is None or panel.figure[1] != "loss")
        names = [name for name in self._worth_charting(run) if not BOOKKEEPING.search(name)]
        charted = {"epoch"}
        for field, is_it in (("lr", is_learning_rate), ("grad_norm", is_grad_norm)):
            if len(process.curves.of(field)):
                charted.update(islice(filter(is_it, names), 1))
        # A policy's loss stays near 0 and says nothing, so the reward leads and the loss is drawn only once.
        reward = list(islice(filter(is_reward, names), 1))
        if logged.fits or (len(process.curves.of("loss")) and (reward or not _logs_its_loss(run))):
            charted.add("loss")
        names = [name for name in names if name not in charted and name not in reward]
        leading = self._of_logs(run, reward)
        for panel in leading:
            panel.marks = marks if same_count else ()
        apart = self._of_logs(run, names)
        at = 1 if "loss" in names else 4
        return [*leading, *panels[:at], *apart[:1], *panels[at:], *apart[1:]]

    def _worth_charting(self, run: Run) -> list[str]:
        def make() -> list[str]:
            # Of two names for one curve, the plainer is kept.
            metrics = run.metrics.metrics()
            kept = set(worth_charting(run.metrics, [*metrics[:1], *sorted(metrics[1:], key=len)]))
            return [metric for metric in metrics if metric in kept]

        return self._worth.get((id(run), run.loading is None), run.version(Metric), make)

    def _of_recordings(self, run: Run, names: Sequence[str], rank: int | None) -> list[ChartPanel]:
        """Returns the panels for recordings that were opened together, or with logs. Each chart has every run."""
        processes = [ranks[min(ranks)] for ranks in run.ranks_by_job().values()]
        others = dict.fromkeys(name for process in processes for name in process.curves.other_optimizers())
        keys = [("", field) for field in facts.CHARTED]
        keys += [(name, field) for name in others for field in ("loss", "grad_norm", "lr")]
        choices = id(run), rank, run.loading is None
        panels = []
        for optimizer, field in keys:
            make = partial(step_curves, run, names, rank, field, optimizer)
            kept = self._logged[f"steps of {optimizer} {field}"]
            curves = partial(kept.get, choices, run.version(Metric, Steps), make)
            if any(curve.points for curve in curves()[0]):
                title = line(f"{optimizer} {facts.CHARTED[field][0]}".lstrip(), "strong")
                keyed = len(names) <= _MAX_NAMED
                panels.append(ChartPanel([title], curves, (optimizer, field), keyed=keyed, compares=True))
        logged = [name for name in self._worth_charting(run) if not BOOKKEEPING.search(name)]
        apart = self._of_logs(run, [name for name in logged if name not in _ALSO_WATCHED])
        return [*panels[:1], *apart[:1], *panels[1:], *apart[1:]]

    def _of_logs(self, run: Run, metrics: Sequence[str]) -> list[ChartPanel]:
        """Returns a panel for each of these logged metrics."""
        store = run.metrics
        runs = run.metrics.runs()

        compares = len(runs) > 1 and run.link is None

        def panel(metric: str, split: str | None = None) -> ChartPanel:
            make = partial(_labelled, run, runs, metric, split)
            choices = id(run), run.loading is None
            curves = partial(self._logged[f"{split} {metric}"].get, choices, run.version(Metric), make)
            if not compares:
                return ChartPanel([line(f"logged {metric}" if run.ranks else metric, "strong")], curves)
            title = line(f"{split} {metric}" if split else metric, "strong")
            return ChartPanel([title], curves, keyed=len(runs) <= _MAX_NAMED, compares=True)

        def panels(metric: str) -> list[ChartPanel]:
            """Returns a chart for each split, where several runs are compared and some have validation."""
            splits = [own for own in ("valid", "train") if any(store.tracks(of, own, metric) for of in runs)]
            if not compares:
                return [panel(metric)]
            if run.ranks and metric == "loss" and all(map(partial(has_steps, run), runs)):
                return [panel(metric, "valid")] if "valid" in splits else []
            return [panel(metric, split) for split in splits] if "valid" in splits else [panel(metric)]

        ordered = (
            [*metrics[:1], *sorted(metrics[1:], key=_interest)]
            if not run.ranks
            else sorted(metrics, key=_interest)
        )
        return [each for metric in ordered for each in panels(metric)][:_MAX_METRICS]


def _logs_its_loss(run: Run) -> bool:
    """Whether the job logs a loss. If it does not, the metric `loss` only repeats what the probe saw."""
    process = run.rank(None)
    watched = process.curves.of("loss") if process else NoisySeries()
    seen = set(zip(watched.steps[-1:], watched.values[-1:]))
    for name, split in product(run.metrics.runs(), ("train", "valid")):
        latest = run.metrics.latest(name, split, "loss")
        if latest is not None and latest.source != WATCHED and (latest.step, latest.value) not in seen:
            return True
    return False


def _interest(metric: str) -> int:
    """Objectives first, then what drives them, and a trainer's bookkeeping last."""
    if BOOKKEEPING.search(metric):
        return 5
    if metric == "loss":
        return 0
    if higher_is_better(metric) is not None:
        return 1
    if is_grad_norm(metric):
        return 2
    return 3 if is_learning_rate(metric) else 4


def _labelled(run: Run, runs: Sequence[str], metric: str, only_split: str | None) -> Curves:
    """The curves of one run are named with their latest values."""
    curves, x_name = curves_of(run.metrics, runs, metric, len(runs) == 1 or only_split == "train", only_split)
    named = [curve for curve in curves if curve.name]
    for at, curve in enumerate(curves if len(runs) == 1 else ()):
        if curve.name and (latest := run.metrics.latest(runs[0], curve.name, metric)):
            split = f"{curve.name} " if len(named) > 1 or curve.name != "train" else ""
            curves[at] = curve._replace(name=f"{split}{number(latest.value, 4)}")
    return curves, x_name


def _loss_panel(
    rank: Rank, figure: Line, logged: LoggedLoss, marks: Sequence[AxisMark], drawn: str
) -> ChartPanel:
    def curves() -> Curves:
        series = rank.curves.of("loss").after(logged.earlier)
        return [Curve("", logged.valid, "second", "o", joined=False), *noisy(series)], "step"

    valid = [("o valid ", "second"), (number(logged.valid[-1][1], 4), "")] if logged.valid else []
    return ChartPanel([figure, valid, line(drawn, "faint") if drawn else []], curves, ("", "loss"), marks)


def _own_panel(rank: Rank, figure: Line, key: tuple[str, str]) -> ChartPanel:
    optimizer, field = key
    series = rank.curves.of(field, optimizer)
    jumpy = field in ("loss", "grad_norm", "seconds")
    return ChartPanel(
        [figure], lambda: (noisy(series) if jumpy else [Curve("", series.points())], "step"), key
    )
