"""Frames round lines of text, and frames side by side."""

from __future__ import annotations

from collections.abc import Sequence

from .text import Line, exactly, length, line

_EDGE = "faint"


def box(title: Line, body: Sequence[Line], width: int, height: int, foot: Line | None = None) -> list[Line]:
    """Takes exactly `width` by `height`. The title is set into the top edge, and `foot` is the bottom one."""
    inner = width - 2
    title = exactly(title, min(length(title), inner - 2))
    rule = "─" * (inner - length(title) - 2)
    rows = [*body[: height - 2], *[line()] * (height - 2 - len(body))]
    return [
        [("╭ ", _EDGE), *title, (f" {rule}╮", _EDGE)],
        *([("│", _EDGE), *exactly(row, inner), ("│", _EDGE)] for row in rows),
        [("╰", _EDGE), *exactly(foot or line("─" * inner, _EDGE), inner), ("╯", _EDGE)],
    ]


def side_by_side(*columns: Sequence[Line]) -> list[Line]:
    """Joins columns that are equally tall, and whose lines are each as wide as their column."""
    return [[span for part in parts for span in part] for parts in zip(*columns)]


def shares_of(total: int, count: int) -> list[int]:
    """`total` in `count` whole parts that differ by 1 at most."""
    return [(total + count - 1 - at) // count for at in range(count)]
