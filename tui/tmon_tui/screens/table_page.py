"""A screen that is a table, with a caption for the row under the cursor."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Hashable, Iterable, Sequence

from textual.widget import Widget

from tmon.common.errors import TmonError
from tmon.report.tables.table import Row, Table, is_heading

from ..cli.printing import Records
from ..glossary import explain
from ..paced import due_again
from ..session import Session, new_path
from ..text import Line, fitted, line, without_wrappers, wrapped
from ..widgets.lines import Lines
from ..widgets.table_view import TableView
from .page import Page, key

# Past this many cells to work out, sorting is done in a thread so that keys are still answered.
_SLOW_CELLS = 20_000
_REST = 30
_ON_ROWS = ("open", "filter", "sort")  # The actions that the footer leaves out while the table is empty.


class TablePage(Page):
    """A screen with a table.

    A subclass says how to `build` its table, and what that depends on. It is rebuilt only when that changes.
    """

    CAPTION_LINES = 1
    NAMED_CAPTIONS = False  # A caption is a dotted name and then facts, with two spaces between.
    EXPORTED_AS = "table"
    BINDINGS = [
        key("enter", "open", "detail", "Open the row"),
        key("slash", "filter", "filter", "Filter the rows; every word must match", "/"),
        key("s", "sort", "sort", "Sort by the next column; S turns the order round"),
        key("S", "reverse", "", ""),
        key("j,down", "move(1)", "", "Move; so do the arrows, PgUp and PgDn", "j k"),
        key("k,up", "move(-1)", "", ""),
        key("pagedown", "page(1)", "", ""),
        key("pageup", "page(-1)", "", ""),
        key("g,home", "move(-1000000000)", "", "First and last row", "g G"),
        key("G,end", "move(1000000000)", "", ""),
        key("left", "fold(True)", "", "Fold and unfold a heading", "left right"),
        key("right", "fold(False)", "", ""),
        key("z", "fold_all", "", "Fold or unfold every heading"),
        key("y", "copy", "", "Copy the row to the clipboard"),
        key("e", "export", "", "Export the table as CSV"),
    ]

    def __init__(self, session: Session, tab: int | None = None, words: str = "") -> None:
        super().__init__(session, tab)
        self.view = TableView("table")
        self.words = words
        self._caption = Lines("caption")
        self.caption_lines = self.CAPTION_LINES
        self._table: Table | None = None
        self._built: tuple[Hashable, Hashable] | None = None
        self._rebuild_at = 0.0
        self._selections = 0

    def build(self) -> Table:
        raise NotImplementedError

    def data_version(self) -> Hashable:
        return None

    def choices(self) -> Hashable:
        """What the user has chosen that the table depends on."""
        return id(self.session.run), self.session.rank, self.session.file

    def open(self, key: Hashable, row: Row) -> None:
        """Enter, on a row that is not a heading."""

    def body(self) -> Iterable[Widget]:
        return self.view, self._caption

    def caption(self, row: Row) -> list[Line]:
        text = row.get("caption", "")
        width = self.size.width
        if not self.NAMED_CAPTIONS:
            return wrapped(text, width, most=self.caption_lines)
        name, *facts = text.split("  ")
        first = len(facts[0]) + 2 if facts and len(facts[0]) < width // 4 else 0
        return [
            fitted(
                [(0, line(without_wrappers(name, width - first))), *((1, line(f, "faint")) for f in facts)],
                width,
            )
        ]

    def remark(self) -> str:
        """What a reader must know of the whole table. It takes a line above the caption."""
        return ""

    def legend(self) -> list[tuple[str, str]]:
        return list(dict(filter(None, map(explain, self.view.columns))).items())

    def position(self) -> str:
        return f"/{self.words} {self.view.position}" if self.words else self.view.position

    def offers(self, action: str) -> bool:
        if action in _ON_ROWS and not self.view.table.keys:
            return False
        return self.view.table.headings is not None if action.startswith("fold") else super().offers(action)

    def draw_body(self) -> None:
        wanted = self.choices(), self.data_version()
        chosen_anew = self._built is None or wanted[0] != self._built[0]
        if wanted != self._built and (chosen_anew or time.monotonic() >= self._rebuild_at):
            began = time.thread_time()
            self._table = self.build()
            self._built = wanted
            self._select()
            self._rebuild_at = max(self._rebuild_at, due_again(began, _REST))
        self._draw_caption()

    def _draw_caption(self) -> None:
        row = self.view.row
        lines = [*(self.caption(row) if row else []), *[line()] * self.caption_lines][: self.caption_lines]
        self._caption.show_all([*wrapped(self.remark(), self.size.width, "strong", most=1), *lines])

    def _select(self) -> None:
        table = self._table
        view = self.view
        assert table is not None
        view.note_when_empty = (
            f"No row matches {self.words}. Esc clears the filter." if self.words and table.keys else ""
        )
        self._selections += 1
        if not self.words and view.order is None:
            view.set_table(table, table.keys)
            return
        flat = table.flat or table
        if view.order is None or len(flat.keys) * max(1, len(self.session.run.ranks)) < _SLOW_CELLS:
            view.set_table(flat, flat.select(self.words, view.order, view.descending))
        else:
            self._rebuild_at = float("inf")
            self.run_worker(self._select_slowly(flat, self._selections))

    async def _select_slowly(self, flat: Table, selection: int) -> None:
        began = time.monotonic()
        keys: Sequence[Hashable] = await asyncio.to_thread(
            flat.select, self.words, self.view.order, self.view.descending
        )
        self._rebuild_at = began + (time.monotonic() - began) * 10
        if selection == self._selections:
            self.view.set_table(flat, keys)
            self.after_move()

    def after_move(self) -> None:
        self._draw_caption()
        self.draw_footer()
        self.claim_attention()

    def _reselect(self) -> None:
        self._select()
        self.after_move()

    def action_move(self, rows: int) -> None:
        self.view.move(rows)
        self.after_move()

    def action_page(self, pages: int) -> None:
        self.action_move(pages * self.view.page)

    def action_fold(self, closed: bool | None) -> None:
        self.view.fold(closed)
        self.after_move()

    def action_fold_all(self) -> None:
        self.view.fold_all()
        self.after_move()

    def action_open(self) -> None:
        row = self.view.row
        if row is not None and is_heading(row):
            self.action_fold(None)
        elif row is not None:
            self.attempt(lambda: self.open(self.view.key, row))

    async def action_filter(self) -> None:
        await self.ask("/", lambda _: None, self.filter, self.words)

    def filter(self, words: str) -> None:
        if words.strip() != self.words:
            self.words = words.strip()
            if self.words:
                self.view.rewind()
            self._reselect()

    def action_back(self) -> None:
        if self._prompt is None and self.words and len(self.app.screen_stack) <= 2:
            self.filter("")
        else:
            super().action_back()

    def action_sort(self) -> None:
        """Sorts by each of the columns on screen in turn, and then goes back to the table's own order."""
        columns = list({column.field: column for column in self.view.columns}.values())
        fields = [column.field for column in columns]
        at = fields.index(self.view.order) + 1 if self.view.order in fields else 0
        self.view.order = fields[at] if at < len(fields) else None
        self.view.descending = (
            at < len(fields) and (columns[at].right or not columns[at].title) and fields[at] != "severity"
        )
        self.view.rewind()
        self._reselect()

    def action_reverse(self) -> None:
        if self.view.order is None and self.view.columns:
            self.view.order = self.view.columns[0].field
        self.view.descending = not self.view.descending
        self.view.rewind()
        self._reselect()

    def action_copy(self) -> None:
        row = self.view.row
        if row is not None:
            flat = self.view.table.flat or self.view.table
            cells = [row["caption"]] if is_heading(row) else [c.cell(row) for c in flat.columns]
            self.navigator.copy("\t".join(cells))

    def action_export(self) -> None:
        self.attempt(self._export)

    def _export(self) -> None:
        flat = self.view.table.flat or self.view.table
        keys = flat.select(self.words, self.view.order, self.view.descending)
        path = new_path(self.EXPORTED_AS, ".csv")
        try:
            with open(path, "x", encoding="utf-8", newline="") as file:
                Records("csv", flat.fields, file).write(map(flat.row, keys))
        except OSError as error:
            raise TmonError(f"Cannot write {path}: {error.strerror}.") from None
        self.tell(f"Exported {len(keys):,} rows to {path}")
