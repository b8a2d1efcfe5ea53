"""Tables as text, JSON and CSV on standard output, and everything else on standard error."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TextIO

from tmon.common.messages import message_text, word_wrapped
from tmon.common.wording import listed, printable

if TYPE_CHECKING:
    from tmon.report.tables.table import Column, Row, Table

_NARROWEST_WRAPPED = 30
_NARROWEST_CUT = 16

for _stream in (sys.stdout, sys.stderr):
    if isinstance(_stream, io.TextIOWrapper):
        _stream.reconfigure(errors="backslashreplace")


def say(text: str) -> None:
    """Prints a message on standard error."""
    print(message_text(text.replace("^\n ", "^\n")), end="", file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Prints a line of results on standard output."""
    print(printable(text))


def show_paragraph(text: str) -> None:
    """Prints sentences on standard output. On a terminal, lines break between words."""
    for line in word_wrapped(text, shutil.get_terminal_size().columns) if sys.stdout.isatty() else [text]:
        show(line)


def print_table(table: Table, form: str, cuts_lines: bool = False) -> None:
    """With `cuts_lines`, the last column ends at the edge of a terminal, as it does in `ps`."""
    if form != "table":
        with Records(form, table.fields, sys.stdout) as records:
            records.write(table.rows())
        return
    lines = [[printable(column.cell(row)) for column in table.columns] for row in table.rows()]
    if not lines:
        return
    lines.insert(0, [printable(column.title) for column in table.columns])
    widths = [max(map(len, cells)) for cells in zip(*lines)]
    indent = sum(widths[:-1]) + 2 * (len(widths) - 1)
    room = shutil.get_terminal_size().columns - indent
    wraps = table.columns[-1].wraps and room >= _NARROWEST_WRAPPED and sys.stdout.isatty()
    for cells in lines:
        if wraps:
            cells[-1] = ("\n" + " " * indent).join(word_wrapped(cells[-1], room))
        elif cuts_lines and len(cells[-1]) > room >= _NARROWEST_CUT and sys.stdout.isatty():
            cells[-1] = f"{cells[-1][: room - 3]}..."
        padded = (
            cell.rjust(w) if c.right else cell.ljust(w) for cell, w, c in zip(cells, widths, table.columns)
        )
        print("  ".join(padded).rstrip())


def print_fitted(table: Table, form: str = "table") -> None:
    """Prints a table that is wider than the terminal as the screens do, with shorter names and fewer columns."""
    width = shutil.get_terminal_size().columns
    rows = list(table.rows()) if form == "table" and sys.stdout.isatty() else []
    needs = [max((len(printable(each.cell(row))) for row in rows), default=0) for each in table.columns]
    if (
        not rows
        or sum(max(need, len(each.title)) + 2 for each, need in zip(table.columns, needs)) - 2 <= width
    ):
        print_table(table, form)
        return
    from ..table_lines import row_line, share_out, title_line
    from ..text import plain

    columns = [_measured(column, need) for column, need in zip(table.columns, needs) if need]
    widths = share_out(columns, width - 1)
    for spans in (title_line(widths), *(row_line(row, widths, width) for row in rows)):
        print(plain(spans).rstrip())
    if hidden := [column.title for column in columns if column not in dict(widths)]:
        say(f"No room for {listed(hidden, len(hidden))}, which a pipe or a wider terminal shows.")


def _measured(column: Column, longest_cell: int) -> Column:
    """Returns a column that is as wide as its text. One that `grows` may stay narrower, and grows by what it lacks."""
    need = max(longest_cell, len(column.title))
    width = min(need, column.width) if column.grows else need
    return dataclasses.replace(column, width=width, grows=need - width)


class Records:
    """Rows as CSV or as one JSON array, written as they come. The array is closed however the writing ends.

    With `whole_lines` a row's line ends at once, for a reader that waits for it, and so commas lead in JSON.
    """

    def __init__(self, form: str, fields: Sequence[str], stream: TextIO, whole_lines: bool = False) -> None:
        self._whole_lines = whole_lines
        self._fields = fields
        self._stream = stream
        self._csv = csv.writer(stream, lineterminator="\n") if form == "csv" else None
        self._begun = False

    def __enter__(self) -> Records:
        return self

    def write(self, rows: Iterable[Row]) -> None:
        from tmon.feed.codec import strict

        if self._csv is not None and not self._begun:
            self._csv.writerow(map(_csv_cell, self._fields))
            self._begun = True
        for row in rows:
            if self._csv is not None:
                self._csv.writerow([_csv_cell(row.get(name)) for name in self._fields])
            else:
                text = json.dumps(strict({name: row.get(name) for name in self._fields}))
                if self._whole_lines:
                    self._stream.write(f",{text}\n" if self._begun else f"[\n{text}\n")
                else:
                    self._stream.write(f"{',' if self._begun else '['}\n{text}")
                self._begun = True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._csv is None and (self._begun or kind in (None, KeyboardInterrupt)):
            end = "]\n" if self._whole_lines else "\n]\n"
            self._stream.write(end if self._begun else "[]\n")


def _csv_cell(value: object) -> object:
    if isinstance(value, list | tuple | dict):
        from tmon.feed.codec import strict

        return json.dumps(strict(value))
    if not isinstance(value, str):
        return str(value).lower() if isinstance(value, bool) else value
    # A spreadsheet would run it as a formula.
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
