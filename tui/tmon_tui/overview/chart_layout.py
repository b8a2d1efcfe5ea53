"""Shares the Overview's room out among its charts."""

from __future__ import annotations

from collections.abc import Sequence

from ..boxes import shares_of, side_by_side
from ..text import Line
from .chart_panels import ChartPanel

TALLEST_CHART = 14
_SMALL_WIDTH = 32
_SMALL_HEIGHT = 7
_MIN_HEIGHT = 4
_TWO_COLUMNS = 120


class ChartLayout:
    """Lays out the charts. The first chart is large. The others fill a grid to its right, and then a row below."""

    def __init__(self, charts: Sequence[ChartPanel], width: int, room: int) -> None:
        self._width = width
        self._height = min(room, TALLEST_CHART)
        charts = charts if room >= _MIN_HEIGHT + 1 else []
        columns = 0 if width < 2 * _SMALL_WIDTH + 10 else 1 if width < _TWO_COLUMNS else 2
        least = _SMALL_HEIGHT - 2 if any(not panel.figure for panel in charts[:2]) else _MIN_HEIGHT
        self._rows = min(3 if columns == 1 else 2, self._height // least)
        beside = 1 + columns * self._rows
        below = width // (_SMALL_WIDTH + 8) if room >= TALLEST_CHART + _SMALL_HEIGHT else 0
        self._beside = charts[1:beside]
        self._below = charts[beside : beside + below]
        if len(self._below) == 1:  # A row to itself would be too much for one of the least wanted.
            self._below = []
        self.shown = [*charts[:1], *self._beside, *self._below]

    def draw(self, log: bool | None) -> list[Line]:
        if not self.shown:
            return []
        small = max(_SMALL_WIDTH, self._width // 4)
        stacks = [self._beside[at : at + self._rows] for at in range(0, len(self._beside), self._rows)]
        columns = [self.shown[0].draw(self._width - small * len(stacks), self._height, log)]
        for stack in stacks:
            heights = shares_of(self._height, len(stack))
            columns.append(
                [row for panel, tall in zip(stack, heights) for row in panel.draw(small, tall, log)]
            )
        widths = shares_of(self._width, len(self._below))
        below = (panel.draw(wide, _SMALL_HEIGHT, log) for panel, wide in zip(self._below, widths))
        return [*side_by_side(*columns), *side_by_side(*below)]
