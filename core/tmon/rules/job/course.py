"""Built-in rules on a supervised loss over hundreds of steps: diverging and not_learning."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Hashable

from ..course import divergence, plateau
from .causes import WRECKAGE, CausalLedger
from .curves import Curves
from .rule import CurvePoint, LossKind, Rule

_FIRST_POINTS = 10
_WINDOW = 50
_BLOCK = 25  # Points between judgements.
_RELAPSE_STEPS = 100
_MOST_BLOCKS = 80


class Course(Rule):
    """Judges each optimizer's loss on its own, so a new one, as for the next fold, starts afresh."""

    NAMES = ("diverging", "not_learning")

    def __init__(self, ledger: CausalLedger) -> None:
        super().__init__(ledger)
        self._curves = Curves(lambda: _LossCourse(ledger))
        self._lead: _LossCourse | None = None

    def on_loss_kind(self, curve: Hashable, kind: LossKind) -> None:
        self._curves[curve].kind = kind

    def on_point(self, point: CurvePoint) -> None:
        course = self._curves[point.curve]
        self._lead = self._lead if point.label else course
        course.add(point)

    def coverage(self) -> tuple[str, str]:
        course = self._lead
        if course is not None and course.unseen >= _FIRST_POINTS and not course.points:
            return "blind", "No loss passes through backward here, so its course is not judged."
        if course is None or course.points < _FIRST_POINTS + _WINDOW:
            return "pending", f"Divergence and spikes take {_FIRST_POINTS + _WINDOW} steps to judge."
        if course.kind is None or not course.kind.supervised:
            return "blind", "The loss is not known to be one that must fall, so only its spikes are judged."
        if course.undecided:
            return "pending", f"The loss is at chance, which takes {plateau.STEPS} steps to judge."
        return "done", ""


class _LossCourse:
    """One curve."""

    def __init__(self, ledger: CausalLedger) -> None:
        self.kind: LossKind | None = None
        self.points = self.unseen = 0
        self._ledger = ledger
        self._first: list[float] = []
        self._first_step = 0
        self._recent: deque[tuple[int, float]] = deque(maxlen=_WINDOW)
        self._negative = self._has_learnt = False
        self._diverged: tuple[int, float] | None = None  # Since which step, and from which level.
        self._rate = self._peak_rate = 0.0  # At the last judgement, and the highest at any.
        self._at_chance: list[float] = []  # The means of the blocks since it came there.
        self._at_chance_since = 0
        self._near_chance = False
        self._best = math.inf
        self._lost_since: int | None = None

    @property
    def undecided(self) -> bool:
        return self._near_chance and len(self._at_chance) * _BLOCK < plateau.STEPS

    def add(self, point: CurvePoint) -> None:
        loss = point.loss
        if loss is None or not math.isfinite(loss):
            self.unseen += 1
            return
        if self.points < _FIRST_POINTS:
            self._first_step = self._first_step if self._first else point.step
            self._first.append(loss)
        self.points += 1
        self._negative |= loss < 0
        self._recent.append((point.step, loss))
        if (
            self.points % _BLOCK == _FIRST_POINTS
            and self.points > _BLOCK
            and self.kind
            and self.kind.supervised
        ):
            losses = [value for _, value in self._recent]
            if self.points >= _FIRST_POINTS + _WINDOW and not self._negative:
                self._judge_divergence(point, self.kind, losses)
            if self.kind.classes:
                self._judge_plateau(point, self.kind, statistics.fmean(losses[-_BLOCK:]))

    def _judge_divergence(self, point: CurvePoint, kind: LossKind, losses: list[float]) -> None:
        late, chance = self._first_step > 1, math.log(kind.classes) if kind.classes else None
        typical = statistics.median(self._first)
        began = f"at step {self._first_step:,}"
        # A run that had diverged before the attach can still be told by what an untrained model scores.
        if late and chance and kind.plain and typical > 2 * chance * kind.terms:
            typical, began = chance * kind.terms, "for a model that only guesses"
        at_once = not late and self.points == _FIRST_POINTS + _WINDOW
        beginning = divergence.Beginning(typical, self._first[0] if at_once else None, chance, late)
        level, now = divergence.level_left_behind(beginning, losses), statistics.median(losses)
        if level is not None and self._diverged is None:
            since = next(step for step, loss in self._recent if loss > beginning.ceiling(level))
            self._diverged = since, level
        if self._diverged is not None and now < beginning.ceiling(self._diverged[1]):
            self._diverged = None
        first, peak = self._first[0], sorted(self._first)[-3]  # One bad batch is no blow-up.
        if self._diverged is not None:
            since, level = self._diverged
            message = divergence.message(_name(point), began, level, now, f"step {since:,}", point.lr)
            self._report_divergence(point, message, since, now, beginning.ceiling(level))
        elif not (late or self._has_learnt) and divergence.has_blown_up(first, peak, losses):
            message = divergence.blow_up_message(_name(point), first, max(self._first), now, point.lr)
            self._report_divergence(point, message, self._first_step + 1, now, first)
        elif (relapse := self._relapse(point, kind, losses)) is not None:
            message = divergence.relapse_message(_name(point), self._best, now, f"step {relapse:,}", point.lr)
            self._report_divergence(point, message, relapse, now, self._best)
        else:
            self._has_learnt = True
            self._ledger.clear("diverging", None, point.step, point.label)

    def _relapse(self, point: CurvePoint, kind: LossKind, losses: list[float]) -> int | None:
        """The step since which a classifier that had learnt something has done no better than guessing."""
        chance = math.log(kind.classes or 1)
        if not (kind.classes and kind.plain and (kind.terms == 1 or plateau.is_near(self._first[0], chance))):
            return None
        self._best = min(self._best, statistics.fmean(losses[:_BLOCK]), statistics.fmean(losses[_BLOCK:]))
        if statistics.median(losses) < 0.99 * chance or self._best > 0.95 * chance:
            self._lost_since = None
        elif self._lost_since is None:
            self._lost_since = self._recent[-_BLOCK][0]
        return (
            self._lost_since if self._lost_since and point.step - self._lost_since >= _RELAPSE_STEPS else None
        )

    def _report_divergence(
        self, point: CurvePoint, message: str, since: int, now: float, limit: float
    ) -> None:
        self._ledger.report(
            "diverging",
            "warning",
            None,
            point.step,
            message,
            first=since,
            variant=point.label,
            worst=now,
            limit=limit,
            size=4,
            point=now,
            cause=divergence.CAUSE,
            explains=("grad_spike", "not_learning"),
            gathers=("loss_spike", "update_too_large", *WRECKAGE),
        )

    def _judge_plateau(self, point: CurvePoint, kind: LossKind, mean: float) -> None:
        assert kind.classes
        # Micro-batches' losses may or may not have been divided by their number.
        chances = math.log(kind.classes), math.log(kind.classes) * kind.terms
        chance = next((each for each in chances if plateau.is_near(mean, each)), None)
        rate, earlier = point.lr, self._rate
        self._near_chance = chance is not None
        self._rate, self._peak_rate = rate or 0.0, max(self._peak_rate, rate or 0.0)
        if chance is None:
            self._at_chance = []
            self._ledger.clear("not_learning", None, point.step, point.label)
            return
        if rate is not None and (0 < earlier < rate >= self._peak_rate or rate <= self._peak_rate / 100):
            self._at_chance = []  # It is warming up, or has no rate to speak of.
            return
        if not self._at_chance:
            self._at_chance_since = self._recent[-_BLOCK][0]
        self._at_chance = [*self._at_chance[-_MOST_BLOCKS:], mean]
        least = plateau.STEPS // _BLOCK
        # The fall from a random start to chance is left out, once there are enough steps without it.
        means = self._at_chance[-max(least, len(self._at_chance) * 2 // 3) :]
        if len(means) >= least and plateau.is_below(means, chance):
            self._ledger.clear("not_learning", None, point.step, point.label)
        elif len(means) >= least and plateau.stays_at(means, chance):
            level, span = statistics.fmean(means), f"from step {self._at_chance_since:,} to {point.step:,}"
            self._ledger.report(
                "not_learning",
                "warning",
                None,
                point.step,
                plateau.message(_name(point), level, kind.classes, span, rate),
                first=self._at_chance_since,
                variant=point.label,
                worst=level,
                limit=chance,
                size=3,
            )


def _name(point: CurvePoint) -> str:
    return f"The loss of {point.label}" if point.label else "The loss"
