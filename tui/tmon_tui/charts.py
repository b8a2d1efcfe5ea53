"""Curves, histograms and heat strips, as lines of text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tmon.rules.measurement import FLOAT_RANGES
from tmon.summary import LOWEST_EXPONENT
from tmon.tables.spark import BLOCKS, NOT_FINITE
from tmon.wording import number

from .text import Line, cut, fitted, line

_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # Of a braille cell, by row and column.
_TONES = ("accent", "second", "best", "warning")
_MARKS = ("", "o", "x", "+")  # So that curves differ without colour too.
_AXIS = 8


class Curve(NamedTuple):
    name: str
    points: Sequence[tuple[float, float]]


def chart(curves: Sequence[Curve], width: int, height: int, log: bool, title: str, x_name: str) -> list[Line]:
    """Takes `height` lines, with its title and its axis. A `!` on the axis marks a value that was not finite."""
    curves = [curve for curve in curves if curve.points]
    rows, columns = height - 2, width - _AXIS - 1
    if not curves or rows < 2 or columns < 10:
        return []
    finite = [y for curve in curves for _, y in curve.points if math.isfinite(y)]
    log = log and bool(finite) and min(finite) > 0
    scale = math.log10 if log else lambda y: y / 2  # Halved, so that no span overflows.
    low, high = (scale(min(finite)), scale(max(finite))) if finite else (0.0, 0.0)
    first = min(x for curve in curves for x, _ in curve.points)
    last = max(x for curve in curves for x, _ in curve.points)

    def across(x: float) -> int:
        return round((x - first) / ((last - first) or 1) * (2 * columns - 1))

    def down(y: float) -> int:
        return round((high - scale(y)) / (high - low) * (4 * rows - 1)) if high > low else 2 * rows

    cells: dict[tuple[int, int], tuple[str, str]] = {}
    marks: set[int] = set()
    for i, curve in enumerate(curves):
        dots = [(across(x), down(y) if math.isfinite(y) else None) for x, y in curve.points]
        marks.update(x // 2 for x, y in dots if y is None)
        _draw(cells, dots, _TONES[i % 4], _MARKS[i % 4])

    legend = [(1, line(f"{_MARKS[i % 4] or '⠒'} {c.name}", _TONES[i % 4])) for i, c in enumerate(curves)]
    heading = [
        (0, line(title + (", log scale" if log else ""), "strong")),
        *(legend if len(curves) > 1 else []),
    ]
    heading += [(0, line(f"{NOT_FINITE} not finite", "error"))] if marks else []
    lines = [fitted(heading, width)]
    values = [high - (high - low) * row / (rows - 1) for row in range(rows)]
    values = [10**value if log else 2 * value for value in values]
    labelled = (
        {0, rows - 1, *([rows // 2] if rows > 3 else [])} if high > low else {rows // 2} if finite else set()
    )
    digits = next(
        (d for d in (3, 4, 5) if len({number(values[row], d) for row in labelled}) == len(labelled)), 6
    )
    for row in range(rows):
        label = number(values[row], digits) if row in labelled else ""
        label = label if len(label) <= _AXIS else number(values[row], 2)
        plotted = (cells.get((row, column), (" ", "")) for column in range(columns))
        lines.append([(f"{label:>{_AXIS}}{'┤' if label else '│'}", "faint"), *plotted])
    return [*lines, _x_axis(first, last, columns, marks, x_name)]


def _draw(
    cells: dict[tuple[int, int], tuple[str, str]], dots: list[tuple[int, int | None]], tone: str, mark: str
) -> None:
    bits: dict[tuple[int, int], int] = {}
    distinct = [dot for dot, before in zip(dots, [None, *dots]) if dot != before]
    for (x0, y0), (x1, y1) in pairwise([*distinct[:1], *distinct]):
        if y1 is None:
            continue
        count = 1 if y0 is None else max(abs(x1 - x0), abs(y1 - y0), 1)
        for i in range(count):
            x, y = x1 + (x0 - x1) * i // count, y1 + ((y1 if y0 is None else y0) - y1) * i // count
            bits[y // 4, x // 2] = bits.get((y // 4, x // 2), 0) | _DOTS[y % 4][x % 2]
    cells.update({place: (chr(0x2800 + pattern), tone) for place, pattern in bits.items()})
    if mark:
        cells.update(
            {(y // 4, x // 2): (mark, tone) for x, y in dots[:: len(dots) // 24 + 1] if y is not None}
        )


def _x_axis(first: float, last: float, columns: int, marks: set[int], name: str) -> Line:
    ends = [f"{x:,.0f}" if x == int(x) else f"{x:.4g}" for x in (first, last)]
    text = f"{ends[0]} ".ljust(columns - len(ends[1]) - 1, "─") + f" {ends[1]}"
    # A mark that falls on a label moves off it, so that both can be read.
    marks = {min(max(mark, len(ends[0])), columns - len(ends[1]) - 1) for mark in marks}
    spans = [(NOT_FINITE, "error") if i in marks else (letter, "faint") for i, letter in enumerate(text)]
    return [(f"{name:>{_AXIS}} ", "faint"), *spans]


def histogram(counts: Sequence[int], dtype: str, width: int, height: int = 3) -> list[Line]:
    """Magnitudes by power of two, on an axis that runs over all that the dtype can hold."""
    used = [LOWEST_EXPONENT + i for i, count in enumerate(counts) if count]
    if not used:
        return [line("No value is finite and non-zero.", "faint")]
    largest, normal, spacing = FLOAT_RANGES.get("float32" if dtype == "float64" else dtype, (0, 0, 0))
    first, last = (
        (round(math.log2(normal * spacing)), int(math.log2(largest))) if largest else (used[0], used[-1])
    )
    first, last = min(first, used[0]), max(last, used[-1])
    if last - first >= width:  # Too many to show: the values keep their detail, and the ends are named.
        spare = max(0, width - (used[-1] - used[0] + 1))
        first, last = max(first, used[0] - spare // 2), min(last, used[-1] + spare // 2)
    bins, span = counts[first - LOWEST_EXPONENT : last - LOWEST_EXPONENT + 1], last - first + 1
    per_bin = max(1, width // span)
    bars = (
        [sum(bins[i * span // width : (i + 1) * span // width]) for i in range(width)]
        if span > width
        else bins
    )
    eighths = [math.ceil(count / max(bars) * height * 8) for count in bars]
    lines = [
        line(
            "".join((" " + BLOCKS)[max(0, min(8, level - 8 * row))] * per_bin for level in eighths), "accent"
        )
        for row in reversed(range(height))
    ]
    left, right, length = number(2.0**first, 2), number(2.0 ** (last + 1), 2), len(bars) * per_bin
    lines.append(line(f"{left} ".ljust(length - len(right) - 1, "─") + f" {right}", "faint"))
    about = f"Values lie from {number(2.0 ** used[0], 2)} to {number(2.0 ** (used[-1] + 1), 2)}"
    if dtype in FLOAT_RANGES:
        about += f"; {dtype} holds {number(FLOAT_RANGES[dtype][1], 2)} to {number(FLOAT_RANGES[dtype][0], 2)} in full"
    return [*lines, line(cut(f"{about}.", width), "faint")]


def heat_strip(values: Sequence[float], width: int, marked: Sequence[int] = ()) -> list[Line]:
    """A character for each channel, or for the highest of several."""
    group = -(-len(values) // width)
    finite = list(filter(math.isfinite, values))
    low, high = min(0.0, *finite) if finite else 0.0, max(finite, default=0.0)
    spans, flagged = [], {channel // group for channel in marked}
    for at in range(0, len(values), group or 1):
        part = values[at : at + group]
        if not all(map(math.isfinite, part)):
            spans.append((NOT_FINITE, "error"))
            continue
        level = int((max(part) / 2 - low / 2) / ((high / 2 - low / 2) or 1) * 7.999)
        spans.append((BLOCKS[level] if any(part) else "_", "warning" if at // group in flagged else "accent"))
    pointers = "".join("^" if i in flagged else " " for i in range(len(spans)))
    return [spans, *([line(pointers, "warning")] if marked else [])]
