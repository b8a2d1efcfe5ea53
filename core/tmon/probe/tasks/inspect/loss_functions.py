"""Finds loss functions that are given the wrong input, and the lines that call them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from dataclasses import dataclass

from ....events import LossBroadcast, LossInput, Outcome, Subject
from ...hooks import internals
from ...job.loss_graph import Function, LossTerm, is_opaque, loss_graph, maker_of_values, op_of
from ...steps.records import LoopStep
from ...steps.task import Backward, Context
from .hand_broadcasts import broadcast_by_hand
from .loss_faults import LossFault, fault_of
from .node_lines import MAX_BACKWARDS, TracingInspection
from .rechecks import Rechecks


@dataclass(slots=True)
class _Occurrences:
    """The steps on which one fault was seen."""

    fact: LossInput | LossBroadcast
    first_step: int
    last_step: int | None = None
    steps: int = 0
    source: str | None = None  # Known once a forward pass has been traced.
    seen: bool = False  # In this inspection.


class LossFunctions(TracingInspection):
    """Sends a fault once it has its line, and again on each step that shows it."""

    SUBJECT = Subject.LOSS_FUNCTIONS
    SENDS = (LossInput, LossBroadcast)
    FIRST_STEPS = 8
    MAX_STEPS = 16

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._faults: dict[Hashable, _Occurrences] = {}
        self._has_seen_a_loss = False
        self._hidden = False

    def begin_inspection(self) -> None:
        self._hidden = False
        for occurrences in self._faults.values():
            occurrences.seen = False

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        super().before_backward(step, backward)
        if step.turn.backwards > MAX_BACKWARDS or not backward.losses:
            return
        self._has_seen_a_loss = True
        with self.account, internals.quiet():
            graph = loss_graph(backward.losses)
            if graph.hidden or any(map(_has_hidden_input, graph.terms)):
                self._hidden = True
            faults = [(term.node, fault_of(term, graph.ops, self.context.models)) for term in graph.terms]
            by_hand = broadcast_by_hand(backward.losses, self.context.models)
            if by_hand is not None:
                faults.append((by_hand[0], LossFault(by_hand[1])))
        for node, fault in faults:
            if fault is not None:
                count = functools.partial(self._count, fault, self.step_number, self.line_of(node))
                self.context.pending.add(None, [fault.batch] if fault.batch else [], count, self.account)

    def _count(self, fault: LossFault, number: int, source: str | None) -> None:
        fact = fault.confirmed()
        if fact is None:
            return
        occurrences = self._faults.setdefault(fact.part, _Occurrences(fact, number))
        if number != occurrences.last_step:
            occurrences.steps += 1
        occurrences.last_step = number
        occurrences.seen = True
        occurrences.source = occurrences.source or source
        if occurrences.source is None:
            self.needs_lines = True
            self.extend()
            return
        self.needs_lines = any(each.source is None for each in self._faults.values())
        fact = dataclasses.replace(
            fact, steps=occurrences.steps, first_step=occurrences.first_step, source=occurrences.source
        )
        self.send(dataclasses.replace(fact, rank=self.rank, step=number))

    def conclude(self) -> Outcome:
        for part, occurrences in list(self._faults.items()):
            if not occurrences.seen:
                del self._faults[part]
                self.correct(dataclasses.replace(occurrences.fact, rank=self.rank, step=self.step_number))
        if not self._has_seen_a_loss:
            return Outcome.ABSENT
        if self._hidden:
            return Outcome.COMPILED
        return Outcome.COMPLETE if internals.SHOWS_SHAPES else Outcome.NO_SHAPES


def _has_hidden_input(term: LossTerm) -> bool:
    """Returns whether compiled code or a custom Function made the input of a classification loss."""
    if term.function not in (Function.NLL, Function.LOG_SOFTMAX, Function.BCE_WITH_LOGITS):
        return False
    maker = maker_of_values(term.node)[0]
    return is_opaque(maker_of_values(maker)[0] if op_of(maker) == "LogSoftmax" else maker)
