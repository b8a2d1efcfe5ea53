"""What the rules on samples of tensors share."""

from __future__ import annotations

from typing import NamedTuple

from ...common.names import tensor_kind
from ...events import ReinforcementLearning, Sample
from ...events.measurements import Measurement, measurements_of
from ..base import DONE, Coverage, Rule

_ROUNDS_TO_JUDGE = 5  # The rules on what stays the same need about this many samples of each tensor.
# If no tensor shows a first sign of a fault, two samples of each are enough, once the first steps are past.
_ROUNDS_TO_CLEAR = 2
_STEPS_TO_CLEAR = 16
_MAX_SUSPECTS = 16
_FIRST_STEPS = 10
_USUAL = "This is common in reinforcement learning, and matters only if the reward has stopped rising."


class Parameter(NamedTuple):
    """A parameter on one step, with its gradient if it has one."""

    name: str
    value: Measurement
    grad: Measurement | None


class SampledTensors:
    """The outputs and the parameters of one Sample."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.step = sample.step
        self.outputs = list(measurements_of(sample, lambda name: tensor_kind(name) == "output"))
        self.parameters: list[Parameter] = []  # Those that are finite, on a step that was not skipped.
        if sample.skipped:
            return
        held = measurements_of(sample, lambda name: name.endswith((".param_value", ".param_grad")))
        by_name = {each.name: each for each in held}
        for value in by_name.values():
            name, _, kind = value.name.rpartition(".")
            grad = by_name.get(f"{name}.param_grad")
            is_finite = not value.summary.non_finite and not (grad and grad.summary.non_finite)
            if kind == "param_value" and is_finite:
                self.parameters.append(Parameter(name, value, grad))


class Streak(NamedTuple):
    """An unbroken run of samples on which a condition has held."""

    first: int
    samples: int


class TensorRule(Rule):
    """A rule that judges each sample of a training step. A subclass that has an `__init__` calls this one's."""

    needs = (Sample,)
    kind = "tensors"
    waiting = "Dead units and stuck weights take several samples of each tensor to judge."

    _unpacked: SampledTensors | None = None  # The latest, which all these rules are given in turn.

    def __init__(self) -> None:
        self._rounds = 0
        self._first_step: int | None = None
        self._steps = 0  # From the first sample to the latest.
        self._streaks: dict[str | None, Streak] = {}
        self._suspects: dict[str, None] = {}

    def on_sample(self, tensors: SampledTensors) -> None:
        """Judges the tensors of one Sample."""

    def on_fact(self, fact: Sample) -> None:
        if fact.extras is None:
            return
        tensors = TensorRule._unpacked
        if tensors is None or tensors.sample is not fact:
            tensors = SampledTensors(fact)
            TensorRule._unpacked = tensors
        self.on_sample(tensors)
        if self._first_step is None:
            self._first_step = fact.step
        self._steps = fact.step - self._first_step
        if fact.completes:
            self._rounds += 1

    def coverage(self) -> Coverage:
        has_seen_enough = self._rounds >= _ROUNDS_TO_CLEAR and self._steps >= _STEPS_TO_CLEAR
        is_clear = has_seen_enough and not self.has_doubts()
        return DONE if is_clear or self._rounds >= _ROUNDS_TO_JUDGE else Coverage("pending", self.waiting)

    def has_doubts(self) -> bool:
        """Whether some tensor has shown a first sign of a fault, and has not been judged yet."""
        return bool(self._suspects) or None in self._streaks

    def streak(self, tensor: str | None, step: int, holds: bool) -> Streak:
        """Counts a sample of a tensor. A streak that begins makes it a suspect, and one that ends clears it."""
        known = self._streaks.get(tensor)
        if not holds:
            if known is not None:
                del self._streaks[tensor]
                self.clear(tensor)
                self.stop_suspecting(tensor)
            return Streak(step, 0)
        if known is None and tensor is not None:
            self.suspect(tensor)
        streak = Streak(step, 1) if known is None else Streak(known.first, known.samples + 1)
        self._streaks[tensor] = streak
        return streak

    def first_step(self, tensor: str, step: int) -> int:
        """Returns the step on which the finding on this tensor began, or `step` if there is none."""
        known = self.finding(tensor)
        return step if known is None or known.step is None else known.step

    def suspect(self, tensor: str) -> None:
        """Asks a live job for a few more samples of a tensor that shows a first sign of a fault."""
        if tensor not in self._suspects:
            self._suspects = dict.fromkeys([*self._suspects, tensor][-_MAX_SUSPECTS:])
            self.ask(suspects=tuple(self._suspects))

    def stop_suspecting(self, tensor: str | None) -> None:
        if tensor in self._suspects:
            del self._suspects[tensor]
            self.ask(suspects=tuple(self._suspects) or None)

    def severity_and_advice(self, first: int, advice: str, total: bool = False) -> tuple[str, str]:
        """Returns the severity and the advice for a fault that healthy reinforcement learning also shows.

        One that is `total`, or there from the start, is never usual.
        """
        usual = self.latest(ReinforcementLearning) is not None and first > _FIRST_STEPS and not total
        return ("info", _USUAL) if usual else ("warning", advice)
