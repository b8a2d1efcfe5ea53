"""Finds gradients that are clipped while a GradScaler's scale is still on them."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

from torch.optim import Optimizer

from ....events import ClippedWhileScaled, Outcome, Subject
from ...hooks import frames
from ...job.parameters import gradient_of
from ...job.scope import parameters_of
from ...job.updates import Update
from ...steps.pending import Number, batches_of, number_of, value_of
from ...steps.records import LoopStep
from ...steps.task import Backward, Context
from .clipping_calls import Clipping, ClippingCalls
from .inspection import Inspection
from .rechecks import Rechecks


class _ScaledClipping(NamedTuple):
    """A call that clipped scaled gradients."""

    threshold: float
    scale: Number
    source: str | None


class ScaledClipping(Inspection):
    """Compares the gradients' version counters after a scaled backward with those just before unscaling.

    Only if the job changes its gradients in between does it listen for calls of clipping, on the next steps.
    """

    SUBJECT = Subject.SCALED_CLIPPING
    SENDS = (ClippedWhileScaled,)
    FIRST_STEPS = 5

    def __init__(self, context: Context, rechecks: Rechecks, calls: ClippingCalls) -> None:
        super().__init__(context, rechecks)
        self._calls = calls
        self._scale: Number = None
        self._scaled: dict[int, int] = {}  # By their ids, the versions of the gradients that are scaled.
        self._changes_scaled = False  # The job did so on the last step that was inspected.
        self._changed_on_this_step = False
        self._clipping: _ScaledClipping | None = None
        self._fact: ClippedWhileScaled | None = None
        self._found = False  # In this inspection.

    def begin_inspection(self) -> None:
        self._found = False

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        self._scale = number_of(backward.scale)

    def after_backward(self, step: LoopStep) -> None:
        if self._scale is None:
            return
        with self.account:
            self._scaled = {}
            for optimizer in self.context.models.optimizers:
                self._scaled.update(_gradient_versions(optimizer))
            if self._changes_scaled and self._calls.can_be_seen():
                self._calls.listen(self._on_clipping)

    def _on_clipping(self, clipping: Clipping) -> None:
        if any(id(grad) in self._scaled for grad in clipping.gradients):
            self._clipping = _ScaledClipping(clipping.threshold, self._scale, frames.own_line())

    def before_update(self, step: LoopStep, update: Update) -> None:
        for optimizer in update.optimizers:
            if getattr(optimizer, "grad_scale", None) is not None:  # A fused one unscales as it steps.
                self.before_unscaling(step, optimizer)

    def before_unscaling(self, step: LoopStep, optimizer: Any) -> None:
        """Counts any clipping so far as done on scaled gradients, since the scaler has yet to divide them."""
        with self.account:
            for key, version in _gradient_versions(optimizer).items():
                if self._scaled.pop(key, version) != version:
                    self._changed_on_this_step = True
        if self._clipping is not None:
            count = functools.partial(self._count, self._clipping, self.step_number)
            self.context.pending.add(None, batches_of([self._clipping.scale]), count)
            self._clipping = None

    def _count(self, clipping: _ScaledClipping, number: int) -> None:
        fact = self._fact or ClippedWhileScaled(self.rank, number, first_step=max(0, number - 1))
        self._found = True
        self._fact = dataclasses.replace(
            fact,
            step=number,
            updates=fact.updates + 1,
            threshold=clipping.threshold,
            scale=value_of(clipping.scale) or 1.0,
            source=clipping.source,
        )
        self.send(self._fact)

    def end_inspected_step(self, step: LoopStep) -> None:
        self._changes_scaled = self._changed_on_this_step
        self._changed_on_this_step = False
        self.stop()

    def conclude(self) -> Outcome:
        if self._changes_scaled and not self._calls.can_be_seen():
            return Outcome.COMPILED
        if not self._found:
            self._fact = None
            self.correct(ClippedWhileScaled(self.rank, self.step_number))
        return Outcome.COMPLETE

    def stop(self) -> bool:
        self._scale = None
        self._clipping = None
        self._scaled = {}
        self._calls.leave(self._on_clipping)
        return True


def _gradient_versions(optimizer: Optimizer) -> dict[int, int]:
    return {
        id(grad): grad._version for grad in map(gradient_of, parameters_of(optimizer)) if grad is not None
    }
