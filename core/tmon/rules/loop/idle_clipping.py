"""The rule idle_clipping."""

from __future__ import annotations

from ...common.wording import number
from ...events import ClippingIdle, Moment, Outcome, Subject
from ..base import Coverage
from .inspected import InspectionRule, at

_MOVE_IT = "Move the call to after backward() and before step()."
# For each moment: when the call comes, and the usual fix.
_WORDS = {
    Moment.BEFORE_BACKWARD: ("before backward has made them", _MOVE_IT),
    Moment.AFTER_UPDATE: ("after the update has used them", _MOVE_IT),
    Moment.NO_PARAMETERS: (
        "for an empty list of parameters",
        "Call model.parameters() anew each time: the generator that it returns can be read only once.",
    ),
}


class IdleClipping(InspectionRule):
    """Gradients are clipped before backward or after the update, so that no update is clipped."""

    name = "idle_clipping"
    # A job that clips to a huge threshold only wants to read the norm.
    settings = {"steps": 2, "max_threshold": 1000}
    uses = (ClippingIdle,)
    subjects = (Subject.IDLE_CLIPPING,)
    outcomes = {
        Outcome.COMPILED: Coverage(
            "blind", "Under torch.compile, tmon cannot see when gradients are clipped."
        )
    }

    def judge(self, fact: ClippingIdle) -> None:
        variant = fact.source or ""
        only_reads_norm = fact.threshold >= self.settings["max_threshold"]
        if fact.moment is None or fact.is_clipped_elsewhere or only_reads_norm:
            self.clear(variant=variant)
        elif fact.steps >= self.settings["steps"]:
            when, fix = _WORDS[fact.moment]
            self.report(
                f"Gradients are clipped to {number(fact.threshold)}{at(fact.source)} {when}.",
                "No update is clipped, so one large gradient can throw the weights far off.",
                fix,
                first=fact.first_step,
                variant=variant,
                source=fact.source,
                explains=("diverging", "loss_spike", "grad_spike"),
            )
