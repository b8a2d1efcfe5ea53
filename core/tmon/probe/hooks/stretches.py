"""A log of when some kind of work, such as garbage collection, began and ended."""

from __future__ import annotations

import bisect
import operator
import time
from collections import deque
from collections.abc import Callable, Sequence

from .collector import collector_callback

_MAX_STAMPS = 1 << 16


class Stretches:
    """Holds stretches of time that do not overlap, by the clock of `Step.time`, until a step's row takes them."""

    def __init__(self) -> None:
        self.stamps: deque[float] = deque(maxlen=_MAX_STAMPS)  # A beginning is negative, and an end positive.
        self._began: float | None = None  # The beginning that has been taken without its end.

    def begin(self) -> None:
        self.stamps.append(-time.time())

    def end(self) -> None:
        self.stamps.append(time.time())

    def gc_callback(self) -> Callable[..., object]:
        """Returns a function for `gc.callbacks` that logs each collection."""
        clock = iter(time.time, None)
        log = self.stamps.append
        return collector_callback(map(log, map(operator.neg, clock)), map(log, clock))

    def take_until(self, moments: Sequence[float]) -> list[float]:
        """Returns, for each of these rising moments, the seconds of the stretches that ended since the one before."""
        stamps = self.stamps
        seconds = [0.0] * len(moments)
        while stamps and abs(stamps[0]) <= moments[-1]:
            stamp = stamps.popleft()
            if stamp < 0:
                self._began = -stamp
            elif self._began is not None:
                seconds[bisect.bisect_left(moments, stamp)] += max(0.0, stamp - self._began)
                self._began = None
        return seconds

    @property
    def is_under_way(self) -> bool:
        return self._stamp(-1) < 0

    def filled(self, since: float, now: float) -> bool:
        """Returns whether the latest stretch is under way, or has filled most of the time between these moments."""
        last = self._stamp(-1)
        began = max(abs(self._stamp(-2)), since)
        return last < 0 or (last > since and last - began > (now - since) / 2)

    def _stamp(self, index: int) -> float:
        try:
            return self.stamps[index]
        except IndexError:
            return 0.0
