"""The traced steps that a Run holds."""

from __future__ import annotations

from dataclasses import dataclass

from ..events import Op, Trace
from .selection import Selection

_MAX_OPS = 200_000


@dataclass(frozen=True, eq=False)
class TracedStep:
    """All the ops of one step on one rank."""

    step: int
    epoch: int | None
    rank: int
    ops: list[Op]


class TraceStore:
    """Joins the parts of op traces into whole steps, and keeps the latest `most_steps`."""

    def __init__(self, most_steps: int | None = None, selection: Selection | None = None) -> None:
        self._selection = selection
        self.steps: list[TracedStep] = []
        self.lost = 0  # Steps of which only some parts came.
        self._most_steps = most_steps
        self._partial: dict[int, list[Op]] = {}

    def add(self, trace: Trace) -> bool:
        """Adds part of a trace. True when this completes a step."""
        ops = self._partial.pop(trace.rank, []) if trace.position else []
        if len(ops) != trace.position:
            if trace.last:
                self.lost += 1
            return False
        ops += trace.ops
        if not trace.last:
            self._partial[trace.rank] = ops
            return False
        if self._selection:
            ops = [op for op in ops if self._selection.covers(op.module)]
        self.steps = [known for known in self.steps if (known.step, known.rank) != (trace.step, trace.rank)]
        self.steps.append(TracedStep(trace.step, trace.epoch, trace.rank, ops))
        if self._most_steps is not None:
            own = [known for known in self.steps if known.rank == trace.rank]
            has_too_many_ops = len(own) > 1 and sum(len(known.ops) for known in self.steps) > _MAX_OPS
            if len(own) > self._most_steps or has_too_many_ops:
                self.steps.remove(own[0])
        return True

    def of(self, rank: int | None) -> list[TracedStep]:
        """The lowest rank's, unless told which."""
        rank = min((known.rank for known in self.steps), default=0) if rank is None else rank
        return [known for known in self.steps if known.rank == rank]
