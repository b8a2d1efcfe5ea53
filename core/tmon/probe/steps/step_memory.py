"""The memory figures of a step's row."""

from __future__ import annotations

from ..job.memory_gauge import MemoryFigures, MemoryGauge
from .phases import Phases
from .records import LoopStep
from .task import Context, Figures, Task


class StepMemory(Task):
    """Reads the memory as a step ends, when its activations have been freed."""

    def __init__(self, context: Context, phases: Phases) -> None:
        super().__init__(context)
        self.gauge = MemoryGauge(phases.loaders.worker_pids)
        self._device = phases.device

    def read(self) -> MemoryFigures:
        like = self._device.like
        return self.gauge.read(None if like is None else like.device)

    def end_step(self, step: LoopStep) -> None:
        step.attached(Figures).values.update(self.read()._asdict())

    def tend(self) -> None:
        self.gauge.tend()

    def abandon(self) -> None:
        self.gauge.close()

    def stop(self) -> bool:
        self.gauge.close()
        return True
