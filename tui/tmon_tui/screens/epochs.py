"""Screen 5: the objective by epoch."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from textual.widget import Widget

from tmon.common.masking import masked
from tmon.events import Fact, Metric
from tmon.report.tables.epochs import (
    best_within_an_epoch,
    epochs_table,
    runs_table,
    unlike_counts,
    where_it_ended,
)
from tmon.report.tables.table import Row, Table
from tmon.run.metric_sheet import SPLITS

from ..charts import MOST_CURVES, Curve, chart
from ..epoch_curves import curves_of
from ..paced import Paced
from ..session import Session
from ..text import Line, line, wrapped
from ..widgets.lines import Lines
from .page import key
from .table_page import TablePage
from .text_page import TextPage

_MAX_SIDE_BY_SIDE = 3  # With more runs than this, the screen opens on their ranking.
_MAX_COLUMNS = 8
_DIRECTIONS = {True: ", higher is better", False: ", lower is better", None: ""}


class _Listing(NamedTuple):
    """What the screen can show, each in order of interest."""

    runs: list[str]
    metrics: list[str]


class EpochsPage(TablePage):
    """A chart of one metric, over its values by epoch or over a ranking of the runs. `only` picks one run."""

    TAB = 4
    EXPORTED_AS = "epochs"
    BINDINGS = [
        key("enter", "open", "open", "Show the lines that these numbers came from, or this run's epochs"),
        key("v", "ranking", "runs/epochs", "A ranking of the runs, or the best of them side by side"),
        key("m", "metric(1)", "metric", "The next metric; M for the one before"),
        key("M", "metric(-1)", "", ""),
        key("b", "by_step", "by step", "By epoch, or by step or iteration"),
        key("L", "log_scale", "log", "Log scale, linear scale, or whichever suits"),
    ]

    def __init__(self, session: Session, only: str | None = None, metric: str | None = None) -> None:
        super().__init__(session)
        self._chart = Lines("chart")
        self._only = only
        self._chosen = metric
        self._by_step = False
        self._flipped = False  # The user has switched between the ranking and the runs side by side.
        self._curves: Paced[tuple[list[Curve], str]] = Paced(rest=30)
        self._listed: Paced[_Listing] = Paced(rest=0)

    @property
    def _listing(self) -> _Listing:
        """The runs and the metrics. Listing them ranks every run, which is too slow to repeat on each key."""
        store = self.session.run.metrics

        def make() -> _Listing:
            runs = [run for run in store.runs() if self._only in (None, run)]
            return _Listing(runs, store.metrics(self._only))

        source = id(self.session.run), store.run_count, self.data_version()
        return self._listed.get(source, None, make)

    @property
    def _metric(self) -> str:
        names = self._listing.metrics
        return self._chosen if self._chosen in names else next(iter(names), "")

    @property
    def _runs(self) -> list[str]:
        return self._listing.runs

    @property
    def _ranks_runs(self) -> bool:
        return len(self._runs) > 1 and (len(self._runs) > _MAX_SIDE_BY_SIDE) != self._flipped

    def body(self) -> Iterable[Widget]:
        return self._chart, *super().body()

    def offers(self, action: str) -> bool:
        return len(self._runs) > 1 if action == "ranking" else super().offers(action)

    def choices(self) -> Hashable:
        return super().choices(), self._metric, self._by_step, self._ranks_runs

    def data_version(self) -> Hashable:
        return self.session.run.version(Metric, Fact)

    def build(self) -> Table:
        if self._ranks_runs:
            return runs_table(self.session.run, self._chosen)
        empty = "There is no loss or metric yet. They come from a job's steps, its logs and tmon.log."
        store = self.session.run.metrics
        return epochs_table(store, self._metric, self._by_step, empty, self._runs[:_MAX_COLUMNS])

    def draw_body(self) -> None:
        super().draw_body()
        self._draw_chart()
        if self._chart.display != bool(self.view.table.keys):
            self._chart.display = not self._chart.display
            self.call_after_refresh(self.draw)

    def after_move(self) -> None:
        super().after_move()
        if self._ranks_runs:
            self._draw_chart()

    def _draw_chart(self) -> None:
        """Draws the chart. In a ranking it is of the best runs and the one under the cursor."""
        store = self.session.run.metrics
        metric = self._metric
        runs = self._runs
        if self._ranks_runs and self.view.key in runs:
            best = [run for run in map(str, self.view.table.keys[:MOST_CURVES]) if run in runs]
            runs = best if self.view.key in best else [*best[:-1], str(self.view.key)]
        curves, x_name = self._curves.get(
            (self.choices(), tuple(runs)),
            self.data_version(),
            lambda: curves_of(store, runs, metric, self._by_step),
        )
        title = metric + _DIRECTIONS[store.direction(runs[0], metric) if runs else None]
        self._chart.show(chart(curves, *self._chart.size, self.session.log_scale, title, x_name))

    def remark(self) -> str:
        runs = () if self._ranks_runs else self._runs[:_MAX_COLUMNS]
        store = self.session.run.metrics
        ended = "" if self._by_step else where_it_ended(store, runs, self._metric)
        return unlike_counts(store, runs, self._metric) or ended

    def caption(self, row: Row) -> list[Line]:
        if "entries" not in row:
            return super().caption(row)
        run = self.session.run
        runs = list(row["entries"])
        notes = [self._only or ""]
        if len(self._runs) == 1 and not self._by_step:
            notes.append(best_within_an_epoch(run.metrics, runs[0], self._metric))
        notes += [f"{name} {value}" for (of, name), value in run.facts.items() if [of] == runs][:5]
        notes += [text for (_, topic), text in run.notes.items() if topic == "epoch"]
        return wrapped("  ".join(filter(None, notes)), self.size.width, "faint", most=1)

    def open(self, key: Hashable, row: Row) -> None:
        if "entries" in row:
            self.app.push_screen(TextPage(self.session, self.tab, lambda width: _sources(row, width)))
        else:
            self.app.push_screen(EpochsPage(self.session, row["run"], self._chosen))

    def action_ranking(self) -> None:
        self._flipped = not self._flipped
        self.view.order = None
        self.view.rewind()
        self.draw()

    def action_metric(self, by: int) -> None:
        names = self._listing.metrics
        if names:
            self._chosen = names[(names.index(self._metric) + by) % len(names)]
            self.draw()

    def action_by_step(self) -> None:
        self._by_step = not self._by_step
        self.view.rewind()
        self.draw()


def _values(row: Row) -> list[Metric]:
    return [
        value for entry in row["entries"].values() for split in SPLITS if (value := getattr(entry, split))
    ]


def _sources(row: Row, width: int) -> list[Line]:
    lines = []
    for value in _values(row):
        lines.append(
            line(f"{value.split} {value.metric} = {'-' if value.value is None else value.value}", "strong")
        )
        lines += [
            *wrapped(value.source or value.run, width, "faint"),
            *wrapped(masked(value.text), width),
            line(),
        ]
    return lines
