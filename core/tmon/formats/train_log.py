"""Any trainer's log: hands each line to the reader of its shape."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from ..events import Event, Unreadable
from . import json_log
from . import metric_names as names
from .diagnostics import LOOKS_LIKE_DATA
from .icefall_log import IcefallLog
from .pairs import parse_line
from .printed import Garbled, PrintedLines
from .records import Filer, Record
from .tables import Table, read_header

KNOWN_SHAPES = (
    "icefall diagnostics, icefall train logs, Kaldi nnet3 directories, CSV with a header, JSON, JSON lines, "
    "and text with an epoch or step and `name value` pairs, such as `epoch 3 loss 0.25`"
)
_LONGEST_TEXT = 20_000  # Longer lines that are not JSON are dumps of settings or of data.
_OPENING_LINES = 5
_SHOWN = 2000
_FIRST_LINE = re.compile(r"(?:[ \t]*[\r\n])*([ \t]*\S[^\r\n]*)")
_LAUNCHER = re.compile(
    r"\s*(?:\[(?:rank|default) ?\d+\]:? ?|\d{1,4}: |\[\d+,\d+\]<std\w+>: ?)", re.IGNORECASE
)
_JSON_START = re.compile(r'(?:\[\s*)?\{\s*"')
_JSON_MEMBER = re.compile(r'\s*"[^"]*": ')  # Out of its object, it has no place.
_ABOUT_TRAINING = re.compile(r"loss|epoch|step|acc", re.IGNORECASE)
_LETTERS = re.compile(r"[a-zA-Z]{2}")


class TrainLog:
    """One file. `claim` is offered each line, with its source and place, and says whether it took it."""

    def __init__(self, run: str, path: str, claim: Callable[[str, str, str], bool]) -> None:
        self._run = run
        self._path = path
        self._claim = claim
        self.icefall = IcefallLog(run)
        self.recognised = False
        self.is_document = False
        self.json_error = ""
        self._filer = Filer(run)
        self._printed = PrintedLines()
        self._table: Table | None = None
        self._document: json_log.Document | None = None
        self._lines_to_try = _OPENING_LINES  # For the start of a JSON document.
        self._unplaced_objects = 0

    def feed(self, text: str, number: int) -> Iterator[Event]:
        """Whole lines, of which the first has this number."""
        while text:
            if self._document is not None:
                rest = self._document.feed(text)
                if rest is None:
                    return
                yield from self._close_document(self._document)
            elif self._lines_to_try and (first := _FIRST_LINE.match(text)):
                number += text.count("\n", 0, first.start(1))
                text, line = text[first.start(1) :], first[1].rstrip()
                self._lines_to_try -= 1
                if line.lstrip() == "[" or (line.endswith(tuple("{[,:")) and json_log.OPENING.match(line)):
                    self._document = json_log.Document(self._path, number)
                    continue
                yield from self._read(line, number)
                rest = text[len(first[1]) :]
            else:
                for offset, line in enumerate(text.split("\n")):
                    for redraw in line.split("\r"):
                        yield from self._read(redraw, number + offset)
                return
            number += text.count("\n", 0, len(text) - len(rest))
            text = rest

    def completes_json(self, unfinished_line: str) -> bool:
        """JSON needs no line end to show that it is whole, and often has none."""
        if not unfinished_line.rstrip().endswith(("}", "]")):
            return False
        if self._document is not None:
            return self._document.would_close(unfinished_line)
        opens = json_log.OPENING.match(unfinished_line)
        return bool(opens) and json_log.Document(self._path, 0).would_close(unfinished_line)

    def finish(self) -> Iterator[Event]:
        if self._document is not None:
            yield from self._close_document(self._document)

    def _close_document(self, document: json_log.Document) -> Iterator[Event]:
        self._document = None
        try:
            value = document.value()
        except ValueError as error:
            line = document.first_line + getattr(error, "lineno", 1) - 1
            self.json_error = f"{getattr(error, 'msg', error)}, at line {line}"
            self._lines_to_try = 0
            yield from self.feed(
                document.text, document.first_line
            )  # It may be a log that only starts like JSON.
            return
        yield from self._read_json(value, document.first_line, None, "")
        self.is_document = self.recognised
        self._lines_to_try = _OPENING_LINES

    def _read(self, line: str, number: int) -> Iterator[Event]:
        line = line.replace("\b", "").replace("\0", "").rstrip()
        if not line:
            return
        try:
            yield from self._read_shapes(line, number)
        except Garbled:
            yield Unreadable(self._run, f"{self._path}:{number}", line[:_SHOWN])

    def _read_shapes(self, line: str, number: int) -> Iterator[Event]:
        source = f"{self._path}:{number}"
        short = len(line) <= _LONGEST_TEXT
        if short and (metrics := self.icefall.read(line, source)) is not None:
            self.recognised = True
            yield from metrics
            return
        if short and self._claim(line, source, self.icefall.place):
            self.recognised = True
            return
        if short and "=" in line and LOOKS_LIKE_DATA.search(line):
            raise Garbled
        if self.icefall.recognised:  # Its other lines mention losses that are not the model's.
            return
        bare = line[launcher.end() :] if (launcher := _LAUNCHER.match(line)) else line
        start = json_log.OPENING.match(bare) or _JSON_START.search(bare, 0, 400)
        if start and (short or start.start() == 0):
            prefix = bare[: start.start()]
            try:
                value = json_log.parse_line(bare[start.start() :], self._path, number)
            except ValueError as error:
                if _ABOUT_TRAINING.search(bare, start.start()):
                    self.json_error = self.json_error or f"{getattr(error, 'msg', error)}, at line {number}"
                    raise Garbled from None
            else:
                yield from self._read_json(value, number, line if len(line) <= _SHOWN else None, prefix)
                return
        if _JSON_MEMBER.match(bare):
            return
        if not short:
            if "loss" in line and self.recognised:
                raise Garbled
            return
        record = self._table.read(bare) if self._table else None
        if record is None and _LETTERS.search(bare):
            record = self._printed.read(bare)
            if record is None:
                self._table = read_header(bare) or self._table
        if record:
            yield from self._file(record, source, line)
            if record.incomplete:
                raise Garbled

    def _read_json(self, value: Any, number: int, line: str | None, prefix: str) -> Iterator[Event]:
        head = parse_line(prefix) if prefix.strip() else None
        for record, own_number, part in json_log.records(value, head.split if head else None):
            if head and not record.placed:
                record.epoch, record.step = head.record.epoch, head.record.step
            named = any(split and names.is_worth_listing(metric) for split, metric, _ in record.values)
            rate = self.recognised and any(names.is_learning_rate(metric) for _, metric, _ in record.values)
            settings = sum(names.is_setting(metric) for _, metric, _ in record.values)
            main = any(names.is_main_objective(metric) for _, metric, _ in record.values)
            if not (record.has_objective or named or rate) or (settings > 2 and not main):
                continue
            if not record.placed:
                if line is None or not main:
                    continue
                if not self._printed.place(record):
                    self._unplaced_objects += 1
                    record.step = self._unplaced_objects
                    record.remark = "The lines have no epoch or step, so they are counted."
            else:
                self._printed.follow(record)
            text = line if line is not None and part is value else json.dumps(part)[:_SHOWN]
            yield from self._file(record, f"{self._path}:{own_number or number}", text)

    def _file(self, record: Record, source: str, line: str) -> list[Event]:
        events = self._filer.file(record, source, line.strip())
        self.recognised |= bool(events)
        return events
