"""Reads the bulk of a long log in columns.

Most lines of a log differ only in their numbers. After a few of one form have been read in full, it is known
which number is which, and one regular expression reads the rest. The first and the last line of each stretch are
still read in full: the first checks the form, and the last leaves the readers where they would have been.
"""

from __future__ import annotations

import operator
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import compress, count, takewhile
from typing import NamedTuple, Protocol

from ...events import Event
from .line_forms import LINES_TO_LEARN, Columns, LearntForm, Row, fields_of, form_key, kind_of
from .records import LogRecord

_SHORTEST_STRETCH = 4
_SHORTEST_TO_SPLIT = 24
_MAX_FORMS = 2000
_MAX_MISSES = 20
_LONGEST_LINE = 4000

_Key = bytes | tuple[bytes, str | None]  # With the line's rank, in a file that has several.


class Outcome(NamedTuple):
    """What reading one line in full came to."""

    events: list[Event]
    record: LogRecord | None = None  # Where the line held one record and nothing else.
    passed_over: bool = False  # No line of this form says anything, whatever its numbers.
    redundant: bool = False  # A lower rank prints the same metrics.


class Bulk(NamedTuple):
    """Lines of the form of the last record, in columns."""

    epochs: Sequence[float] | None  # None means that they stay the record's.
    steps: Sequence[int] | None
    values: Sequence[Sequence[float]]  # A column for each of the record's values.
    numbers: Sequence[int]
    lines: Sequence[str]


class LineReader(Protocol):
    """The reader that is being sped up."""

    rank_pattern: re.Pattern[str] | None  # Once the lines are known to come from several ranks.

    def says_nothing(self, line: str, number: int) -> bool:
        """Whether a line can be skipped without being parsed, since it is plainly not about training."""

    def read_line(self, line: str, number: int) -> Outcome: ...

    def read_more(self, record: LogRecord, bulk: Bulk) -> Sequence[Event] | None:
        """Reads many lines of one form at once. None if the lines must be read one by one."""


class _WaitingLines(NamedTuple):
    """Lines of one form that wait to be filed."""

    indices: list[int]
    rows: list[Row]

    def between(self, start: int, stop: int) -> _WaitingLines:
        part = slice(bisect_left(self.indices, start), bisect_left(self.indices, stop))
        return _WaitingLines(self.indices[part], self.rows[part])


class BulkReader:
    """One for each file."""

    def __init__(self, reader: LineReader) -> None:
        self._reader = reader
        self._forms: dict[_Key, LearntForm] = {}
        self._passed_over: set[_Key] = set()
        self._waiting: dict[LearntForm, _WaitingLines] = {}
        self._lines: Sequence[str] = ()
        self._numbers: Sequence[int] = ()

    def forget(self) -> None:
        """Forgets the learnt forms, for when lines take on another meaning, as under a new header."""
        self._forms.clear()
        self._passed_over.clear()

    def look_at_all_lines(self) -> None:
        """Forgets which lines say nothing, for when they may have come to matter, as in a traceback."""
        self._passed_over.clear()

    def read(self, lines: Sequence[str], numbers: Sequence[int]) -> Iterator[Event]:
        self._lines = lines
        self._numbers = numbers
        ranks = self._reader.rank_pattern
        bare = form_key("\n".join(lines)).split(b"\n")
        keys: Sequence[_Key] = bare
        if ranks is not None:
            keys = [(key, rank[0] if rank else None) for key, rank in zip(bare, map(ranks.search, lines))]
        i = 0
        for stop in (*compress(count(1), map(operator.ne, keys, keys[1:])), len(keys)):
            key = keys[i]
            at_once = stop - i
            while i < stop and key not in self._passed_over:
                form = self._forms.get(key)
                if (
                    form is not None
                    and form.pattern is not None
                    and (match := form.pattern.fullmatch(lines[i]))
                ):
                    if (stretch := self._waiting.get(form)) is None:
                        if self._waiting and (
                            any(map(form.clashes, self._waiting)) or form.may_go_back(match.groups())
                        ):
                            yield from self._read_waiting()
                        stretch = _WaitingLines([], [])
                        self._waiting[form] = stretch
                    # The lines with this key that follow are matched in one go, up to the first that differs.
                    more = map(form.pattern.fullmatch, lines[i + 1 : min(stop, i + at_once)])
                    rows = [match.groups(), *map(re.Match.groups, takewhile(bool, more))]  # type: ignore[arg-type]
                    stretch.indices.extend(range(i, i + len(rows)))
                    stretch.rows.extend(rows)
                    i = i + len(rows)
                    at_once = 4 * len(rows)
                    continue
                is_blank = not lines[i].strip()
                if not is_blank and not self._reader.says_nothing(lines[i], numbers[i]):
                    yield from self._read_waiting()
                    outcome = self._in_full(i)
                    yield from outcome.events
                    if self._reader.rank_pattern is not ranks:
                        self.forget()
                        if i + 1 < len(lines):
                            yield from self.read(lines[i + 1 :], numbers[i + 1 :])
                        return
                    self._learn(key, lines[i], outcome)
                elif not is_blank and len(self._passed_over) < _MAX_FORMS:
                    self._learn(key, lines[i], Outcome([], passed_over=True))
                i += 1
            i = stop
        yield from self._read_waiting()

    def _in_full(self, i: int) -> Outcome:
        return self._reader.read_line(self._lines[i], self._numbers[i])

    def _read_waiting(self) -> Iterator[Event]:
        """Reads the lines that were put aside.

        Each form's last line is read in the order of the file, since it sets the place for what follows.
        """
        waiting = self._waiting
        self._waiting = {}
        if waiting:
            yield from self._read_forms(waiting)

    def _read_forms(self, waiting: dict[LearntForm, _WaitingLines]) -> Iterator[Event]:
        """Reads one form after another. If any goes back, as at a relaunch, the order of their lines matters."""
        columns = {
            form: form.columns(rows) for form, (_, rows) in waiting.items() if len(rows) >= _SHORTEST_STRETCH
        }
        if len(waiting) > 1 and None in columns.values():
            indices = sorted(i for each in waiting.values() for i in each.indices)
            middle = indices[len(indices) // 2]
            for start, stop in ((indices[0], middle), (middle, indices[-1] + 1)):
                halves = {form: each.between(start, stop) for form, each in waiting.items()}
                yield from self._read_forms({form: half for form, half in halves.items() if half.rows})
            return
        last = []
        for form, (indices, rows) in waiting.items():
            form.misses = 0
            form.last_row = rows[-1]
            last += indices[-1:] if form in columns else indices
            if form in columns:
                yield from self._all_but_last(form, indices, rows, columns[form])
        for i in sorted(last):
            yield from self._in_full(i).events

    def _all_but_last(
        self, form: LearntForm, indices: list[int], rows: list[Row], columns: Columns | None = None
    ) -> Iterator[Event]:
        """Reads a stretch of lines in bulk.

        Where something is amiss, as at a relaunch, it halves the stretch until few lines need their own look.
        """
        columns = columns or form.columns(rows)
        if columns is not None:
            first = self._in_full(indices[0])
            yield from first.events
            if (middle := self._read_middle(form, first.record, indices, columns)) is not None:
                yield from middle
                return
            indices = indices[1:]
            rows = rows[1:]
        half = len(indices) // 2
        if len(indices) >= _SHORTEST_TO_SPLIT:
            yield from self._all_but_last(form, indices[:half], rows[:half])
            yield from self._narrowing(form, indices[half - 1], rows[half - 1])
            yield from self._all_but_last(form, indices[half:], rows[half:])
            return
        for i, row in zip(indices[:-1], rows):
            yield from self._narrowing(form, i, row)

    def _narrowing(self, form: LearntForm, i: int, row: Row) -> list[Event]:
        outcome = self._in_full(i)
        if outcome.record is not None and kind_of(outcome.record) == form.kind:
            form.narrow(row, outcome.record)
        return outcome.events

    def _read_middle(
        self, form: LearntForm, first: LogRecord | None, indices: list[int], columns: Columns
    ) -> Sequence[Event] | None:
        expected = [column and column[0] for column in columns]
        if first is None or kind_of(first) != form.kind or fields_of(first) != expected:
            return None
        epochs, steps, *values = (column and column[1:-1] for column in columns)
        indices = indices[1:-1]
        # Of lines with one place the last counts, and a bar at 0 shows old figures.
        if columns[1] is not None:
            places: Sequence[object] = list(zip(columns[0], columns[1])) if columns[0] else columns[1]
            keep = list(map(operator.ne, places[1:-1], places[2:]))
            keep = list(map(operator.and_, keep, map(bool, steps or ()))) if first.bar else keep
            if not all(keep):
                indices = list(compress(indices, keep))
                epochs, steps, *values = (
                    each and list(compress(each, keep)) for each in (epochs, steps, *values)
                )
        if not indices:
            return []
        if steps is not None and not all(map(float.is_integer, steps)):
            return None
        numbers, lines = (list(map(each.__getitem__, indices)) for each in (self._numbers, self._lines))
        whole_steps = None if steps is None else list(map(int, steps))
        return self._reader.read_more(first, Bulk(epochs, whole_steps, values, numbers, lines))  # type: ignore[arg-type]

    def _learn(self, key: _Key, line: str, outcome: Outcome) -> None:
        if len(self._forms) + len(self._passed_over) > 2 * _MAX_FORMS:
            self.forget()
        form = self._forms.get(key)
        record = outcome.record
        if outcome.redundant or (outcome.passed_over and form is None and _is_telling(key)):
            self._passed_over.add(key)
        if record is None or record.step_is_inferred or record.incomplete or len(line) > _LONGEST_LINE:
            return
        if form is not None and form.lines_seen >= LINES_TO_LEARN:
            form.misses += 1
            if form.misses < _MAX_MISSES * (1 if form.pattern else 50):
                return
            form = None
        if form is None or not form.learn(line, record):
            self._forms[key] = LearntForm(line, record)


def _is_telling(key: _Key) -> bool:
    """Whether a line's key is long enough to tell its form. A shorter key may be that of a table's rows too."""
    return len(key if isinstance(key, bytes) else key[0]) > 2
