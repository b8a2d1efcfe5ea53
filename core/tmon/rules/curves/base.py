"""The base of the rules that judge each optimizer's curve on its own history."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from ...events import LossKind, OtherUpdate, PrimaryOptimizer, TrainingSetup
from ..base import Rule, StepRow
from ..log_facts import ValidationScore

Figures = StepRow | OtherUpdate  # One optimizer's loss, learning rate and gradient norm on one step.
H = TypeVar("H")

_MAX_CURVES = 64  # Some jobs make optimizers without end, so those that were used longest ago are dropped.


class CurveRule(Rule, Generic[H]):
    """Keeps a history of type H for each optimizer. A new optimizer, as for the next fold, starts afresh.

    A curve's label is empty for the primary optimizer, and otherwise its name.
    """

    kind = "course"
    uses = (PrimaryOptimizer, LossKind)

    def __init__(self) -> None:
        self.kinds: dict[str, LossKind] = {}  # By label.
        self.primary = self.new_history()
        self._primary_name = ""
        self._histories: dict[str, H] = {}  # Of the other optimizers, by name.
        self._serials: dict[str, int] = {}
        self._others_judged = (0, 0)  # A step, and how many of its other updates have been judged.

    def new_history(self) -> H:
        raise NotImplementedError

    def add(self, history: H, label: str, row: StepRow, figures: Figures) -> None:
        """Judges one point of one curve."""
        raise NotImplementedError

    @property
    def clips(self) -> bool | None:
        """Whether the job clips its gradients, if that is known."""
        setup = self.latest(TrainingSetup)
        return None if setup is None else setup.clips

    @property
    def score_has_climbed(self) -> bool:
        score = self.latest(ValidationScore)
        return score is not None and score.has_climbed

    def on_fact(self, fact: Any) -> None:
        if isinstance(fact, LossKind):
            self.kinds[fact.optimizer] = fact
        elif isinstance(fact, PrimaryOptimizer):
            self._change_primary(fact)

    def _change_primary(self, fact: PrimaryOptimizer) -> None:
        if self._primary_name:
            self._histories[self._primary_name] = self.primary
            if self._serials.get(fact.name, fact.serial) != fact.serial:
                self._histories.pop(fact.name, None)
            self.primary = self._history_of(fact.name)
            del self._histories[fact.name]
        self._primary_name = fact.name
        self._serials[fact.name] = fact.serial

    def _history_of(self, name: str) -> H:
        history = self._histories.pop(name) if name in self._histories else self.new_history()
        self._histories[name] = history
        if len(self._histories) > _MAX_CURVES:
            oldest = next(iter(self._histories))
            del self._histories[oldest]
            self._serials.pop(oldest, None)
        return history

    def on_step(self, step: StepRow) -> None:
        self.add(self.primary, "", step, step)
        if step.others:
            self._add_others(step, 0)

    def on_amended_step(self, step: StepRow) -> None:
        number, count = self._others_judged
        self._add_others(step, count if number == step.step else 0)

    def _add_others(self, step: StepRow, start: int) -> None:
        """Judges the further optimizers from `start` on. Those that share one backward are judged only once."""
        self._others_judged = (step.step, len(step.others))
        seen = {(step.loss, step.grad_norm)}
        for at, other in enumerate(step.others):
            if at >= start and (other.loss, other.grad_norm) not in seen:
                self.add(self._history_of(other.name), other.name, step, other)
            seen.add((other.loss, other.grad_norm))


def named(figure: str, label: str) -> str:
    """The words for a curve, such as "the loss" or "the loss of critic"."""
    return f"{figure} of {label}" if label else figure
