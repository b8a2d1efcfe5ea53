"""The rule update_too_large."""

from __future__ import annotations

import math
import statistics

from ...common.wording import number
from ...events import LossKind, Sample
from ...events.measurements import Measurement
from ..base import StepRow
from ..findings import LASTING_DAMAGE
from .base import SampledTensors, TensorRule

_MIN_SAMPLES = 3
# Weights that start at zero, as LoRA's B does, take a while to outgrow their updates.
_STEPS_FROM_ZERO = 150
_FIRST_STEPS = 10
_WORSE = 1.25  # The first update did harm if three of the first losses are this many times the very first.


class UpdateTooLarge(TensorRule):
    """Updates keep changing a weight by a large share of its size, or the first one overwrites the weights."""

    name = "update_too_large"
    uses = (LossKind,)
    # On the first step, Adam at ten times its usual learning rate changes a weight by about 0.2 of its size.
    settings = {"ratio": 0.1, "steps": 40, "first_ratio": 0.75}

    def __init__(self) -> None:
        super().__init__()
        self._from_zero: dict[str, bool] = {}
        self._first_ratio = 0.0  # The median over the weights that were sampled on the first step.
        self._first_rows: list[StepRow] = []
        self._supervised = False

    def on_fact(self, fact: Sample | LossKind) -> None:
        if isinstance(fact, Sample):
            super().on_fact(fact)
        elif not fact.optimizer:
            self._supervised = fact.supervised

    def on_sample(self, tensors: SampledTensors) -> None:
        for _, value, _ in tensors.parameters:
            from_zero = self._from_zero.setdefault(value.name, not value.summary.abs_mean)
            if value.extras.update_ratio is not None:
                self._judge(value, value.extras.update_ratio, from_zero, tensors.step)
        if tensors.step <= 1 and not self._first_ratio:
            values = [each.value for each in tensors.parameters]
            trained = [value for value in values if value.summary.abs_mean and (value.lr or 0.0) > 0]
            ratios = [value.extras.update_ratio for value in trained if value.extras.update_ratio is not None]
            self._first_ratio = statistics.median_low(ratios) if len(ratios) > 1 else 0.0

    def _judge(self, value: Measurement, ratio: float, from_zero: bool, step: int) -> None:
        limit = self.settings["ratio"]
        first, samples = self.streak(value.name, step, ratio > limit)
        least_steps = max(self.settings["steps"], _STEPS_FROM_ZERO if from_zero else 0)
        if samples < _MIN_SAMPLES or step - first < least_steps:
            return
        self.stop_suspecting(value.name)
        self.report(
            f"Step {step:,} changed {value.name} by {ratio:.0%} of its size, and each of the {samples:,} steps "
            f"sampled since step {first:,} by over {limit:.0%}.",
            "The weight cannot settle:",
            f"the learning rate ({number(value.lr)}) is likely too high.",
            tensor=value.name,
            first=first,
            worst=ratio,
            limit=limit,
            size=2 + min(ratio, 1),
            point=ratio,
        )

    def on_step(self, step: StepRow) -> None:
        """Judges the first update. Weights that it overwrites grow, and later updates look small beside them."""
        if self._first_ratio < self.settings["first_ratio"] or len(self._first_rows) >= _FIRST_STEPS:
            return
        if step.loss is not None and math.isfinite(step.loss):
            self._first_rows.append(step)
        if len(self._first_rows) < _FIRST_STEPS:
            return
        first = self._first_rows[0]
        losses = sorted(row.loss or 0.0 for row in self._first_rows)
        if self._supervised and losses[-3] > _WORSE * (first.loss or 0.0) > 0:
            self.report(
                f"The first update changed the typical weight by {self._first_ratio:.0%} of its size, and the loss "
                f"rose from {number(first.loss)} to {number(losses[-1])}.",
                "That wipes out the initialisation and kills units, so the model ends worse than it could.",
                f"The learning rate ({number(first.lr)}) is far too high: try a hundredth of it, and a warm-up.",
                step=first.step,
                worst=self._first_ratio,
                limit=self.settings["first_ratio"],
                size=3.5,
                cause="The learning rate is too high",
                explains=("not_learning",),
                gathers=LASTING_DAMAGE,
            )
