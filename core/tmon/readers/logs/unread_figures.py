"""Checks that every figure in a log has been accounted for, whatever its name and whichever reader had its line.

A figure is a number with decimals, or a percentage. It is accounted for if it equals a value that was read nearby,
or if the words beside it show it to be a clock, a gauge or a setting. Any other figure may be a result that the
readers have missed.
"""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from ...common import metric_names as names
from ...common.masking import masked
from ...common.wording import counted
from .line_forms import form_key

_MAX_FORMS = 2000
_LINES_OF_A_FORM = 24  # After so many, a form is known, and its lines may be skipped or read in bulk.
_RECENT_VALUES = 200
_NEAREST_VALUES = 16
_FEW_DIGITS = 200
_RECORDS_TO_WAIT = 4
_MAX_DECIMALS = 10
_LONGEST_LINE = 1000
_WORDS_OF_A_NAME = 5
_MAX_WORDS = 12  # A sentence may name a result further from its figure.
_QUOTED_CHARACTERS = 60
_REFUSED = b"\n"  # No line's key has it.

_HAS_FIGURE = re.compile(r"\.\d|\d ?%(?!\|)")
_FIGURE = re.compile(
    r"(?<![\w./\\@$-])(?<!\d:)(?P<figure>-?(?:\d+\.(?P<decimals>\d+)(?:e(?P<exponent>[-+]?\d{1,2}))?|\d{1,3}(?= ?%)))"
    r"(?![\w/\\]|[.:-]\d)(?P<percent> ?%)?(?=(?P<average> *\((?:avg:? ?)? *-?\d+\.\d)?)"
)
_BAR = re.compile(r"\d{1,3}%\|[^|]*\|[^\[]{0,40}\[[\d:<?]+, *[\d.?]+ ?[a-z]+/[a-z]+")
# What hides a figure or its name: pycocotools' thresholds, and the letters and slashes of `score(p/r): 79.48/73.10`.
_CLUTTER = re.compile(r"@\[ IoU=[^\]]*\]|\([a-zA-Z](?:/[a-zA-Z]1?)+\)|(?<=\d)/(?=\d+\.\d)")
# A line of a printed tensor or list.
_ARRAY = re.compile(r"\d,\s*$|^[-\d.\s]+\]|\[ *-?\d+\.\d+(?:e[-+]\d+)?[, ]|\d\.\d+, +-?\d+\.\d+\]")
_NAMED_LIST = re.compile(r"[\w ]+: *\[[^\[\]]*\]$")
_LABEL_END = re.compile(r"\w['\")]? *[:=] *$")
_WORD = re.compile(r"(?<=per)sec|[^\W\d_]+?per(?=sec)|[^\W\d_]+\d*")  # `SamplesPerSec` ends in a unit.
_UNIT = re.compile(
    r" ?\(?(?:[a-z]+ ?(?:/|per )[a-z]+(?![\w^])|ms|s|h|m|k|b|g|x|secs?|seconds?|min\w*|hours?|[kmgt]i?b)\b(?! *[:=])"
)
# A figure under a name with one of these words does not say how good the model is.
_GAUGES = names.word_set(
    """time times timer timing finished took taken elapsed eta duration runtime latency speed throughput sec second
    seconds fps mem memory vram ram gpu cpu allocated reserved size params parameters flops flos tflops mfu
    version progress lr rate scale temperature dropout decay momentum eps epsilon"""
)
_OUTCOMES = names.word_set("performance metric result")
# The figures that follow one of these repeat earlier values.
_RECALLS = names.word_set(
    """best better lowest highest minimum maximum improve improved improving improvement decreased increased saving
    saved early patience"""
)


class _Figure(NamedTuple):
    """One number as it is printed."""

    value: float
    rounding: float  # Half of its last digit.
    is_objective: bool  # The words before it name a loss or a score.
    end: int  # Its place in the line.
    is_recalled: bool = False  # It is a best so far.

    @property
    def reach(self) -> int:
        """How many of the latest values it may repeat. With few digits, it equals one of many by chance."""
        return _RECENT_VALUES if abs(self.value) > _FEW_DIGITS * self.rounding else _NEAREST_VALUES

    def equals(self, value: float) -> bool:
        """Whether it may be this value, if either is rounded or is a percentage."""
        if any(abs(self.value - value * scale) <= self.rounding for scale in (1, 100, 0.01)):
            return True
        is_close = math.isclose(self.value, value, rel_tol=1e-3)
        return is_close and any(round(self.value, digits) == value for digits in range(_MAX_DECIMALS))


@dataclass
class _UnreadLine:
    """A line with figures that no value has accounted for yet."""

    source: str
    text: str
    figures: list[_Figure]
    follows_training: bool

    @property
    def names_objective(self) -> bool:
        return any(figure.is_objective for figure in self.figures)


@dataclass
class _Form:
    """The lines that differ only in their numbers."""

    count: int = 0  # Of those that have been checked.
    total: int = 0
    unread: list[_UnreadLine] = field(default_factory=list)
    recalled: set[float] = field(default_factory=set)  # Its figures that are a best so far.

    @property
    def unread_count(self) -> int:
        """The lines that were not checked count too, if none of those that were checked has been read."""
        count = len([line for line in self.unread if line.figures])
        return self.total if count == self.count else count

    def first_missed_result(self, has_evaluations: bool) -> _UnreadLine | None:
        """Returns the first line, unless the figures are constant or all come before training, as settings do."""
        lines = [line for line in self.unread if line.figures]
        if not lines or 2 * len(lines) <= self.count:
            return None
        varies = len({tuple(figure.value for figure in line.figures) for line in lines}) > 1
        if varies and self.count == _LINES_OF_A_FORM:
            return lines[0]
        is_result = lines[0].names_objective or (bool(self.recalled) and not has_evaluations)
        return lines[0] if lines[-1].follows_training and (varies or is_result) else None


class UnreadFigures:
    """One for each log. It is told of each value that is read, and then of the line that held it."""

    def __init__(self) -> None:
        self._forms: dict[bytes, _Form] = {}
        self._in_doubt: dict[bytes, _Form] = {}  # Those with an unread line.
        self._values: deque[float] = deque(maxlen=_RECENT_VALUES)
        # A summary may yet repeat the latest lines, so they are held against the next few records.
        self._latest: deque[_UnreadLine] = deque(maxlen=_LINES_OF_A_FORM)
        self._records_since = 0

    def wants(self, line: str) -> bool:
        """Whether this line must be seen, and so may not be skipped."""
        return self._open_form(line) is not None

    def forget_settings(self) -> None:
        """Forgets the lines before the first value that name no objective. They count again if more of them come."""
        self._in_doubt = {key: form for key, form in self._in_doubt.items() if form.unread[0].names_objective}
        self._forms = dict(self._in_doubt)

    def see_values(self, values: Sequence[float]) -> None:
        self._values.extend(values)
        for line in self._latest:
            line.figures = _without(line.figures, values)
        self._records_since += 1
        if self._records_since == _RECORDS_TO_WAIT:
            self._latest.clear()

    def see_line(self, line: str, source: str, gave_values: bool, is_refused: bool = False) -> None:
        """Takes a line. Of one that gave values, only the figures that are named as results must be among them.

        A line whose results the reader has found and refused is checked apart from those of its form that were read.
        """
        key = _key(line) + (_REFUSED if is_refused else b"")
        form = self._open_form(line, key)
        if form is None:
            return
        form.count += 1
        text = _CLUTTER.sub(" ", _BAR.sub("|", line))
        printed = [each for each in _figures_in(text.lower()) if each.value not in form.recalled]
        form.recalled.update(each.value for each in printed if each.is_recalled)
        figures = _without(printed, self._values)
        figures = [figure for figure in figures if figure.is_objective or not gave_values]
        if figures:
            unread = _UnreadLine(source, text, figures, follows_training=bool(self._values))
            form.unread.append(unread)
            form.total += is_refused
            self._in_doubt[key] = form
            self._latest.append(unread)
            self._records_since = 0

    def excuse(self, line: str) -> None:
        """Takes a line whose figures are accounted for in another way. So are those of its form before it."""
        self._in_doubt.pop(_key(line), None)

    def count_lines(self, text: str) -> None:
        """Counts the lines of each form in doubt, including those that were skipped, once this text has been read."""
        if self._in_doubt:
            lines = [line for line in text.replace("\r", "\n").split("\n") if "." in line or "%" in line]
            counts = Counter(_key("\n".join(lines)).split(b"\n"))
            for key in counts.keys() & self._in_doubt.keys():
                self._in_doubt[key].total += counts[key]

    def note(self, has_evaluations: bool) -> str:
        """In a log that has given no evaluation, even one unread best so far may be its only result."""
        firsts = ((form.first_missed_result(has_evaluations), form) for form in self._in_doubt.values())
        missed = [(line, form) for line, form in firsts if line]
        if not missed:
            return ""
        counts = [form.unread_count for _, form in missed]
        lines = counted(sum(counts), "line")
        if counts != [form.total for _, form in missed]:
            lines += " or more"
        shown = max((line for line, _ in missed), key=lambda line: line.names_objective)
        return f'Figures were not read in {lines}. {shown.source} has "{_quoted(shown)}".'

    def _open_form(self, line: str, key: bytes = b"") -> _Form | None:
        if len(line) > _LONGEST_LINE or not _HAS_FIGURE.search(line):
            return None
        key = key or _key(line)
        if key not in self._forms and len(self._forms) < _MAX_FORMS:
            self._forms[key] = _Form()
        form = self._forms.get(key)
        return form if form is not None and form.count < _LINES_OF_A_FORM else None


def _key(text: str) -> bytes:
    return form_key(text).translate(None, b",\t\b\0")


def _without(figures: list[_Figure], values: Sequence[float]) -> list[_Figure]:
    return [
        figure for figure in figures if not any(map(figure.equals, islice(reversed(values), figure.reach)))
    ]


def _figures_in(text: str) -> Iterator[_Figure]:
    """Yields the figures of a line in lower case that may be results."""
    is_array = bool(_ARRAY.search(text)) and not _NAMED_LIST.match(text)
    start = 0
    name: list[str] = []  # The figures of a list share the name before it.
    for match in _FIGURE.finditer(text):
        words = _WORD.findall(text, start, match.start())
        if not _RECALLS.isdisjoint(words):
            yield from _best_so_far(text, match)
            return
        name = words[-_MAX_WORDS:] or name
        start = match.end("figure")
        if match["average"] or _UNIT.match(text, start):
            continue
        if name[-1:] == ["epoch"] and not _names_a_result(tuple(name)):
            continue
        value = float(match["figure"])
        is_objective = _names_a_result(tuple(name))
        is_labelled = bool(match["percent"] and match["decimals"]) or bool(
            _LABEL_END.search(text, 0, match.start())
        )
        decimals = len(match["decimals"] or "")
        if decimals < 2 and not (is_objective and is_labelled):
            continue  # Such as a version.
        if is_objective or (value % 1 and _GAUGES.isdisjoint(name[-_WORDS_OF_A_NAME:]) and not is_array):
            rounding = 0.51 * 10 ** (int(match["exponent"] or 0) - decimals)
            yield _Figure(value, rounding, is_objective, match.end())


def _names_an_evaluation(words: list[str]) -> bool:
    return any(names.SPLITS.get(word, "train") != "train" for word in words)


def _best_so_far(text: str, first: re.Match[str]) -> Iterator[_Figure]:
    """Yields the last figure of a line that recalls an objective of no split, which no other line may have given."""
    *_, last = _FIGURE.finditer(text, first.start())
    words = _WORD.findall(text, 0, last.start())
    if not names.SPLITS.keys().isdisjoint(words[-_WORDS_OF_A_NAME:]) or _names_an_evaluation(words):
        return
    decimals = len(last["decimals"] or "")
    if (
        decimals >= 2
        and any(map(names.is_objective, words))
        and _GAUGES.isdisjoint(words[-_WORDS_OF_A_NAME:])
    ):
        rounding = 0.51 * 10 ** (int(last["exponent"] or 0) - decimals)
        yield _Figure(float(last["figure"]), rounding, False, last.end(), is_recalled=True)


@lru_cache(maxsize=4096)
def _names_a_result(words: tuple[str, ...]) -> bool:
    """Whether the words before a figure name an objective, or only a split, as in `train: 0.5 val: 0.6`."""
    name = words[-_WORDS_OF_A_NAME:]
    if names.is_objective(" ".join(name)) or (
        words and (words[-1] in names.SPLITS or words[-1] in _OUTCOMES)
    ):
        return True
    return _GAUGES.isdisjoint(name) and names.is_objective(" ".join(words))


def _quoted(line: _UnreadLine) -> str:
    """Returns the part of a line that ends with its last unread figure."""
    text = " ".join(masked(line.text[: line.figures[-1].end]).split())
    return text if len(text) <= _QUOTED_CHARACTERS else f"…{text[-_QUOTED_CHARACTERS:]}"
