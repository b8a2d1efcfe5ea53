"""The memory of the host and of the device, on every step."""

from __future__ import annotations

from ..kernels import device_memory
from ..step.observer import Context, Figures, Observer
from ..step.records import LoopStep
from .host_memory import OtherMemory, OwnMemory
from .phases import Phases


class Memory(Observer):
    """It is read as each step ends, when the step's activations have been freed."""

    def __init__(self, context: Context, phases: Phases) -> None:
        super().__init__(context)
        self._device = phases.device
        self._own, self._other = OwnMemory(), OtherMemory(phases.loaders.worker_pids)

    def tend(self) -> None:
        self._other.tend()

    def end_step(self, step: LoopStep) -> None:
        values, own = step.attached(Figures).values, self._own.read()
        if own is not None:
            values["memory_bytes"] = own[0] + self._other.workers_bytes
        device = None if self._device.like is None else device_memory(self._device.like)
        if device is not None:
            values["device_memory_bytes"], values["device_reserved_bytes"], values["device_peak_bytes"] = (
                device
            )

    def abandon(self) -> None:
        self._own.close()

    def stop(self) -> bool:
        self._own.close()
        return True
