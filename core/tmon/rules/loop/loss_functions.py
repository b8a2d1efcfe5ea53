"""The rules loss_input, loss_broadcast and loss_target."""

from __future__ import annotations

import math

from ...common.wording import number, percent, shape_text
from ...events import LossBroadcast, LossInput, LossTargets, Outcome, Subject
from ...events.inspection import LOG_PROBABILITY_ROUNDING
from ..base import Coverage
from ..findings import SIGNS_OF_INSTABILITY, SIGNS_OF_NO_PROGRESS
from .inspected import InspectionRule, at

_EFFECTS = (*SIGNS_OF_NO_PROGRESS, *SIGNS_OF_INSTABILITY)
# A few short utterances in one batch say little of the rest.
_MIN_STEPS = 8
_MIN_UTTERANCES = 32
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# The loss functions that take logits: their names in a sentence, and what each applies to them.
_TAKE_LOGITS = {
    "cross_entropy": ("cross-entropy", "softmax"),
    "binary_cross_entropy_with_logits": ("binary_cross_entropy_with_logits", "sigmoid"),
}


class _LossRule(InspectionRule):
    """A rule on what a loss function is given."""

    kind = "loss"
    waiting = "The loss takes a few steps to judge."
    subjects = (Subject.LOSS_FUNCTIONS,)
    outcomes = {
        Outcome.ABSENT: Coverage(
            "blind", "No loss passes through backward here, so its function is not checked."
        ),
        Outcome.COMPILED: Coverage(
            "blind",
            "The loss, or what goes into it, is inside compiled code or a custom Function, and is not checked.",
        ),
        Outcome.NO_SHAPES: Coverage(
            "blind", "This torch hides the shapes of the loss's inputs, so only their values are checked."
        ),
    }

    def report_or_clear(
        self, fact: LossInput | LossBroadcast, variant: str, words: tuple[str, str, str]
    ) -> None:
        """Reports a fault that has been seen on enough steps, and clears one that has gone."""
        if not fact.steps:
            self.clear(variant=variant)
        elif fact.steps >= self.settings["steps"]:
            self.report(*words, first=fact.first_step, variant=variant, source=fact.source, explains=_EFFECTS)


class WrongLossInput(_LossRule):
    """A loss function is given something other than the logits or log-probabilities that it takes."""

    name = "loss_input"
    settings = {"steps": 2, "tolerance": LOG_PROBABILITY_ROUNDING}
    setting_ranges = {"tolerance": (LOG_PROBABILITY_ROUNDING, math.inf)}
    uses = (LossInput,)

    def judge(self, fact: LossInput) -> None:
        if fact.excess is None or fact.excess > self.settings["tolerance"] or not fact.steps:
            self.report_or_clear(fact, f"{fact.made_by} {fact.function}".strip(), _words_on_input(fact))


class BroadcastLoss(_LossRule):
    """An element-wise loss broadcasts both its input and its target."""

    name = "loss_broadcast"
    settings = {"steps": 2}
    uses = (LossBroadcast,)

    def judge(self, fact: LossBroadcast) -> None:
        loss = "A loss written by hand" if fact.function in _ARITHMETIC else "An element-wise loss"
        words = (
            f"{loss}{at(fact.source)} broadcasts both its input, of shape "
            f"{shape_text(fact.input_shape)}, and its target, to {shape_text(fact.shape)}.",
            "Every output is compared with every target of the batch, so the model learns only their mean.",
            "Give them the same shape, with squeeze() or unsqueeze().",
        )
        self.report_or_clear(fact, fact.function, words)


class LossTarget(_LossRule):
    """A loss's targets cannot be fitted: they are outside 0 to 1, or too long for CTC's frames."""

    name = "loss_target"
    # The noisy labels of a GAN reach 1.2, and a mask that is resized overshoots a little.
    settings = {"tolerance": 0.25, "infinite_share": 0.25}
    uses = (LossTargets,)
    subjects = (Subject.LOSS_TARGETS,)
    outcomes = {
        Outcome.UNSEEN: Coverage("blind", "The loss's targets cannot be read, so they are not checked.")
    }

    def judge(self, fact: LossTargets) -> None:
        tolerance = self.settings["tolerance"]
        many = self.settings["infinite_share"] * fact.utterances
        if fact.low < -tolerance or fact.high > 1 + tolerance:
            self._report(fact, _words_on_range(fact))
        elif fact.infinite <= many / 2:  # The gap keeps a share near the limit from coming and going.
            self.clear(variant=f"{fact.function} {fact.index}")
        elif fact.infinite >= many and fact.steps >= _MIN_STEPS and fact.utterances >= _MIN_UTTERANCES:
            self._report(fact, _words_on_ctc(fact))

    def _report(self, fact: LossTargets, words: tuple[str, str, str]) -> None:
        variant = f"{fact.function} {fact.index}"
        self.report(*words, first=fact.first_step, variant=variant, source=fact.source, explains=_EFFECTS)


def _words_on_range(fact: LossTargets) -> tuple[str, str, str]:
    ends = [number(end) for end in (fact.low, fact.high) if not 0 <= end <= 1]
    return (
        f"The targets of {fact.function}{at(fact.source)} reach {' and '.join(ends)}, and must lie from 0 to 1.",
        "The loss then has no lower bound, and drives the logits to grow without end.",
        "Divide masks and images by 255, map labels to 0 and 1, and mask out any that mean 'ignore'.",
    )


def _words_on_ctc(fact: LossTargets) -> tuple[str, str, str]:
    return (
        f"ctc_loss{at(fact.source)} is infinite for {percent(fact.infinite / fact.utterances)} of "
        f"{fact.utterances:,} utterances, and zero_infinity turns that into 0.",
        "They have fewer frames than their transcripts need, so they teach nothing and the loss looks too low.",
        "Subsample less, use longer units, or check input_lengths and target_lengths.",
    )


def _words_on_input(fact: LossInput) -> tuple[str, str, str]:
    """Returns what was seen, its effect and the fix."""
    line = at(fact.source)
    if fact.made_by == "one_logit":
        return (
            f"Cross-entropy{line} is given one logit for each example, so its softmax runs across the batch.",
            "The examples then compete with each other. The loss stays high, and no logit gives a probability.",
            "Use binary_cross_entropy_with_logits, or give the model a logit for each class and integer labels.",
        )
    if fact.function in _TAKE_LOGITS:
        function, applies = _TAKE_LOGITS[fact.function]
        return (
            f"The output of {fact.made_by} goes into {function}{line}, which takes logits and applies {applies} "
            "itself.",
            "With its input squeezed between 0 and 1 the loss cannot get near 0, and wrong answers that the model "
            "is sure of get almost no gradient.",
            f"Pass the logits, and use {fact.made_by} only for predictions.",
        )
    if fact.made_by == "log_softmax":
        return (
            f"What goes into {fact.function}{line} has been through log_softmax, but not over the classes: their "
            "probabilities do not add up to 1.",
            "Examples then compete with each other, and the loss is not the likelihood.",
            "Give log_softmax the dim of the classes.",
        )
    if fact.made_by == "softmax":
        return (
            f"The output of softmax goes into {fact.function}{line}, which takes log-probabilities.",
            "The loss is then not the likelihood, and wrong answers get almost no gradient.",
            "Use log_softmax.",
        )
    return (
        f"What goes into {fact.function}{line} reaches {number(fact.excess)}, and log-probabilities are never "
        "above 0.",
        "The loss then falls without end as the outputs grow, whether or not they are right.",
        f"Apply log_softmax first{', or use cross_entropy' if fact.function == 'nll_loss' else ''}.",
    )
