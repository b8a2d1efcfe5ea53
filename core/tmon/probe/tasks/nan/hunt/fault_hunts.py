"""Decides which steps to hunt under `--hunt-on-fault`, after a fault that has left the weights finite."""

from __future__ import annotations

import time

from ....budget.accounts import Budget
from ...faults import Faults

# A hunt ends after whichever of these comes first.
_HUNT_STEPS = 200
_HUNT_S = 60.0
# It may spend the budget of this many steps. The next one waits until as many have passed as it has spent.
_LOAN_STEPS = 300
_MAX_HUNTS = 3
# Single steps are hunted too: if NaNs occur on steps 100 and 150, as when a batch recurs in every epoch, step 200 is.
_MAX_PREDICTED = 3


class FaultHunts:
    """The hunts that follow a fault. They are short and few, since each costs far more than the budget."""

    def __init__(self, faults: Faults, budget: Budget) -> None:
        self.running = False  # On the step under way.
        self._faults = faults
        self._budget = budget
        self._hunts = 0
        self._predicted_hunts = 0
        self._steps_left = 0
        self._until = 0.0
        self._spent_s = 0.0
        self._paid_at = 0.0  # The clock by which the budget has covered the last hunt.
        self._last_fault_step: int | None = None
        self._predicted: int | None = None  # The step on which the fault should occur next.

    def due_in(self, clock: int) -> int | None:
        if self._steps_left or self._faults.unexplained_step is not None:
            return 0
        return None if self._predicted is None else max(0, self._predicted - clock)

    def plan(self, clock: int) -> None:
        """Decides whether to hunt the step that begins."""
        fault_step = self._faults.unexplained_step
        succeeded = self._faults.hunt_succeeded
        self._faults.unexplained_step = None
        self._faults.hunt_succeeded = False
        if self.running:
            self._paid_at = clock + self._spent_s / self._budget.allowance_s
        if fault_step is not None:
            self._predict(fault_step, clock)
        if succeeded:
            self.cancel()
        elif self._steps_left:
            spent = self._spent_s > _LOAN_STEPS * self._budget.allowance_s or time.monotonic() > self._until
            self._steps_left = 0 if spent else self._steps_left - 1
        elif fault_step is not None and self._hunts < _MAX_HUNTS and clock >= self._paid_at:
            self._hunts += 1
            self._steps_left = _HUNT_STEPS
            self._until = time.monotonic() + _HUNT_S
            self._spent_s = 0.0
        self.running = bool(self._steps_left)
        if self._predicted is not None and clock >= self._predicted:
            if clock == self._predicted and not self.running:
                self._predicted_hunts += 1
                self.running = True
            self._predicted = None

    def _predict(self, fault_step: int, clock: int) -> None:
        gap = 0 if self._last_fault_step is None else fault_step - self._last_fault_step
        self._last_fault_step = fault_step
        if gap > 0 and self._predicted_hunts < _MAX_PREDICTED:
            self._predicted = clock + (fault_step - clock) % gap

    def charge(self, seconds: float) -> None:
        self._spent_s += seconds

    def cancel(self) -> None:
        self.running = False
        self._steps_left = 0
        self._last_fault_step = None
        self._predicted = None
