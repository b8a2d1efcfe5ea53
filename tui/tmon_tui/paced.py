"""Keeps what is slow to work out, so that the viewer spends a bounded share of its time on it."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

QUICK_S = 0.004  # What takes less is worked out again as soon as its data changes.


def due_again(began: float, rest: float) -> float:
    """When work that has just ended may be done again. `began` is by `time.thread_time`."""
    spent_s = time.thread_time() - began
    return time.monotonic() + spent_s * rest * (spent_s > QUICK_S)


class Paced(Generic[T]):
    """A value that follows the user's choices at once, and its data after a rest of `rest` times the work."""

    def __init__(self, rest: float) -> None:
        self._rest = rest
        self._kept: tuple[Hashable, Hashable, T] | None = None
        self._due = 0.0

    def get(self, choices: Hashable, version: Hashable, make: Callable[[], T]) -> T:
        kept = self._kept
        if kept is None or kept[0] != choices or (kept[1] != version and time.monotonic() >= self._due):
            began = time.thread_time()
            self._kept = kept = choices, version, make()
            self._due = due_again(began, self._rest)
        return kept[2]
