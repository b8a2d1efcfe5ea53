"""Decides when steps are only logged, counts them, and turns back to attending them."""

from __future__ import annotations

import functools
import math
import statistics
from collections import deque
from itertools import chain
from time import perf_counter, time
from typing import TYPE_CHECKING

from ..budget.accounts import CREDIT_EXPIRES_S
from ..kernels import kernels_are_waiting
from .logged_terms import TurnTerms
from .records import LoopStep
from .routine import Entry, Routine

if TYPE_CHECKING:
    from .lifecycle import Lifecycle

# An attended step also refreshes the budget, and what is known of the loop.
_MAX_LOGGED_STEPS = 2048
_MAX_BACKOFF_STEPS = 256
# Reading the memory takes a third of the cost of a logged step. A short job needs more frequent readings.
_EARLY_MEMORY_GAP_S = 0.02
_MEMORY_GAP_S = 0.1


class LoggedSteps:
    """The countdown to the next attended step."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._last_number = -1  # Of the last step that is to be logged.
        self._first_number = 0
        self._lifecycle = lifecycle
        self._context = context = lifecycle.context
        self._durations: deque[float] = deque(maxlen=9)
        self._longest_s = math.inf
        self._paused_s = 0.0
        self._memory_at = 0.0
        self._early_until = math.inf
        # A loop whose steps keep leaving their routine is attended for longer and longer before the next try.
        self._backoff = 0
        self._steps_to_wait = 0
        context.log.on_step_end = self._end_step
        context.log.after_step = context.guard(self._after_step)
        context.log.attend = self.attend

    def attend_next(self) -> None:
        """Has the step after the one under way attended. Any thread may call it."""
        self._last_number = -1

    def start_after(self, step: LoopStep) -> bool:
        """Starts to log the steps after this one, if it was regular and no task is due. Returns whether it did."""
        context = self._context
        clock = context.tracker.next_number
        if not context.guard.live or clock is None or not _is_regular(step):
            return False
        if kernels_are_waiting():  # They are loaded between attended steps.
            return False
        if self._steps_to_wait:
            self._steps_to_wait -= 1
            return False
        # It is set before the requests are read, so that no call of `attend_next` is overlooked.
        self._last_number = clock + _MAX_LOGGED_STEPS - 1
        self._lifecycle.refresh_orders(clock)
        waits = (self._lifecycle.schedule.steps_until_due(clock), context.requests.steps_until_due(clock))
        for wait in waits:
            if wait is not None and clock + wait <= self._last_number:
                self._last_number = clock + wait - 1
        routine = self._routine_of(step) if self._last_number >= clock else None
        if routine is None:
            return False
        self._first_number = clock
        self._durations.clear()
        self._longest_s = context.budget.longest_step_s
        self._paused_s = 0.0
        self._early_until = min(self._early_until, perf_counter() + CREDIT_EXPIRES_S)
        # It is queued behind the rows that still wait for their results.
        context.pending.add(None, (), functools.partial(self._lifecycle.rows.queue.append, routine))
        context.pending.collect()
        context.log.start(routine, self._lifecycle.phases.boundary()[0])
        return True

    def _routine_of(self, step: LoopStep) -> Routine | None:
        context = self._context
        course = self._lifecycle.phases.course
        update = step.turn.updates[0]
        optimizers = update.references
        if course is None or len(optimizers) != 1 or context.trainers.driver or context.requests.tracing:
            return None
        clipping = context.agreed_clipping.get(update.key)
        return Routine(*course, update.key, optimizers[0], clipping, self._lifecycle.phases.boundary()[1])

    def _end_step(self, entries: list[Entry]) -> bool:
        """Queues the step for its row. Returns whether results wait to be read, or the countdown is over."""
        context = self._context
        log = context.log
        last = entries[-1]
        now = last[0]
        memory = None
        if now >= self._memory_at:
            self._memory_at = now + (_EARLY_MEMORY_GAP_S if now < self._early_until else _MEMORY_GAP_S)
            memory = tuple(self._lifecycle.memory.read())
        number = context.tracker.next_number or 0
        head = number, context.epochs.epoch, time(), memory, log.take_node_count()
        log.routine.steps.append(tuple(chain(head, *entries)))
        log.entries = [last]
        log.held = []
        context.tracker.next_number = number + 1
        context.publisher.steps_ended += 1
        seconds = now - entries[0][0]
        if seconds > self._longest_s:
            self._paused_s += seconds - self._longest_s
        self._durations.append(seconds)
        if log.terms:
            log.terms = []
        return number >= self._last_number or bool(context.pending.waiting)

    def _after_step(self) -> None:
        self._context.pending.collect()
        if (self._context.tracker.next_number or 0) > self._last_number:
            self.attend()

    def attend(self) -> None:
        """Stops logging, and replays what has been logged of the step under way."""
        context = self._context
        log = context.log
        if not log.entries:
            return
        boundary = log.entries[0]
        passed = log.take()
        count = (context.tracker.next_number or 0) - self._first_number
        if count:
            self._backoff = 0
            context.tracker.skip(log.routine.key, count)
            context.requests.count_steps(count)
            typical_s = statistics.median_low(self._durations)
            self._lifecycle.account_logged(count, boundary, typical_s, self._paused_s)
        elif passed:
            self._steps_to_wait = self._backoff
            self._backoff = min(2 * self._backoff + 1, _MAX_BACKOFF_STEPS)
        log.late = bool(passed)
        self._lifecycle.schedule.ask_again()
        self._lifecycle.schedule.unsettle()
        phases = self._lifecycle.phases
        phases.resume(boundary)
        step = context.tracker.open()
        try:
            for point, entry in passed:
                phases.replayed = entry
                log.replays[point](entry[3])
        finally:
            phases.replayed = None
        step.turn.attached(TurnTerms).terms += log.terms
        log.terms = []


def _is_regular(step: LoopStep) -> bool:
    """Whether a step was one optimizer's one update, with the gradients of one evaluation."""
    turn = step.turn
    if not step.is_own or step.mixed or step.irregular or len(step.turns) > 1:
        return False
    return len(turn.updates) == 1 and turn.backwards > 0 and not turn.evaluation and turn.shares is None
