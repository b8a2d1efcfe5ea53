"""The rule train_mode."""

from __future__ import annotations

from ...events import LossKind, PassesInTrainMode, ReinforcementLearning, Subject
from .inspected import InspectionRule, at

_EFFECTS = {
    "Dropout": "Dropout makes its scores noisy and too low",
    "BatchNorm": "BatchNorm learns from the validation data",
}


class TrainMode(InspectionRule):
    """The trained model is validated with Dropout or BatchNorm still active."""

    name = "train_mode"
    # Fewer than `batches` are a validation only if they hold other data than training's latest batch.
    # Passes that come after fewer steps than `steps_apart` are part of the training.
    settings = {"batches": 3, "steps_apart": 3}
    uses = (PassesInTrainMode, LossKind)
    subjects = (Subject.TRAIN_MODE,)

    def __init__(self) -> None:
        super().__init__()
        self._adversarial = False
        self._first_steps: dict[str, int] = {}  # Of each module's first validation in train mode.

    def judge(self, fact: PassesInTrainMode | LossKind) -> None:
        if isinstance(fact, LossKind):
            if fact.adversarial:
                self._adversarial = True
        elif not fact.batches:
            self._first_steps.pop(fact.module, None)
            self.clear(variant=fact.module)
        elif fact.repeats_a_batch:  # As for Monte Carlo dropout.
            if fact.batches < self.settings["batches"] and self._first_steps.get(fact.module) == fact.step:
                del self._first_steps[fact.module]
        elif self._is_validation(fact):
            first = self._first_steps.setdefault(fact.module, fact.step)
            if first == fact.step:  # Only a second such validation is reported.
                return
            self.report(
                f"{'The model' if fact.is_main_model else fact.module} ran without gradients"
                f"{at(fact.source)} while in train mode, before step {first:,} and again before step {fact.step:,}:",
                f"{', and '.join(_EFFECTS[layer] for layer in fact.layers)}.",
                "Call model.eval() before validation, and model.train() after.",
                first=first,
                variant=fact.module,
                source=fact.source,
            )

    def _is_validation(self, fact: PassesInTrainMode) -> bool:
        """Tells a validation from a teacher's passes, a GAN's generator's, and the recalibration of BatchNorm."""
        if not fact.optimized or fact.recalibrating or self._adversarial:
            return False
        is_apart = fact.steps_since_last is None or fact.steps_since_last >= self.settings["steps_apart"]
        if fact.batches >= self.settings["batches"]:
            return is_apart
        # An agent also runs its policy on a few new observations.
        return is_apart and fact.has_other_data and self.latest(ReinforcementLearning) is None
