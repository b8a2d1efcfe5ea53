"""The charts that a run has, most wanted first."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tmon.events import Finding, Metric
from tmon.run import Run
from tmon.series import NoisySeries, Point
from tmon.store.ranks import Rank
from tmon.tables.findings import MARKS
from tmon.tables.spark import NOT_FINITE
from tmon.wording import number

from ..boxes import box
from ..charts import AxisMark, Curve, plot, told_apart
from ..epoch_curves import curves_of
from ..text import Line, fitted, length, line, plain
from . import facts

_FEW_EPOCHS = 6
_MOST_METRICS = 7
_SAME_QUANTITY = 3.0  # A logged loss within this factor of the watched one is taken to be the same loss.
_WITH_UNITS = ("memory_bytes", "device_memory_bytes", "seconds")


@dataclass
class ChartPanel:
    """A chart in a frame. Its curves are worked out only if it is drawn."""

    title: list[Line]  # Its parts, most wanted first.
    curves: Callable[[], tuple[Sequence[Curve], str]]  # And what their x axis counts.
    figure: tuple[str, str] | None = None  # The key in `facts.of_steps` of the figure that its title gives.
    marks: Sequence[AxisMark] = field(default_factory=list)

    def draw(self, width: int, height: int, log: bool | None) -> list[Line]:
        curves, x_name = self.curves()
        name = self.figure[1] if self.figure else ""
        unit = facts.CHARTED[name][1] if name in _WITH_UNITS else None
        drawn = plot(curves, width - 2, height - 2, log if unit is None else False, x_name, self.marks, unit)
        parts = [*self.title, *(curve.key for curve in curves if curve.name and curve.points)]
        if drawn is not None:
            parts[1:1] = [
                line(f"{NOT_FINITE} not finite" * drawn.not_finite, "error"),
                line("log" * drawn.log),
            ]
        foot = drawn.axis if drawn else None
        if length(parts[0]) > width - 4 and len(parts[0]) > 2:  # What follows the figure, such as its age.
            rest = plain(parts[0][2:]).lstrip(", ")
            parts[0], foot = parts[0][:2], line(f" {rest} ".ljust(width - 2, "─"), "faint")
        title = fitted(list(enumerate(parts)), width - 4)
        return box(title, drawn.rows if drawn else [], width, height, foot)


def chart_panels(run: Run, rank: int | None, findings: Sequence[Finding]) -> list[ChartPanel]:
    lead = run.rank(rank)
    if lead is None or lead.latest is None:
        return _of_logs(run, run.metrics.metrics()[:_MOST_METRICS])
    # The worst are put last, so that they are drawn over the others.
    marks = [AxisMark(f.step, MARKS[f.severity], f.severity) for f in findings[::-1] if f.step is not None]
    logged = _LoggedLoss(run, lead)
    panels = []
    for key, figure in facts.of_steps(lead).items():
        if key == ("", "loss"):
            panels.append(ChartPanel([figure, logged.latest_validation()], logged.with_watched, key, marks))
        else:
            panels.append(ChartPanel([figure], _own_curves(lead, *key), key))
    # Another optimizer's loss matters as much as the first one's.
    panels.sort(key=lambda panel: panel.figure is None or panel.figure[1] != "loss")
    names = [name for name in run.metrics.metrics() if not logged.covers(name)]
    apart = _of_logs(run, names[:_MOST_METRICS])
    at = 2 if "loss" in names else len(panels)
    return [*panels[:at], *apart[:1], *panels[at:], *apart[1:]]


def _noisy(series: NoisySeries) -> list[Curve]:
    """The smoothed curve over its raw values, or the raw curve while it is too short to smooth."""
    smoothed = series.smoothed()
    if not smoothed:
        return [Curve("", series.points())]
    return [Curve("", series.points(), "faint", joined=False), Curve("", smoothed, "accent strong")]


def _own_curves(rank: Rank, optimizer: str, name: str) -> Callable[[], tuple[list[Curve], str]]:
    series = rank.curves.of(name, optimizer)
    return lambda: (_noisy(series) if name == "loss" else [Curve("", series.points())], "step")


class _LoggedLoss:
    """What a job has logged of its loss, placed on the steps that the probe counts, where that can be done."""

    def __init__(self, run: Run, rank: Rank) -> None:
        self._watched = watched = rank.curves.of("loss")
        self._earlier: list[Point] = []
        self._valid: list[Point] = []
        self._fits = bool(len(watched))
        for name in run.metrics.runs() if len(watched) else ():
            train, valid = (_logged(run, name, split) for split in ("train", "valid"))
            placed = [_on_steps(values, rank) for values in (train, valid)]
            if placed[0] is None or placed[1] is None or not self._is_same_loss(placed[0]):
                self._fits = False
                continue
            self._earlier = max(
                self._earlier, [point for point in placed[0] if point[0] < watched.steps[0]], key=len
            )
            self._valid = max(self._valid, placed[1], key=len)

    def _is_same_loss(self, logged: list[Point]) -> bool:
        """A job may log its loss per frame, and differentiate the sum."""
        watched = self._watched
        ours = [abs(value) for value in watched.values[:20] if math.isfinite(value)]
        theirs = sorted(
            (p for p in logged if math.isfinite(p[1])), key=lambda p: abs(p[0] - watched.steps[0])
        )
        if not ours or not theirs:
            return True
        small, large = sorted((statistics.median(ours), abs(theirs[0][1])))
        return large <= small * _SAME_QUANTITY

    def covers(self, metric: str) -> bool:
        """Whether the charts of the probe's own figures show this logged metric."""
        return self._fits if metric == "loss" else metric in ("lr", "learning_rate", "grad_norm", "epoch")

    def latest_validation(self) -> Line:
        return [("o valid ", "second"), (number(self._valid[-1][1], 4), "")] if self._valid else []

    def with_watched(self) -> tuple[list[Curve], str]:
        series = self._watched.after(NoisySeries.of(self._earlier))
        return [*_noisy(series), Curve("", self._valid, "second", "o", joined=False)], "step"


def _logged(run: Run, name: str, split: str) -> list[Metric]:
    rows = (row for row in run.metrics.table("loss", by_step=True) if row.run == name)
    return [value for row in rows if (value := getattr(row, split)) and value.value is not None]


def _on_steps(values: Sequence[Metric], rank: Rank) -> list[Point] | None:
    """By their own steps if those count on as the probe's do, or at the ends of their epochs. None if neither."""
    assert rank.latest is not None
    steps: list[int | None] = [value.step for value in values]
    known = [step for step in steps if step is not None]
    if (
        len(known) < len(steps)
        or known != sorted(set(known))
        or any(s > rank.latest.step * 1.1 + 50 for s in known)
    ):
        steps = [None if value.epoch is None else rank.curves.epoch_ends.get(value.epoch) for value in values]
        if None in steps or len(set(steps)) < len(steps):
            return None
    return [(step, v.value) for step, v in zip(steps, values) if step is not None and v.value is not None]


def _of_logs(run: Run, metrics: Sequence[str]) -> list[ChartPanel]:
    """Those with more than one point."""
    store = run.metrics

    def panel(metric: str) -> ChartPanel:
        def curves() -> tuple[list[Curve], str]:
            by_step = len(store.runs()) == 1 and len(store.table(metric)) < _FEW_EPOCHS
            found, x_name = curves_of(store, metric, by_step)
            if len(found) > 2 or len(store.runs()) > 1 or not found:
                return told_apart(found), x_name
            *raw, train = _noisy(NoisySeries.of(found[0].points)) if len(found[0].points) > 50 else found[:1]
            return [*raw, train._replace(name=found[0].name), *told_apart(found)[1:]], x_name

        return ChartPanel([line(f"logged {metric}" if run.ranks else metric, "strong")], curves)

    return [panel(metric) for metric in metrics if len(store.table(metric, by_step=True)) > 1]
