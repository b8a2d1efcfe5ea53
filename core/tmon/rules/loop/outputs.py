"""The rules constant_output and unused_outputs."""

from __future__ import annotations

from ...common.wording import listed, number
from ...events import (
    LearningRates,
    LossKind,
    Outcome,
    OutputRows,
    OutputsUnused,
    ReinforcementLearning,
    Subject,
)
from ...events.outputs import CLOSE_SPREAD
from ..base import IDLE, Coverage, StepRow
from .inspected import InspectionRule, at

_GROWTH = 2  # A spread that grows this much belongs to a model that is beginning to learn.
_NOISE = 1e-5  # A smaller spread is rounding.
_WARM_UP = 1.1  # A learning rate that rises by this factor between two facts is still warming up.


class ConstantOutput(InspectionRule):
    """The model gives every example of a batch the same output, while their targets differ."""

    name = "constant_output"
    settings = {"steps": 100, "max_spread": 0.01}
    setting_ranges = {"max_spread": (0, CLOSE_SPREAD)}
    kind = "outputs"
    waiting = "The model's outputs take a few steps to judge."
    uses = (OutputRows,)
    subjects = (Subject.OUTPUTS,)
    outcomes = {
        Outcome.ABSENT: IDLE,
        Outcome.UNSEEN: Coverage(
            "blind",
            "The outputs are not compared, since a batch has one example or the last layer cannot be read.",
        ),
    }

    def __init__(self) -> None:
        super().__init__()
        self._first: OutputRows | None = None  # The first of the facts in a row that show equal outputs.
        self._largest_spread = 0.0
        self._first_lr = 0.0
        self._lr = 0.0

    def on_step(self, step: StepRow) -> None:
        self._lr = step.lr or 0.0

    def judge(self, fact: OutputRows) -> None:
        self._largest_spread = max(self._largest_spread, _spread_of(fact))
        if not self._is_constant(fact):
            self._first = None
            self.clear()
        elif self._first is None or self._may_be_starting(self._first, fact):
            self._first = fact
            self._first_lr = self._lr
        elif fact.step - self._first.step >= self.settings["steps"]:
            self._report(self._first.step, fact)

    def _is_constant(self, fact: OutputRows) -> bool:
        """Returns whether the outputs are equal where they should not be.

        A policy or a discriminator may rightly give one answer, and so does CTC while it emits only blanks.
        """
        kind = self.latest(LossKind)
        is_adversarial = kind is not None and kind.adversarial
        if fact.spread is None or is_adversarial or self.latest(ReinforcementLearning):
            return False
        if fact.all_inputs_equal:
            return True
        return not fact.has_blanks and _spread_of(fact) <= self.settings["max_spread"]

    def _may_be_starting(self, first: OutputRows, fact: OutputRows) -> bool:
        """Returns whether the model may only be beginning to learn, so that the count of steps starts again.

        Some models begin with nearly equal outputs, as when their residual branches are scaled to almost 0.
        """
        if _is_from_data(fact) or self._has_collapsed(fact) or self.finding() is not None:
            return False
        is_warming_up = self._lr > _WARM_UP * self._first_lr
        return is_warming_up or _spread_of(fact) > max(_GROWTH * _spread_of(first), _NOISE)

    def _has_collapsed(self, fact: OutputRows) -> bool:
        return fact.has_differed or self._largest_spread > max(_GROWTH * _spread_of(fact), _NOISE)

    def _report(self, first_step: int, fact: OutputRows) -> None:
        module = fact.first_module or fact.head
        what = "were the same" if fact.all_inputs_equal else "got the same output"
        where = f"the rows are equal from the module {module} on"
        if _is_from_data(fact):
            where = f"the rows of {listed(fact.equal_inputs)} are already equal when the model gets them"
            fix = "Look at a batch, and check how the features are read, scaled and converted."
        elif self._has_collapsed(fact):
            fix = (
                f"They differed earlier, so training has collapsed. Lower the learning rate ({number(self._lr)}), "
                "and add a warm-up."
            )
        else:
            fix = (
                "Check that module's input, its initialisation and the dim that it normalises, and that the "
                f"learning rate ({number(self._lr)}) is not far too high."
            )
        self.report(
            f"From step {first_step:,} to {fact.step:,}, all the examples of a batch {what}, though their targets "
            f"differ: {where}{at(fact.source)}.",
            "The model can then learn only the average target.",
            fix,
            first=first_step,
            source=fact.source,
            module=None if _is_from_data(fact) else module,
            worst=fact.spread,
            limit=self.settings["max_spread"],
            size=3.2,  # A bug that causes it ranks higher.
            cause="The model ignores its input",
            # If the architecture makes the signal fade, equal outputs are a symptom and do not explain not_learning.
            explains=("weight_stuck",)
            if self._fades_through_layers(fact)
            else ("not_learning", "weight_stuck"),
            gathers=("not_learning", "dead_units", "saturated"),
        )

    def _fades_through_layers(self, fact: OutputRows) -> bool:
        """Whether the differences fade from layer to layer, and have since the first step, as in deep sigmoids."""
        rates = self.latest(LearningRates)
        if _is_from_data(fact) or self._has_collapsed(fact) or (rates is not None and rates.attached_late):
            return False
        return (fact.first_spread or 0.0) > _NOISE

    def coverage(self) -> Coverage:
        if self._first is not None and self.finding() is None:
            steps = self.settings["steps"]
            return Coverage("pending", f"The outputs are nearly equal, which takes {steps:g} steps to judge.")
        return super().coverage()


def _spread_of(fact: OutputRows) -> float:
    """Returns the larger spread of a head's outputs and inputs, since one that starts as zeros has equal outputs."""
    return max(fact.spread or 0.0, fact.input_spread or 0.0)


def _is_from_data(fact: OutputRows) -> bool:
    return fact.all_inputs_equal or (fact.is_from_the_start and bool(fact.equal_inputs))


class UnusedOutputs(InspectionRule):
    """Some outputs of the last layer never get a gradient."""

    name = "unused_outputs"
    severity = "info"
    settings = {"steps": 16}
    kind = ""
    uses = (OutputsUnused,)

    def judge(self, fact: OutputsUnused) -> None:
        if not fact.unused or fact.steps < self.settings["steps"]:
            self.withdraw(variant=fact.head)
            return
        self.report(
            f"Of the {fact.total:,} outputs of {fact.head}, {len(fact.unused):,} got no gradient from the "
            f"loss{at(fact.source)} on {fact.steps:,} inspected steps: {listed(fact.unused, 8)}.",
            "Those outputs do not learn.",
            "If they should, check that each term is added to the loss, and that no mask or weight is all zeros.",
            first=fact.first_step,
            variant=fact.head,
            source=fact.source,
            module=fact.head,
            count=len(fact.unused),
            total=fact.total,
        )
