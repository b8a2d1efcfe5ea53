"""The CPU, memory and GPU that a job's processes use."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from ..events import Event, Load
from .base import Source

_EVERY_S = 2.0


class JobLoad(Source):
    def __init__(self, pids: Callable[[], Sequence[int]]) -> None:
        self.name = "load"
        self._pids = pids
        self._processes: dict[int, psutil.Process] = {}
        self._due = 0.0
        self._nvml: Any = None
        self._nvml_tried = False

    def poll(self) -> list[Event]:
        if time.monotonic() < self._due:
            return []
        first = not self._processes
        self._due = time.monotonic() + (0.3 if first else _EVERY_S)
        cpu_pct, memory = 0.0, 0
        for pid in self._pids():
            with contextlib.suppress(psutil.Error):
                process = self._processes.get(pid) or self._processes.setdefault(pid, psutil.Process(pid))
                cpu_pct += process.cpu_percent()
                memory += process.memory_info().rss
        return [Load(None if first else cpu_pct, memory, *self._gpu())] if memory else []

    def _gpu(self) -> tuple[float | None, int | None]:
        """The load of the devices that the job is on, and its own memory there. NVML opens no CUDA context."""
        if not self._nvml_tried:
            self._nvml_tried, self._nvml = True, _start_nvml()
        nvml = self._nvml
        if nvml is None:
            return None, None
        loads, memory = [], 0
        with contextlib.suppress(nvml.NVMLError):
            for index in range(nvml.nvmlDeviceGetCount()):
                device = nvml.nvmlDeviceGetHandleByIndex(index)
                ours = [
                    p for p in nvml.nvmlDeviceGetComputeRunningProcesses(device) if p.pid in self._processes
                ]
                if ours:
                    memory += sum(process.usedGpuMemory or 0 for process in ours)
                    loads.append(nvml.nvmlDeviceGetUtilizationRates(device).gpu)
        return sum(loads) / len(loads) if loads else None, memory or None


def _start_nvml() -> Any:
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml
