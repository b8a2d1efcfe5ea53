"""The rule not_learning: a cross-entropy has stayed at what guessing scores."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...common.wording import number
from ...events import LossKind
from ..base import DONE, IDLE, Coverage, StepRow
from ..log_table import LogTable
from .base import CurveRule, Figures, named
from .recent_losses import BLOCK_STEPS, RecentLosses

# As shares of chance. A model that guesses comes this close to it, and drifts this little.
_CLOSE = 0.005
_DRIFT = 0.0035
_WELL_BELOW = 0.985
_MIN_BLOCKS = 7
_MAX_BLOCKS = 81


@dataclass(slots=True)
class _Plateau:
    """What is known of one curve."""

    losses: RecentLosses = field(default_factory=RecentLosses)
    lr: float = 0.0  # At the last judgement.
    peak_lr: float = 0.0
    near_chance: bool = False
    # The blocks since the loss came to chance: their means, their first row, their number and their steps.
    means: deque[float] = field(default_factory=lambda: deque(maxlen=_MAX_BLOCKS))
    since: StepRow | None = None
    blocks: int = 0
    steps: int = 0
    judged_at: int = 0

    def start_again(self) -> None:
        self.means.clear()
        self.since = None
        self.blocks = 0
        self.steps = 0


class NotLearning(CurveRule[_Plateau]):
    """A cross-entropy stays at what guessing scores."""

    name = "not_learning"
    settings = {"steps": 300}

    def new_history(self) -> _Plateau:
        return _Plateau()

    def coverage(self) -> Coverage:
        steps = self.settings["steps"]
        if self.primary.near_chance and self.primary.steps < steps:
            return Coverage("pending", f"The loss is at chance, which takes {steps:g} steps to judge.")
        return DONE if self.primary.judged_at else IDLE

    def add(self, history: _Plateau, label: str, row: StepRow, figures: Figures) -> None:
        if history.losses.add(row, figures.loss):
            kind = self.kinds.get(label)
            if kind is not None and kind.supervised and kind.classes and not self.score_has_climbed:
                self._add_block(history, label, kind, figures.lr)

    def skip_rows(self, table: LogTable, start: int) -> int:
        """Skips the rows of a loss whose number of classes is unknown."""
        losses = self.primary.losses
        if not losses.can_skip or self.kinds[""].classes:
            return start
        return losses.skip(table, start, lambda _: True)

    def _add_block(self, plateau: _Plateau, label: str, kind: LossKind, lr: float | None) -> None:
        losses = plateau.losses
        mean = statistics.fmean(losses.last(losses.block_points))
        # Micro-batches' losses may or may not have been divided by their number.
        chances = [math.log(kind.classes or 1) * terms for terms in (1, kind.terms)]
        chance = next((each for each in chances if is_near(mean, each)), None)
        earlier_lr = plateau.lr
        block_steps = losses.steps - plateau.judged_at if plateau.judged_at else BLOCK_STEPS
        plateau.judged_at = losses.steps
        plateau.near_chance = chance is not None
        plateau.lr = lr or 0.0
        plateau.peak_lr = max(plateau.peak_lr, plateau.lr)
        is_warming_up = 0 < earlier_lr < plateau.lr and plateau.lr >= plateau.peak_lr
        if chance is None:
            plateau.start_again()
            self.clear(variant=label)
        elif lr is not None and (is_warming_up or lr <= plateau.peak_lr / 100):
            plateau.start_again()  # The learning rate is too low for the model to learn yet, or any more.
        else:
            plateau.since = plateau.since or losses.rows[-losses.block_points]
            plateau.means.append(mean)
            plateau.blocks += 1
            plateau.steps += block_steps
            if plateau.steps >= self.settings["steps"] and plateau.blocks >= _MIN_BLOCKS:
                self._judge(plateau, label, kind.classes or 1, chance)

    def _judge(self, plateau: _Plateau, label: str, classes: int, chance: float) -> None:
        # The fall from a random start to chance is left out, once there are enough steps without it.
        least = math.ceil(self.settings["steps"] * plateau.blocks / plateau.steps)
        means = list(plateau.means)[-max(_MIN_BLOCKS, least, len(plateau.means) * 2 // 3) :]
        is_rounded = all(round(loss, 2) == loss for loss in plateau.losses.values)  # As some logs print it.
        if statistics.fmean(means[len(means) // 2 :]) < _WELL_BELOW * chance:
            self.clear(variant=label)
        elif plateau.since is not None and _stays_at(means, chance, 0.005 if is_rounded else 0.0):
            level = statistics.fmean(means)
            end = plateau.losses.rows[-1].place.removeprefix("step ")
            lr = f"the learning rate ({number(plateau.lr)})" if plateau.lr else "the learning rate"
            self.report(
                f"{named('The loss', label)} has stayed at {number(level)} from {plateau.since.place} to {end}, "
                f"which is what guessing among {classes:,} classes scores (ln {classes:,} = "
                f"{number(math.log(classes))}):",
                "the model has learnt nothing from its inputs.",
                f"Check that each label belongs to its input, and that {lr} is not far too high or too low. Then try "
                "to overfit one batch.",
                variant=label,
                worst=level,
                limit=chance,
                size=3,
                **plateau.since.as_origin(),
            )


def is_near(loss: float, chance: float) -> bool:
    """Whether a loss is about at chance. The margins suit the mean of a few steps, which is noisy."""
    return 0.95 * chance <= loss <= 1.25 * chance


def _stays_at(means: Sequence[float], chance: float, rounding: float) -> bool:
    """Whether the means of equal runs of steps stay at chance. A loss that falls, however slowly, does not.

    A model whose weights jump about guesses worse than chance, by about as much as its loss
    jitters. One that is steadily worse is still at its random start, and one that is better has learnt something.
    """
    count = len(means)
    slope, intercept = statistics.linear_regression(range(count), means)
    squares = sum((mean - intercept - slope * at) ** 2 for at, mean in enumerate(means))
    jitter = math.sqrt(squares / (count - 2))
    slope_error = jitter / math.sqrt(count * (count**2 - 1) / 12)
    falls = -slope > slope_error and -slope * count > _DRIFT * chance
    above = statistics.fmean(means[count // 2 :]) - chance
    lowest = -max(_CLOSE * chance / 2, jitter / 2)
    highest = max(_CLOSE * chance, 2.5 * jitter)
    return lowest - rounding <= above <= highest + rounding and not falls
