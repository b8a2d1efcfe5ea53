"""A notebook, whose outputs are read as one log."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from ...common.errors import TmonError
from ...events import Event, Metric
from ...events.file_facts import LogEnded, Reporter
from ...events.files import MetricColumn
from ..base import limits, text
from ..base.followed_file import FollowedFile, RunFiles
from ..base.log_survey import Form
from ..base.tail import Rewritten
from ..logs.json_log import Document
from ..logs.tracebacks import HEADER
from ..logs.train_log import TrainLog
from .html_tables import rows_as_json

_CHUNK_BYTES = 2**20
_LINES_AT_ONCE = 5000
_STARTS_TRAINING = re.compile(r"\b(?:train|fit|fine_?tune)\w{0,40}\((?!\))|\.(?:train|fit)\(")


class Notebook(FollowedFile):
    """Reads what the cells have printed, and the tables of losses that they show. No source is read as a log."""

    def __init__(self, path: str, state: RunFiles) -> None:
        super().__init__(path, state)
        self._log = TrainLog(state.run, path, lambda *_: False)
        self._content = bytearray()
        self._is_read = False
        self._fault = ""
        self._lines: list[str] = []
        self._cursor = 0  # The index in `_lines` that the search for outputs has reached.

    @property
    def recognised(self) -> bool:
        return self._log.recognised

    @property
    def only_ends(self) -> bool:
        return self.recognised and not self._log.has_numbers

    @property
    def form(self) -> Form:
        return Form.TEXT

    @property
    def supervised(self) -> bool:
        return self._log.trainer.profile.supervised

    def notes(self) -> dict[str, str]:
        return self._log.notes()

    def problem(self) -> TmonError:
        if self._fault:
            return TmonError(f"{self.path} {self._fault}.", "Open it in Jupyter, and save it again.")
        if unplaced := self._log.unplaced_problem():
            return unplaced
        refusal = f"{self.path} is a notebook whose saved outputs hold no training numbers in a shape that tmon knows."
        return TmonError(
            f"{refusal} {self._log.unread_note}".strip(),
            "tmon reads printed lines and Trainer's table. Plots and widgets hold no numbers that it can read.",
        )

    def _read_all(self, final: bool) -> Iterator[Event | None]:
        with limits.refusing(self.path):
            while (data := self.tail.read_bytes(_CHUNK_BYTES)) is not None:
                if self._is_read:
                    raise Rewritten
                self._content += data
                limits.check_json_size(len(self._content), 0)
                yield None
            if self.tail.successor():
                raise Rewritten
            if self._is_read:
                return
            self._is_read = True
            for cell in self._cells():
                yield from self._read_cell(cell)
            yield from self._log.finish()
            self._lines = []

    def _cells(self) -> list[dict[str, Any]]:
        content = self._content.decode("utf-8-sig", "replace")
        self._content.clear()
        self._lines = content.split("\n")
        document = Document(1)
        document.feed(content)
        try:
            value = document.value()
        except ValueError as error:
            self._fault = f"is a notebook that is cut short or malformed: {error}"
            return []
        if not isinstance(value, dict) or "cells" not in value:
            self._fault = "is not a notebook of format 4"
            return []
        return _objects(value["cells"])

    def _read_cell(self, cell: dict[str, Any]) -> Iterator[Event | None]:
        """Reads a cell's outputs. An error counts only in a cell that trains, and not in one that plots."""
        trains = bool(_STARTS_TRAINING.search("".join(_strings(cell.get("source")))))
        outputs = _objects(cell.get("outputs"))
        tables = _tables(outputs)
        for index, output in enumerate(outputs):
            kind = output.get("output_type")
            if kind == "stream":
                printed = _one_line_each(_strings(output.get("text")))
                number = self._line_of(output, "text")
            elif trains and HEADER in (plain := _decoded(_shown(output, "text/plain"))):
                printed = plain  # As rich draws an exception.
                number = self._line_of(output, "text/plain")
            elif index in tables:
                printed = tables[index]
                number = self._line_of(output, "text/html")
            elif kind == "error" and trains:
                printed = "\n".join(each.removesuffix("\n") for each in _strings(output.get("traceback")))
                number = self._line_of(output, "traceback")
            else:
                continue
            lines = _decoded(printed).removesuffix("\n").split("\n")
            for start in range(0, len(lines), _LINES_AT_ONCE):
                part = "\n".join(lines[start : start + _LINES_AT_ONCE])
                for event in self._log.feed(f"{part}\n", number + start):
                    trains |= isinstance(event, Metric | MetricColumn)
                    if trains or not _is_unexplained_error(event):
                        yield event
                yield None
            if index in tables:  # A table holds the whole of its launch.
                self._log.end_training()
        self._log.end_cell()

    def _line_of(self, output: Any, key: str) -> int:
        """Returns the line of the file on which the value of an output's member starts."""
        self._cursor = max(self._cursor, output.line - 1)
        last = len(self._lines) - 1
        while self._cursor < last and f'"{key}"' not in self._lines[self._cursor][:200]:
            self._cursor += 1
        opens_list = self._lines[self._cursor].endswith(("[", "[\r"))
        return self._cursor + (2 if opens_list else 1)


def _is_unexplained_error(event: Event) -> bool:
    return isinstance(event, LogEnded) and any(each.reporter is Reporter.UNKNOWN for each in event.endings)


def _tables(outputs: list[dict[str, Any]]) -> dict[int, str]:
    """Returns the rows of a cell's training tables, by output. One that the next repeats is an earlier copy of it."""
    tables = {index: rows_as_json(_shown(output, "text/html")) for index, output in enumerate(outputs)}
    tables = {index: rows for index, rows in tables.items() if rows.strip()}
    for (index, rows), (_, later) in pairwise(list(tables.items())):
        if later.strip().startswith(rows.strip()):
            del tables[index]
    return tables


def _shown(output: dict[str, Any], kind: str) -> str:
    data = output.get("data")
    is_shown = output.get("output_type") == "display_data" and isinstance(data, dict)
    return "".join(_strings(output["data"].get(kind))) if is_shown else ""


def _decoded(printed: str) -> str:
    return text.decode(printed.encode(errors="replace"))


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _strings(value: object) -> list[str]:
    """Returns the pieces of a text, which the format allows to be one string or a list of them."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def _one_line_each(pieces: list[str]) -> str:
    """Joins pieces of text. A bar's redraw has a line of the file to itself, so it gets one here too."""
    return "".join(f"{piece}\n" if piece.endswith("\r") else piece for piece in pieces)
