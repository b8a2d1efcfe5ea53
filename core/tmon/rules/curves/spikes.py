"""The rules loss_spike and grad_spike, which hold a value against the recent values of its curve."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, islice
from typing import ClassVar

from ...common.wording import number
from ...events import ReinforcementLearning, TrainingSetup
from ..base import DONE, IDLE, Coverage, StepRow
from ..log_table import LogTable
from .base import CurveRule, Figures, named

_WINDOW = 200
_MIN_HISTORY = 20
_MIN_STEPS = 50
_LONGEST_SPIKE = 20  # A curve that stays high for this many points has a new level.
_NEW_BOUNDS_EVERY = 16
_CONVERGED_LOSS = 0.05  # A loss this low jumps a hundredfold on any hard batch, and so does its gradient.
# The usual gradient norm is taken to be at least these shares of the highest in the window, and of the latest.
_OF_HIGHEST = 0.3
_OF_LATEST = 0.6
# A long log is skipped a stretch at a time. Each bound that is in force during one stretch was set from a window
# whose later half held all of the stretch before.
_STRETCH = 3 * _NEW_BOUNDS_EVERY
_LONG_RUN = 2000  # Points.
_LEVEL_KEPT_EVERY = 4 * _STRETCH  # A long run's highest level of loss is updated about once for each window.


@dataclass(slots=True)
class _History:
    """The recent values of one curve, and the bounds that follow from them."""

    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    points: int = 0
    steps: int = 0  # A row of a log may stand for many.
    level: float = math.inf
    bound: float = math.inf
    sure_bound: float = math.inf  # One loss above this is a spike. Above `bound`, it takes three in a row.
    highest: float = 0.0  # Of losses, the highest level so far. Of norms, the highest in the window.
    converged: bool = False
    high: list[tuple[StepRow, float]] = field(default_factory=list)  # The spike under way.

    @property
    def is_long_enough(self) -> bool:
        """Whether bounds can be set. After many steps half the usual points will do, as in a log of every tenth."""
        return len(self.recent) >= (_MIN_HISTORY // 2 if self.steps >= _MIN_STEPS else _MIN_HISTORY)

    @property
    def is_steady(self) -> bool:
        """Whether the window is full, and no spike is under way."""
        return len(self.recent) == _WINDOW and not self.high

    def start_again(self) -> None:
        self.steps = 0
        self.recent.clear()
        self.high = []
        self.bound = math.inf
        self.sure_bound = math.inf


class _Spikes(CurveRule[_History]):
    """Reports each spike as a finding of its own, and tells the probe from where on a step may be one."""

    most_findings: ClassVar[int]
    field: ClassVar[str]  # Of Step.
    limit_field: ClassVar[str]  # Of Request.

    def __init__(self) -> None:
        super().__init__()
        self._variants: dict[str, None] = {}
        self._asked = math.inf

    def new_history(self) -> _History:
        return _History()

    def coverage(self) -> Coverage:
        return DONE if self.primary.bound < math.inf else IDLE

    def is_quiet(self, table: LogTable, stretch: Sequence[float], highest_before: float) -> bool:
        """Whether no value of a stretch can be above its bound, given the highest value of the stretch before."""
        raise NotImplementedError

    def refresh_after_skip(self, row: StepRow) -> None:
        """Sets the bounds as `add` would have done on this row."""
        raise NotImplementedError

    def skip_rows(self, table: LogTable, start: int) -> int:
        """Skips the rows that lack the figure, and quiet stretches of a long run."""
        history = self.primary
        curve = table.curve(self.field)
        at = curve.first_from(start)
        if history.points % _STRETCH == 0 and history.points > _LONG_RUN and history.is_steady:
            at = self._skip_quiet_stretches(table, at)
        stop = curve.row_of(at)
        history.steps += table.steps_in(start, stop)
        return stop

    def _skip_quiet_stretches(self, table: LogTable, start: int) -> int:
        """Takes and returns an index into the curve's values."""
        history = self.primary
        curve = table.curve(self.field)
        highest = max(islice(reversed(history.recent), _STRETCH))
        at = start
        while len(stretch := curve.values[at : at + _STRETCH]) == _STRETCH:
            if not self.is_quiet(table, stretch, highest):
                break
            highest = max(stretch)
            history.recent.extend(stretch)
            history.points += _STRETCH
            at += _STRETCH
            if history.points % _LEVEL_KEPT_EVERY == 0:
                self.refresh_after_skip(table.row(curve.rows[at - 1]))
        if at > start:
            self.refresh_after_skip(table.row(curve.rows[at - 1]))
        return at

    def ask_for_limit(self, history: _History) -> None:
        """Asks for somewhat less than the bound, so that the request need not change whenever the bound does."""
        margin = history.bound - history.level
        if history is self.primary and not history.bound - 0.6 * margin <= self._asked <= history.bound:
            self._asked = history.bound - 0.3 * margin
            self.ask(**{self.limit_field: self._asked})

    def report_spike(
        self, history: _History, label: str, figure: str, more: str, effect: str, fix: str
    ) -> None:
        first = history.high[0][0]
        variant = f"{first.place} {label}".strip()
        if len(self._variants) >= self.most_findings and variant not in self._variants:
            return
        self._variants[variant] = None
        worst = max(value for _, value in history.high)
        jump = f"jumped from about {number(history.level)} to {number(worst)}"
        self.report(
            f"{first.place.capitalize()}: {named(figure, label)} {jump}{more}.",
            effect,
            fix,
            variant=variant,
            worst=worst,
            limit=history.bound,
            size=2,
            cause=f"The spike at {first.place}",
            **first.as_origin(),
        )


class LossSpike(_Spikes):
    """The loss jumps far above its recent values."""

    name = "loss_spike"
    # A spike is at least `factor` times the usual loss. In reinforcement learning, which leaps when healthy, it is
    # `reinforcement_factor` times the largest loss so far.
    settings = {"factor": 2, "reinforcement_factor": 50}
    most_findings = 100
    field = "loss"
    limit_field = "loss_limit"

    def add(self, history: _History, label: str, row: StepRow, figures: Figures) -> None:
        loss = figures.loss
        history.steps += row.span
        if loss is None or not math.isfinite(loss):
            return
        if loss > history.bound:
            history.high.append((row, loss))
            if loss > history.sure_bound or len(history.high) >= 3:
                self._report(history, label)
            if len(history.high) < _LONGEST_SPIKE:
                return
            history.start_again()
        if history.high:
            if len(history.high) < 3:
                history.recent.extend(value for _, value in history.high)
            history.high = []
        history.recent.append(loss)
        history.points += 1
        is_due = history.points % _NEW_BOUNDS_EVERY == 0 or len(history.recent) <= _MIN_HISTORY
        if (is_due or history.bound == math.inf) and history.is_long_enough:
            self._set_bounds(history)

    def is_quiet(self, table: LogTable, stretch: Sequence[float], highest_before: float) -> bool:
        # A bound is lowest where `rise` equals twice `reach`, and there it is this many times the window's highest.
        factor = max(self.settings["factor"], 1)
        return max(stretch) <= max(highest_before, highest_before * 2 * factor / (factor + 1))

    def refresh_after_skip(self, row: StepRow) -> None:
        self._set_bounds(self.primary)

    def _set_bounds(self, history: _History) -> None:
        is_reinforcement = self.latest(ReinforcementLearning) is not None
        ordered = sorted(history.recent if is_reinforcement else _after_the_fall(history.recent))
        level = ordered[len(ordered) // 2]
        reach = ordered[-1] - level
        spread = ordered[len(ordered) * 9 // 10] - ordered[len(ordered) // 10]
        highest = max(history.highest, abs(level))
        floor = max(highest / 4, 1.0 if abs(level) < _CONVERGED_LOSS else 0.0)
        if is_reinforcement:
            highest = max(highest, ordered[-1], -ordered[0])
            floor = max(floor, self.settings["reinforcement_factor"] * highest)
        if history.points <= _LONG_RUN or history.points % _LEVEL_KEPT_EVERY == 0:
            history.highest = highest
        rise = (self.settings["factor"] - 1) * abs(level)
        history.level = level
        history.bound = level + max(rise, 2 * reach, 5 * spread, floor)
        history.sure_bound = level + max(2 * rise, 5 * reach, 12 * spread, 2 * floor)
        self.ask_for_limit(history)

    def _report(self, history: _History, label: str) -> None:
        steps = 1 + sum(row.span for row, _ in history.high[1:])
        more = f" and stayed high for {steps:,} steps or more" if steps > 1 else ""
        self.report_spike(
            history, label, "the loss", more, "", "Look at that batch, and at the learning rate."
        )


def _after_the_fall(losses: deque[float]) -> Iterable[float]:
    """Leaves out the opening losses that are above all of the later half. Their fall is progress, and not noise."""
    highest = max(islice(reversed(losses), len(losses) // 2))
    return losses if losses[0] <= highest else dropwhile(lambda loss: loss > highest, losses)


class GradSpike(_Spikes):
    """The gradient norm jumps far above its recent values."""

    name = "grad_spike"
    # A spike is at least `factor` times the usual norm. The margins over the largest recent norms scale with it.
    settings = {"factor": 10}
    most_findings = 20
    field = "grad_norm"
    limit_field = "grad_norm_limit"

    _FIRST_POINTS = 10  # Their norms are often large, and would hide a spike for the whole window.

    def add(self, history: _History, label: str, row: StepRow, figures: Figures) -> None:
        norm = figures.grad_norm
        is_shard = figures is row and row.grad_square_share is not None
        if is_shard:
            norm = math.sqrt(abs(row.grad_square_share or 0.0))
        history.steps += row.span
        if norm is None or row.skipped or not 0 < norm < math.inf:
            return
        history.points += 1
        if norm > history.bound and not history.high:
            self._set_bound(history, label)
        if norm > history.bound:
            history.high.append((row, norm))
            figure = "the gradient norm of this rank's shard" if is_shard else "the gradient norm"
            self.report_spike(history, label, figure, "", *self._advice())
            if len(history.high) >= _LONGEST_SPIKE:
                history.start_again()
                history.points = 0
        elif history.points > self._FIRST_POINTS:
            history.high = []
            history.recent.append(norm)
            if history.points % _NEW_BOUNDS_EVERY == 0 or norm > history.highest or history.bound == math.inf:
                self._refresh(history, label, figures.loss)

    def is_quiet(self, table: LogTable, stretch: Sequence[float], highest_before: float) -> bool:
        if 0 < len(table.curve("loss").values) < len(table):
            return False  # The loss of a skipped row might decide whether the run has converged.
        return min(stretch) > 0 and max(stretch) <= self.settings["factor"] * (_OF_HIGHEST * highest_before)

    def refresh_after_skip(self, row: StepRow) -> None:
        self._refresh(self.primary, "", row.loss)

    def _refresh(self, history: _History, label: str, loss: float | None) -> None:
        if history.is_long_enough:
            if loss is not None:
                history.converged = abs(loss) < _CONVERGED_LOSS
            self._set_bound(history, label)
            self.ask_for_limit(history)

    def _set_bound(self, history: _History, label: str) -> None:
        ordered = sorted(history.recent)
        # A norm that has just begun to jump about soon jumps further. The very last value is left out, since a
        # spike may build up over two steps.
        latest = max(islice(reversed(history.recent), 1, _MIN_HISTORY), default=0.0)
        history.level = ordered[len(ordered) // 2]
        history.highest = ordered[-1]
        usual = max(history.level, _OF_HIGHEST * history.highest, _OF_LATEST * latest)
        history.bound = self.settings["factor"] * usual
        kind = self.kinds.get(label)
        if history.converged or (kind is not None and not kind.supervised):
            history.bound *= 10  # Such a norm jumps in healthy runs too.

    def _advice(self) -> tuple[str, str]:
        """The effect and the fix, for this job's optimizer and clipping."""
        setup = self.latest(TrainingSetup)
        if setup is None:
            return "Unless it is clipped, such a step throws the weights off.", "Look at that batch."
        if setup.clips:
            return "The job's clipping limits the harm.", "Look at that batch."
        slows = ", and slows Adam for hundreds of steps" if "adam" in setup.optimizer_class.lower() else ""
        return f"Such a step throws the weights off{slows}.", "Look at that batch, and clip the gradients."
