"""What each kind of task does with the ops of a step: list them, script them, or save their outputs."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...dumps import FORMAT, INDEX, VERSION
from ...events import Done, Event, Layout, Op, Trace
from ...feed import codec
from ...feed.recording import header_line, line_of
from ...request import Task
from ...summary import pack
from ...wording import size
from ..clients import Orders
from ..collection import dtype_name
from ..kernels import readable, summarize
from ..outlet import Outlet
from ..replicas import rank_and_world
from .capture import Capture, copy_of
from .listener import Call, Listener, Operands
from .reproduction import Reproduction
from .saving import save
from .unwritten import Unwritten

_OPS_PER_EVENT = 500
_FILE_BYTES = 1500  # What torch.save adds to each tensor.

Packed = list[float]


def listener_for(task: Task, orders: Orders, outlet: Outlet) -> Listener:
    kinds = {"trace": Lister, "reproduce": Scripter, "dump": Dumper}
    return kinds[task.kind](task, orders, outlet)


class Lister(Listener):
    def __init__(self, task: Task, orders: Orders, outlet: Outlet) -> None:
        self._task = task
        self._orders = orders
        self._outlet = outlet
        self._ops: list[tuple[Call, str, list[Layout], list[Layout], list[Any], list[str | None]]] = []
        self._layouts: dict[object, Layout] = {}

    def before(self, call: Call, operands: Operands) -> list[Layout] | None:
        return list(map(self._layout, operands.inputs)) if self._orders.covers(call.module) else None

    def after(self, call: Call, operands: Operands, outputs: list[Tensor], kept: Any) -> None:
        if kept is not None:
            layouts = list(map(self._layout, outputs))
            self._ops.append((call, _scalars(call, operands), kept, layouts, *self._values(call, outputs)))

    def _values(self, call: Call, outputs: list[Tensor]) -> tuple[list[Packed | None], list[str | None]]:
        """Each output's summary, and the file that it is saved in."""
        if not self._task.summaries:
            return [], []
        return [_summary(output) if call.schema.defines(i) else None for i, output in enumerate(outputs)], []

    def _layout(self, tensor: Tensor) -> Layout:
        if tensor.is_nested:
            return Layout((), dtype_name(tensor.dtype), (), str(tensor.device))
        key = (
            tensor.shape,
            tensor.dtype,
            tensor.stride() if tensor.layout is torch.strided else (),
            tensor.device,
        )
        layout = self._layouts.get(key)
        if layout is None:
            layout = self._layouts[key] = Layout(tuple(key[0]), dtype_name(key[1]), key[2], str(key[3]))
        return layout

    def end_step(self, calls: list[Call], step: int, epoch: int | None) -> str | None:
        ops = [
            Op(
                c.index,
                c.phase,
                c.schema.name,
                c.module,
                c.source,
                args,
                inputs,
                outputs,
                _index(c.forward),
                summaries,
                files,
            )
            for c, args, inputs, outputs, summaries, files in self._ops
        ]
        self._ops, self._layouts = [], {}
        for start in range(0, max(1, len(ops)), _OPS_PER_EVENT):
            last = start + _OPS_PER_EVENT >= len(ops)
            self._emit(
                Trace(step, epoch, self._outlet.rank, ops[start : start + _OPS_PER_EVENT], start, last)
            )
        return self.interrupted

    def _emit(self, event: Event) -> None:
        self._outlet.put(event)


class Dumper(Lister):
    def __init__(self, task: Task, orders: Orders, outlet: Outlet) -> None:
        super().__init__(task, orders, outlet)
        rank, world = rank_and_world()
        self._directory = Path(task.path or "", f"rank-{rank}" if world > 1 else "")
        self._directory.mkdir(parents=True, exist_ok=True)
        if any(self._directory.iterdir()):
            raise OSError(0, "it is not empty", str(self._directory))
        self._index = (self._directory / INDEX).open("xb", buffering=0)
        self._index.write(header_line(FORMAT, VERSION))
        self._unwritten = Unwritten()
        self._steps = 0
        self._bytes = 0

    def after(self, call: Call, operands: Operands, outputs: list[Tensor], kept: Any) -> None:
        self._unwritten.follow(call.schema, outputs)
        if self.interrupted is None:
            try:
                super().after(call, operands, outputs, kept)
            except OSError as error:
                self.interrupted = error.strerror

    def _values(self, call: Call, outputs: list[Tensor]) -> tuple[list[Packed | None], list[str | None]]:
        saved = [self._save(call, position, output) for position, output in enumerate(outputs)]
        return [summary for summary, _ in saved], [file for _, file in saved]

    def _save(self, call: Call, position: int, output: Tensor) -> tuple[Packed | None, str | None]:
        local = getattr(output, "_local_tensor", output)
        copy = copy_of(local) if call.schema.defines(position) else None
        if copy is None or copy.values is None:
            return None, None
        self._bytes += copy.values.numel() * copy.values.element_size() + _FILE_BYTES
        if self._bytes > self._task.max_bytes:
            raise OSError(0, f"it reached its cap of {size(self._task.max_bytes)}")
        values = copy.values if copy.stride is None else copy.values.expand(copy.shape)
        defined = self._unwritten.blank(local, values)
        name = f"{self._steps:04}-{call.index:06}-{position}.pt"  # Made of numbers alone.
        save(defined, self._directory / name)
        return _summary(values) if defined is values else None, name

    def end_step(self, calls: list[Call], step: int, epoch: int | None) -> str | None:
        self._steps += 1
        self._unwritten = Unwritten()
        try:
            return super().end_step(calls, step, epoch)
        except OSError as error:
            return error.strerror

    def _emit(self, event: Event) -> None:
        line = line_of(codec.encode(event))
        if self._index.write(line) != len(line):
            raise OSError(0, "the disk is full")

    def close(self, problem: str | None) -> str | None:
        # An index without this last line counts as incomplete too.
        with contextlib.suppress(OSError), self._index:
            self._emit(Done(self._outlet.rank, "dump", error=problem))
        return str(self._directory)


class Scripter(Listener):
    def __init__(self, task: Task, orders: Orders, outlet: Outlet) -> None:
        self._task = task
        self._orders = orders
        if task.path is not None:
            os.makedirs(task.path, exist_ok=True)
        directory = tempfile.mkdtemp(prefix="tmon-repro-", dir=task.path)
        self._script = Reproduction(directory, task.max_bytes, 64 if task.op is None else 512)
        self._found = False

    def before(self, call: Call, operands: Operands) -> Capture | None:
        wanted = self._orders.covers(call.module) if self._task.op is None else call.index == self._task.op
        if wanted and self._task.op_name not in (None, call.schema.name):
            self.interrupted = f"op {call.index} of this step is {call.schema.name}, not {self._task.op_name}"
        return Capture(call, operands) if wanted and self.interrupted is None else None

    def after(self, call: Call, operands: Operands, outputs: list[Tensor], kept: Any) -> None:
        if kept is not None:
            kept.finish(outputs)
            self._found = True
            try:
                self._script.add(kept)
            except OSError as error:
                self.interrupted = error.strerror

    def end_step(self, calls: list[Call], step: int, epoch: int | None) -> str | None:
        if not self._found and self.interrupted is None:
            return f"no op was chosen of the {len(calls):,} of step {step:,}, which are numbered from 0"
        return self.interrupted

    def close(self, problem: str | None) -> str | None:
        with contextlib.suppress(OSError):
            if self._found:
                return self._script.write(problem)
            self._script.discard()
        return None


def _index(call: Call | None) -> int | None:
    return None if call is None else call.index


def _summary(value: Tensor) -> Packed | None:
    tensor = readable(value)
    return None if tensor is None else pack(summarize(tensor))


def _scalars(call: Call, operands: Operands) -> str:
    named = (*zip(call.schema.arguments, operands.args), *operands.kwargs.items())
    return ", ".join([f"{name}={_brief(value)}" for name, value in named if not _holds_tensors(value)])


def _holds_tensors(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(isinstance(item, Tensor) for item in value)
    return value is None or isinstance(value, Tensor)


def _brief(value: object) -> str:
    plain = (int, float, complex, str, list, tuple, torch.dtype, torch.layout, torch.memory_format)
    if isinstance(value, torch.device):
        return str(value)
    return repr(value)[:200] if isinstance(value, plain) else type(value).__name__
