"""The top of the Time screen: the causes of the mean step's time."""

from __future__ import annotations

import os

from tmon.common.wording import counted, short_time
from tmon.report.speed.causes import Cause, mean_step
from tmon.report.speed.compiling import is_compiling
from tmon.run.run import Run

from .step_bars import gauge
from .text import Line, cut, length, line, wrapped

_MIN_SHARE = 0.01
_MIN_SHARE_FOR_ADVICE = 0.1
_WIDE = 130
_TALL = 36
_ROW_WIDTH = 64  # Beside its advice.
_FUNCTION_WIDTH = 24
_USEFUL = ("compute", "optimizer")  # A healthy step is made of these.


def compiling_lines(run: Run, rank: int | None) -> list[Line]:
    if is_compiling(run, rank):
        return [line("The job is compiling. Its steps go on when that is done.", "warning strong")]
    return []


def cause_lines(run: Run, rank: int | None, width: int, height: int) -> list[Line]:
    """Returns a heading and a row for each of the largest causes.

    A wide screen has each one's advice in its row. A narrow one has only that of the largest waste, below them.
    """
    step = mean_step(run, rank)
    if step is None:
        return []
    causes = [cause for cause in step.causes if cause.share >= _MIN_SHARE][: 6 if height >= _TALL else 3]
    whose = f" of rank {step.rank}" if run.world > 1 else ""
    heading = [
        (f"mean step {short_time(step.seconds)}", "strong"),
        (f"   by cause, over {counted(step.steps, 'step')}{whose}", "faint"),
    ]
    if width >= _WIDE and height >= _TALL:
        row_width = _ROW_WIDTH
        if any(cause.function for cause in causes):
            row_width += min(_FUNCTION_WIDTH, width - _WIDE)
        return [heading, *(row for cause in causes for row in _with_advice(cause, row_width, width)), line()]
    wastes = [
        cause for cause in causes if cause.cause not in _USEFUL and cause.share >= _MIN_SHARE_FOR_ADVICE
    ]
    chosen = (wastes or causes)[0]
    advice = wrapped(f"{chosen.cause}: {chosen.advice}", width, "faint", most=2)
    return [heading, *(_row(cause, 20, width) for cause in causes), *advice]


def _row(cause: Cause, bar_width: int, width: int) -> Line:
    spans = [
        (f"{cause.cause:<14}", ""),
        (f"{short_time(cause.seconds):>8} {cause.share:4.0%} ", ""),
        *gauge(cause.share, bar_width, "accent" if cause.cause in _USEFUL else "second"),
    ]
    room = width - length(spans) - 1
    place = os.path.basename(cause.source or "")
    if cause.function:
        place += f" in {cause.function}"
    return [*spans, (f" {cut(place, room):<{room}}", "")]


def _with_advice(cause: Cause, row_width: int, width: int) -> list[Line]:
    row = _row(cause, 12, row_width)
    indent = row_width + 1
    first, *rest = wrapped(cause.advice, width - indent, "faint", most=2)
    return [[*row, (" ", ""), *first], *([(" " * indent, ""), *more] for more in rest)]
