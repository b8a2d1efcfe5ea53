"""Logs the steps on which no task is due.

A step is either attended or logged. On an attended step, each hook drives the tracker and tells the tasks.
On a logged step, each hook only appends an entry, and the probe's thread makes the step's row later. Steps are
logged once an attended one has shown the loop's routine. At the first hook that leaves the routine, the entries
so far are replayed, and the step goes on as an attended one.

An entry's value is a number or a plain tuple of numbers, which Python's garbage collector stops tracking. Entries
wait for up to a second, and thousands of tracked objects that live so long set off full collections in the job.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise, starmap
from operator import neg, sub
from threading import get_ident
from time import perf_counter
from typing import Any

from torch import Tensor

from ...common.signals import raised_by_a_signal_handler
from ..hooks.guard import Guard, Hook
from ..hooks.internals import (
    dispatch_modes_on,
    function_modes_on,
    graph_task_id,
    is_dynamo_compiling,
    never_compiled,
    next_sequence_nr,
    set_eval_frame,
)
from ..kernels.marker import Marker
from .routine import PHASE_AFTER, Entry, Point, Routine
from .tracker import StepTracker

# What a hook reads if its call does not fit the routine.
IRREGULAR: Any = object()


class StepLog:
    """The entries of the logged step under way. They belong to the training thread."""

    def __init__(self, guard: Guard, tracker: StepTracker) -> None:
        self.entries: list[Entry] = []  # Empty while steps are attended.
        self.held: list[Any] = []  # The objects that replays of those entries need, in their order.
        self.routine: Any = None
        self.late = False  # The step under way was logged for a part of its course.
        self.marker: Marker | None = None  # That of the job's GPU.
        self.terms: list[tuple[str, Any]] = []  # What the job has given to `tmon.log` on this step.
        # Returns whether there is more to do, which `after_step` then does under the guard.
        self.on_step_end: Callable[[list[Entry]], bool] = lambda entries: False
        self.after_step: Hook = lambda: None
        # Makes the step under way an attended one, if it is not. Call it before driving the tracker.
        self.attend: Callable[[], None] = lambda: None
        self.replays: dict[Point, Callable[[Any], None]] = {}
        # Returns how many nodes autograd has made since its last call. It is made of C callables, for speed.
        self.take_node_count = map(neg, starmap(sub, pairwise(iter(next_sequence_nr, None)))).__next__
        self._guard = guard
        self._tracker = tracker
        self._points: tuple[Point | None, ...] = (None,)  # One for each entry.

    def start(self, routine: Routine, first: Entry) -> None:
        self.marker = routine.marker
        self.routine = routine
        # An exception can strike after a step's last entry, before its end. No hook then fits.
        self._points = (None, *routine.points, None)
        self.entries = [first]
        self.held = []

    def take(self) -> list[tuple[Point, Entry]]:
        """Stops logging, and returns the points that the step under way has passed."""
        passed = list(zip(self.routine.points, self.entries[1:]))
        self.entries = []
        return passed

    def hook(
        self,
        point: Point,
        read: Callable[..., Any],
        replay: Callable[[Any], None],
        attend: Callable[..., object],
        inlined: bool = True,
    ) -> Hook:
        """Makes the hook for one point of a step.

        On a logged step, `read` is given the hook's arguments, and returns the entry's value or IRREGULAR.
        `replay` is given that value if the step is attended later. In any other case the hook calls `attend`.
        A hook that steps aside for each compilation is never `inlined` by Dynamo, which saves it a call.
        """
        self.replays[point] = replay
        guard = self._guard
        tracker = self._tracker
        attended = guard(attend)
        phase = PHASE_AFTER[point]
        ends_step = point is Point.UPDATED

        @never_compiled
        def hook(*args: Any) -> None:
            if inlined and is_dynamo_compiling():
                return
            entries = self.entries
            if (
                tracker.thread != get_ident()
                or self._points[len(entries)] is not point
                or not guard.live
                or graph_task_id() >= 0
            ):
                attended(*args)
                return
            callback = set_eval_frame(None)
            began = perf_counter()
            value = IRREGULAR
            try:
                mark = None
                # A GPU gives no mark while it captures a graph.
                if self.marker is None or (mark := self.marker.mark()) is not None:
                    value = read(*args)
                if value is not IRREGULAR:
                    entries.append((began, guard.ended_s, mark, value))
                    tracker.phase = phase
                    if not (ends_step and self.on_step_end(entries)):
                        return
            except Exception as error:
                if raised_by_a_signal_handler(error):
                    raise
                if value is not IRREGULAR:
                    guard.handle(error)
            finally:
                guard.calls += 1
                guard.ended_s += perf_counter() - began
                set_eval_frame(callback)
            if value is IRREGULAR:
                attended(*args)
            else:
                self.after_step()

        return hook

    def value_of(self, number: object) -> Any:
        """Reads one of the job's numbers without waiting: a float, a copy that is on its way, or IRREGULAR."""
        if type(number) is not Tensor:
            if isinstance(number, (float, int)):  # NumPy's float64 is a float too.
                return float(number)
            return None if number is None else IRREGULAR
        if number.numel() != 1 or dispatch_modes_on() or function_modes_on():
            return IRREGULAR
        if number.is_cpu:
            return float(number.item())
        copy = self.marker.copy(number) if self.marker is not None and self.marker.reads(number) else None
        return IRREGULAR if copy is None else copy
