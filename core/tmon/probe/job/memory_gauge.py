"""Reads the memory figures of a step's row."""

from __future__ import annotations

from time import monotonic
from typing import NamedTuple

import torch

from ..kernels import device_memory
from .host_memory import OtherMemory, OwnMemory

_LOOK_FOR_DEVICES_EVERY_S = 2.0


class MemoryFigures(NamedTuple):
    """The memory fields of a Step. Those of the device are sums over all devices that the job uses."""

    memory_bytes: int | None = None
    held_bytes: int | None = None
    workers_bytes: int | None = None
    device_memory_bytes: int | None = None
    device_reserved_bytes: int | None = None
    device_peak_bytes: int | None = None


class MemoryGauge:
    """Reads the memory of the host and of the GPUs. It runs no torch op, and never waits for a device."""

    def __init__(self, worker_pids: set[int]) -> None:
        self.by_device: dict[torch.device, tuple[int, int, int]] = {}  # The latest figures of each.
        self._devices: list[torch.device] = []  # The job's main device, and others on which it has memory.
        self.latest = MemoryFigures()
        self._own = OwnMemory()
        self._other = OtherMemory(worker_pids)
        self._look_at = 0.0

    def read(self, device: torch.device | None) -> MemoryFigures:
        """Returns the figures. `device` is the job's main device, or None if that is the CPU."""
        self.latest = self._read(device)
        return self.latest

    def _read(self, device: torch.device | None) -> MemoryFigures:
        host = self._host_figures()
        if device is None:
            return MemoryFigures(*host)
        if monotonic() >= self._look_at or self._devices[0] != device:
            self._find_devices(device)
        self.by_device = {each: figures for each in self._devices if (figures := device_memory(each))}
        return MemoryFigures(*host, *map(sum, zip(*self.by_device.values())))

    def _host_figures(self) -> tuple[int | None, int | None, int | None]:
        """Returns `memory_bytes`, `held_bytes` and `workers_bytes`."""
        own = self._own.read()
        if own is None:
            return None, None, None
        resident, anonymous = own
        workers = self._other.workers_bytes
        return resident + workers, anonymous + self._other.unlisted_bytes + workers, workers or None

    def _find_devices(self, main: torch.device) -> None:
        """Finds the devices in use, as with `device_map="auto"`. Asking the allocator opens none of them."""
        self._look_at = monotonic() + _LOOK_FOR_DEVICES_EVERY_S
        indices = [index for index in range(torch.cuda.device_count()) if index != (main.index or 0)]
        others = [torch.device(main.type, index) for index in indices]
        self._devices = [main, *(each for each in others if any(device_memory(each) or ()))]

    def tend(self) -> None:
        """Reads what is too slow for the training thread. The probe's thread calls it."""
        self._other.tend()

    def close(self) -> None:
        self._own.close()
