"""Screen 5: the objective by epoch."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from textual.widget import Widget

from tmon.events import Metric
from tmon.store.metrics import SPLITS, higher_is_better
from tmon.tables.epochs import epochs_table
from tmon.tables.table import Row, Table

from ..charts import Curve, chart
from ..epoch_curves import curves_of
from ..session import Session
from ..text import Line, line, wrapped
from ..widgets.lines import Lines
from .page import key
from .table_page import TablePage
from .text_page import TextPage


class EpochsPage(TablePage):
    TAB = 4
    EXPORTED_AS = "epochs"
    BINDINGS = [
        key("enter", "open", "source", "Show the lines that these numbers came from"),
        key("m", "metric(1)", "metric", "The next metric; M for the one before"),
        key("M", "metric(-1)", "", ""),
        key("b", "by_step", "by step", "By epoch, or by step or iteration"),
        key("L", "log_scale", "log", "Log or linear scale"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._chart = Lines("chart")
        self._chosen: str | None = None
        self._by_step = False
        self._curves: tuple[list[Curve], str] = [], ""

    @property
    def _metric(self) -> str:
        names = self.session.run.metrics.metrics()
        return self._chosen if self._chosen in names else names[0] if names else ""

    def body(self) -> Iterable[Widget]:
        return self._chart, *super().body()

    def choices(self) -> Hashable:
        return super().choices(), self._metric, self._by_step

    def data_version(self) -> Hashable:
        return self.session.run.version(Metric)

    def build(self) -> Table:
        store = self.session.run.metrics
        self._curves = curves_of(store, self._metric, self._by_step)
        empty = "No objective yet. It comes from a job's loss, from its logs, or from tmon.log."
        return epochs_table(store, self._metric, self._by_step, empty)

    def draw_body(self) -> None:
        super().draw_body()
        direction = {True: ", higher is better", False: ", lower is better", None: ""}[
            higher_is_better(self._metric)
        ]
        curves, x_name = self._curves
        self._chart.show(
            chart(curves, *self._chart.size, self.session.log_scale, self._metric + direction, x_name)
        )
        if self._chart.display != bool(self.view.table.keys):
            self._chart.display = not self._chart.display
            self.call_after_refresh(self.draw)

    def caption(self, row: Row) -> list[Line]:
        run = self.session.run
        notes = [f"{name} {value}" for (of, name), value in run.facts.items() if of in row["entries"]][:5]
        notes += [
            text for (_, topic), text in run.notes.items() if topic == "epoch" and not _values(row)[0].source
        ]
        return wrapped("  ".join(notes), self.size.width, "faint", most=1)

    def open(self, key: Hashable, row: Row) -> None:
        self.app.push_screen(TextPage(self.session, self.tab, lambda width: _sources(row, width)))

    def action_metric(self, by: int) -> None:
        names = self.session.run.metrics.metrics()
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
        lines += [*wrapped(value.source or value.run, width, "faint"), *wrapped(value.text, width), line()]
    return lines
