"""Finds an optimizer that steps again and again with no backward, while its weights do not change."""

from __future__ import annotations

import dataclasses
import functools

from ....events import Outcome, Subject, UpdatesWithoutBackward
from ...hooks.frames import own_line
from ...job.checksums import Checksums
from ...job.parameters import gradient_of
from ...job.updates import Update
from ...steps.records import LoopStep
from ...steps.task import Context, ModelCall
from .inspection import Inspection
from .optimized import OptimizedParameters
from .rechecks import Rechecks

# In updates: when the weights are first read, how often they are read again, and how long they are followed.
_FIRST_READING = 5
_READ_EVERY = 25
_FOLLOWED_UPDATES = 100


class MissingBackwards(Inspection):
    """Counts the updates that follow a forward pass with no backward.

    Methods that train without backward either set `.grad` or change the weights themselves, so it looks at both.
    """

    JOINS = True  # An update that follows no backward starts an inspection.
    SUBJECT = Subject.MISSING_BACKWARDS
    SENDS = (UpdatesWithoutBackward,)
    MAX_STEPS = 4 * _FOLLOWED_UPDATES

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._updates = 0  # In a row, each after a forward pass and with no gradient.
        self._first_step = 0
        self._weights: Checksums | None = None
        self._forward_source: str | None = None
        self._trains_without_gradients = False

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        if self._updates == _FIRST_READING:
            self._forward_source = own_line()

    def after_backward(self, step: LoopStep) -> None:
        self._reset()

    def _reset(self) -> None:
        if self._updates:
            self._updates = 0
            self._weights = None
            self.correct(UpdatesWithoutBackward(self.rank, self.step_number))

    def after_update(self, step: LoopStep, update: Update) -> None:
        turn = step.turn
        follows_only_forward = turn.passes and not turn.backwards and not turn.updates
        if not follows_only_forward or not update.optimizers:
            return
        if self._trains_without_gradients or self._updates >= _FOLLOWED_UPDATES:
            return
        with self.account:
            parameters = OptimizedParameters(self.context.models, update.optimizers).all()
            has_gradients = any(gradient_of(each) is not None for each in parameters)
        if has_gradients:
            self._reset()
            return
        if not self.running:
            self.run_now()
        if not self._updates:
            self._first_step = self.step_number
        self._updates += 1
        self.extend()
        if self._updates == _FIRST_READING:
            self._weights = self._read_weights()
            self.send_outcome(Outcome.UNFINISHED)
        elif self._weights is not None and self._updates % _READ_EVERY == 0:
            # A trainer calls step() with a closure, which runs the job's own code.
            source = (self.context.tracker.in_closure and self._forward_source) or own_line()
            optimizer = type(update.optimizers[0]).__name__
            fact = UpdatesWithoutBackward(
                self.rank, self.step_number, optimizer, self._updates, source=source
            )
            now = self._read_weights()
            self.once_read([self._weights, now], functools.partial(self._compare, self._weights, now, fact))

    def _read_weights(self) -> Checksums:
        models = self.context.models
        return self.checksums(OptimizedParameters(models, models.optimizers).all())

    def _compare(self, before: Checksums, now: Checksums, fact: UpdatesWithoutBackward) -> None:
        if before is not self._weights:  # The count has been reset since these were read.
            return
        if before.values() == now.values() and any(value is not None for value in now.values()):
            self.send(dataclasses.replace(fact, first_step=self._first_step))
        else:
            self._trains_without_gradients = True
            self._reset()
