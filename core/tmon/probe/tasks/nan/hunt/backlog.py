"""The ops of a hunt on a GPU whose flags the device has yet to send. Nothing here waits until a NaN does harm.

An op's flags say whether each of its tensors is finite, and its verdict is the call that judges the op by them.
Each tensor is read in stream order as its op is queued, and the flags come back in batches. Until then the op's
tensors are kept, for its description and its script. Where they would take too much of the device's memory they
are not: the flags alone still say which op made the NaN.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ....hooks.internals import quiet
from ....kernels.batch import LONGEST_WAIT_S
from ....kernels.extremes import Extremes
from ....kernels.stopwatch import spare_memory_bytes
from ....kernels.transfer import has_streams
from .seen_tensors import SeenTensor

# A device without CUDA's streams is waited for at each batch.
_OPS_IN_A_BATCH = 32
_OPS_BETWEEN_WAITS = 256
_HOST_ROOM_BYTES = 1 << 30


@dataclass(slots=True)
class _Group:
    """Consecutive ops whose flags come back together."""

    extremes: Extremes = field(default_factory=Extremes)
    verdicts: list[tuple[Callable[[], None], Sequence[SeenTensor]]] = field(default_factory=list)


class Backlog:
    """Runs each op's verdict, in order, once its flags have come. It serves one step after another."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # Backward has a thread for each device.
        self.added = 0
        self.judged = 0
        self.room_bytes = _HOST_ROOM_BYTES  # How much of the job's memory the waiting ops may keep alive.
        self._measured = False
        self._batch_size = _OPS_IN_A_BATCH
        self._open = _Group()
        self._sealed: deque[_Group] = deque()
        self._on_device = False  # Something has been read since the last verdict was added.
        self._holders: dict[int, set[SeenTensor]] = {}  # By storage.
        self._sizes: dict[object, int] = {}  # Of each storage that is held, and of each tensor's own copy.
        self._held_bytes = 0

    def begin_step(self) -> None:
        self._measured = False

    def read(self, seen_tensors: Iterable[SeenTensor]) -> None:
        """Sets the flags of tensors on the CPU, and starts to read those of tensors on a device."""
        late: list[SeenTensor] = []
        tensors: list[Tensor] = []
        for seen in seen_tensors:
            if seen.floating and seen.values is not None:
                if seen.values.is_cpu:
                    seen.read_on_host()
                else:
                    late.append(seen)
                    tensors.append(seen.values)
        if late:
            self._measure_room(tensors[0])
            self._on_device = True
            for seen, its_range in zip(late, self._open.extremes.read(tensors)):
                seen.range = its_range

    def _measure_room(self, like: Tensor) -> None:
        if not self._measured:
            self._measured = True
            self.room_bytes = spare_memory_bytes(like)
            self._batch_size = _OPS_IN_A_BATCH if has_streams(like.device) else _OPS_BETWEEN_WAITS

    @property
    def free_bytes(self) -> int:
        return self.room_bytes - self._held_bytes

    def protect(self, storages: Iterable[int]) -> None:
        """Copies the values that waiting ops hold in these storages, which are about to be overwritten."""
        for storage in storages if self._holders else ():
            for seen in self._holders.pop(storage, ()):
                self._count(seen, seen.copy_values(self.free_bytes))
            self._held_bytes -= self._sizes.pop(storage, 0)

    def add(
        self, verdict: Callable[[], None], seen_tensors: Sequence[SeenTensor] = (), rooms: int = 0
    ) -> None:
        """Queues an op's verdict.

        The tensors' values are kept for it if, with those of other ops, they fit `rooms` times `room_bytes`.
        """
        self.added += 1
        if not self._on_device and self.judged == self.added - 1:
            self.judged += 1
            verdict()
            return
        self._on_device = False
        self._hold(seen_tensors, rooms * self.room_bytes)
        self._open.verdicts.append((verdict, seen_tensors))
        if len(self._open.verdicts) >= self._batch_size:
            self.seal()
            self.retire()

    def seal(self) -> None:
        if self._open.verdicts:
            with quiet():
                self._open.extremes.seal()
            self._sealed.append(self._open)
            self._open = _Group()

    def retire(self) -> None:
        """Runs the verdicts whose flags have come."""
        while self._sealed and self._sealed[0].extremes.ready():
            with quiet():
                for verdict, seen_tensors in self._sealed.popleft().verdicts:
                    self.judged += 1
                    verdict()
                    self._release(seen_tensors)

    def flush(self, count: int) -> None:
        """Waits for the first `count` verdicts, unless the device is stuck."""
        self.seal()
        while self.judged < count and self._sealed and self._sealed[0].extremes.wait(LONGEST_WAIT_S):
            self.retire()

    def drop_weights(self) -> None:
        """Lets go of the weights that waiting ops hold and have not copied. Those ops get no script."""
        for group in (*self._sealed, self._open):
            for _, seen_tensors in group.verdicts:
                for seen in seen_tensors:
                    if seen.weight and seen.holds_alias:
                        seen.values = None

    def _hold(self, seen_tensors: Sequence[SeenTensor], room_bytes: int) -> None:
        """Keeps the values of all of an op's tensors if they fit, and otherwise of none."""
        sizes = self._new_sizes(seen_tensors) if room_bytes else {}
        if not room_bytes or self._held_bytes + sum(sizes.values()) > room_bytes:
            for seen in seen_tensors:
                seen.values = None
            return
        for key, nbytes in sizes.items():
            self._count(key, nbytes)
        for seen in seen_tensors:
            if seen.holds_alias:
                self._holders.setdefault(seen.storage, set()).add(seen)

    def _new_sizes(self, seen_tensors: Sequence[SeenTensor]) -> dict[object, int]:
        """Returns the bytes of each storage or copy that holding these tensors would newly keep alive."""
        sizes: dict[object, int] = {}
        for seen in seen_tensors:
            if seen.values is not None and not seen.weight:  # A weight stays alive in any case.
                storage = seen.values.untyped_storage()
                key: object = seen.storage if storage._cdata == seen.storage else seen
                if key not in self._sizes:
                    sizes[key] = storage.nbytes()
        return sizes

    def _count(self, key: object, nbytes: int) -> None:
        self._sizes[key] = nbytes
        self._held_bytes += nbytes

    def _release(self, seen_tensors: Sequence[SeenTensor]) -> None:
        for seen in seen_tensors:
            self._held_bytes -= self._sizes.pop(seen, 0)
            holders = self._holders.get(seen.storage)
            if holders is not None and seen in holders:
                holders.remove(seen)
                if not holders:
                    del self._holders[seen.storage]
                    self._held_bytes -= self._sizes.pop(seen.storage, 0)


class Judged:
    """A point in the backlog, as something for PendingResults to wait for."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._count = backlog.added

    def ready(self) -> bool:
        with self._backlog.lock:
            self._backlog.seal()
            self._backlog.retire()
        return self._backlog.judged >= self._count

    def wait(self) -> None:
        with self._backlog.lock:
            self._backlog.flush(self._count)
