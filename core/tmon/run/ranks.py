"""The steps and the state of one process of a job."""

from __future__ import annotations

import statistics
from collections import deque

from ..events import Ended, Ending, Hello, Status, Step
from .curves import StepCurves
from .steps import StepLog

_RECENT_STEPS = 32
_AMENDED_WITHIN = 2  # Steps.


def restarts_count(step: Step, latest: Step) -> bool:
    """Whether a step begins a new count, as for another fold, and does not merely amend one of the latest steps."""
    return step.step < latest.step - _AMENDED_WITHIN and step.time > latest.time


class Rank:
    """One process of one launch. `most_steps` bounds its logs of steps, and not its curves or its counts."""

    def __init__(self, most_steps: int | None = None) -> None:
        self.hello: Hello | None = None
        self.status: Status | None = None
        self.ended: Ended | None = None
        self.heard = 0.0  # When its probe last said anything, by its host's clock.
        self.recent: deque[Step] = deque(maxlen=_RECENT_STEPS)
        self.curves = StepCurves()
        # One more each time that the process counts its steps from the start again, as for another fold.
        self.logs = [StepLog(most_steps)]
        self.first_step: int | None = None
        self.steps = 0
        self.skipped = 0
        self._most_steps = most_steps

    def add(self, step: Step) -> None:
        """Adds a step, which replaces any of the same number."""
        latest = self.latest
        if latest is not None and restarts_count(step, latest):
            self._count_again()
            latest = None
        if latest is None or step.step > latest.step:
            self.recent.append(step)
            replaced = None
        else:
            self.recent = deque((step if s.step == step.step else s for s in self.recent), _RECENT_STEPS)
            replaced = self.logs[-1].get(step.step)
        self.logs[-1].put(step)
        self.curves.add(step)
        if replaced is None:
            self.steps += 1
        elif replaced.skipped:
            self.skipped -= 1
        if step.skipped:
            self.skipped += 1
        if self.first_step is None or step.step < self.first_step:
            self.first_step = step.step
        if step.time > self.heard:
            self.heard = step.time

    def set_status(self, status: Status) -> None:
        self.status = status
        self.heard = max(self.heard, status.time)
        if self.ended is not None and self.ended.cause in (Ending.SILENT, Ending.UNRECORDED):
            self.ended = None  # It was only frozen, or cut off.

    def withdraw_epochs(self) -> None:
        """Removes the epoch from every step so far. The probe had taken the wrong variable for it."""
        for at, old in enumerate(self.logs):
            self.logs[at] = StepLog(self._most_steps)
            for step in old:
                self.logs[at].put(step._replace(epoch=None))
        self.recent = deque((step._replace(epoch=None) for step in self.recent), _RECENT_STEPS)
        self.curves.epoch_ends.clear()

    def _count_again(self) -> None:
        if self._most_steps is not None:
            self.logs.clear()
        self.logs.append(StepLog(self._most_steps))
        self.recent.clear()

    @property
    def latest(self) -> Step | None:
        return self.recent[-1] if self.recent else None

    @property
    def step_s(self) -> float | None:
        seconds = [step.seconds for step in self.recent if step.seconds]
        return statistics.median(seconds) if seconds else None
