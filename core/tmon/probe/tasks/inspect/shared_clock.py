"""A count of steps on which data-parallel ranks agree, also after they were attached to at different steps."""

from __future__ import annotations

from typing import Any

from ...job import ranks
from ...steps.records import LoopStep
from ...steps.task import Context, Task

_MEASURED_STEPS = 4


class SharedClock(Task):
    """Gives the step's own clock where the number of each step is known, as from a trainer or an optimizer's state.

    Otherwise it gives the count of DistributedDataParallel's collectives, divided by the fewest that a step makes.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.now: int | None = None  # At the start of the step under way.
        self.collectives: int | None = None  # At that time, if `now` is derived from them.
        self._previous_clock: int | None = None
        self._per_step: int | None = None
        self._measured = 0

    def wrappers(self) -> list[Any]:
        """Returns the job's DistributedDataParallel modules."""
        replicated = self.context.models.replicated
        if (replicated or ranks.built) and ranks.is_distributed():
            return list({id(each): each for each in (*ranks.built, *replicated)}.values())
        return []

    def steps_until(self, period: int, clock: int) -> int:
        """Returns how many steps may pass before the shared clock is a multiple of `period`."""
        count = self._count_collectives()
        if count is None or self._per_step is None:
            return -clock % period
        # Collectives of the job's own make this clock run fast, so it is read again half way.
        now = count // self._per_step
        return (-now % period) // 2

    def due_in(self, clock: int) -> int | None:
        return 0 if self._measured < _MEASURED_STEPS and self._count_collectives() is not None else None

    def begin_step(self, step: LoopStep) -> None:
        before = self.collectives
        count = self._count_collectives()
        self.collectives = count
        if count is not None and before is not None and self._measured < _MEASURED_STEPS:
            self._measured += 1
            if count > before and self._previous_clock == step.clock - 1:
                self._per_step = min(count - before, self._per_step or count)
        self._previous_clock = step.clock if step.whole else None
        if self.context.tracker.counted:
            self.now = step.clock if step.whole else None
        else:
            self.now = None if count is None or self._per_step is None else count // self._per_step

    def _count_collectives(self) -> int | None:
        wrappers = [] if self.context.tracker.counted else self.wrappers()
        if not wrappers:
            return None
        count = getattr(wrappers[0].process_group, "_get_sequence_number_for_group", None)
        return None if count is None else int(count())
