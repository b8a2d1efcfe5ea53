"""The part of a batch that runs on accelerators, where results come later."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...summary import WIDTH
from . import fused, portable
from .errors import skipping_on_out_of_memory
from .fused import Launch
from .gpu import gpu_for
from .reading import Reading
from .transfer import Transfer, refuse_capture, transfer_for

Pending = Callable[[], Sequence[float]]  # gives a result once the work is ready

# Results of more than 8 MB are sent on early, to bound our share of device memory.
MOST_VALUES = 1 << 20


class DeviceWork:
    def __init__(self, backends: set[str], torch_reason: str | None) -> None:
        """Adds the names of the back ends that it uses to `backends`. A `torch_reason` rules Triton out."""
        self._backends = backends
        self._torch_reason = torch_reason
        self._lock = threading.Lock()
        self._open: dict[object, Transfer] = {}
        self._transfers: list[Transfer] = []

    def queue(self, device: torch.device, work: Callable[[], Reading]) -> Pending:
        """Runs `work` with the device current, on its current stream."""
        refuse_capture()
        cuda = device.type == "cuda"
        guard = torch.cuda.device(device) if cuda else contextlib.nullcontext()
        with self._lock, guard, skipping_on_out_of_memory():
            refuse_capture()
            key = (device, torch.cuda.current_stream(device).cuda_stream) if cuda else device
            transfer = self._open.get(key)
            if transfer is None or transfer.sealed:
                transfer = self._open[key] = transfer_for(device)
                self._transfers.append(transfer)
            ticket = transfer.add(work)
            if transfer.length > MOST_VALUES:
                transfer.seal()
        return functools.partial(transfer.result, ticket)

    def read(self, op: str, t: Tensor, *arguments: Any) -> Pending:
        """`op` names a function of both fused.py and portable.py."""
        return self._choose(t.device, getattr(fused, op)(t, *arguments), op, t, *arguments)

    def _choose(self, device: torch.device, launch: Launch | None, op: str, *arguments: Any) -> Pending:
        def work() -> Reading:
            reading, backend = None, self._torch_reason or "torch"
            if launch and not self._torch_reason and (gpu := gpu_for(device)):
                reading, backend = gpu.run(launch)
            self._backends.add(backend)
            return reading or getattr(portable, op)(*arguments)

        return self.queue(device, work)

    def summaries(self, ts: Sequence[Tensor]) -> list[Pending]:
        """For tensors on one device."""
        groups, rest = fused.sharing(ts, fused.SUMMARIZED)
        pending = {position: self.read("summary", ts[position]) for position in rest}
        for vec, positions in groups:
            group = [ts[position] for position in positions]
            rows = functools.cache(
                self._choose(ts[0].device, fused.summaries(group, vec), "summaries", group)
            )
            for row, position in enumerate(positions):
                pending[position] = functools.partial(_row, rows, row)
        return [pending[position] for position in range(len(ts))]

    def finite(self, ts: Sequence[Tensor]) -> list[tuple[list[int], Pending]]:
        """For floating-point tensors on one device: positions in `ts`, with their flags."""
        groups, rest = fused.sharing(ts, fused.FLOATS)
        flags = []
        for vec, positions in [*groups, (0, rest)] if rest else groups:
            group = [ts[position] for position in positions]
            launch = fused.finite(group, vec) if vec else None
            flags.append((positions, self._choose(ts[0].device, launch, "finite", group)))
        return flags

    def seal(self) -> None:
        with self._lock, skipping_on_out_of_memory():
            for transfer in self._transfers:
                if not transfer.sealed:
                    transfer.seal()

    def ready(self) -> bool:
        with self._lock:
            return all(transfer.ready() for transfer in self._transfers)

    def wait(self) -> None:
        self.seal()
        with self._lock:
            for transfer in self._transfers:
                transfer.wait()

    def seconds(self) -> float:
        return sum(transfer.seconds() for transfer in self._transfers)


def _row(rows: Pending, row: int) -> Sequence[float]:
    return rows()[row * WIDTH : (row + 1) * WIDTH]
