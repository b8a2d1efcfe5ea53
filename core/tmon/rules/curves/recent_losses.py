"""The losses of one curve, cut into blocks for the rules that judge hundreds of steps."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice

from ..base import StepRow
from ..log_table import LogTable

FIRST_POINTS = 10
BLOCK_STEPS = 25
WINDOW = 50
_KEPT = 4 * WINDOW  # So that a finding can tell where a change began.
_POINTS_TO_GROW_A_BLOCK = 100  # A block holds at least one point for each this many of the curve.


class RecentLosses:
    """The first and the latest finite losses of a curve, which are its points.

    A job gives a point for each step, and a log often gives one for many. So a block is counted in steps.
    """

    def __init__(self) -> None:
        self.points = 0
        self.steps = 0
        self.unseen = 0  # Rows without a finite loss.
        self.negative = False
        self.first: list[tuple[StepRow, float]] = []
        self.rows: deque[StepRow] = deque(maxlen=_KEPT)
        self.values: deque[float] = deque(maxlen=_KEPT)
        self.times: deque[int] = deque(maxlen=WINDOW)  # The value of `steps` at each of the latest points.
        self.block_points = 0
        self._block_end = FIRST_POINTS + BLOCK_STEPS
        self._block_start = 0

    def add(self, row: StepRow, loss: float | None) -> bool:
        """Adds a row, and returns whether it ends a block."""
        if loss is None or not math.isfinite(loss):
            self.unseen += 1
            if row.rank is None:  # A log may give its loss less often than its other figures.
                self.steps += row.span
            return False
        self.points += 1
        self.steps += row.span
        if loss < 0:
            self.negative = True
        if self.points <= FIRST_POINTS:
            self.first.append((row, loss))
        self.rows.append(row)
        self.values.append(loss)
        self.times.append(self.steps)
        if self.steps < self._block_end:
            return False
        # The blocks of a long log hold several points, however far apart those are, so that it is judged quickly.
        if self.points - self._block_start < min(BLOCK_STEPS, self.points // _POINTS_TO_GROW_A_BLOCK):
            return False
        self.block_points = min(self.points - self._block_start, BLOCK_STEPS)
        self._block_start = self.points
        self._block_end = self.steps + BLOCK_STEPS
        return True

    @property
    def can_skip(self) -> bool:
        """Whether a block has just ended, in a curve so long that every block has BLOCK_STEPS points."""
        return self.points == self._block_start and self.points >= BLOCK_STEPS * _POINTS_TO_GROW_A_BLOCK

    def skip(self, table: LogTable, start: int, is_quiet: Callable[[Sequence[float]], bool]) -> int:
        """Skips whole blocks while the stretches of losses are quiet, and returns the row to go on from.

        The last quiet stretch is not skipped, so that it fills `rows`, `values` and `times` again.
        """
        losses = table.curve("loss")
        first = losses.first_from(start)
        end = first
        while end + _KEPT <= len(losses.values) and is_quiet(losses.values[end : end + _KEPT]):
            end += _KEPT
        skipped = losses.values[first : max(first, end - _KEPT)]
        if not skipped or not is_quiet(self.values):
            return start
        stop = losses.row_of(first + len(skipped))
        self.points += len(skipped)
        self.steps += table.steps_in(start, stop)
        self.negative = self.negative or min(skipped) < 0
        self._block_start = self.points
        return stop

    def last(self, count: int) -> list[float]:
        return list(islice(reversed(self.values), count))[::-1]

    @property
    def began_late(self) -> bool:
        """Whether the first point is from the middle of a run, as after an attach or a resumption."""
        row = self.first[0][0]
        stride = self.first[1][0].step - row.step if len(self.first) > 1 and row.rank is None else 1
        later_epoch = row.rank is None and (row.epoch or 0) > 1
        return later_epoch or (row.numbered and row.step > max(1, 2 * stride - 1))
