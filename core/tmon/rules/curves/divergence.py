"""The rule diverging: a supervised loss has stayed well above where it began, or has lost what it had gained."""

from __future__ import annotations

import functools
import math
import operator
import statistics
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...common.wording import number
from ...events import LossKind
from ..base import DONE, Coverage, StepRow
from ..findings import LASTING_DAMAGE
from ..log_table import LogTable
from .base import CurveRule, Figures, named
from .plateau import is_near
from .recent_losses import BLOCK_STEPS, FIRST_POINTS, WINDOW, RecentLosses

_MIN_POINTS = 8
_MIN_STEPS = FIRST_POINTS + WINDOW
_STILL_FALLING = 0.8  # The later half of a window over the earlier, below which a spike is on its way back.
_ENOUGH_FOR_QUARTILES = 10
_FEWEST_LATE_POINTS = 3
_NO_PROGRESS = 0.85  # Times the first loss.


class _Beginning(NamedTuple):
    """Where a loss began."""

    typical: float  # The median of the first few values.
    first: float | None  # The run's very first, where that was seen. One bad update may spoil all the others.
    chance: float | None  # What guessing scores, if the loss is known to be a cross-entropy.
    late: bool  # These are from the middle of a run, where the loss may have been near zero.
    place: str  # Completes "The loss was 1.4 ...".
    has_diverged: bool  # Once before, so that a smaller rise is no noise.

    def ceiling(self, level: float) -> float:
        """Returns the value above which a loss that began at `level` has diverged."""
        if self.chance is not None:
            return max(1.5 * level, min(level + 1, max(2 * level, 1.5 * self.chance)))
        if self.late:
            return 5 * level
        return level * (3 if level < 0.5 else 1.5 if self.has_diverged else 2)


@dataclass(slots=True)
class _History:
    """What is known of one curve."""

    losses: RecentLosses = field(default_factory=RecentLosses)
    judged: bool = False
    has_learnt: bool = False  # Some judgement has found nothing wrong.
    diverged: tuple[StepRow, float] | None = None  # Since which row, and from which level.
    has_recovered: bool = False  # From a divergence.
    best: float = math.inf
    lost_since: tuple[StepRow, int] | None = (
        None  # Since when it is back at guessing: a row, and its step count.
    )
    peak_lr: float = 0.0


class Diverging(CurveRule[_History]):
    """A loss that ought to fall stays well above where it began, or goes back to guessing."""

    name = "diverging"
    # A first loss that grows `blow_up_factor` times has wrecked the model. One that is back at guessing for
    # `relapse_steps` has lost what it had learnt.
    settings = {"blow_up_factor": 10, "relapse_steps": 100}

    def new_history(self) -> _History:
        return _History()

    def coverage(self) -> Coverage:
        losses = self.primary.losses
        kind = self.kinds.get("")
        if (losses.unseen >= FIRST_POINTS or self.context.of_files) and not losses.points:
            lack = "No loss passes through backward here"
            lack = "The log has no total train loss" if self.context.of_files else lack
            return Coverage("blind", f"{lack}, so it is not checked for divergence.")
        if losses.steps < _MIN_STEPS:
            return Coverage("pending", f"Divergence and spikes take {_MIN_STEPS} steps to judge.")
        if kind is None or not kind.supervised:
            remark = "The loss is not known to be one that must fall, so only its spikes are judged."
            return Coverage("blind", remark)
        return DONE

    def add(self, history: _History, label: str, row: StepRow, figures: Figures) -> None:
        losses = history.losses
        if not losses.add(row, figures.loss) or losses.steps < _MIN_STEPS or losses.points < _MIN_POINTS:
            return
        kind = self.kinds.get(label)
        if kind is not None and self._must_fall(losses, kind):
            self._judge(history, label, kind, figures.lr)

    def _must_fall(self, losses: RecentLosses, kind: LossKind) -> bool:
        return kind.supervised and not losses.negative and not self.score_has_climbed

    def skip_rows(self, table: LogTable, start: int) -> int:
        """Skips the rows where few losses are above the ceiling. To diverge, three quarters of a window must be."""
        history = self.primary
        if not history.losses.can_skip:
            return start
        kind = self.kinds[""]
        if not self._must_fall(history.losses, kind):
            return history.losses.skip(table, start, lambda _: True)
        if history.diverged or kind.classes or not history.has_learnt:
            return start
        beginning = _beginning(history, kind)
        is_high = functools.partial(operator.lt, beginning.ceiling(beginning.typical))
        return history.losses.skip(table, start, lambda losses: sum(map(is_high, losses)) <= WINDOW // 3)

    def _judge(self, history: _History, label: str, kind: LossKind, lr: float | None) -> None:
        losses = history.losses
        in_window = len(losses.times) - bisect_right(losses.times, losses.steps - WINDOW)
        recent = losses.last(min(WINDOW, max(in_window, losses.points // 3, 4)))
        beginning = _beginning(history, kind)
        now = statistics.median(recent)
        history.judged = True
        history.peak_lr = max(history.peak_lr, lr or 0.0)
        if history.diverged is None:
            history.diverged = _departure(losses, beginning, recent)
        if history.diverged is not None and now < beginning.ceiling(history.diverged[1]):
            history.diverged = None
            history.has_recovered = True
        loss = named("The loss", label)
        first_values = [value for _, value in losses.first]
        if history.diverged is not None:
            since, level = history.diverged
            limit = beginning.ceiling(level)
            seen = (
                f"{loss} was {number(level)} {beginning.place}, went far above that at {since.place}, and is still "
                f"near {number(now)}:"
            )
            effect = "training is making the model worse."
        elif not (beginning.late or history.has_learnt) and self._has_blown_up(first_values, recent):
            since = losses.first[1][0]
            limit = first_values[0]
            seen = (
                f"{loss} went from {number(limit)} to {number(max(first_values))} in the first steps, and is still "
                f"at {number(now)}:"
            )
            effect = "those updates wrecked the model, and it has learnt nothing since."
        elif (relapse := self._relapse(history, kind, recent)) is not None:
            since = relapse
            limit = history.best
            seen = (
                f"{loss} had fallen to {number(limit)}, and since {since.place} is back near {number(now)}, which is "
                "no better than guessing:"
            )
            effect = "the model has lost all that it had learnt."
        else:
            history.has_learnt = True
            history.peak_lr = lr or 0.0
            self.clear(variant=label)
            return
        self.report(
            seen,
            effect,
            self._advice(history.peak_lr),
            variant=label,
            worst=now,
            limit=limit,
            size=4,
            point=now,
            cause="The run has diverged",
            explains=("grad_spike", "not_learning"),
            gathers=("loss_spike", "update_too_large", *LASTING_DAMAGE),
            **since.as_origin(),
        )

    def _has_blown_up(self, first_values: Sequence[float], recent: Sequence[float]) -> bool:
        """Whether the first updates threw the loss far up, and it has come back no further than to where it began.

        That is the mark of a model whose units were killed, so that it now gives one answer to everything.
        """
        first = first_values[0]
        peak = sorted(first_values)[-3]  # One bad batch is no blow-up.
        now = statistics.median(recent[len(recent) // 2 :])
        is_far_up = peak > self.settings["blow_up_factor"] * max(first, now)
        return first > 0 and is_far_up and now > _NO_PROGRESS * first

    def _relapse(self, history: _History, kind: LossKind, recent: list[float]) -> StepRow | None:
        """The row since which a classifier that had learnt something has done no better than guessing."""
        losses = history.losses
        chance = math.log(kind.classes or 1)
        if not (kind.classes and kind.plain and (kind.terms == 1 or is_near(losses.first[0][1], chance))):
            return None
        half = len(recent) // 2
        history.best = min(history.best, statistics.fmean(recent[:half]), statistics.fmean(recent[half:]))
        if statistics.median(recent) < 0.99 * chance or history.best > 0.95 * chance:
            history.lost_since = None
            return None
        if history.lost_since is None:
            history.lost_since = (losses.rows[-losses.block_points], losses.steps - BLOCK_STEPS + 1)
        row, time = history.lost_since
        return row if losses.steps - time >= self.settings["relapse_steps"] else None

    def _advice(self, lr: float) -> str:
        subject = f"The learning rate ({number(lr)})" if lr else "The learning rate"
        aids = ", and a warm-up" if self.clips else ", a warm-up and gradient clipping"
        return (
            f"{subject} is likely too high. Start again from before that, with a tenth of it or less{aids}."
        )


def _beginning(history: _History, kind: LossKind) -> _Beginning:
    losses = history.losses
    late = losses.began_late
    chance = math.log(kind.classes) if kind.classes else None
    # After a resumption, the first logged value may be divided by more steps than it sums.
    count = max(_FEWEST_LATE_POINTS if late else 1, losses.points // 5)
    typical = statistics.median(value for _, value in losses.first[:count])
    place = f"at {losses.first[0][0].place}"
    # A run that had diverged before the attach can still be told by what an untrained model scores.
    if late and chance and kind.plain and typical > 2 * chance * kind.terms:
        typical = chance * kind.terms
        place = "for a model that only guesses"
    # Where points are sparse, it takes more than one judgement until there are enough to go by the very first.
    is_early = not history.judged or losses.points <= WINDOW
    first = losses.first[0][1] if is_early and not late else None
    return _Beginning(typical, first, chance, late, place, history.has_recovered)


def _departure(
    losses: RecentLosses, beginning: _Beginning, recent: Sequence[float]
) -> tuple[StepRow, float] | None:
    """The row since which the loss has been well above where it began, and the level at which it began."""
    level = _level_left_behind(beginning, recent)
    if level is None:
        return None
    ceiling = beginning.ceiling(level)
    at = len(losses.values) - len(recent)
    while losses.values[at] <= ceiling:
        at += 1
    while at and losses.values[at - 1] > ceiling:
        at -= 1
    return losses.rows[at], level


def _level_left_behind(beginning: _Beginning, recent: Sequence[float]) -> float | None:
    """The level at which the loss began, if `recent` stays well above it."""
    ordered = sorted(recent)
    half = len(recent) // 2
    lowest = ordered[0]
    low = ordered[len(ordered) // 4]
    middle = ordered[len(ordered) // 2]
    high = ordered[len(ordered) * 3 // 4]
    if lowest <= 0 or statistics.median(recent[half:]) < _STILL_FALLING * statistics.median(recent[:half]):
        return None
    enough = len(recent) >= _ENOUGH_FOR_QUARTILES
    first = beginning.first
    # One batch may have been an easy one, so it counts only if it is far outside the spread of the others.
    if enough and first and 0 < beginning.ceiling(first) < lowest and _far_apart(first, middle, high / low):
        return first
    typical = beginning.typical
    if 0 < beginning.ceiling(typical) < (low if enough else lowest):
        return typical if enough or _far_apart(typical, middle, high / low) else None
    return None


def _far_apart(level: float, later: float, spread: float) -> bool:
    """Whether `later` is above `level` by far more than noise. `spread` is the ratio of the quartiles."""
    return math.log(later / level) > 3.5 * math.log(spread)
