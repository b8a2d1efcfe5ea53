"""Screen 2: what is out of bounds, how badly, since when, and is it getting worse?"""

from __future__ import annotations

from collections.abc import Hashable

from tmon.events import Finding
from tmon.report import verdict
from tmon.report.tables.findings import findings_tree
from tmon.report.tables.table import Row, Table

from ..text import Line, line
from .finding import FindingPage, finding_lines
from .table_page import TablePage

_FRAME_LINES = 5  # The status line, the tabs, the titles, a gap and the footer.
_MIN_ROWS = 4
_MIN_FOR_ALL = 7


class ViolationsPage(TablePage):
    """The findings, with those of one cause under a heading."""

    TAB = 1
    CAPTION_LINES = 3
    EXPORTED_AS = "violations"

    def data_version(self) -> Hashable:
        return self.session.run.version(Finding) if self.session.findings() else self._nothing_found()

    def _nothing_found(self) -> str:
        return verdict.nothing_found(self.session.run, self.session.rank, self.session.now)

    def build(self) -> Table:
        empty = "" if self.session.findings() else self._nothing_found()
        return findings_tree(
            self.session.findings(), empty=f"{empty} Press w to add a watchpoint of your own."
        )

    def draw_body(self) -> None:
        """The room that the table does not need goes to the finding under the cursor."""
        super().draw_body()
        spare = max(self.CAPTION_LINES, self.size.height - _FRAME_LINES - max(_MIN_ROWS, self.view.row_count))
        spare = spare if self.session.findings() else self.CAPTION_LINES
        if spare != self.caption_lines:
            self.caption_lines = spare
            super().draw_body()

    def caption(self, row: Row) -> list[Line]:
        if self.caption_lines < _MIN_FOR_ALL or "finding" not in row:
            return super().caption(row)
        width = self.size.width
        return [line("─" * width, "faint"), *finding_lines(row["finding"], width)[1:]]

    def open(self, key: Hashable, row: Row) -> None:
        self.app.push_screen(FindingPage(self.session, self.tab, row["finding"]))
