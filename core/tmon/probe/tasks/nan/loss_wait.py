"""Decides whether to wait for the loss as backward begins, which keeps its graph for the search after a NaN.

The wait itself costs nothing while the device works. Its cost is the time that the device then sits idle:
until backward's first kernel arrives, and later if the host needed the lead that it has lost. So the wait is
in a hook on the graph's root, when autograd has done its preparation and has not yet freed anything.
"""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ...budget.accounts import HOOK_S, Budget
from ...hooks.graphs import backward_is_compiled
from ...hooks.guard import Guard
from ...kernels import Stopwatch
from ...steps.pending import PATIENCE_S

_SHARE = 0.5  # Of the budget.
_MIN_MEASUREMENTS = 5
# After the first few steps, the idle time is measured on one in so many. Those wait in any case.
_MEASURE_EVERY = 16
_FIRST_LAUNCH_S = 30 * HOOK_S
# A trial times some steps that wait, and then some that do not. It skips a few between them, for the host to get ahead.
_FIRST_TRIAL = 64
_TRIAL_EVERY = 2048
_TRIAL_STEPS = 8
_SETTLING_STEPS = 2


class Awaitable(Protocol):
    """A value that a device has yet to send, such as a Batch."""

    def ready(self) -> bool: ...

    def wait(self, timeout_s: float, /) -> bool: ...


class _Awaited(NamedTuple):
    """A loss that is on its way, and what to do once it has come."""

    batch: Awaitable
    loss: Tensor
    then: Callable[[], None]


class LossWait:
    """Waits for each loss, provided that the device's idle time from that fits its share of the budget."""

    def __init__(self, budget: Budget, guard: Guard) -> None:
        self.affordable = True
        self._budget = budget
        self._idle: deque[float] = deque(maxlen=9)  # Straight after each wait.
        self._waited: deque[float] = deque(maxlen=9)
        self._idle_s = 0.0  # The usual one.
        self._later_idle_s = 0.0  # The rest of a step's idle time, as the last trial found it.
        self._steps = 0
        self._clock: int | None = None
        self._waits = True  # On this step.
        self._measures = True
        self._backwards = 1  # On each step.
        self._hook = guard(self._at_root)
        self._handles: list[Any] = []
        self._awaited: _Awaited | None = None
        self._trial: tuple[Stopwatch, list[int]] | None = None
        self._unread: deque[tuple[Stopwatch, Callable[[], None]]] = deque(maxlen=64)

    def wait_in_backward(
        self, clock: int, backwards: int, batch: Awaitable, losses: list[Tensor], then: Callable[[], None]
    ) -> None:
        """Has backward wait for a loss that is still on its device. A step has about `backwards` such calls.

        If the loss comes, `then` runs on a thread of autograd's. Call `cancel` once backward has returned.
        """
        if self._handles:
            self.cancel()
        if clock != self._clock:
            self._clock = clock
            self._begin_step(backwards, losses[0])
        if backward_is_compiled():
            return
        self._awaited = _Awaited(batch, losses[0], then)
        for loss in losses:
            if loss.grad_fn is not None:
                self._handles.append(loss.grad_fn.register_prehook(self._hook))

    def cancel(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._awaited = None
        self._handles = []

    def _at_root(self, _: object) -> None:
        awaited = self._awaited
        self._awaited = None
        if awaited is not None and (awaited.batch.ready() or (self._waits and self._wait(awaited))):
            awaited.then()

    def _wait(self, awaited: _Awaited) -> bool:
        watch = Stopwatch(awaited.loss) if self._measures else None
        if watch is not None:
            watch.mark()
        began = perf_counter()
        ready = awaited.batch.wait(max(PATIENCE_S, 4 * self._budget.step_s))
        self._waited.append(perf_counter() - began)
        self._budget.add_wait(self._waited[-1])
        self._budget.add_unseen(self._idle_s)
        if watch is not None:
            watch.mark()
            self._unread.append((watch, lambda: self._note_idle(watch.seconds(0, 1) + _FIRST_LAUNCH_S)))
        return ready

    def _note_idle(self, seconds: float) -> None:
        self._idle.append(seconds)
        self._idle_s = statistics.median(self._idle)

    def _begin_step(self, backwards: int, loss: Tensor) -> None:
        self._steps += 1
        self._backwards = backwards
        while self._unread and self._unread[0][0].ready():
            self._unread.popleft()[1]()
        limit_s = _SHARE * self._budget.allowance_s
        is_known = len(self._idle) >= _MIN_MEASUREMENTS
        if is_known:
            self.affordable = self._idle_s * backwards + self._later_idle_s <= limit_s
        if self.affordable and self._later_idle_s:
            self._budget.add_unseen(self._later_idle_s)
        # The device cannot lose more than the host has waited.
        if self._steps % _TRIAL_EVERY == _FIRST_TRIAL and statistics.median(self._waited or [0.0]) > limit_s:
            self._trial = Stopwatch(loss), []
        self._measures = not is_known or self._steps % _MEASURE_EVERY == 0
        self._waits = self.affordable or self._measures
        if self._trial is not None:
            self._continue_trial(*self._trial)

    def _continue_trial(self, watch: Stopwatch, marks: list[int]) -> None:
        marks.append(watch.mark())
        self._waits = len(marks) <= _TRIAL_STEPS
        if len(marks) > 2 * _TRIAL_STEPS + _SETTLING_STEPS:
            self._trial = None
            self._unread.append((watch, lambda: self._judge_trial(watch, marks)))

    def _judge_trial(self, watch: Stopwatch, marks: list[int]) -> None:
        times = [watch.seconds(first, last) for first, last in pairwise(marks)]
        groups = times[:_TRIAL_STEPS], times[-_TRIAL_STEPS:]
        waiting_s, running_s = map(statistics.median, groups)
        noise_s = sum(statistics.median(abs(t - statistics.median(group)) for t in group) for group in groups)
        lost_s = waiting_s - running_s
        self._later_idle_s = max(0.0, lost_s - self._idle_s * self._backwards) if lost_s > noise_s else 0.0
