"""Finds gradients that are cleared between backward and the update."""

from __future__ import annotations

import dataclasses
import functools

from ....events import GradientsCleared, Subject
from ...hooks.frames import own_line
from ...job.parameters import gradient_of, representatives_of
from ...job.scope import parameters_of
from ...job.squares import Squares
from ...job.updates import Update
from ...steps.records import LoopStep
from ...steps.task import Context
from .inspection import Inspection
from .rechecks import Rechecks

_FOLLOWED_UPDATES = 8  # Once gradients have been seen to be cleared.
_MAX_OPTIMIZERS = 8


class ClearedGradients(Inspection):
    """Compares the gradients after the last backward with those just before the update.

    It reads only a few of them. Once those have been seen to be cleared, it reads all before each update.
    """

    SUBJECT = Subject.CLEARED_GRADIENTS
    SENDS = (GradientsCleared,)

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        # By the optimizer's id: the ids of a few of its parameters, and their gradients after the last backward.
        self._after_backward: dict[int, tuple[set[int], Squares]] = {}
        self._facts: dict[str, GradientsCleared] = {}

    def after_backward(self, step: LoopStep) -> None:
        optimizers = self.context.models.optimizers
        self._after_backward = {}
        if step.turn.backwards < step.turn.expected_backwards or len(optimizers) > _MAX_OPTIMIZERS:
            return
        for optimizer in optimizers:
            with self.account:
                tracked = representatives_of(
                    [p for p in parameters_of(optimizer) if gradient_of(p) is not None]
                )
            if tracked:
                self._after_backward[id(optimizer)] = (
                    set(map(id, tracked)),
                    self.squares([p.grad for p in tracked]),
                )

    def before_update(self, step: LoopStep, update: Update) -> None:
        # An update with a closure, or one that follows an earlier step's backward, has its gradients still to come.
        if (
            not update.optimizers
            or self.context.tracker.in_closure
            or id(update.optimizers[0]) not in self._after_backward
        ):
            return
        tracked, computed = self._after_backward.pop(id(update.optimizers[0]))
        parameters = parameters_of(update.optimizers[0])
        if update.name not in self._facts:
            parameters = [each for each in parameters if id(each) in tracked]
        remaining = self.squares([grad for each in parameters if (grad := gradient_of(each)) is not None])
        count = functools.partial(
            self._compare, update.name, computed, remaining, self.step_number, own_line()
        )
        self.once_read([computed, remaining], count)

    def _compare(
        self, name: str, computed: Squares, remaining: Squares, number: int, source: str | None
    ) -> None:
        if any(remaining.values()):
            self._facts.pop(name, None)
            self.correct(GradientsCleared(self.rank, number, name))
        elif any(square > 0 for square in computed.values()):
            fact = self._facts.get(name) or GradientsCleared(self.rank, number, name, first_step=number)
            fact = dataclasses.replace(fact, step=number, updates=fact.updates + 1, source=source)
            self._facts[name] = fact
            self.send(fact)
            if fact.updates < _FOLLOWED_UPDATES:
                self.extend(_FOLLOWED_UPDATES - fact.updates)

    def end_inspection(self) -> None:
        self._after_backward = {}
