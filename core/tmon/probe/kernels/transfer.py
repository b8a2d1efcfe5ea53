"""Carries results from a device to the host in one copy, and times the device's work on them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from array import array
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch import Tensor

from .device_values import DeviceValues, Finish
from .errors import Skipped
from .forks import parked_at_fork
from .summary_block import SummaryBlock

STREAMED_DEVICES = {"cuda"}  # ROCm's devices go by this name too
_MAX_SPARE_EVENTS = 4096
_BRIEF_TIMED_EVERY = 13  # A prime, so that it does not keep landing on the same module of each layer.
_NO_CHANGE = contextlib.nullcontext()

T = TypeVar("T")
_Span = tuple[Any, Any, float]  # Two events, and the host's seconds between queuing them.
_spare_events: dict[torch.device, list[Any]] = {}


def has_streams(device: torch.device) -> bool:
    """Whether the device has CUDA's streams and events."""
    return _type_of(device) in STREAMED_DEVICES


@functools.cache
def _type_of(device: torch.device) -> str:
    """Caches `device.type`, which torch builds anew on each access."""
    return device.type


def pinned(count: int, dtype: torch.dtype) -> Tensor:
    """Host memory that a device can copy to and from without waiting for its stream."""
    return parked_at_fork(torch.empty(count, dtype=dtype, device="cpu", pin_memory=True))


def is_current(device: torch.device) -> bool:
    """Whether work for the device can be launched without making it CUDA's current one first."""
    return not has_streams(device) or device.index == torch._C._cuda_getDevice()


def made_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return _NO_CHANGE if is_current(device) else torch.cuda.device(device)


def stream_handle(device: torch.device) -> int | None:
    """Returns the handle of the device's current stream. That is far quicker than `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(device.index) if has_streams(device) else None


class TimedEvent:
    """A CUDA event that may be referred to weakly.

    In some releases, such as 2.11, torch frees its own event without clearing the weak references to it
    (pytorch/pytorch#183403). The next use of one crashes the process.
    """

    __slots__ = ("__weakref__", "_event", "query", "record", "synchronize")

    def __init__(self) -> None:
        event: Any = torch.cuda.Event(enable_timing=True)
        self._event = event
        self.query = event.query
        self.record = event.record
        self.synchronize = event.synchronize

    def elapsed_time(self, later: TimedEvent) -> float:
        return float(self._event.elapsed_time(later._event))


def new_event() -> TimedEvent:
    return parked_at_fork(TimedEvent())


def recorded_event(device: torch.device, stream: Any) -> Any:
    """A timed event at this point of the stream. Making one costs more than recording it, so they are reused."""
    try:
        event = _spare_events[device].pop()
    except LookupError:
        event = new_event()
    event.record(stream)
    return event


def release_events(device: torch.device, events: Iterable[Any]) -> None:
    spare = _spare_events.setdefault(device, [])
    if len(spare) < _MAX_SPARE_EVENTS:
        spare.extend(events)


def capturing() -> bool:
    """Whether this thread's CUDA stream is recording a graph, which our work must stay out of."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def refuse_capture() -> None:
    if capturing():
        raise Skipped("a CUDA graph is being captured")


class Transfer:
    """Collects results on a device, and brings them to the host when it is sealed.

    This class is for a device whose streams we do not know, so `seal` waits for the device, once.
    """

    def __init__(self, device: torch.device) -> None:
        self.length = 0  # The number of values so far.
        self.sealed = False
        self.block: SummaryBlock | None = None  # The one that is being filled. `seal` launches its merge.
        self._device = device
        self._on_device: list[DeviceValues] = []
        # Once it is sealed: where each ticket's values begin, and what makes its result of them.
        self._starts: list[int] = []
        self._finishes: list[Finish] = []
        self._values = array("d")
        self._seconds = 0.0

    def timed(self, brief: bool, work: Callable[..., T], *arguments: Any) -> T:
        """Calls `work`, and counts what it launches in `seconds`. `brief` work is one short kernel."""
        return work(*arguments)

    def add(self, work: Callable[[], DeviceValues]) -> int:
        """Queues `work` on the device, and returns a ticket for `result`."""
        return self.carry(self.timed(False, work))

    def carry(self, values: DeviceValues) -> int:
        """Takes values that will be complete by the time of the copy, and returns a ticket for `result`."""
        self._on_device.append(values)
        self.length += values.length
        return len(self._on_device) - 1

    def seal(self) -> None:
        parts = [part for values in self._on_device for part in values.parts]
        starts = list(itertools.accumulate((values.length for values in self._on_device), initial=0))
        if parts:
            self._copy_to_host(parts, starts[-1])
        self._starts = starts
        self._finishes = [values.finish for values in self._on_device]
        self.sealed = True
        self.block = None
        self._on_device = []

    def _copy_to_host(self, parts: list[Tensor], length: int) -> None:
        backend = getattr(torch, self._device.type, None)
        if backend is not None and hasattr(backend, "current_stream"):
            backend.synchronize(self._device)  # The parts may come from several streams.
        self._values = array("d", self._joined(parts).tolist())

    def _joined(self, parts: list[Tensor]) -> Tensor:
        if self.block is not None:
            self.block.merge()
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def ready(self) -> bool:
        return self.sealed

    def wait(self) -> None:
        """Nothing is left to wait for once it is sealed."""

    def result(self, ticket: int) -> Sequence[float]:
        return self._finishes[ticket](self._values[self._starts[ticket] : self._starts[ticket + 1]])

    def seconds(self) -> float:
        return self._seconds


class CudaTransfer(Transfer):
    """Copies without waiting, on the stream that made the values, so that no stream ever waits for another."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.current_stream(device)
        self._spans: list[_Span] = []
        self._brief_spans: list[_Span] = []
        self._brief_count = 0
        self._host: Tensor | None = None  # While the copy is under way.

    def timed(self, brief: bool, work: Callable[..., T], *arguments: Any) -> T:
        """Two timed events cost the device about as much as a short kernel, so only some of those are timed."""
        if brief:
            self._brief_count += 1
            if self._brief_count % _BRIEF_TIMED_EVERY != 1:
                return work(*arguments)
        began = perf_counter()
        start = recorded_event(self._device, self._stream)
        result = work(*arguments)
        stop = recorded_event(self._device, self._stream)
        (self._brief_spans if brief else self._spans).append((start, stop, perf_counter() - began))
        return result

    def _copy_to_host(self, parts: list[Tensor], length: int) -> None:
        refuse_capture()
        # The device first, or the stream's context manager would look at whichever one is current.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            refuse_capture()
            host = pinned(length, torch.float64)
            self.timed(False, lambda: host.copy_(self._joined(parts), non_blocking=True))
        self._host = host

    def ready(self) -> bool:
        if self._host is not None:
            # Even asking about an event would invalidate a capture.
            if capturing() or not self._spans[-1][1].query():
                return False
            self._values = array("d", ctypes.string_at(self._host.data_ptr(), self._host.nbytes))
            self._seconds = self._take_seconds(self._spans)
            if timed := len(self._brief_spans):
                self._seconds += self._take_seconds(self._brief_spans) * self._brief_count / timed
            self._host = None
        return self.sealed

    def _take_seconds(self, spans: list[_Span]) -> float:
        """Adds up what the spans took beyond the host's time, and hands their events back.

        The hooks' clock has counted the host's time, and an idle device spends all of it between the two events.
        """
        seconds: float = sum(
            max(0.0, start.elapsed_time(stop) / 1000 - host_s) for start, stop, host_s in spans
        )
        release_events(self._device, (event for span in spans for event in span[:2]))
        spans.clear()
        return seconds

    def wait(self) -> None:
        if self._host is not None:
            refuse_capture()
            self._spans[-1][1].synchronize()
            self.ready()


def transfer_for(device: torch.device) -> Transfer:
    """A transfer on the device's current stream."""
    return parked_at_fork(CudaTransfer(device)) if has_streams(device) else Transfer(device)
