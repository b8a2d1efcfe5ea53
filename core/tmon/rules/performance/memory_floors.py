"""Follows the least memory in use over windows of steps, and tells a steady rise from what comes and goes."""

from __future__ import annotations

from collections import deque
from itertools import pairwise
from typing import NamedTuple

WINDOW_STEPS = 25
RISES = 8  # So a rise takes 200 steps to show.
_SCALES = 12
_LARGER_INPUT = 1.1
_FLAT_WINDOWS = 3


class Floor(NamedTuple):
    """The least memory in use over a window of steps."""

    nbytes: int
    step: int
    time: float
    workers_bytes: int  # The part of it that DataLoader workers hold.
    input_size: int  # The window's largest.


class Rise(NamedTuple):
    """A steady rise over the latest windows of one scale."""

    scale: int
    first: Floor
    last: Floor
    latest: Floor  # That of the latest of the shortest windows.

    @property
    def nbytes(self) -> int:
        return self.last.nbytes - self.first.nbytes

    @property
    def bytes_per_step(self) -> float:
        return self.nbytes / max(1, self.last.step - self.first.step)


class Floors:
    """The floors of one kind of memory.

    A slow leak may take a day to show, so they are kept at many scales. Each scale's windows are twice as long as
    those of the scale before.
    """

    def __init__(self, least_bytes: float) -> None:
        self.windows = 0
        self.rise: Rise | None = None  # The one that has been reported, for as long as it goes on.
        self._least_bytes = least_bytes
        self._scales: list[deque[Floor]] = [deque(maxlen=RISES + 1) for _ in range(_SCALES)]
        self._steps = 0
        self._largest_input = 0
        self._least: tuple[int, int, float, int] | None = None
        self._highest = 0  # Of a rise that ended. The job has shown that it can come back from there.

    def add(
        self, step: int, time: float, nbytes: int | None, workers_bytes: int, input_size: int
    ) -> Floor | None:
        """Takes in a step, whose memory may not have been read. Returns the floor of the window that it ends."""
        if nbytes is not None and (self._least is None or nbytes <= self._least[0]):
            self._least = nbytes, step, time, workers_bytes
        if input_size > self._largest_input:
            self._largest_input = input_size
        self._steps += 1
        if self._steps < WINDOW_STEPS or self._least is None:
            return None
        floor = Floor(*self._least, self._largest_input)
        self._steps = 0
        self._largest_input = 0
        self._least = None
        return floor

    def find_rise(self, latest: Floor) -> Rise | None:
        """Takes in a window's floor, and returns the steady rise at the finest scale that shows one."""
        self.windows += 1
        floor = latest
        found = None
        for scale, floors in enumerate(self._scales):
            floors.append(floor)
            if found is None and len(floors) > RISES and self._is_growth(scale, list(floors), latest):
                found = Rise(scale, floors[0], floors[-1], latest)
            if self.windows % (2 << scale):
                break
            floor = min(floors[-2], floor)._replace(input_size=max(floors[-2].input_size, floor.input_size))
        if found is not None and self.rise is not None and found.scale > self.rise.scale:
            return None
        return found

    def _is_growth(self, scale: int, floors: list[Floor], latest: Floor) -> bool:
        risen = floors[-1].nbytes - floors[0].nbytes
        is_large = risen > 0 and min(risen, latest.nbytes - self._highest) >= self._least_bytes
        if not is_large or not _is_steady(floors):
            return False
        # A long window's floor is from its start. The rise may have ended since, unless it always goes in jumps.
        flat_bytes = risen / RISES / 4
        if scale and latest.nbytes - floors[-1].nbytes < flat_bytes:
            finer = pairwise(list(self._scales[scale - 1])[: -RISES // 2 + 1])
            if len([later for earlier, later in finer if later.nbytes - earlier.nbytes < flat_bytes / 2]) < 2:
                return False
        # Memory that rises along with the inputs is no leak.
        early_input = max(floor.input_size for floor in floors[:3])
        return max(floor.input_size for floor in floors[-3:]) <= _LARGER_INPUT * early_input

    def has_ended(self, step: int, latest: Floor) -> bool:
        """Follows the rise that has been reported, and returns True when it has just stopped."""
        rise = self.rise
        if rise is None:
            return False
        steps = step - rise.latest.step
        risen = latest.nbytes - rise.latest.nbytes
        if steps < (_FLAT_WINDOWS * WINDOW_STEPS) << rise.scale and risen > -self._least_bytes / 2:
            return False
        if risen > rise.bytes_per_step * steps / 5:
            self.rise = rise._replace(latest=latest)
            return False
        self.rise = None
        self._highest = max(rise.latest.nbytes, *(floor.nbytes for floor in self._scales[0]))
        return True


def _is_steady(floors: list[Floor]) -> bool:
    """Returns whether memory has risen from first to last with one pause at most, and is not levelling off."""
    mean_rise = (floors[-1].nbytes - floors[0].nbytes) / (len(floors) - 1)
    rises = [(later.nbytes - earlier.nbytes) / mean_rise for earlier, later in pairwise(floors)]
    pauses = [rise for rise in rises if rise < 0.25]
    return len(pauses) <= 1 and min(rises) > -0.5 and rises[0] >= 0.25 and rises[-1] >= 0.5
