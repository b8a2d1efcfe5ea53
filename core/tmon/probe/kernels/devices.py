"""The part of a batch that runs on accelerators, where results come later."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import fused, portable
from .device_values import DeviceValues, unchanged
from .driver import Kernel
from .errors import skipping_on_out_of_memory
from .fused import KernelLaunch, SummaryPlan
from .gpu import TRITON, gpu_for
from .runs import Runs
from .summary_block import SummaryBlock
from .transfer import Transfer, is_current, made_current, refuse_capture, stream_handle, transfer_for

T = TypeVar("T")
Pending = Callable[[], Sequence[float]]  # gives a result once the work is ready

# Results of more than 8 MB are sent on early, to bound our share of device memory.
MOST_VALUES = 1 << 20
_MAX_BRIEF_BYTES = 64 << 20
_POLL_S = 1e-5


class DeviceWork:
    """Queues reads on their devices, and keeps a transfer open for each stream that has some."""

    def __init__(self, backends: set[str], torch_reason: str | None) -> None:
        """Adds the names of the back ends that it uses to `backends`. A `torch_reason` rules Triton out."""
        # For each group of summaries: their slots, and their rows end to end, perhaps with unused ones after them.
        self.summaries: list[tuple[Sequence[int], Pending]] = []
        self._backends = backends
        self._torch_reason = torch_reason
        self._lock = threading.Lock()
        self._open: dict[object, Transfer] = {}
        self._transfers: list[Transfer] = []

    def queue(self, device: torch.device, work: Callable[[], DeviceValues]) -> Pending:
        """Runs `work` with the device current, on its current stream."""
        return self._with_transfer(
            device, lambda transfer: functools.partial(transfer.result, transfer.add(work))
        )

    def _with_transfer(self, device: torch.device, work: Callable[..., T], *arguments: Any) -> T:
        """Calls `work(transfer, *arguments)` with the device current, and the transfer of its current stream."""
        refuse_capture()
        if is_current(device):
            return self._with_current_transfer(device, work, arguments)
        with made_current(device):
            refuse_capture()
            return self._with_current_transfer(device, work, arguments)

    def _with_current_transfer(
        self, device: torch.device, work: Callable[..., T], arguments: Sequence[Any]
    ) -> T:
        with self._lock, skipping_on_out_of_memory():
            key = device, stream_handle(device)
            transfer = self._open.get(key)
            if transfer is None or transfer.sealed:
                transfer = transfer_for(device)
                self._transfers.append(transfer)
                self._open[key] = transfer
            result = work(transfer, *arguments)
            if transfer.length > MOST_VALUES:
                transfer.seal()
        return result

    def summarize(self, slot: int, t: Tensor) -> None:
        """Queues the summary of one tensor, and lists it in `summaries`.

        This runs for each module's output and gradient, so with Triton it takes one launch and no torch op.
        """
        device = t.device
        plan = None if self._torch_reason else fused.summary_plan(t)
        if plan and (gpu := gpu_for(device)) and (kernels := gpu.kernels_for(plan.variant)):
            try:
                self._with_transfer(device, self._add_to_block, slot, t, plan, kernels)
                self._backends.add(TRITON)
                return
            except Exception as error:
                gpu.fail(error)
        self.summaries.append(((slot,), self.read("summary", t)))

    def _add_to_block(
        self, transfer: Transfer, slot: int, t: Tensor, plan: SummaryPlan, kernels: Sequence[Kernel]
    ) -> None:
        block = transfer.block
        if block is None or not block.has_room_for(plan.programs):
            if block is not None:
                transfer.timed(True, block.merge)
            block = SummaryBlock(t.device, plan.programs)
            ticket = transfer.carry(DeviceValues([block.rows], unchanged))
            self.summaries.append((block.keys, functools.partial(transfer.result, ticket)))
            transfer.block = block
        brief = t.nbytes <= _MAX_BRIEF_BYTES
        transfer.timed(brief, block.add, slot, kernels, plan.programs, plan.arguments_for(t))

    def read(self, op: str, t: Tensor, *arguments: Any) -> Pending:
        """`op` names a function of both fused.py and portable.py."""
        return self._launch(t.device, getattr(fused, op)(t, *arguments), op, t, *arguments)

    def _launch(self, device: torch.device, launch: KernelLaunch | None, op: str, *arguments: Any) -> Pending:
        """Queues the Triton launch, or else the function `op` of portable.py with these arguments."""
        gpu = gpu_for(device) if launch and not self._torch_reason else None

        def work() -> DeviceValues:
            values = None
            backend = self._torch_reason or "torch"
            if gpu and launch:
                values, backend = gpu.run(launch)
            self._backends.add(backend)
            return values or getattr(portable, op)(*arguments)

        return self.queue(device, work)

    def read_together(self, op: str, runs: Runs) -> list[tuple[list[int], Pending]]:
        """Queues one of `fused.LIST_OPS`. Returns the positions that each launch reads, with its values."""
        device = runs.tensors[0].device
        return [
            (group.positions, self._launch(device, getattr(fused, op)(group, vec), op, group.tensors))
            for group, vec in fused.sharing(runs)
        ]

    def seal(self) -> None:
        with self._lock, skipping_on_out_of_memory():
            for transfer in self._transfers:
                if not transfer.sealed:
                    transfer.seal()

    def ready(self) -> bool:
        with self._lock:
            return all(transfer.ready() for transfer in self._transfers)

    def wait(self, timeout_s: float | None = None) -> bool:
        self.seal()
        if timeout_s is None:
            with self._lock:
                for transfer in self._transfers:
                    transfer.wait()
            return True
        return wait_until(self.ready, timeout_s)

    def seconds(self) -> float:
        return sum(transfer.seconds() for transfer in self._transfers)


def wait_until(ready: Callable[[], bool], timeout_s: float) -> bool:
    """Polls, since CUDA has no wait with a time limit."""
    deadline = time.monotonic() + timeout_s
    while not ready():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_S)
    return True
