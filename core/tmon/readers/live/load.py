"""The CPU, memory and GPU that a job's processes use."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import psutil

from ...events import Event, Load
from ...run.source import Source

_EVERY_S = 2.0
_WSL_DEVICE = "/dev/dxg"  # It stands for all GPUs.
_UNIFIED_MEMORY_DEVICE = "/dev/nvidia-uvm"


class JobLoad(Source):
    """Measures the job's processes every two seconds. It reads /proc and NVML, so it needs no probe."""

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
        cpu_pct = 0.0
        memory = 0
        for pid in self._pids():
            with contextlib.suppress(psutil.Error):
                process = self._processes.get(pid) or self._processes.setdefault(pid, psutil.Process(pid))
                cpu_pct += process.cpu_percent()
                memory += process.memory_info().rss
        return [Load(None if first else cpu_pct, memory, *self._gpu())] if memory else []

    def _gpu(self) -> tuple[float | None, int | None]:
        """The load of the devices that the job is on, and its own memory there. NVML opens no CUDA context."""
        if not self._nvml_tried:
            self._nvml_tried = True
            self._nvml = _start_nvml()
        nvml = self._nvml
        if nvml is None:
            return None, None
        # Of another user's process we cannot see the files, and can go only by its pid.
        files = {pid: _device_files(pid) for pid in self._processes}
        opened = {pid: each for pid, each in files.items() if each}
        hidden = {pid for pid, each in files.items() if each is None}
        devices = _devices(nvml, None if hidden else set().union(*opened.values()))
        listed = {pid for device in devices for pid, _ in device.memory_by_pid}
        ours = listed & (opened.keys() | hidden)
        # In a container NVML may give the host's pids. They are the job's if there is room for no others.
        if not ours and len(listed) <= len(opened.keys() - self._parents(opened)):
            ours = listed
        used = [device for device in devices if any(pid in ours for pid, _ in device.memory_by_pid)]
        memory = sum(size for device in used for pid, size in device.memory_by_pid if pid in ours)
        if not used and opened and len(devices) == 1:
            used = devices
        loads = [device.load_pct for device in used if device.load_pct is not None]
        return sum(loads) / len(loads) if loads else None, memory or None

    def _parents(self, pids: Iterable[int]) -> set[int]:
        """The parents of these processes. A launcher may have opened the devices only to count them."""
        found = set()
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                found.add(self._processes[pid].ppid())
        return found


class _GpuUse(NamedTuple):
    """What NVML says of one device."""

    load_pct: float | None
    memory_by_pid: list[tuple[int, int]]


def _devices(nvml: Any, files: set[str] | None) -> list[_GpuUse]:
    """The GPUs that these device files lead to, or all. One that NVML may not read does not hide the others."""
    found = []
    with contextlib.suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetCount()):
            with contextlib.suppress(nvml.NVMLError):
                device = nvml.nvmlDeviceGetHandleByIndex(index)
                load_pct = None
                if (
                    files is None
                    or _WSL_DEVICE in files
                    or f"/dev/nvidia{nvml.nvmlDeviceGetMinorNumber(device)}" in files
                ):
                    with contextlib.suppress(nvml.NVMLError):  # A partitioned device has none.
                        load_pct = nvml.nvmlDeviceGetUtilizationRates(device).gpu
                    running = nvml.nvmlDeviceGetComputeRunningProcesses(device)
                    found.append(_GpuUse(load_pct, [(each.pid, each.usedGpuMemory or 0) for each in running]))
    return found


def _device_files(pid: int) -> set[str] | None:
    """The GPUs that the process has open, if it has a CUDA context on any. None if we may not look.

    A process that has only counted the devices, or asked for their names, has them open too. Only one with a
    context maps the device of unified memory.
    """
    files = set()
    try:
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                files.add(os.readlink(f"/proc/{pid}/fd/{name}"))
        has_context = _UNIFIED_MEMORY_DEVICE in files and _has_mapped(pid, _UNIFIED_MEMORY_DEVICE)
        if not has_context and _WSL_DEVICE not in files:
            return set()
    except OSError as error:
        return None if isinstance(error, PermissionError) else set()
    return {file for file in files if file == _WSL_DEVICE or re.fullmatch(r"/dev/nvidia\d+", file)}


def _has_mapped(pid: int, path: str) -> bool:
    ending = f" {path}\n".encode()
    with open(f"/proc/{pid}/maps", "rb") as mappings:
        return any(line.endswith(ending) for line in mappings)


def _start_nvml() -> Any:
    if not any(map(os.path.exists, ("/dev/nvidiactl", _WSL_DEVICE))):
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml
