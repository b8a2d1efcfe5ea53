"""One tensor of a diagnostics file: every statistic along every dim."""

from __future__ import annotations

import statistics
from collections.abc import Hashable

from tmon.events import DiagnosticsRead
from tmon.names import tensor_kind
from tmon.tables.table import Row, Table
from tmon.tables.tensors import statistics_table

from ..session import Session
from .page import key
from .table_page import TablePage
from .tensors import LayersPage


class FileTensorPage(TablePage):
    CAPTION_LINES = 4
    EXPORTED_AS = "statistics"
    BINDINGS = [
        key("c", "chart", "chart", "Chart this statistic across all layers"),
        key("enter", "open", "line", "Show the line in its file"),
        key("escape", "back", "back", "Go back", "esc"),
    ]

    def __init__(self, session: Session, tab: int, name: str) -> None:
        super().__init__(session, tab)
        self._tensor = name

    def data_version(self) -> Hashable:
        return self.session.run.version(DiagnosticsRead)

    def build(self) -> Table:
        return statistics_table(self.session.index, self._tensor)

    def open(self, key: Hashable, row: Row) -> None:
        self.viewer.open_file(row["source"])

    def action_chart(self) -> None:
        row, session = self.view.row, self.session
        if row is None:
            return

        def value(name: str) -> float | None:
            # Layers differ in which dim holds their channels.
            found = session.index and session.index.line(
                name, row["stat"], None if row["channels"] else row["dim"]
            )
            return None if not found else statistics.fmean(found.values) if found.mean is None else found.mean

        kind = tensor_kind(self._tensor)
        self.app.push_screen(LayersPage(session, self.tab, kind, f"{row['stat']} mean", self._tensor, value))
