"""Keeps sampling within its budget: measures what the probe costs, and says which steps to sample."""

from __future__ import annotations

import math
import statistics
from collections import deque
from typing import NamedTuple

from ..service.requests import Orders

# What torch itself spends on each call of a hook, which no clock of ours sees.
HOOK_OVERHEAD_S = 1.5e-6
# Sampling keeps this share of the budget even when the check on every step has used it all.
_LEAST_SHARE = 0.2
_MARGIN = 0.8
# A sample is spread over steps when it would slow one by more than both of these.
_STALL_SHARE, _STALL_S = 0.1, 0.025


class Part(NamedTuple):
    """The modules whose index is `number` modulo `of`."""

    number: int
    of: int


WHOLE = Part(0, 1)


class Schedule:
    """Periods are powers of two, so that ranks whose costs differ a little still sample on the same steps."""

    def __init__(self) -> None:
        self.period = 8
        self.spare_s = 0.0  # How long a step may wait for its loss.
        self._parts = 1
        self._steps: deque[float] = deque(maxlen=15)  # The job's own time.
        self._checks: deque[float] = deque(maxlen=15)
        self._samples: deque[float] = deque(maxlen=3)  # Scaled to a whole sample.
        self._tracing: deque[float] = deque(maxlen=8)
        self._background_s = 0.0
        self._background_share = 0.0
        self._device_check_s = self._device_sample_s = 0.0
        self._elapsed_s = 0.0
        self._orders = Orders()
        self._steps_seen = 0
        self._until_replan = 0

    def part(self, clock: int, orders: Orders) -> Part | None:
        self._orders = orders
        for every in orders.every:
            if clock % every == 0:
                return WHOLE
        # The gaps begin short and double, so that what builds up over samples is judged soon.
        stride = min(self.period // self._parts, _power_of_two(self._steps_seen / self._parts))
        if not orders.budgeted or clock % stride:
            return None
        return Part(clock // stride % self._parts, self._parts)

    def add_background(self, seconds: float) -> None:
        self._background_s += seconds

    def add_device(self, check_s: float, sample_s: float) -> None:
        """Device time comes in late, so it is kept apart and stands until newer figures come."""
        self._device_check_s = check_s or self._device_check_s
        self._device_sample_s = sample_s or self._device_sample_s

    def record(self, wall_s: float, spent_s: float, tracing_s: float, part: Part | None) -> None:
        """`spent_s` is the time in our hooks; `tracing_s`, in the dispatch mode."""
        self._steps.append(max(wall_s - spent_s - tracing_s, wall_s / 20))
        self._tracing.append(tracing_s)
        if part is None:
            self._checks.append(spent_s)
        else:
            self._samples.append(max(0.0, spent_s - _median(self._checks)) * part.of)
        self._elapsed_s += wall_s
        if self._elapsed_s > 2:
            self._background_share = self._background_s / self._elapsed_s
            self._background_s, self._elapsed_s = self._background_s / 2, self._elapsed_s / 2
        self._steps_seen += 1
        self._until_replan -= 1
        if self._samples and (part is not None or self._until_replan <= 0):
            self._replan()

    def _replan(self) -> None:
        self._until_replan = 16
        step_s, budget = _median(self._steps), self._orders.budget
        sample_s, self.spare_s = self._sample_s(), budget * step_s / 4
        left = budget * _MARGIN - self._check_s() / step_s - self._background_share
        steps = sample_s / (max(left, budget * _LEAST_SHARE) * step_s)
        # A band of indifference, so that noise does not keep changing the period.
        if not self.period / 2.5 < steps <= self.period:
            self.period = _power_of_two(steps)
        pieces = _power_of_two(sample_s / max(_STALL_SHARE * step_s, _STALL_S))
        if pieces > self._parts or pieces < self._parts // 2 or self._parts > self.period:
            self._parts = min(self.period, pieces)

    def _check_s(self) -> float:
        return _median(self._checks) + self._device_check_s

    def _sample_s(self) -> float:
        return statistics.median_low(list(self._samples) or [0.0]) + self._device_sample_s

    @property
    def budget(self) -> float:
        return self._orders.budget

    @property
    def step_s(self) -> float | None:
        return _median(self._steps) or None

    @property
    def refresh_steps(self) -> int:
        return min([*self._orders.every, *([self.period] if self._orders.budgeted else [])], default=1)

    def costs(self) -> tuple[float | None, float | None]:
        """As shares of the job's own time: all of our work, and the check on every step alone."""
        step_s = self.step_s
        if step_s is None or not (self._checks or self.refresh_steps == 1):
            return None, None
        check = self._check_s() / step_s
        sampling = self._sample_s() / self.refresh_steps
        tracing = statistics.fmean(list(self._tracing))
        return check + (sampling + tracing) / step_s + self._background_share, check if self._checks else None


def _median(values: deque[float]) -> float:
    return statistics.median(list(values) or [0.0])


def _power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(math.log2(min(max(least, 1), 1e9))))
