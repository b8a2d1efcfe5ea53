"""A batch of measurements of tensors, on any mix of devices. It chooses the back end for each."""

from __future__ import annotations

import functools
import itertools
import operator
import os
import struct
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from ...events.summary import WIDTH, Summary, unpack
from . import native, portable
from .allowlist import plain_address, readable, stored_values
from .device_values import DeviceValues
from .devices import DeviceWork, Pending
from .errors import Skipped, skipping_on_out_of_memory
from .runs import sort_tensors, sort_values
from .whitening import whitening

FORCED = "torch (TMON_BACKEND)"
# For what must be had at once. A stream that is stuck behind a dead peer must not keep the job alive.
LONGEST_WAIT_S = 30.0

forced = os.environ.get("TMON_BACKEND") == "torch"
library = None if forced else native.load()
_first_device_lock = threading.Lock()
_FIRST = operator.itemgetter(0)
_split_rows = struct.Struct(f"{8 * WIDTH}s").iter_unpack


class Batch:
    """Measurements of tensors whose results come back together.

    Each method reads its tensor now, in stream order, and returns a slot for `values`. Its docstring says what
    the slot will hold.

    Tensors must come from `readable`, except for `squares` and `checksums`. Any method may raise Skipped.
    Two threads may share a batch.
    """

    __slots__ = ("_devices", "_pending", "_results", "_slots", "backends")

    def __init__(self) -> None:
        self.backends: set[str] = set()
        self._slots = itertools.count()
        # Arrays of doubles. Summaries, of which there are many, are bytes, since the garbage collector ignores those.
        self._results: dict[int, Any] = {}
        self._pending: dict[int, Pending] = {}
        self._devices: DeviceWork | None = None

    def summary(self, t: Tensor) -> int:
        """WIDTH values, as summary.py packs them."""
        if not t.is_cpu:
            slot = next(self._slots)
            self._on_devices().summarize(slot, t)
        elif library and t.dtype in native.CODES:
            slot = next(self._slots)
            self.backends.add("C")
            self._results[slot] = bytes(library.summary(t))
        else:
            slot = self._read("summary", t)
        return slot

    def summaries(self, ts: Sequence[Tensor]) -> Sequence[int]:
        """Returns a slot for the summary of each tensor. They share calls into C, and launches on a GPU."""
        slots = list(itertools.islice(self._slots, len(ts)))
        groups, rest = sort_tensors(ts)
        for runs in groups:
            if library and _suits_c(runs.tensors[0]):
                self.backends.add("C")
                self._store_rows(map(slots.__getitem__, runs.positions), library.summaries(runs))
            elif runs.tensors[0].is_cpu:
                rest += zip(runs.positions, runs.tensors)
            else:
                devices = self._on_devices()
                for positions, pending in devices.read_together("summaries", runs):
                    devices.summaries.append(([slots[position] for position in positions], pending))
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

    def in_range(self, t: Tensor, low: float, high: float) -> int:
        """One value: how many elements lie from `low` to `high`, both included."""
        return self._read("in_range", t, low, high)

    def compare(self, x: Tensor, previous: Tensor, rtol: float, atol: float) -> int:
        """Four values: the sums of abs(x - previous) and abs(previous) over the finite pairs, the number of those
        pairs, and the number of pairs that are out of tolerance.

        An infinity is within tolerance of itself alone, and NaN of nothing.
        """
        if x.shape != previous.shape or x.device != previous.device:
            raise ValueError("Only tensors of one shape, on one device, can be compared.")
        if x.is_cpu and previous.dtype not in native.CODES:
            return self._with_torch(x, lambda: portable.compare(x, previous, rtol, atol))
        return self._read("compare", x, previous, rtol, atol)

    def histogram(self, t: Tensor) -> int:
        """HISTOGRAM_BINS counts."""
        if library and _suits_c(t):
            return self._now(library.histogram(t))
        return self._with_torch(t, lambda: portable.histogram(t))

    def whitening(self, t: Tensor, num_groups: int) -> int:
        """One value: the whitening metric of the channels on the last dimension, or NaN where it is undefined."""
        return self._with_torch(t, lambda: whitening(t, num_groups))

    def elements(self, t: Tensor, start: int, count: int) -> int:
        """Up to `count` values from `start` on, in row-major order."""
        if start == 0 and count > 0 and t.is_cpu and t.numel() == 1:
            return self._now(array("d", (t.item(),)))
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

    def _store_rows(self, slots: Iterable[int], rows: array[float]) -> None:
        self._results.update(zip(slots, map(_FIRST, _split_rows(rows))))

    def _result(self, slot: int) -> Any:
        if slot not in self._results:
            # `ready` has usually been seen to pass, and then this asks nothing of the device.
            if not self.ready():
                raise RuntimeError("The batch is not ready.")
            if slot in self._pending:
                self._results[slot] = array("d", self._pending[slot]())
            else:
                for slots, pending in self._on_devices().summaries:
                    self._store_rows(slots, array("d", pending()))
        return self._results[slot]

    def _on_devices(self) -> DeviceWork:
        if self._devices is None:
            with _first_device_lock:
                self._devices = self._devices or DeviceWork(self.backends, FORCED if forced else None)
        return self._devices


def _suits_c(t: Tensor) -> bool:
    return t.is_cpu and t.dtype in native.CODES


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

    It runs on the results of every op of a hunt, so the common case skips `readable`.
    """
    if not value.is_floating_point():
        return True
    if not value.is_cpu:
        return False
    code = native.CODES.get(value.dtype)
    if library and code is not None and (address := plain_address(value)):
        return not library.non_finite_run(address, code, value.numel())
    t = readable(value)
    return t is None or not _non_finite_on_cpu(t)


def all_finite(t: Tensor) -> bool:
    """Returns whether it holds no NaN or Inf. It waits for the tensor's device, and raises Skipped if that is stuck."""
    if t.is_cpu:
        return not _non_finite_on_cpu(t)
    batch = Batch()
    return not _awaited(batch, batch.finite([t]))[0]


def summarize(t: Tensor) -> Summary:
    """Returns its summary. It waits for the tensor's device, and raises Skipped if that is stuck."""
    batch = Batch()
    return unpack(_awaited(batch, batch.summary(t)))


def _awaited(batch: Batch, slot: int) -> Sequence[float]:
    if not batch.wait(LONGEST_WAIT_S):
        raise Skipped("the device does not answer")
    return batch.values(slot)
