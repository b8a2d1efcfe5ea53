"""A table's titles and rows, as lines of text of a given width."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence

from tmon.common.wording import printable
from tmon.report.tables.table import Column, Row, Table, is_heading

from .text import Line, cut, exactly, line, padded, shorten, without_wrappers

Widths = list[tuple[Column, int]]


def table_lines(table: Table, keys: Sequence[Hashable], width: int) -> list[Line]:
    widths = share_out(table.columns, width - 1)
    return [title_line(widths), *(row_line(table.row(key), widths, width) for key in keys)]


def title_line(widths: Widths, order: str | None = None, descending: bool = False) -> Line:
    spans = [(" ", "")]
    for column, width in widths:
        title = column.title
        if column.is_name and " in " in title:
            noun, _, prefix = title.partition(" in ")
            title = f"{noun} in {without_wrappers(prefix, max(1, width - len(noun) - 5), kept_words=1)}"
        elif column.is_name:
            title = shorten(title, width - 1)
        if column.field == order:
            title = title[: width - 1] + ("▼" if descending else "▲")
            order = None
        spans += [(padded(cut(title, width), width, column.right), "strong"), (" ", "")]
    return spans


def row_line(row: Row, widths: Widths, width: int, folded: bool = False) -> Line:
    arrow = _arrow(row, folded)
    tone = row.get("tone", "")
    if "banner" in row:
        fit = shorten if tone == "heading" else cut  # A module's name, or a sentence.
        return line(padded(f" {arrow}{fit(printable(row['banner']), width - 1 - len(arrow))}", width), tone)
    spans = []
    for at, (column, room) in enumerate(widths):
        text = _cell(column, room, row, "" if at else arrow)
        if tone == "heading":  # Only a heading's name is bold.
            spans.append((f" {text}", column.tone or ("" if at else tone)))
        else:
            spans.append((f" {text}", tone or column.tone))
    return exactly(spans, width)


def _arrow(row: Row, folded: bool) -> str:
    if row.get("indented"):
        return "  "
    if not is_heading(row):
        return ""
    return "▸ " if folded else "▾ "


def _cell(column: Column, width: int, row: Row, arrow: str) -> str:
    text = printable(column.cell(row) if column.fit is None else column.fit(row, width - len(arrow)))
    if arrow:
        text = text[: len(text) - len(text.lstrip())] + arrow + text.lstrip()
    if column.right and len(text) > width and isinstance(value := row.get(column.field), int | float):
        # A number that is too wide gets fewer digits, and is never cut short.
        forms = (re.sub(r"e\+?(-?)0?", r"e\1", f"{value:.{digits}e}") for digits in (2, 1, 0))
        text = next((form for form in forms if len(form) <= width), "#")
    if column.fit is not None and len(text) > width:  # Its words are as short as they can be.
        text = f"{text[: width // 2]}…{text[width // 2 + 1 - width :]}"
    return padded(shorten(text, width) if column.is_name else cut(text, width), width, column.right)


def share_out(columns: Sequence[Column], width: int) -> Widths:
    """Returns the columns that fit, each with its width. The least wanted optional columns are dropped first."""

    def needs(chosen: Sequence[Column]) -> int:
        return sum(column.width + 1 for column in chosen) - 1

    chosen = list(columns)
    while needs(chosen) > width and any(column.optional for column in chosen):
        most = max(column.optional for column in chosen)
        chosen = [column for column in chosen if column.optional != most]
    # A number that the edge cut short would be another number.
    while needs(chosen) > width and len(chosen) > 1:
        chosen.pop()
    spare = max(0, width - needs(chosen))
    shares = sum(column.grows for column in chosen) or 1
    return [(column, column.width + spare * column.grows // shares) for column in chosen]
