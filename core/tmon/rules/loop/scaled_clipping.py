"""The rule scaled_clipping."""

from __future__ import annotations

import math

from ...common.wording import number
from ...events import ClippedWhileScaled, Outcome, Subject
from ..base import Coverage
from ..findings import SIGNS_OF_NO_PROGRESS
from .inspected import InspectionRule, at


class ScaledClipping(InspectionRule):
    """Gradients are clipped while a GradScaler's scale is still on them."""

    name = "scaled_clipping"
    settings = {"updates": 2, "min_scale": 16, "max_threshold": 100}
    uses = (ClippedWhileScaled,)
    subjects = (Subject.SCALED_CLIPPING,)
    outcomes = {
        Outcome.COMPILED: Coverage(
            "blind",
            "Gradients are changed before GradScaler unscales them, and under torch.compile tmon cannot see how.",
        )
    }

    def judge(self, fact: ClippedWhileScaled) -> None:
        if not fact.updates or not self._ignores_the_scale(fact):
            self.clear()
        elif fact.updates >= self.settings["updates"]:
            self.report(
                f"Gradients are clipped to {number(fact.threshold)}{at(fact.source)} while they are still "
                f"multiplied by the loss scale, {number(fact.scale)}.",
                f"The real threshold is then {number(fact.threshold / fact.scale)}, so every update is cut to "
                "almost nothing.",
                "Call scaler.unscale_(optimizer) before clipping.",
                first=fact.first_step,
                source=fact.source,
                explains=SIGNS_OF_NO_PROGRESS,
            )

    def _ignores_the_scale(self, fact: ClippedWhileScaled) -> bool:
        """Returns whether the job has not multiplied its threshold by the loss scale.

        A scale is a power of two, so the threshold divided by it is a round number only if the job has.
        """
        real = fact.threshold / fact.scale
        is_round = math.isclose(real, float(f"{real:.2g}"), rel_tol=1e-6)
        is_usual = fact.threshold <= min(self.settings["max_threshold"], fact.scale / 10)
        return fact.scale >= self.settings["min_scale"] and is_usual and not is_round
