"""The listed ops of one step, whose times and values a GPU sends later."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ....events import Op
from ...kernels import Batch, Stopwatch, readable
from ...kernels.batch import LONGEST_WAIT_S
from ...kernels.devices import wait_until
from ...kernels.transfer import has_streams
from .listener import Call, Operands


@dataclass(slots=True)
class Mark:
    """The marks of a Stopwatch before and after one op."""

    watch: Stopwatch
    first: int
    last: int = 0


class Listing:
    """Collects a step's ops. On a GPU each is timed by two events, which includes any wait for its launch."""

    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._calls: list[Call] = []
        self._batch = Batch()
        # Where each summary goes, and its slot.
        self._late: list[tuple[list[list[float] | None], int, int]] = []
        self._watches: dict[torch.device, Stopwatch] = {}
        self._timed: list[tuple[int, Mark]] = []

    def start(self, operands: Operands) -> Mark | None:
        """Marks the start of an op on its device. None for an op that does not run on a GPU."""
        device = next((tensor.device for tensor in operands.inputs if not tensor.is_cpu), None)
        if device is None and (wanted := operands.kwargs.get("device")) is not None and wanted.type != "cpu":
            device = wanted
        if device is None or not has_streams(device):
            return None
        watch = self._watches.get(device) or self._watches.setdefault(device, Stopwatch(device))
        return Mark(watch, watch.mark())

    def stop(self, mark: Mark | None) -> None:
        if mark is not None:
            mark.last = mark.watch.mark()

    def summaries(self, outputs: Sequence[Tensor | None]) -> list[list[float] | None]:
        """Returns the outputs' summaries. Those that a device has yet to send are filled in later."""
        found: list[list[float] | None] = [None] * len(outputs)
        for at, tensor in enumerate(map(readable, outputs)):
            if tensor is not None:
                self._late.append((found, at, self._batch.summary(tensor)))
        return found

    def add(self, op: Op, call: Call, mark: Mark | None) -> None:
        self._calls.append(call)
        self._ops.append(op)
        if mark is not None:
            self._timed.append((len(self._ops) - 1, mark))

    def seal(self) -> None:
        """Ends the step. The phase of an op can have changed since it was listed."""
        self._batch.seal()
        for at, (op, call) in enumerate(zip(self._ops, self._calls)):
            if op.phase != call.phase:
                self._ops[at] = op._replace(phase=call.phase)
        self._calls = []

    def ready(self) -> bool:
        return self._batch.ready() and all(watch.ready() for watch in self._watches.values())

    def finished_ops(self) -> list[Op]:
        """Waits for the device, and returns the ops. If it hangs, they have no times or values from it."""
        if not (self._batch.wait(LONGEST_WAIT_S) and wait_until(self.ready, LONGEST_WAIT_S)):
            return self._ops
        for found, at, slot in self._late:
            found[at] = list(self._batch.values(slot))
        for at, mark in self._timed:
            self._ops[at] = self._ops[at]._replace(seconds=mark.watch.seconds(mark.first, mark.last))
        return self._ops
