"""Finds calls that clip gradients at a moment when no update can use them."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from ....events import ClippingIdle, Moment, Outcome, Subject
from ...hooks.frames import own_lines
from ...job.updates import Update
from ...steps.records import LoopStep
from ...steps.task import Backward, Context
from .clipping_calls import Clipping, ClippingCalls
from .inspection import Inspection
from .rechecks import RECHECK_STEPS, Rechecks

_CallStack = tuple[
    str, ...
]  # A line is not enough to tell calls apart, since one helper may clip several models.

_UNWATCHED_STEPS = 2  # A job may compile its clipping on these.
_MAX_CALL_STACKS = 8


class IdleClipping(Inspection):
    """A call is idle if it comes after an update and before the next backward, or is given no parameters.

    The calls from one call stack are never idle if one of them is followed by an update, with no backward between.
    """

    SUBJECT = Subject.IDLE_CLIPPING
    SENDS = (ClippingIdle,)
    FIRST_STEPS = _UNWATCHED_STEPS + RECHECK_STEPS

    def __init__(self, context: Context, rechecks: Rechecks, calls: ClippingCalls) -> None:
        super().__init__(context, rechecks)
        self._calls = calls
        self._is_past_compiling = False
        self._sources: set[str | None] = set()  # Of the facts that have been sent and still hold.
        # Of this inspection.
        self._can_see: bool | None = None
        self._idle: dict[_CallStack, ClippingIdle] = {}
        self._effective: set[_CallStack] = set()
        self._optimizers: set[Hashable] = set()
        self._awaiting_update: set[_CallStack] = set()  # They have clipped since the last backward or update.

    def begin_inspection(self) -> None:
        self._can_see = None
        self._idle = {}
        self._effective = set()
        self._optimizers = set()
        self._awaiting_update = set()

    def begin_inspected_step(self, step: LoopStep) -> None:
        if self.steps > _UNWATCHED_STEPS:
            self._is_past_compiling = True
        if self._is_past_compiling and self._can_see is None:
            with self.account:
                self._can_see = self._calls.can_be_seen()
        if self._can_see:
            self._calls.listen(self._on_clipping)

    def _on_clipping(self, clipping: Clipping) -> None:
        step = self.context.tracker.step
        if step is None or len(self._idle) + len(self._effective) > _MAX_CALL_STACKS:
            return
        with self.account:
            stack = own_lines()
        turn = step.turn
        if not clipping.has_parameters:
            self._count(stack, Moment.NO_PARAMETERS, clipping)
            return
        self._awaiting_update.add(stack)
        if turn.updates or not turn.backwards:
            has_begun = turn.passes > 0 and not turn.updates
            is_late = len(clipping.gradients) > 0 and not has_begun
            self._count(stack, Moment.AFTER_UPDATE if is_late else Moment.BEFORE_BACKWARD, clipping)

    def _count(self, stack: _CallStack, moment: Moment, clipping: Clipping) -> None:
        number = self.step_number
        known = self._idle.get(stack)
        if known is None:
            source = next(iter(stack), None)
            self._idle[stack] = ClippingIdle(self.rank, number, source, moment, clipping.threshold, 1, number)
        elif known.step != number:
            self._idle[stack] = dataclasses.replace(known, step=number, steps=known.steps + 1)

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        self._awaiting_update = set()

    def after_update(self, step: LoopStep, update: Update) -> None:
        self._optimizers.add(update.key)
        self._effective |= self._awaiting_update
        self._awaiting_update = set()

    def end_inspected_step(self, step: LoopStep) -> None:
        self.stop()

    def conclude(self) -> Outcome:
        if not self._can_see:
            return Outcome.COMPILED
        is_covered = len(self._effective) >= len(self._optimizers)
        facts = [fact for stack, fact in self._idle.items() if stack not in self._effective]
        for fact in facts:
            self.send(dataclasses.replace(fact, is_clipped_elsewhere=is_covered))
        sources = {fact.source for fact in facts}
        for source in self._sources - sources:
            self.send(ClippingIdle(self.rank, self.step_number, source))
        self._sources = sources
        return Outcome.COMPLETE

    def stop(self) -> bool:
        self._calls.leave(self._on_clipping)
        return True
