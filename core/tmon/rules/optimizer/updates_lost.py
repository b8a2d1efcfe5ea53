"""The rule updates_lost."""

from __future__ import annotations

from ...common.wording import number
from ...events import LearningRates, PrimaryOptimizer, WeightMovement
from ..base import DONE, IDLE, Coverage, Rule, StepRow
from ..loop.inspected import at

_MIN_ELEMENTS = 200
# An element is coarse if its spacing is too wide for any single update to move it.
_MIN_COARSE = 0.25  # From this share of coarse elements on, rounding explains why the weights do not move.
_COMPENSATED = 0.0003  # If this share of the coarse elements moves, small updates do add up.
_DECAYED = 0.3  # Of the peak learning rate. The end of a decay is meant to move little.


def small_updates_add_up(fact: WeightMovement) -> bool:
    """Whether weights have moved that plain rounding would have held, as under stochastic rounding."""
    return fact.coarse_moved > _COMPENSATED * fact.coarse


class UpdatesLost(Rule):
    """Most updates are below the spacing of 16-bit weights, and round away."""

    name = "updates_lost"
    settings = {"share": 0.8}
    uses = (WeightMovement, LearningRates, PrimaryOptimizer)
    kind = "tensors"

    def __init__(self) -> None:
        self._attached_late = False
        self._reset()

    def _reset(self) -> None:
        self._lr = 0.0
        self._peak_lr = 0.0
        self._peak_step = 0  # When the learning rate last rose to a new peak.
        self._initial_lr = 0.0
        self._has_moved = False  # Most weights have, on some span.
        self._coverage = IDLE

    @property
    def holds(self) -> bool:
        finding = self.finding()
        return finding is not None and not finding.cleared

    def on_step(self, step: StepRow) -> None:
        self._lr = step.lr or 0.0
        if self._lr > self._peak_lr:
            if self._peak_lr:
                self._peak_step = step.step
            self._peak_lr = self._lr

    def on_fact(self, fact: WeightMovement | LearningRates | PrimaryOptimizer) -> None:
        if isinstance(fact, PrimaryOptimizer):
            self._reset()
        elif isinstance(fact, LearningRates):
            self._attached_late = fact.attached_late
            if not fact.optimizer:
                self._initial_lr = fact.initial_lr or 0.0
        elif fact.elements >= _MIN_ELEMENTS:
            self._judge(fact)

    def _judge(self, fact: WeightMovement) -> None:
        unmoved = 1 - fact.moved / fact.elements
        self._coverage = DONE
        if unmoved < self.settings["share"]:
            self._has_moved = True
            self.clear()
            return
        peak_lr = max(self._peak_lr, self._initial_lr if self._attached_late else 0.0)
        if self._has_moved or not self._lr or self._lr < _DECAYED * peak_lr or not self._is_rounding(fact):
            return
        if self._peak_step > (fact.first_step + fact.step) // 2:
            self._coverage = Coverage("pending", "Whether updates round away is judged after the warm-up.")
            return
        self.report(
            f"{unmoved:.0%} of the sampled {fact.dtype} weights did not change from step {fact.first_step:,} to "
            f"{fact.step:,}, though they have gradients.",
            f"At a learning rate of {number(self._lr)}, their updates{at(fact.source)} are below the spacing of "
            f"{fact.dtype} and round away, so most of the model does not train.",
            "Keep the weights in float32 and use autocast, or use an optimizer with master weights, stochastic "
            "rounding or Kahan summation.",
            first=fact.first_step,
            source=fact.source,
            worst=unmoved,
            limit=self.settings["share"],
            point=unmoved,
            size=4.5,
            explains=("not_learning", "weight_stuck"),
        )

    def _is_rounding(self, fact: WeightMovement) -> bool:
        """Returns whether rounding is why the weights do not move.

        They also rest once a model has converged, and move only now and then under stochastic rounding.
        """
        if fact.rounds_to_nearest and not self._attached_late:
            return True
        is_coarse = fact.coarse >= _MIN_COARSE * fact.elements
        return is_coarse and not small_updates_add_up(fact)

    def coverage(self) -> Coverage:
        return self._coverage
