"""Reads the range of a binary cross-entropy's targets, and counts the utterances whose CTC loss is infinite."""

from __future__ import annotations

import dataclasses
import functools

import torch
from torch import Tensor

from ....events import LossTargets, Outcome, Subject
from ....events.summary import Summary, unpack
from ...hooks.internals import quiet
from ...job.cross_entropies import saved
from ...job.loss_graph import Function, LossTerm, Node, loss_graph
from ...kernels import Batch, readable
from ...steps.records import LoopStep
from ...steps.task import Backward, Context
from .gradient_hooks import GradientHooks
from .node_lines import MAX_BACKWARDS, TracingInspection
from .rechecks import Rechecks
from .row_spreads import subsample

_MAX_TERMS = 8
# If more than this share of the CTC losses is infinite, the inspection goes on for so many steps and utterances.
_FOLLOWED_SHARE = 1 / 8
_FOLLOWED_STEPS = 8
_FOLLOWED_UTTERANCES = 32


@dataclasses.dataclass(slots=True)
class _Reading:
    """One call of a loss function, with a summary of its targets or, for CTC, of its losses."""

    function: str
    index: int
    source: str | None
    slot: int | None = None


class TargetValues(TracingInspection):
    """Reads only the targets that get a gradient, since a job may mark others with any value and mask them."""

    SUBJECT = Subject.LOSS_TARGETS
    SENDS = (LossTargets,)

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._hooks = GradientHooks(context.guard, self.account)
        self._batch = Batch()
        self._readings: list[_Reading] = []  # Of the backward under way.
        self._facts: dict[tuple[str, int], LossTargets] = {}  # Of this inspection.
        self._sources: dict[tuple[str, int], str] = {}
        self._has_unreadable_targets = False

    def begin_inspection(self) -> None:
        self._facts = {}
        self._has_unreadable_targets = False

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        super().before_backward(step, backward)
        self._readings = []
        if step.turn.backwards > MAX_BACKWARDS:
            return
        with self.account, quiet():
            self._batch = Batch()
            for index, term in enumerate(loss_graph(backward.losses).terms[:_MAX_TERMS]):
                if not self._read(term, index):
                    self._has_unreadable_targets = True

    def _read(self, term: LossTerm, index: int) -> bool:
        """Returns False if the term has targets that cannot be read."""
        node = term.node
        if term.function is Function.BCE_WITH_LOGITS:
            reading = _Reading("binary_cross_entropy_with_logits", index, self.line_of(node))
            self._readings.append(reading)
            targets = self._weighted_targets(node)
            if targets is None:
                return False
            return self._hooks.add(node, 0, functools.partial(_summarize, self._batch, reading, targets))
        if term.function is Function.CTC and node._saved_zero_infinity:
            losses = readable(saved(node, "result0", self.context.models))
            if losses is None:
                return False
            self._readings.append(
                _Reading("ctc_loss", index, self.line_of(node), self._batch.summary(losses))
            )
        return True

    def _weighted_targets(self, node: Node) -> Tensor | None:
        """Returns a copy of a sample of the targets, with 0 for those whose weight is 0."""
        targets = readable(saved(node, "target", self.context.models))
        weights = readable(saved(node, "weight", self.context.models))
        if targets is None:
            return None
        sample = subsample(targets)
        return sample.clone() if weights is None else _where_counted(sample, weights.expand_as(targets))

    def after_backward(self, step: LoopStep) -> None:
        self._hooks.release()
        readings = [reading for reading in self._readings if reading.slot is not None]
        self._readings = []
        if readings:
            self._batch.seal()
            count = functools.partial(self._count, self._batch, readings, self.step_number)
            self.context.pending.add(None, [self._batch], count, self.account)

    def _count(self, batch: Batch, readings: list[_Reading], number: int) -> None:
        for reading in readings:
            assert reading.slot is not None
            part = reading.function, reading.index
            if reading.source is not None:
                self._sources[part] = reading.source
            known = self._facts.get(part) or LossTargets(self.rank, number, *part, first_step=number)
            fact = _with_values(known, unpack(batch.values(reading.slot)), number)
            self._facts[part] = fact
            is_in_range = fact.low >= 0 and fact.high <= 1
            if is_in_range and fact.infinite <= _FOLLOWED_SHARE * fact.utterances:
                continue
            if part not in self._sources:
                self.needs_lines = True
                self.extend()
                continue
            self.send(dataclasses.replace(fact, source=self._sources[part]))
            if fact.infinite and (fact.steps < _FOLLOWED_STEPS or fact.utterances < _FOLLOWED_UTTERANCES):
                self.extend()

    def conclude(self) -> Outcome:
        for part, fact in self._facts.items():
            self.correct(dataclasses.replace(fact, source=self._sources.get(part)))
        return Outcome.UNSEEN if self._has_unreadable_targets else Outcome.COMPLETE

    def stop(self) -> bool:
        self._hooks.release()
        return super().stop()


def _where_counted(sample: Tensor, weights: Tensor) -> Tensor:
    """Returns the sample with 0 wherever the weight is 0. `weights` is a scalar, or has the shape of the whole."""
    return torch.where(subsample(weights) != 0, sample, 0)


def _summarize(batch: Batch, reading: _Reading, targets: Tensor, gradient: Tensor) -> None:
    reading.slot = batch.summary(_where_counted(targets, gradient))


def _with_values(fact: LossTargets, found: Summary, number: int) -> LossTargets:
    steps = fact.steps if fact.steps and fact.step == number else fact.steps + 1
    fact = dataclasses.replace(fact, step=number, steps=steps)
    if fact.function == "ctc_loss":
        infinite = fact.infinite + found.pos_inf
        return dataclasses.replace(fact, infinite=infinite, utterances=fact.utterances + found.total)
    return dataclasses.replace(
        fact, low=min(fact.low, found.min or 0.0), high=max(fact.high, found.max or 0.0)
    )
