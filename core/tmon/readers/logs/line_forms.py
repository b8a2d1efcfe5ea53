"""Learns which number is which in lines that differ only in their numbers."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence

from .numerals import GROUPED
from .records import LogRecord, is_position

LINES_TO_LEARN = 6

# Alternatives match much faster than optional groups do.
_VALUE = r"(?:\d+\.\d+|\d+|\.\d+)(?:[eE][-+]?\d+|)"
# A number that is part of a word, as in `top5`, is part of the form.
_NUMERAL = re.compile(rf"((?:(?<![\w.-])-|(?<![\w.@])){_VALUE})")
_WITH_COMMAS = re.compile(rf"((?<![\w.@-])(?<!\d:){GROUPED}(?!\d)|{_NUMERAL.pattern[1:-1]})")
_VARYING = b"0123456789.+-eE #"
_BAR = re.compile(r"(?<=%)\|[^|]*\|")

Row = tuple[str, ...]  # The numbers of one line that may be fields.
Columns = list[list[float] | None]  # The epoch, the step and each value. None for one that the lines lack.


class LearntForm:
    """A kind of line. Its fields are the epoch, the step and each value, in that order."""

    def __init__(self, line: str, record: LogRecord) -> None:
        self.kind = kind_of(record)
        self.metrics = frozenset((split or "train", name) for split, name, _ in record.values)
        self.pattern: re.Pattern[str] | None = None
        self.lines_seen = 1
        self.misses = 0
        self.last_row: Row | None = None  # Of those that have been read in bulk.
        self._takes_epoch = record.placed_by_context or record.epoch is None
        self._numeral = _NUMERAL
        if "," in line and set() in self._read(line, record)[1]:
            self._numeral = _WITH_COMMAS
        # For each field, the numbers of the line that have always been equal to it. None if the line lacks it.
        parts, self._slots = self._read(line, record)
        self._pieces = _pieces(parts)
        self._groups: list[list[int]] = []  # The slots, as groups of the pattern.

    def learn(self, line: str, record: LogRecord) -> bool:
        """Learns from one more line. False if the line is of another form."""
        parts, slots = self._read(line, record)
        if (self._pieces, self.kind) != (_pieces(parts), kind_of(record)):
            return False
        self._slots = [old and new and old & new for old, new in zip(self._slots, slots)]
        self.lines_seen += 1
        if self.lines_seen == LINES_TO_LEARN and set() not in self._slots:
            self._compile(parts)
        return True

    def narrow(self, row: Row, record: LogRecord) -> None:
        """Drops the numbers that were equal to a field only by chance, as this line shows."""
        for i, (groups, value) in enumerate(zip(self._groups, fields_of(record))):
            self._groups[i] = [group for group in groups if _number(row[group]) == value] or groups

    def clashes(self, other: LearntForm) -> bool:
        """Whether the order of their lines matters."""
        sets_epoch = (self._slots[0] is not None, other._slots[0] is not None)
        takes_epoch = (other._takes_epoch, self._takes_epoch)
        return bool(self.metrics & other.metrics) or any(map(operator.and_, sets_epoch, takes_epoch))

    def may_go_back(self, row: Row) -> bool:
        """Whether a line may be a relaunch's first, which voids values and so must be read in its turn."""
        return self.last_row is None or self.columns([self.last_row, row]) is None

    def columns(self, rows: Sequence[Row]) -> Columns | None:
        """Returns the values of many lines of this form, by field.

        None if the lines go backwards, or leave it open which number a field is.
        """
        numerals = list(zip(*rows))
        convert = float if self._numeral is _NUMERAL else _number
        columns: Columns = []
        for groups in self._groups:
            column = list(map(convert, numerals[groups[0]])) if groups else None
            rivals = (numerals[group] for group in groups[1:] if numerals[group] != numerals[groups[0]])
            if any(list(map(convert, rival)) != column for rival in rivals):
                return None
            columns.append(column)
        epochs, steps = columns[:2]
        if not all(is_position(extreme(axis)) for axis in (epochs, steps) if axis for extreme in (min, max)):
            return None
        places: Sequence[object] = list(zip(epochs, steps)) if epochs and steps else epochs or steps or ()
        return columns if all(map(operator.le, places, places[1:])) else None  # type: ignore[arg-type]

    def _read(self, line: str, record: LogRecord) -> tuple[list[str], list[set[int] | None]]:
        parts = self._numeral.split(_BAR.sub("|\0|", line))
        numerals = list(map(_number, parts[1::2]))
        return parts, [
            None if value is None else {i for i, numeral in enumerate(numerals) if numeral == value}
            for value in fields_of(record)
        ]

    def _compile(self, parts: list[str]) -> None:
        used = sorted({slot for slots in self._slots for slot in slots or ()})
        named = {word for _, name in self.metrics for word in _NUMERAL.findall(name)}
        pattern = ""
        for slot, (piece, numeral) in enumerate(zip(parts[::2], parts[1::2])):
            bare = piece.rstrip(" ")
            # Numbers are padded to a width, but a space must stay between a word or a number and the next.
            gap = " +" if bare != piece and (bare[-1:].isalnum() or (slot and not bare)) else " *"
            sign = "" if bare == piece and re.search(r"[\w.-]$", piece) else "-?"
            if "," in numeral:
                number = GROUPED
            elif self._slots[1] == {slot}:
                number = r"\d{1,15}"
            elif self._slots[0] == {slot}:
                number = r"\d{1,9}(?:\.\d+|)(?:e-\d+|)"
            else:
                number = re.escape(numeral) if numeral in named and slot not in used else sign + _VALUE
            pattern += _literal(bare) + gap + (f"({number})" if slot in used else number)
        self.pattern = re.compile(pattern + _literal(parts[-1]), re.ASCII)
        self._groups = [[used.index(slot) for slot in sorted(slots or ())] for slots in self._slots]


def form_key(text: str) -> bytes:
    """Returns a text without its numbers, spaces and bars, so that the lines of one form have one key."""
    return text.encode("ascii", "ignore").translate(None, _VARYING)


def fields_of(record: LogRecord) -> list[float | None]:
    epoch = None if record.placed_by_context else record.epoch
    return [epoch, record.step, *(value for _, _, value in record.values)]


def kind_of(record: LogRecord) -> tuple[object, ...]:
    """Returns what two records of the same form share: everything but their numbers."""
    flags = record.placed_by_context, record.bar, record.running, record.remark, record.rank
    return *flags, record.epoch is None, record.step is None, *(value[:2] for value in record.values)


def _number(numeral: str) -> float:
    return float(numeral.replace(",", ""))


def _pieces(parts: list[str]) -> list[str]:
    return [" ".join(piece.split()) for piece in parts[::2]]


def _literal(text: str) -> str:
    return re.sub(r"(?:\\ )+", " +", re.escape(text)).replace("\0", "[^|]*")
