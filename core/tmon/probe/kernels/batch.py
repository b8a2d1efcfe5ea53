"""The work of one sampled step, on any mix of devices."""

from __future__ import annotations

import functools
import itertools
import operator
import os
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...events.summary import WIDTH, Summary, unpack
from . import native, portable
from .allowlist import readable, stored_values
from .device_values import DeviceValues
from .devices import DeviceWork, Pending
from .errors import Skipped, pass_on_if_from_a_signal, skipping_on_out_of_memory
from .runs import sort_tensors, sort_values
from .whitening import whitening

FORCED = "torch (TMON_BACKEND)"
# For what must be had at once. A stream that is stuck behind a dead peer must not keep the job alive.
LONGEST_WAIT_S = 30.0

forced = os.environ.get("TMON_BACKEND") == "torch"
library = None if forced else native.load()
_first_device_lock = threading.Lock()
_FIRST = operator.itemgetter(0)


class Batch:
    """Measurements of tensors whose results come back together.

    Each method reads its tensor now, in stream order, and returns a slot for `values`.

    Tensors must come from `readable`, except for `squares` and `checksums`. Any method may raise Skipped.
    Two threads may share a batch.
    """

    __slots__ = ("_devices", "_pending", "_results", "_slots", "backends")

    def __init__(self) -> None:
        self.backends: set[str] = set()
        self._slots = itertools.count()
        self._results: dict[int, Any] = {}  # Doubles. Bytes, where there are many: the GC ignores those.
        self._pending: dict[int, Pending] = {}
        self._devices: DeviceWork | None = None

    def summary(self, t: Tensor) -> int:
        """WIDTH values, as summary.py packs them."""
        if library and t.is_cpu and t.dtype in native.CODES:
            self.backends.add("C")
            slot = next(self._slots)
            self._results[slot] = bytes(library.summary(t))
            return slot
        return self._read("summary", t)

    def summaries(self, ts: Sequence[Tensor]) -> Sequence[int]:
        """A summary of each, sharing calls into C and launches on a GPU."""
        slots = list(itertools.islice(self._slots, len(ts)))
        groups, rest = sort_tensors(ts)
        for runs in groups:
            if library and _suits_c(runs.tensors[0]):
                self.backends.add("C")
                rows = library.summaries(runs).tobytes()
                for at, position in zip(itertools.count(0, 8 * WIDTH), runs.positions):
                    self._results[slots[position]] = rows[at : at + 8 * WIDTH]
            elif runs.tensors[0].is_cpu:
                rest += zip(runs.positions, runs.tensors)
            else:
                for positions, pending in self._on_devices().read_together("summaries", runs):
                    shared = functools.cache(pending)
                    for row, position in enumerate(positions):
                        self._pending[slots[position]] = functools.partial(_row, shared, row)
        for position, t in rest:
            slots[position] = self.summary(t)
        return slots

    def finite(self, ts: Sequence[Tensor]) -> int:
        """One value for each tensor, which is 1 if it holds a NaN or Inf, and else 0."""
        flags = array("d", bytes(8 * len(ts)))
        elsewhere = []
        for at, t in enumerate(ts):
            if t.is_cpu:
                flags[at] = _non_finite_on_cpu(t)
            elif t.is_floating_point():
                elsewhere.append(at)
        groups, rest = sort_tensors([ts[at] for at in elsewhere])
        late = [launch for runs in groups for launch in self._on_devices().read_together("finite", runs)]
        late += [([at], self._queue("finite", t)) for at, t in rest]
        return self._gathered(flags, [([elsewhere[at] for at in members], flag) for members, flag in late])

    def squares(self, values: Sequence[object]) -> int:
        """For each weight or gradient, its sum of squares: NaN or Inf only if it holds one.

        The values need not have been through `readable`. What that refuses gets -1, as does None. A sparse
        tensor's duplicates are summed first. A float64 sum that would overflow is the largest float64.
        """
        totals = array("d", (-1.0,)) * len(values)
        late = []
        with skipping_on_out_of_memory():
            groups, rest = sort_values(values)
            for runs in groups:
                if library and _suits_c(runs.tensors[0]):
                    _scatter(totals, runs.positions, library.squares(runs))
                elif runs.tensors[0].is_cpu:
                    _scatter(totals, runs.positions, portable.squares(runs.tensors).now())
                else:
                    late += self._on_devices().read_together("squares", runs)
            for at, t in rest:
                if not t.numel():
                    totals[at] = 0.0
                elif t.is_cpu:
                    totals[at] = portable.squares([t]).now()[0]
                else:
                    late.append(([at], self._queue("squares", t)))
        return self._gathered(totals, late)

    def checksums(self, values: Sequence[object]) -> int:
        """For each value, a checksum of its bits from 0 to 2**32 - 1, which is the same on every back end.

        The values need not have been through `readable`. What that refuses gets -1, as does None.
        """
        totals = array("d", (-1.0,)) * len(values)
        late = []
        with skipping_on_out_of_memory():
            groups, rest = sort_values(values, stored_values)
            for runs in groups:
                if not runs.tensors[0].is_cpu:
                    late += self._on_devices().read_together("checksums", runs)
                elif library and library.has_checksums:
                    _scatter(totals, runs.positions, library.checksums(runs))
                else:
                    _scatter(totals, runs.positions, portable.checksums(runs.tensors).now())
            for at, t in rest:
                if t.is_cpu or not t.numel():
                    totals[at] = portable.checksums([t]).now()[0]
                else:
                    late.append(([at], self._queue("checksums", t)))
        return self._gathered(totals, late)

    def channels(self, t: Tensor, dim: int) -> int:
        """Measures each of CHANNEL_STATS for every index along `dim`. NaN for a channel with no finite value."""
        return self._read("channels", t, dim)

    def in_range(self, t: Tensor, lo: float, hi: float) -> int:
        """[how many elements lie from `lo` to `hi`, both included]"""
        return self._read("in_range", t, lo, hi)

    def compare(self, x: Tensor, previous: Tensor, rtol: float, atol: float) -> int:
        """[sum of abs(x - p), sum of abs(p), the finite pairs that those are over, pairs out of tolerance]

        An infinity is within tolerance of itself alone, and NaN of nothing.
        """
        if x.shape != previous.shape or x.device != previous.device:
            raise ValueError("Only tensors of one shape, on one device, can be compared.")
        if x.is_cpu and previous.dtype not in native.CODES:
            return self._with_torch(x, lambda: portable.compare(x, previous, rtol, atol))
        return self._read("compare", x, previous, rtol, atol)

    def histogram(self, t: Tensor) -> int:
        """HISTOGRAM_BINS counts."""
        if library and t.is_cpu and t.dtype in native.CODES:
            return self._now(library.histogram(t))
        return self._with_torch(t, lambda: portable.histogram(t))

    def whitening(self, t: Tensor, num_groups: int) -> int:
        """[the whitening metric of the channels on the last dimension], NaN where it is undefined."""
        return self._with_torch(t, lambda: whitening(t, num_groups))

    def elements(self, t: Tensor, start: int, count: int) -> int:
        """Up to `count` values from `start` on, in row-major order."""
        if start == 0 and count > 0 and t.is_cpu and t.numel() == 1:
            slot = next(self._slots)
            self._results[slot] = array("d", (t.item(),))
            return slot
        return self._with_torch(t, functools.partial(portable.elements, t, start, count))

    def seal(self) -> None:
        """Starts the copies to the host."""
        if self._devices:
            self._devices.seal()

    def ready(self) -> bool:
        """Whether the results have come.

        Never waits. Ask on the training thread: from another, it could break that one's graph capture.
        """
        return self._devices is None or self._devices.ready()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Seals the batch and waits for its results. False if they had not come within `timeout_s`."""
        return self._devices is None or self._devices.wait(timeout_s)

    def values(self, slot: int) -> Sequence[float]:
        return array("d", self._result(slot)).tolist()

    def firsts(self, slots: Iterable[int]) -> list[float]:
        """The value of each slot of `elements` that has only one."""
        return list(map(_FIRST, map(self._result, slots)))

    def packed(self, slots: Iterable[int]) -> bytes:
        """The slots' values, end to end, as native float64."""
        return b"".join(map(self._result if self._devices else self._results.__getitem__, slots))

    def device_seconds(self) -> float:
        """How long the devices spent on this batch, once it is ready."""
        return self._devices.seconds() if self._devices else 0.0

    def _read(self, op: str, t: Tensor, *arguments: Any) -> int:
        """`op` names a function of every back end."""
        if not t.is_cpu:
            return self._later(self._on_devices().read(op, t, *arguments))
        if library and t.dtype in native.CODES:
            self.backends.add("C")
            with skipping_on_out_of_memory():
                return self._now(getattr(library, op)(t, *arguments))
        self.backends.add(FORCED if forced else "torch" if library else "torch (no C kernel)")
        return self._with_torch(t, lambda: getattr(portable, op)(t, *arguments))

    def _with_torch(self, t: Tensor, work: Callable[[], DeviceValues]) -> int:
        if not t.is_cpu:
            return self._later(self._on_devices().queue(t.device, work))
        with skipping_on_out_of_memory():
            return self._now(array("d", work().now()))

    def _queue(self, op: str, t: Tensor) -> Pending:
        """Queues the work for one tensor that cannot share a launch.

        `op` names a function of portable.py that takes a list.
        """
        return self._on_devices().queue(t.device, lambda: getattr(portable, op)([t]))

    def _gathered(self, values: array[float], late: Sequence[tuple[Sequence[int], Pending]]) -> int:
        """A slot for `values`, of which those at the `late` positions are still to come."""

        def gather() -> Sequence[float]:
            for positions, pending in late:
                _scatter(values, positions, pending())
            return values

        return self._later(gather) if late else self._now(values)

    def _now(self, values: array[float]) -> int:
        slot = next(self._slots)
        self._results[slot] = values
        return slot

    def _later(self, pending: Pending) -> int:
        slot = next(self._slots)
        self._pending[slot] = pending
        return slot

    def _result(self, slot: int) -> Any:
        if slot not in self._results:
            # `ready` has usually been seen to pass, and then this asks nothing of the device.
            if not self.ready():
                raise RuntimeError("The batch is not ready.")
            self._results[slot] = array("d", self._pending[slot]())
        return self._results[slot]

    def _on_devices(self) -> DeviceWork:
        if self._devices is None:
            with _first_device_lock:
                self._devices = self._devices or DeviceWork(self.backends, FORCED if forced else None)
        return self._devices


def _suits_c(t: Tensor) -> bool:
    return t.is_cpu and t.dtype in native.CODES


def _row(rows: Pending, row: int) -> Sequence[float]:
    return rows()[row * WIDTH : (row + 1) * WIDTH]


def _scatter(values: array[float], positions: Sequence[int], found: Sequence[float]) -> None:
    """Puts the values that were found at their positions, which are in rising order."""
    if positions[-1] - positions[0] == len(positions) - 1:
        values[positions[0] : positions[-1] + 1] = array("d", found)
    else:
        for position, value in zip(positions, found):
            values[position] = value


def _non_finite_on_cpu(t: Tensor) -> float:
    if library and t.dtype in native.CODES:
        return library.non_finite(t)
    with skipping_on_out_of_memory():
        return portable.finite([t]).now()[0]


def finite_on_host(value: Tensor) -> bool:
    """True for a tensor that cannot hold a NaN or Inf, or is on the CPU and holds none. It never waits.

    It runs on the results of every op of a hunt, so the common case skips `readable`, as in `sort_values`.
    """
    if not value.is_floating_point():
        return True
    if not value.is_cpu:
        return False
    if library and type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
        code = native.CODES.get(value.dtype)
        try:
            if code is not None and value.is_contiguous() and (address := native.address_of(value)):
                return not library.non_finite_run(address, code, value.numel())
        except RuntimeError as error:
            pass_on_if_from_a_signal(error)
    t = readable(value)
    return t is None or not _non_finite_on_cpu(t)


def all_finite(t: Tensor) -> bool:
    """Waits for the tensor's device, and raises Skipped if that is stuck."""
    if t.is_cpu:
        return not _non_finite_on_cpu(t)
    batch = Batch()
    return not _awaited(batch, batch.finite([t]))[0]


def summarize(t: Tensor) -> Summary:
    """Waits for the tensor's device, and raises Skipped if that is stuck."""
    batch = Batch()
    return unpack(_awaited(batch, batch.summary(t)))


def _awaited(batch: Batch, slot: int) -> Sequence[float]:
    if not batch.wait(LONGEST_WAIT_S):
        raise Skipped("the device does not answer")
    return batch.values(slot)
