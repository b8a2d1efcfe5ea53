"""Results that are still on a device. They are read in order, when it has done their work."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from time import monotonic, perf_counter
from typing import Protocol, cast

from torch import Tensor

from ..budget.accounts import Account, Budget
from ..hooks.internals import quiet
from ..kernels import Batch, capturing, readable
from ..kernels.devices import wait_until
from ..kernels.marker import Copy, Marker
from .records import LoopStep

# A host that runs far ahead of its device must not pile up our buffers without end.
_MAX_WAITING = 1024
# A stream that is stuck behind a dead peer must not keep us waiting.
PATIENCE_S = 2.0


class Late(Protocol):
    """Work on a device, such as a Batch or a Stopwatch."""

    def ready(self) -> bool: ...


_Result = tuple[LoopStep | None, Sequence[Late], Callable[[], None], Account | None]


class PendingResults:
    """A queue of callbacks, each run once its work is ready, its step has a number, and all before it have run."""

    def __init__(self, budget: Budget) -> None:
        # Is given an exception of a callback, and returns whether the others may still run.
        self.absorbs: Callable[[Exception], bool] = lambda error: False
        self._budget = budget
        self.waiting: deque[_Result] = deque()

    def add(
        self,
        step: LoopStep | None,
        work: Sequence[Late],
        read: Callable[[], None],
        account: Account | None = None,
    ) -> None:
        """`read` runs inside `quiet`. Its time, and the device's time on any Batch, are charged to `account`."""
        self.waiting.append((step, work, read, account))

    def collect(self, wait: bool = False) -> None:
        waiting = self.waiting
        if not waiting:
            return
        deadline = monotonic() + PATIENCE_S if wait or len(waiting) > _MAX_WAITING else 0.0
        with quiet():
            while waiting:
                step, work, read, account = waiting[0]
                if step is not None and step.number is None:
                    break
                ready = not work or _ready(work, deadline)
                if not (ready or deadline):
                    break
                waiting.popleft()
                try:
                    if ready and (work or account):
                        self._read(work, read, account)
                    elif ready:
                        read()
                except Exception as error:
                    if not self.absorbs(error):
                        raise

    def _read(self, work: Sequence[Late], read: Callable[[], None], account: Account | None) -> None:
        began = perf_counter()
        device_s = 0.0
        read()
        for each in work:
            device_s += each.device_seconds() if type(each) is Batch else 0.0
        if device_s:
            self._budget.add_unseen(device_s)
        if account is not None:
            account.charge(perf_counter() - began + device_s)

    def clear(self) -> None:
        self.waiting.clear()


def _ready(work: Sequence[Late], deadline: float) -> bool:
    for each in work:
        while not each.ready():
            if monotonic() >= deadline:
                return False
            if isinstance(each, Batch):
                each.wait(max(0.0, deadline - monotonic()))
            else:
                wait_until(each.ready, deadline - monotonic())
    return True


class Scalars:
    """The values of one-element tensors, read now in stream order. Make it inside `quiet`."""

    __slots__ = ("_slots", "_values", "batch")

    def __init__(self, values: Iterable[object]) -> None:
        self.batch = batch = Batch()
        tensors = map(readable, values)
        self._slots = [batch.elements(t, 0, 1) for t in tensors if t is not None and t.numel() == 1]
        self._values: list[float] | None = None
        batch.seal()

    def values(self) -> list[float]:
        if self._values is None:
            self._values = self.batch.firsts(self._slots)
        return self._values


class LoggedScalar(Scalars):
    """A number that a hook of a logged step has read, or has begun to copy from a GPU."""

    __slots__ = ("_value",)

    def __init__(self, value: float | Copy) -> None:
        self.batch = cast(Batch, self)
        self._value = value

    def ready(self) -> bool:
        return not isinstance(self._value, Copy) or (not capturing() and Marker.passed(self._value.mark))

    def wait(self, timeout_s: float = PATIENCE_S) -> bool:
        return wait_until(self.ready, timeout_s)

    def values(self) -> list[float]:
        return [float(self._value.slot.item()) if isinstance(self._value, Copy) else self._value]


Number = float | Scalars | None


def number_of(value: object) -> Number:
    """A Python number as it is, and a tensor for later."""
    if value is None or type(value) is float:
        return value
    if isinstance(value, Copy):
        return LoggedScalar(value)
    if isinstance(value, Tensor):
        with quiet():
            return Scalars([value])
    return float(value) if isinstance(value, int | float) else None


def value_of(number: Number) -> float | None:
    return next(iter(number.values()), None) if isinstance(number, Scalars) else number


def batches_of(numbers: Iterable[Number]) -> list[Batch]:
    return [number.batch for number in numbers if isinstance(number, Scalars)]
