"""Decides, as each step or validation pass begins, whether and what to sample."""

from __future__ import annotations

from time import perf_counter

from ..job.timeline import Timeline
from ..service.requests import Orders
from .sampler import Sampler, SamplerContext
from .schedule import WHOLE, Part, Schedule

_SELECTED_EVERY_S = 1.0


class Planner:
    def __init__(self, schedule: Schedule, context: SamplerContext) -> None:
        self._schedule = schedule
        self._context = context
        self._served: set[object] = set()  # Viewers and watchpoints that have had a whole sample.
        self._next: tuple[Orders, Part | None] | None = None
        self._selected: tuple[tuple[str, int], ...] = ()
        self._selected_at = 0.0
        self._validation_due = 0.0
        self._validation_passes = 0
        self._validation_spent_s = 0.0

    def refresh_all(self) -> None:
        """Samples the next step whole, since what the viewers hold may no longer be true."""
        self._served.clear()

    def for_step(
        self, orders: Orders, number: int | None, clock: int | None, whole: bool, timeline: Timeline
    ) -> Sampler | None:
        if not orders.ids:
            return None
        clock = (number or 0) if clock is None else clock
        planned, self._next = self._next, None
        part = planned[1] if planned and planned[0] is orders else self._schedule.part(clock, orders)
        # A newcomer's first screen is filled at once, whatever the budget.
        newcomers = {*orders.ids, *orders.watchpoints} - self._served
        if newcomers:
            part = WHOLE
            self._served |= newcomers if whole else set()
        next_part = None
        if self._context.judge.watches.look_back:
            next_part = WHOLE if newcomers and orders.budgeted else self._schedule.part(clock + 1, orders)
            self._next = orders, next_part
        now = perf_counter()
        selected = orders.selected if part is not None else ()
        if orders.selected != self._selected or now - self._selected_at > _SELECTED_EVERY_S:
            self._selected, self._selected_at = orders.selected, now
            selected = orders.selected
        if part is None and next_part is None and not selected:
            return None
        sampler = Sampler(self._context, orders, part, number or 0, timeline, training=True)
        sampler.next_part, sampler.selected = next_part, dict(selected)
        return sampler

    def whole(self, orders: Orders, number: int | None, timeline: Timeline) -> Sampler:
        return Sampler(self._context, orders, WHOLE, number or 0, timeline, training=True)

    def for_validation(self, orders: Orders, timeline: Timeline) -> Sampler | None:
        self._validation_passes += 1
        due = any(self._validation_passes % every == 0 for every in orders.every)
        if not orders.ids or not (due or (orders.budgeted and perf_counter() >= self._validation_due)):
            return None
        self._validation_spent_s = self._context.guard.spent_s
        return Sampler(self._context, orders, WHOLE, 0, timeline, training=False)

    def validation_done(self) -> None:
        guard, now = self._context.guard, perf_counter()
        spent_s = guard.spent_s + now - guard.began - self._validation_spent_s
        self._validation_due = now + spent_s / (self._schedule.budget / 4)
