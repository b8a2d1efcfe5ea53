"""Decides when the inspections run again. They all do so on the same few steps."""

from __future__ import annotations

from collections.abc import Hashable

from ...job.updates import Update
from ...steps.records import LoopStep
from ...steps.task import Context, Task

RECHECK_STEPS = 3  # How many steps in a row a recheck takes, unless it finds something.
_MIN_PERIOD = 128
_BUDGET_SHARE = 0.1
_MAX_NEW_OPTIMIZERS = 16
_PARAMETER_S = 4e-6  # About what each parameter adds to a step of a recheck.


class Rechecks(Task):
    """Holds the account that all inspections share. Its period sets how far apart the rechecks are.

    The first update of a new optimizer starts an extra recheck on the next step.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.account = context.budget.open(periodic_share=_BUDGET_SHARE)
        self.attached_late = False
        self._has_seen_a_step = False
        self._began_at: int | None = None  # The clock of the latest recheck's first step.
        self._extra_at = -1  # The clock of the extra recheck for a new optimizer.
        self._optimizers: set[Hashable] = set()

    @property
    def period(self) -> int:
        return max(_MIN_PERIOD, self.account.period)

    def steps_until_next(self, last: int, clock: int) -> int:
        """Returns how many steps from `clock` a task runs again, if it last ran on the step `last`."""
        if clock < last or last < self._extra_at <= clock:
            return 0
        return steps_until_multiple(self.period, after=last, clock=clock)

    def begin(self, clock: int) -> None:
        """Starts a run on the account, for the first of the tasks that begin a recheck on this step.

        The first inspections do not count as a run, since they are longer and much of their cost comes only once.
        """
        if clock != self._began_at:
            self._began_at = clock
            self.account.begin()

    def begin_step(self, step: LoopStep) -> None:
        if not self._has_seen_a_step:
            self._has_seen_a_step = True
            self.attached_late = not step.whole

    def after_update(self, step: LoopStep, update: Update) -> None:
        if update.key not in self._optimizers and len(self._optimizers) < _MAX_NEW_OPTIMIZERS:
            self._optimizers.add(update.key)
            self._extra_at = step.clock + 1
            parameters = len(self.context.models.held_parameters())
            self.account.estimate_s = RECHECK_STEPS * parameters * _PARAMETER_S


def steps_until_multiple(period: int, after: int, clock: int) -> int:
    """Returns the number of steps from `clock` to the first multiple of `period` above `after`, or 0 if past it."""
    multiple = (after // period + 1) * period
    return max(0, multiple - clock)
