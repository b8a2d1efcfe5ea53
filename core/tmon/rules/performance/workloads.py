"""Turns the running totals of Workload facts into the CPU time and the work of a mean step."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import NamedTuple

from ...events import Workload

_MAX_FACTS = 4096
_STEP = attrgetter("step")


class Usage(NamedTuple):
    """Means for one step, and the conditions at the end of those steps."""

    running_s: float
    queued_s: float
    nodes: float
    conditions: Workload


class Workloads:
    """The Workload facts of one rank. The older ones are thinned, which loses nothing from running totals."""

    def __init__(self) -> None:
        self._facts: list[Workload] = []

    def __bool__(self) -> bool:
        return bool(self._facts)

    def add(self, fact: Workload) -> None:
        del self._facts[bisect_left(self._facts, fact.step, key=_STEP) :]
        self._facts.append(fact)
        if len(self._facts) > _MAX_FACTS:
            del self._facts[1 : _MAX_FACTS // 2 : 2]

    def around(self, step: int, before: int) -> Usage | None:
        """Returns the usage at about this step, from facts that are no later than `before`."""
        end = min(bisect_left(self._facts, step, key=_STEP), bisect_right(self._facts, before, key=_STEP) - 1)
        return _usage(self._facts[end - 1], self._facts[end]) if end > 0 else None

    def since(self, step: int, earliest: int) -> Usage | None:
        """Returns the usage since about this step, from facts that are no earlier than `earliest`."""
        start = min(bisect_left(self._facts, step, key=_STEP), len(self._facts) - 2)
        if start < 0 or self._facts[start].step < earliest:
            return None
        return _usage(self._facts[start], self._facts[-1])


def _usage(first: Workload, last: Workload) -> Usage:
    steps = last.step - first.step
    running_s = (last.running_s - first.running_s) / steps
    queued_s = (last.queued_s - first.queued_s) / steps
    return Usage(running_s, queued_s, (last.nodes - first.nodes) / steps, last)
