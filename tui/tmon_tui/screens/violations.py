"""Screen 2: what is out of bounds, how badly, since when, and is it getting worse?"""

from __future__ import annotations

from collections.abc import Hashable

from tmon import verdict
from tmon.events import Finding
from tmon.tables.findings import findings_table
from tmon.tables.table import Row, Table

from .finding import FindingPage
from .table_page import TablePage


class ViolationsPage(TablePage):
    TAB = 1
    CAPTION_LINES = 3
    EXPORTED_AS = "violations"

    def data_version(self) -> Hashable:
        run = self.session.run
        return run.version(Finding) if run.findings.of() else verdict.nothing_found(run, self.session.rank)

    def build(self) -> Table:
        empty = verdict.nothing_found(self.session.run, self.session.rank)
        return findings_table(
            self.session.findings(), empty=f"{empty} Press w to add a watchpoint of your own."
        )

    def open(self, key: Hashable, row: Row) -> None:
        self.app.push_screen(FindingPage(self.session, self.tab, row["finding"]))
