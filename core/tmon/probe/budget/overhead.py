"""Measures the overhead that is shown on screen."""

from __future__ import annotations

from collections import deque

# The figure covers about this many steps, or this many seconds if that is more.
_MEMORY_STEPS = 512
_MEMORY_S = 20.0
_MIN_COMPARISONS = 8
_MAX_SLOWDOWN = 2.0
_MAX_UNSEEN = 0.25  # Of the job's time. Once the caches are empty, more work of ours slows it no further.


class Overhead:
    """Adds up the job's time and the probe's. It scales ours by comparing attended steps with logged ones."""

    def __init__(self) -> None:
        self.background_s = 0.0  # For each step, on the probe's own thread.
        self._steps = 0.0
        self._job_s = 0.0
        self._attended_s = 0.0
        self._guessed_s = 0.0
        self._logged_s = 0.0
        self._background_s = 0.0
        self._comparisons: deque[tuple[float, float]] = deque(maxlen=64)  # Each ratio, and its weight.

    def add_attended(self, job_s: float, ours_s: float, guessed_s: float, background_s: float) -> None:
        """Adds one attended step.

        `ours_s` leaves out that the job's own code runs slower after ours has pushed it out of the caches.
        `guessed_s` stands for that until comparisons have measured it.
        """
        self._guessed_s += guessed_s
        self._attended_s += ours_s
        self._add(1, job_s, background_s)

    def add_logged(self, steps: int, job_s: float, ours_s: float, background_s: float) -> None:
        """Adds logged steps. `ours_s` is their whole cost in the training thread."""
        self._logged_s += ours_s
        self._add(steps, job_s, background_s)

    def _add(self, steps: int, job_s: float, background_s: float) -> None:
        self._steps += steps
        self._job_s += job_s
        self._background_s += background_s
        self.background_s = self._background_s / self._steps
        if self._steps > _MEMORY_STEPS and self._job_s > _MEMORY_S:
            self._scale(0.5)

    def forget(self) -> None:
        self._scale(0.0)

    def _scale(self, factor: float) -> None:
        self._steps *= factor
        self._job_s *= factor
        self._attended_s *= factor
        self._guessed_s *= factor
        self._logged_s *= factor
        self._background_s *= factor

    def compare(self, longer_s: float, timed_s: float) -> None:
        """Notes how much longer an attended step took than the logged ones before it, and how much we timed."""
        if timed_s > 0:
            self._comparisons.append((longer_s / timed_s, timed_s))

    def share(self) -> float | None:
        """Returns the probe's time as a share of the job's own."""
        if self._job_s <= 0:
            return None
        slowdown = self._slowdown()
        unseen_s = self._guessed_s if slowdown is None else (slowdown - 1) * self._attended_s
        unseen_s = min(unseen_s, _MAX_UNSEEN * self._job_s)
        ours_s = self._attended_s + self._logged_s + unseen_s + self._background_s
        return ours_s / (self._job_s - unseen_s)

    def _slowdown(self) -> float | None:
        """Returns the weighted median of the ratios, since a step's time is noisy and costly tasks matter most."""
        comparisons = sorted(self._comparisons)
        if len(comparisons) < _MIN_COMPARISONS:
            return None
        remaining = sum(weight for _, weight in comparisons) / 2
        for ratio, weight in comparisons:
            remaining -= weight
            if remaining <= 0:
                return min(max(ratio, 1.0), _MAX_SLOWDOWN)
        return None
