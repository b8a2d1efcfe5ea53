"""Reads the bulk of a long log in columns.

Most lines of a log differ only in their numbers. After a few of one form have been read in full, it is known
which number is which, and one regular expression reads the rest. The first and the last line of each stretch are
still read in full: the first checks the form, and the last leaves the readers where they would have been.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple, Protocol

from ..events import Event
from .records import Record

_LINES_TO_LEARN = 6
_SHORTEST_STRETCH = 4
_MOST_FORMS = 2000
_MOST_MISSES = 20
_LONGEST_LINE = 4000
_VARYING = b"0123456789.+-eE #"

_VALUE = r"(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
# A number that is part of a word, as in `top5`, is part of the form.
_NUMERAL = re.compile(rf"((?:(?<![\w.-])-|(?<![\w.@])){_VALUE})")
_BAR = re.compile(r"(?<=%)\|[^|]*\|")


class Outcome(NamedTuple):
    """What reading one line in full came to."""

    events: list[Event]
    record: Record | None = None  # Where the line held one record and nothing else.
    passed_over: bool = False  # No line of this form says anything, whatever its numbers.


class LineReader(Protocol):
    """The reader that is being sped up."""

    def read_line(self, line: str, number: int) -> Outcome: ...

    def read_more(
        self,
        record: Record,
        epochs: Sequence[float] | None,
        steps: Sequence[int] | None,
        values: dict[int, Sequence[float]],
        numbers: Sequence[int],
        lines: Sequence[str],
    ) -> Sequence[Event] | None:
        """Files lines of the form of the last record. None if they must be read one by one."""


@dataclass(eq=False)
class _Form:
    """A kind of line. Its fields are the epoch, the step and each value, in that order."""

    pieces: list[str]  # The text between its numbers.
    kind: tuple[object, ...]
    # For each field, the numbers of the line that have always been equal to it. None if the line lacks it.
    slots: list[set[int] | None]
    metrics: frozenset[tuple[str, str]]
    lines_seen: int = 1
    misses: int = 0
    pattern: re.Pattern[str] | None = None
    groups: list[list[int]] = field(default_factory=list)  # The slots, as groups of the pattern.
    takes_epoch: bool = False  # From an earlier line.

    def clashes(self, other: _Form) -> bool:
        """Whether the order of their lines matters."""
        sets_epoch = (self.slots[0] is not None, other.slots[0] is not None)
        takes_epoch = (other.takes_epoch, self.takes_epoch)
        return bool(self.metrics & other.metrics) or any(map(operator.and_, sets_epoch, takes_epoch))


_PASSED_OVER = _Form([], (), [], frozenset())
_Stretch = tuple[list[int], list[tuple[str, ...]]]  # Lines, by their index, and the groups of each.


class Repeats:
    """One for each file."""

    def __init__(self, reader: LineReader) -> None:
        self._reader = reader
        self._forms: dict[bytes, _Form] = {}
        self._lines: Sequence[str] = ()
        self._numbers: Sequence[int] = ()

    def forget(self) -> None:
        """For when lines take on another meaning, as under a new header."""
        self._forms.clear()

    def read(self, lines: Sequence[str], numbers: Sequence[int]) -> Iterator[Event]:
        self._lines, self._numbers = lines, numbers
        keys = "\n".join(lines).encode("ascii", "ignore").translate(None, _VARYING).split(b"\n")
        waiting: dict[_Form, _Stretch] = {}
        for i, (line, key) in enumerate(zip(lines, keys)):
            form = self._forms.get(key)
            if form is _PASSED_OVER or not line:
                continue
            if form is not None and form.pattern is not None and (match := form.pattern.fullmatch(line)):
                if (stretch := waiting.get(form)) is None:
                    if any(map(form.clashes, waiting)):
                        yield from self._read_stretches(waiting)
                    stretch = waiting[form] = [], []
                stretch[0].append(i)
                stretch[1].append(match.groups())
                continue
            if waiting:
                yield from self._read_stretches(waiting)
            outcome = self._reader.read_line(line, numbers[i])
            self._learn(key, line, outcome)
            yield from outcome.events
        yield from self._read_stretches(waiting)

    def _in_full(self, i: int) -> Outcome:
        return self._reader.read_line(self._lines[i], self._numbers[i])

    def _read_stretches(self, waiting: dict[_Form, _Stretch]) -> Iterator[Event]:
        left: list[int] = []
        for form, (indices, rows) in waiting.items():
            form.misses = 0
            columns = _columns(form, rows) if len(indices) >= _SHORTEST_STRETCH else None
            if columns is None:
                left += indices
                continue
            first = self._in_full(indices[0])
            yield from first.events
            middle = self._read_middle(form, first.record, indices, columns)
            yield from middle or ()
            left += indices[1:] if middle is None else indices[-1:]
        waiting.clear()
        for i in sorted(left):
            yield from self._in_full(i).events

    def _read_middle(
        self, form: _Form, first: Record | None, indices: list[int], columns: list[list[float] | None]
    ) -> Sequence[Event] | None:
        expected = [column and column[0] for column in columns]
        if first is None or _kind(first) != form.kind or _fields(first) != expected:
            return None
        wanted = slice(1, -1)
        epochs, steps, *values = (column and column[wanted] for column in columns)
        indices = indices[wanted]
        if (
            columns[1] is not None
        ):  # Of lines with one place the last counts, and a bar at 0 shows old figures.
            places = list(zip(columns[0], columns[1])) if columns[0] else columns[1]
            keep = list(map(operator.ne, places[1:-1], places[2:]))  # type: ignore[arg-type]
            keep = list(map(operator.and_, keep, map(bool, steps or ()))) if first.bar else keep
            if not all(keep):
                indices = list(compress(indices, keep))
                epochs, steps, *values = (
                    each and list(compress(each, keep)) for each in (epochs, steps, *values)
                )
        if not indices:
            return []
        numbers = list(map(self._numbers.__getitem__, indices))
        lines = list(map(self._lines.__getitem__, indices))
        whole_steps = None if steps is None else list(map(int, steps))
        filled: dict[int, Sequence[float]] = {i: column or [] for i, column in enumerate(values)}
        return self._reader.read_more(first, epochs, whole_steps, filled, numbers, lines)

    def _learn(self, key: bytes, line: str, outcome: Outcome) -> None:
        if len(self._forms) > _MOST_FORMS:
            self.forget()
        form, record = self._forms.get(key), outcome.record
        if outcome.passed_over and form is None and len(key) > 2:
            self._forms[key] = _PASSED_OVER
        if record is None or record.step_is_inferred or record.incomplete or len(line) > _LONGEST_LINE:
            return
        if form is not None and form.lines_seen >= _LINES_TO_LEARN:
            form.misses += 1
            if form.misses < _MOST_MISSES * (1 if form.pattern else 50):
                return
            form = None
        parts = _NUMERAL.split(_BAR.sub("|\0|", line))
        numerals = list(map(float, parts[1::2]))
        pieces = [" ".join(piece.split()) for piece in parts[::2]]
        slots = [
            None if value is None else {i for i, numeral in enumerate(numerals) if numeral == value}
            for value in _fields(record)
        ]
        if form is None or (form.pieces, form.kind) != (pieces, _kind(record)):
            metrics = frozenset((split or "train", name) for split, name, _ in record.values)
            self._forms[key] = _Form(
                pieces, _kind(record), slots, metrics, takes_epoch=record.placed_by_context
            )
            return
        form.slots = [old and new and old & new for old, new in zip(form.slots, slots)]
        form.lines_seen += 1
        if form.lines_seen == _LINES_TO_LEARN and set() not in form.slots:
            _compile(form, parts)


def _fields(record: Record) -> list[float | None]:
    return [
        None if record.placed_by_context else record.epoch,
        record.step,
        *(v for _, _, v in record.values),
    ]


def _kind(record: Record) -> tuple[object, ...]:
    """All of a record but its numbers."""
    flags = record.placed_by_context, record.bar, record.running, record.remark
    return *flags, record.epoch is None, record.step is None, *(value[:2] for value in record.values)


def _compile(form: _Form, parts: list[str]) -> None:
    used = sorted({slot for slots in form.slots for slot in slots or ()})
    named = " ".join(name for _, name in form.metrics)
    pattern = ""
    for slot, (piece, numeral) in enumerate(zip(parts[::2], parts[1::2])):
        bare = piece.rstrip(" ")
        # Numbers are padded to a width, but a space must stay between a word or a number and the next.
        gap = " +" if bare != piece and (bare[-1:].isalnum() or (slot and not bare)) else " *"
        sign = "" if bare == piece and re.search(r"[\w.-]$", piece) else "-?"
        if slot in (form.slots[1] or ()):
            number = r"(\d{1,15})"
        elif slot in (form.slots[0] or ()):
            number = r"(\d{1,9}(?:\.\d+)?)"
        elif slot in used:
            number = f"({sign}{_VALUE})"
        else:
            number = re.escape(numeral) if numeral in named else sign + _VALUE
        pattern += _literal(bare) + gap + number
    form.pattern = re.compile(pattern + _literal(parts[-1]), re.ASCII)
    form.groups = [[used.index(slot) for slot in sorted(slots or ())] for slots in form.slots]


def _literal(text: str) -> str:
    return re.sub(r"(?:\\ )+", " +", re.escape(text)).replace("\0", "[^|]*")


def _columns(form: _Form, rows: list[tuple[str, ...]]) -> list[list[float] | None] | None:
    """Each field of every line. None if the lines go backwards, or show that the form was learnt wrong."""
    numerals = list(zip(*rows))
    columns: list[list[float] | None] = []
    for groups in form.groups:
        column = list(map(float, numerals[groups[0]])) if groups else None
        if any(
            numerals[group] != numerals[groups[0]] and list(map(float, numerals[group])) != column
            for group in groups[1:]
        ):
            form.pattern, form.lines_seen = None, 1
            return None
        columns.append(column)
    epochs, steps = columns[:2]
    places: Sequence[object] = list(zip(epochs, steps)) if epochs and steps else epochs or steps or ()
    return columns if all(map(operator.le, places, places[1:])) else None  # type: ignore[arg-type]
