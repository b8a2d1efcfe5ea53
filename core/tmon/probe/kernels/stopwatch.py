"""A device's time and memory, read without waiting for it."""

from __future__ import annotations

from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from .errors import pass_on_if_from_a_signal
from .transfer import capturing, has_streams, new_event, refuse_capture

_SPARE_BYTES_ELSEWHERE = 64 << 20


class Stopwatch:
    """Measures the time between points of a device's work. Other than on CUDA, it reads the host's clock."""

    __slots__ = ("_device", "_marks", "_passed", "on_device")

    def __init__(self, like: Tensor | torch.device) -> None:
        self._marks: list[Any] = []  # CUDA events, or seconds
        self._passed = 0
        self._device = like.device if isinstance(like, Tensor) else like
        self.on_device = has_streams(self._device)

    def mark(self) -> int:
        """Notes this point of the current stream. Raises Skipped while a CUDA graph is being captured."""
        if self.on_device:
            refuse_capture()
            self._marks.append(new_event())
            self._marks[-1].record(torch.cuda.current_stream(self._device))
        else:
            self._marks.append(perf_counter())
        return len(self._marks) - 1

    def ready(self) -> bool:
        """Whether the device has passed every mark. Never waits."""
        if not self.on_device:
            return True
        # Even asking about an event would invalidate a capture.
        if capturing():
            return False
        while self._passed < len(self._marks) and self._marks[self._passed].query():
            self._passed += 1
        return self._passed == len(self._marks)

    def seconds(self, first: int, last: int) -> float:
        """The time from one mark to another, once `ready`."""
        if self.on_device:
            return float(self._marks[first].elapsed_time(self._marks[last])) / 1000
        return float(self._marks[last] - self._marks[first])


def device_memory(device: torch.device) -> tuple[int, int, int] | None:
    """Bytes allocated, reserved, and allocated at the peak since the job last reset it. None but on CUDA."""
    if not has_streams(device):
        return None
    try:
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        allocated = stats["allocated_bytes"]["all"]
        reserved = stats["reserved_bytes"]["all"]
    except (KeyError, RuntimeError) as error:  # An allocator of the job's own keeps no statistics.
        pass_on_if_from_a_signal(error)
        return None
    return allocated["current"], reserved["current"], allocated["peak"]


def spare_memory_bytes(like: Tensor) -> int:
    """How much of the device's memory we may hold, beside the job at its peak.

    It is a small share in any case, since the peak of a job that has only begun is not known.
    """
    figures = device_memory(like.device)
    if figures is None:
        return _SPARE_BYTES_ELSEWHERE
    free, total = torch.cuda.mem_get_info(like.device)
    return max(0, min((free + figures[1] - figures[2]) // 4, total // 64))
