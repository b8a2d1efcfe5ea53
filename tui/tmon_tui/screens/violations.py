"""Screen 2: what is out of bounds, how badly, since when, and is it getting worse?"""

from __future__ import annotations

from collections.abc import Hashable

from tmon import verdict
from tmon.events import Finding
from tmon.tables.findings import findings_tree
from tmon.tables.table import Row, Table

from .finding import FindingPage
from .table_page import TablePage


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

    def open(self, key: Hashable, row: Row) -> None:
        self.app.push_screen(FindingPage(self.session, self.tab, row["finding"]))
