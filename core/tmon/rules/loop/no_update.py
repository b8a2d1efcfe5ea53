"""The rule no_update."""

from __future__ import annotations

from ...events import GradientsCleared, GradientsDropped, Outcome, Subject, UpdatesWithoutBackward
from ..base import Coverage
from ..findings import SIGNS_OF_NO_PROGRESS
from .inspected import InspectionRule, at


class NoUpdate(InspectionRule):
    """Gradients never reach an update: they are never made, dropped unused, or cleared just before it."""

    name = "no_update"
    # A job may clear the gradients of a few bad batches on purpose.
    settings = {"dropped": 100, "cleared": 6, "without_backward": 100}
    uses = (GradientsCleared, GradientsDropped, UpdatesWithoutBackward)
    subjects = (Subject.CLEARED_GRADIENTS, Subject.DROPPED_GRADIENTS, Subject.MISSING_BACKWARDS)
    outcomes = {
        Outcome.UNFINISHED: Coverage(
            "pending", "Gradients have yet to reach an update. That takes about 100 of them to judge."
        )
    }

    def judge(self, fact: GradientsCleared | GradientsDropped | UpdatesWithoutBackward) -> None:
        if isinstance(fact, GradientsCleared):
            self._judge_cleared(fact)
        elif isinstance(fact, GradientsDropped):
            self._judge_dropped(fact)
        else:
            self._judge_without_backward(fact)

    def _judge_without_backward(self, fact: UpdatesWithoutBackward) -> None:
        variant = "without backward"
        if not fact.updates:
            self.clear(variant=variant)
        elif fact.updates >= self.settings["without_backward"]:
            self.report(
                f"{fact.optimizer} has stepped {fact.updates:,} times{at(fact.source)} with no backward after the "
                "forward pass, and no weight has changed.",
                "There are no gradients, so the model does not learn.",
                "Call loss.backward() before step(). Under a trainer such as Lightning, return the loss from the "
                "training step.",
                first=fact.first_step,
                variant=variant,
                source=fact.source,
                explains=(*SIGNS_OF_NO_PROGRESS, "no_gradient", "idle_clipping"),
            )

    def _judge_cleared(self, fact: GradientsCleared) -> None:
        variant = f"cleared {fact.optimizer}"
        if not fact.updates:
            self.clear(variant=variant)
        elif fact.updates >= self.settings["cleared"]:
            self.report(
                f"The gradients were cleared after backward and before the update{at(fact.source)}, on "
                f"{fact.updates:,} inspected steps in a row.",
                "The optimizer has nothing to apply, so the model does not learn.",
                "Move zero_grad() to before backward, or to after step().",
                first=fact.first_step,
                variant=variant,
                source=fact.source,
                explains=SIGNS_OF_NO_PROGRESS,
            )

    def _judge_dropped(self, fact: GradientsDropped) -> None:
        variant = f"dropped {fact.optimizer} {fact.parameters}"
        if not fact.drops:
            self.clear(variant=variant)
        elif fact.drops >= self.settings["dropped"] and _means_to_train(fact):
            if fact.optimizer:
                fix = f"Call step() on their {fact.optimizer} after backward, or scaler.step(optimizer)."
            else:
                fix = "Call an optimizer's step() after backward, or update the weights in place."
            weights = "none of their weights" if fact.others_step else "no weight"
            self.report(
                f"Backward{at(fact.source)} has made gradients {fact.drops:,} times, each time they were dropped "
                f"unused, and {weights} has changed.",
                "The model does not learn.",
                fix,
                first=fact.first_step,
                variant=variant,
                source=fact.source,
                explains=(*SIGNS_OF_NO_PROGRESS, "not_in_optimizer"),
            )


def _means_to_train(fact: GradientsDropped) -> bool:
    """Returns whether the gradients were meant for an update.

    Adversarial attacks, saliency maps and estimates of importance drop their gradients on purpose.
    """
    if fact.of_inputs:
        return False
    if fact.has_stepped:
        return fact.at_training_line and not fact.others_step
    if not fact.optimizer:
        return fact.in_train_mode
    return not (fact.shared_with_others or fact.had_stepped_before_attach)
