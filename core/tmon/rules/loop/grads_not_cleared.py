"""The rule grads_not_cleared."""

from __future__ import annotations

from ...common.wording import listed
from ...events import GradientsReused, Outcome, Subject
from ..base import Coverage
from ..findings import SIGNS_OF_INSTABILITY
from .inspected import InspectionRule, at


class GradsNotCleared(InspectionRule):
    """Gradients that an update has used are still there when the next backward adds to them."""

    name = "grads_not_cleared"
    settings = {"updates": 4, "share": 0.5}
    uses = (GradientsReused,)
    subjects = (Subject.REUSED_GRADIENTS,)
    outcomes = {
        Outcome.UNSEEN: Coverage(
            "blind", "DeepSpeed handles the gradients and the updates itself, out of the loop checks' sight."
        )
    }

    def judge(self, fact: GradientsReused) -> None:
        if not fact.reused:
            self.clear(variant=fact.optimizer)
        elif fact.reused >= max(self.settings["updates"], self.settings["share"] * fact.updates):
            whose = f" of {listed(fact.parameters, 2)}" if fact.parameters else ""
            self.report(
                f"The gradients{whose} that an update had used were still there when the next backward"
                f"{at(fact.source)} added to them, on {fact.reused:,} of {fact.updates:,} steps.",
                "So each update applies the sum of the earlier gradients, and overshoots.",
                f"{_how_to_clear(fact)} once after every update.",
                first=fact.first_step,
                variant=fact.optimizer,
                source=fact.source,
                explains=(*SIGNS_OF_INSTABILITY, "not_learning"),
            )


def _how_to_clear(fact: GradientsReused) -> str:
    if not fact.has_step_call:
        return "Clear them"
    is_variable = fact.optimizer[:1].islower() and " " not in fact.optimizer
    return f"Call {fact.optimizer if is_variable else 'optimizer'}.zero_grad()"
