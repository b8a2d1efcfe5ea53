"""The task that surveys the job's variables while its memory rises."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from time import monotonic, perf_counter
from typing import TYPE_CHECKING

import torch

from ....common.memory_limits import available_bytes
from ....events import DeviceMemory, MemorySurvey
from ...hooks.internals import quiet
from ...job.memory_gauge import MemoryGauge
from ...steps.records import LoopStep
from ...steps.task import Context, Task

if TYPE_CHECKING:
    from .holders import Survey

_WARM_UP_STEPS = 16
_FIRST_GAP_STEPS = 32
_LAST_GAP_STEPS = 1024
_FREE_SURVEYS = 4  # These do not wait for the budget.
_FIRST_WITH_LIBRARIES = 3  # The first survey that may search the libraries' modules too.
_SHARE = 0.1  # Of the budget, after the free surveys.


class Memory(Task):
    """Surveys at doubling intervals, but only once memory has risen since the last survey. Most jobs need none."""

    JOINS = False
    SENDS = (MemorySurvey,)

    def __init__(self, context: Context, gauge: MemoryGauge) -> None:
        super().__init__(context)
        self.gauge = gauge
        self._account = context.budget.open()
        self._survey: Survey | None = None
        self._surveys = 0
        self._with_libraries = False
        self._levels: tuple[int, int] | None = None  # Of the host and the devices, at the last survey.
        self._last_clock: int | None = None
        self._gap_steps = _WARM_UP_STEPS
        self._affordable_at = 0.0
        self._is_due = False

    def due_in(self, clock: int) -> int | None:
        if self._last_clock is None or self._last_clock > clock:
            self._last_clock = clock
        wait = max(0, self._last_clock + self._gap_steps - clock)
        levels = self._present_levels()
        if self._levels is None:
            if wait:
                return wait
            self._levels = levels
        risen = max(now - then for now, then in zip(levels, self._levels))
        if risen < self.context.requests.orders.survey_bytes or monotonic() < self._affordable_at:
            return None
        return wait

    def _present_levels(self) -> tuple[int, int]:
        return self.gauge.latest.held_bytes or 0, self.gauge.latest.device_memory_bytes or 0

    def begin_step(self, step: LoopStep) -> None:
        self._is_due = True

    def before_backward(self, step: LoopStep, backward: object) -> None:
        """Surveys while the job's own functions are running, which they may not be at an update."""
        if self._is_due:
            self._take_survey(step)

    def end_step(self, step: LoopStep) -> None:
        if self._is_due:
            self._take_survey(step)

    def _take_survey(self, step: LoopStep) -> None:
        from .holders import Survey

        context = self.context
        began = perf_counter()
        self._is_due = False
        with_libraries = self._needs_libraries(step.clock)
        self._last_clock = step.clock
        self._levels = self._present_levels()
        self._gap_steps = min(_FIRST_GAP_STEPS << min(self._surveys, 30), _LAST_GAP_STEPS)
        self._surveys += 1
        with self._account, quiet():
            roots = [root for model in context.models.all if (root := model.root()) is not None]
            self._survey = Survey(step.clock, roots, self._survey, with_libraries)
            room = self.gauge.latest.held_bytes, available_bytes(os.getpid()), tuple(self._devices())
            context.publisher.put(
                MemorySurvey(context.publisher.rank, step.clock, *room, tuple(self._survey.holders))
            )
        if self._surveys >= _FREE_SURVEYS:
            steps = (perf_counter() - began) / (_SHARE * context.budget.allowance_s)
            self._affordable_at = monotonic() + steps * context.budget.step_s

    def _needs_libraries(self, clock: int) -> bool:
        """Whether memory has gone on rising faster than the job's own variables explain."""
        if self._with_libraries or self._survey is None or self._surveys + 1 < _FIRST_WITH_LIBRARIES:
            return self._with_libraries
        holders = self._survey.holders
        steps = clock - (self._last_clock or 0)
        added = sum(each.items_per_step * (each.host_item_bytes + each.device_item_bytes) for each in holders)
        risen = sum(self._present_levels()) - sum(self._levels or ())
        self._with_libraries = 2 * steps * added < risen and not any(each.graphs for each in holders)
        return self._with_libraries

    def _devices(self) -> Iterator[DeviceMemory]:
        for device, (allocated, _, peak) in self.gauge.by_device.items():
            with contextlib.suppress(RuntimeError):
                yield DeviceMemory(
                    str(device), allocated, peak, torch.cuda.get_device_properties(device).total_memory
                )

    def stop(self) -> bool:
        self._survey = None
        return True
