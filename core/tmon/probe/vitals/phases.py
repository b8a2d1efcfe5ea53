"""The time of each step."""

from __future__ import annotations

import time
from time import perf_counter

from ..step.observer import Backward, Context, Figures, Observer
from ..step.records import LoopStep


class Phases(Observer):
    """Times each step from the end of the one before."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._began: float | None = None

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        if self._began is not None:
            step.attached(Figures).values.setdefault("before_backward_s", perf_counter() - self._began)

    def end_step(self, step: LoopStep) -> None:
        values, now = step.attached(Figures).values, perf_counter()
        values["time"] = time.time()
        if self._began is not None and step.whole and not step.mixed:
            values["seconds"] = now - self._began
        self._began = now
