"""Rows under a header: CSV with any usual delimiter, or columns lined up with spaces."""

from __future__ import annotations

import csv
import re
import unicodedata

from ...common import metric_names as names
from .numerals import parse_number
from .records import Converter, LogRecord, UnreadableLineError

_DELIMITERS = (",", ";", "\t", "|", "  ", " ")
_COMMA = {",": "thousands", ";": "decimal"}
_NOT_A_NAME = re.compile(r"[{}=]|': |(?<!\.5)(?<!\.50):\s*[-\d]|^[-+.\d]+[:,]?$|.{120}")
_NO_HEADER = re.compile(r"[{}=]|\d%\||[^\W\d]: *-?\d")  # It spares most lines a split at each delimiter.
_STATEMENT = re.compile(r"\s+(?:return|yield|del|assert) (?!\s*[,;|\t])")
_ABSENT = frozenset(("", "-", "--", "_", "na", "n/a", "#n/a", "none", "null", "no log"))
_GROUPED_STEP = re.compile(r"[1-9]\d{0,2}(?:[.,'\s]\d{3})+")  # A step is whole, so 8.549 is 8549.
_POSITION = re.compile(r"(\d+)\s*/\s*\d+")


class HeadedTable:
    """Reads the rows that follow one header."""

    def __init__(self, columns: list[str], delimiter: str) -> None:
        self._columns = [column.replace(" ", "_") if "/" in column else column for column in columns]
        self.delimiter = delimiter
        self._positions = [i for i, column in enumerate(columns) if _is_position(column)]
        self._steps = [i for i in self._positions if not names.is_epoch(names.without_split(columns[i])[1])]
        self._numeric = set(self._positions) | {
            i for i, column in enumerate(columns) if _is_objective(column)
        }
        self.has_objective_and_place = bool(self._positions) and any(map(_is_objective, columns))
        self.rows = 0

    def read(self, line: str, convert: Converter) -> LogRecord | None:
        """Returns the record of one row, or None for a line that is no row of this table."""
        cells = _cells(line, self.delimiter)
        if self.delimiter == "\t" and len(cells) - cells.count("") == len(self._columns):
            cells = list(filter(None, cells))  # Doubled tabs, as some loggers write.
        for i in self._steps:
            if i < len(cells) and _GROUPED_STEP.fullmatch(cells[i]):
                cells[i] = re.sub(r"\D", "", cells[i])
        comma = _COMMA.get(self.delimiter, "unknown")
        numbers = [parse_number(match[1] if (match := _POSITION.fullmatch(c)) else c, comma) for c in cells]
        known = sum(number is not None for number in numbers)
        aligned = self.delimiter.startswith(" ")
        if not known or (aligned and numbers[0] is None) or len(cells) < 2:
            return None
        while len(cells) > len(self._columns) and not cells[-1]:
            cells.pop()
        # Spreadsheets leave out a row's empty last cells. Among aligned columns nothing says which is absent.
        if len(cells) > len(self._columns) or (aligned and len(cells) < len(self._columns)):
            if self.rows or (not aligned and known > 1):
                raise UnreadableLineError
            return None
        bad = {
            i for i, cell in enumerate(cells) if numbers[i] is None and cell.lower() not in _ABSENT
        } & self._numeric
        if bad and known == 1 and numbers[0] is None:
            return None
        if bad.intersection(self._positions):
            raise UnreadableLineError
        self._numeric.update(i for i, number in enumerate(numbers) if number is not None)
        words = [cell if cell[:1].isalpha() else None for cell in cells]  # Such as the name of a split.
        fields = zip(self._columns, words, numbers)
        record = convert(
            [(column, word if number is None else number) for column, word, number in fields], None
        )
        if record.epoch is not None and record.epoch == int(record.epoch):
            record.epoch = int(record.epoch)
        if not record.placed and self._positions:
            raise UnreadableLineError
        record.incomplete = bool(bad)
        record.may_be_sorted = True
        self.rows += 1
        if not record.placed:
            record.count_as(self.rows, "The table has no epoch or step, so its rows are counted.")
        return record


def read_header(line: str) -> HeadedTable | None:
    if _NO_HEADER.search(line):
        return None
    for delimiter in _DELIMITERS:
        if delimiter not in line:
            continue
        cells = _cells(line, delimiter)
        if len(cells) < 2 or any(_NOT_A_NAME.search(cell) for cell in cells if cell != "Unnamed: 0"):
            continue
        if _is_code(line, cells):
            return None
        cells[0] = cells[0].lstrip("# ")
        position = any(map(_is_position, cells))
        objective = any(map(_is_objective, cells))
        if delimiter in ",;\t":
            # Without a position, only a row of bare names tells a header from a sentence with commas.
            if position or (objective and all(len(cell.split()) <= 2 for cell in cells)):
                return HeadedTable(cells, delimiter)
        elif _is_position(cells[0]) and objective:
            return HeadedTable(cells, delimiter)
    return None


def _is_code(line: str, cells: list[str]) -> bool:
    """Whether it is a printed list, or a line of a traceback such as `train(model, epoch, loss)`.

    These have names between commas too.
    """
    is_open = any(cells[0].count(opening) > cells[0].count(closing) for opening, closing in ("()", "[]"))
    return "," in line and (is_open or bool(_STATEMENT.match(line)))


def _cells(line: str, delimiter: str) -> list[str]:
    line = line if line.isascii() else unicodedata.normalize("NFKC", line)
    if delimiter == " ":
        return line.split()
    if delimiter == "  ":
        return re.split(r"\s{2,}", line.strip())
    if delimiter == "|":
        line = line.strip().removeprefix("|").removesuffix("|")
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _is_position(column: str) -> bool:
    name = names.without_split(column)[1]
    return names.is_epoch(name) or names.step_kind(name) is not None


def _is_objective(column: str) -> bool:
    return names.is_objective(names.without_split(column)[1])
