"""The rule zero_gradient."""

from __future__ import annotations

import math
import statistics
from collections import deque

from ...events import LearningRates, ReinforcementLearning
from ..base import IDLE, Coverage, Rule, StepRow

_RUN_FACTOR = (
    4  # A run of zeros must be this many times as long as any that has ended, as under sparse rewards.
)
_STEADY_STEPS = 10  # So many gradients with no zero among them make a later run of zeros abrupt.
_LOSSES = 16
_MET = 0.01  # A loss below this share of its first values has reached its minimum.
_LEARNING = 0.8  # A loss that falls to this share meanwhile shows that the norm leaves something out.
_REFRESH_EVERY = 16
_EFFECTS = ("not_learning", "weight_stuck", "vanishing_grad", "updates_lost")


class ZeroGradient(Rule):
    """The gradient norm is exactly 0 on many steps in a row."""

    name = "zero_gradient"
    settings = {"steps": 50}
    uses = (LearningRates,)
    kind = "loop"
    judges_logs = False  # A log may round a norm to 0, or write 0 for one that its trainer does not measure.

    def __init__(self) -> None:
        self._zero_steps = 0  # The length of the current run of zero norms.
        self._first_step = 0
        self._longest_earlier_run = 0
        self._nonzero_steps = 0
        self._generates = False
        self._attached_late = False
        self._first_losses: list[float] = []  # The job's first.
        self._early_losses: list[float] = []  # The first of the current run of zero norms.
        self._latest_losses: deque[float] = deque(maxlen=_LOSSES)

    def on_fact(self, fact: LearningRates) -> None:
        self._attached_late = fact.attached_late

    def on_step(self, step: StepRow) -> None:
        if step.generate_s:
            self._generates = True
        if step.grad_norm is None:
            return
        loss = step.loss if step.loss is not None and math.isfinite(step.loss) else None
        if len(self._first_losses) < _LOSSES and loss is not None:
            self._first_losses.append(loss)
        if step.grad_norm:
            self._nonzero_steps += 1
            if self._zero_steps:
                self._longest_earlier_run = max(self._longest_earlier_run, self._zero_steps)
                self._zero_steps = 0
                self.clear()
            return
        if not self._zero_steps:
            self._first_step = step.step
            self._early_losses = []
            self._latest_losses.clear()
        self._zero_steps += 1
        if loss is not None:
            self._latest_losses.append(loss)
            if len(self._early_losses) < _LOSSES:
                self._early_losses.append(loss)
        beyond = self._zero_steps - max(
            math.ceil(self.settings["steps"]), _RUN_FACTOR * self._longest_earlier_run
        )
        if beyond >= 0 and beyond % _REFRESH_EVERY == 0:
            self._judge(step.step)

    def _judge(self, step: int) -> None:
        seen = f"The gradient norm has been exactly 0 from step {self._first_step:,} to {step:,},"
        effect = "so the model learns nothing."
        losses = list(self._latest_losses) or [0.0]
        mean = statistics.fmean(losses)
        if 0 < mean < _LEARNING * min(self._early_losses or [0.0]):
            self.withdraw()
            return
        if self._is_policy_gradient(losses):
            was_steady = self._nonzero_steps >= _STEADY_STEPS and not self._longest_earlier_run
            is_fault = was_steady or not self._nonzero_steps
            fix = (
                "Under GRPO this means that each group's rewards are equal, so every advantage is 0. Read some "
                "completions, and check that the reward function can tell them apart."
            )
        else:
            is_constant = len(set(losses)) == 1
            is_at_minimum = abs(mean) <= _MET * max(map(abs, self._first_losses or [0.0]))
            if self._nonzero_steps and (is_constant or is_at_minimum):
                return  # A hinge loss has been met, or a full-batch optimizer has converged.
            is_fault = not (is_constant and self._attached_late)
            fix = (
                "Look for a mask, a weight or an advantage that is all zeros, or for a clamp, a rounding or a "
                "saturated activation before the loss."
            )
            if not is_fault:
                fix = f"That is harmless if the loss has been met. {fix}"
        severity = "warning" if is_fault else "info"
        self.report(seen, effect, fix, severity=severity, first=self._first_step, size=5, explains=_EFFECTS)

    def _is_policy_gradient(self, losses: list[float]) -> bool:
        """Returns whether the job uses RL, or generates text and has a loss of 0, as advantages of 0 would give."""
        return self.latest(ReinforcementLearning) is not None or (self._generates and not any(losses))

    def coverage(self) -> Coverage:
        if self._zero_steps and not self._nonzero_steps and self.finding() is None:
            return Coverage(
                "pending", f"The gradient is 0, which takes {self.settings['steps']:g} steps to judge."
            )
        return IDLE
