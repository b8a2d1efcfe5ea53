"""What each kind of task does with the ops of a step: list them, script them, or save their outputs."""

from __future__ import annotations

import contextlib
from collections import deque
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....common.wording import size
from ....events import Done, Event, Layout, Op, Trace
from ....events.summary import pack
from ....feed import codec
from ....feed.dump_format import FORMAT, INDEX, VERSION
from ....feed.recording import header_line, line_of
from ....feed.request import Task
from ...job.ranks import rank_and_world
from ...kernels import readable, summarize
from ...steps.requests import Orders
from ...steps.task import Publisher
from ..sample.collection import DTYPE_NAMES
from .capture import Capture, copy_of
from .listener import Call, Listener, Operands
from .listing import Listing, Mark
from .private_files import create, make_folder, make_script_folder, save
from .reproduction import Reproduction
from .schema import tensors_of
from .unwritten import Unwritten

_OPS_PER_EVENT = 500
_MAX_LAYOUTS = 10_000
_MAX_UNSENT_STEPS = 4
_FILE_BYTES = 1500  # What torch.save adds to each tensor.

_PLAIN = frozenset((bool, int, float, complex, str, torch.dtype, torch.layout, torch.memory_format))

Packed = list[float]
_NONE: list[Any] = []  # All ops share it, since a new list for each would set off the garbage collector.


def listener_for(task: Task, orders: Orders, publisher: Publisher) -> Listener:
    kinds = {"trace": Lister, "reproduce": Scripter, "dump": Dumper}
    return kinds[task.kind](task, orders, publisher)


class Lister(Listener):
    """Publishes each step's ops. On a GPU their times and values come late, and it waits only after its last step."""

    def __init__(self, task: Task, orders: Orders, publisher: Publisher) -> None:
        self._task = task
        self._orders = orders
        self._publisher = publisher
        self._layouts: dict[object, Layout] = {}
        self._wants_values = task.summaries
        self._steps = 0
        self._listing = Listing()
        self._unsent: deque[tuple[Listing, int, int | None]] = deque()  # With the step and the epoch.

    def before(self, call: Call, operands: Operands) -> tuple[list[Layout], Mark | None] | None:
        if self._orders.only and not self._orders.covers(call.module):
            return None
        layouts = list(map(self._layout, operands.inputs))
        return layouts, None if call.schema.is_view else self._listing.start(operands)

    def after(self, call: Call, operands: Operands, outputs: list[Tensor], kept: Any) -> None:
        if kept is None:
            return
        inputs, mark = kept
        self._listing.stop(mark)
        summaries, files = self._values(call, outputs) if self._wants_values else (_NONE, _NONE)
        only_tensors = (
            len(inputs) == len(operands.args) and not operands.kwargs and not call.schema.takes_lists
        )
        op = Op(
            call.index,
            call.phase,
            call.schema.name,
            call.module,
            call.source,
            "" if only_tensors else _scalars(call, operands),
            inputs,
            list(map(self._layout, outputs)),
            None if call.forward is None else call.forward.index,
            summaries,
            files,
            _host_seconds(call, operands, outputs),
            _new_bytes(call, operands, outputs),
        )
        self._listing.add(op, call, mark)

    def _values(self, call: Call, outputs: list[Tensor]) -> tuple[list[Packed | None], list[str | None]]:
        """Returns each output's summary, and the file that it is saved in."""
        defined = [output if call.schema.defines(at) else None for at, output in enumerate(outputs)]
        return self._listing.summaries(defined), []

    def _layout(self, tensor: Tensor) -> Layout:
        try:
            key = tensor.shape, tensor.dtype, tensor.stride(), tensor.device
        except RuntimeError:  # Nested and some sparse tensors.
            key = torch.Size(() if tensor.is_nested else tensor.shape), tensor.dtype, (), tensor.device
        layout = self._layouts.get(key)
        if layout is None:
            layout = self._layouts[key] = Layout(tuple(key[0]), DTYPE_NAMES[key[1]], key[2], str(key[3]))
        return layout

    def end_step(self, calls: list[Call], step: int, epoch: int | None) -> str | None:
        self._steps += 1
        self._listing.seal()
        self._unsent.append((self._listing, step, epoch))
        self._listing = Listing()
        if len(self._layouts) > _MAX_LAYOUTS:
            self._layouts = {}
        waits = self._must_finish() or len(self._unsent) > _MAX_UNSENT_STEPS
        while self._unsent and (waits or self._unsent[0][0].ready()):
            listing, number, its_epoch = self._unsent.popleft()
            ops = listing.finished_ops()
            for start in range(0, max(1, len(ops)), _OPS_PER_EVENT):
                part = ops[start : start + _OPS_PER_EVENT]
                last = start + _OPS_PER_EVENT >= len(ops)
                self._emit(Trace(number, its_epoch, self._publisher.rank, part, start, last))
        return self.interrupted

    def _must_finish(self) -> bool:
        return self._steps == self._task.steps or self.interrupted is not None

    def _emit(self, event: Event) -> None:
        self._publisher.put(event)


class Dumper(Lister):
    """Saves each op's outputs, and lists the ops in an index beside them."""

    def __init__(self, task: Task, orders: Orders, publisher: Publisher) -> None:
        super().__init__(task, orders, publisher)
        rank, world = rank_and_world()
        self._directory = Path(task.path or "", f"rank-{rank}" if world > 1 else "")
        make_folder(self._directory)
        if any(self._directory.iterdir()):
            raise OSError(0, "it is not empty", str(self._directory))
        self._index = create(self._directory / INDEX, buffering=0)
        self._index.write(header_line(FORMAT, VERSION))
        self._unwritten = Unwritten()
        self._wants_values = True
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
        self._unwritten = Unwritten()
        try:
            return super().end_step(calls, step, epoch)
        except OSError as error:
            return error.strerror

    def _must_finish(self) -> bool:
        return True

    def _emit(self, event: Event) -> None:
        line = line_of(codec.encode(event))
        if self._index.write(line) != len(line):
            raise OSError(0, "the disk is full")

    def close(self, problem: str | None) -> str | None:
        # An index without this last line counts as incomplete too.
        with contextlib.suppress(OSError), self._index:
            self._emit(Done(self._publisher.rank, "dump", error=problem))
        return str(self._directory)


class Scripter(Listener):
    """Writes the chosen ops as a script."""

    def __init__(self, task: Task, orders: Orders, publisher: Publisher) -> None:
        self._task = task
        self._orders = orders
        directory = make_script_folder(task.path)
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


def _host_seconds(call: Call, operands: Operands, outputs: list[Tensor]) -> float | None:
    """Returns the op's time if it ran on the CPU. On a device that is not known yet, except that a view takes none."""
    if all(tensor.is_cpu for tensor in (*operands.inputs[:2], *outputs[:1])):
        return call.host_s
    return 0.0 if call.schema.is_view else None


def _new_bytes(call: Call, operands: Operands, outputs: list[Tensor]) -> int:
    """Returns the bytes of the outputs that the op has allocated."""
    if call.schema.is_view or (call.schema.communicates and call.schema.short.endswith("_")):
        return 0
    given = set(map(id, operands.inputs))
    tensors = (
        output if type(output) is Tensor else readable(output)
        for output in outputs
        if id(output) not in given
    )
    return sum(t.nbytes for t in tensors if t is not None and t.layout is torch.strided)


def _summary(value: Tensor) -> Packed | None:
    tensor = readable(value)
    return None if tensor is None else pack(summarize(tensor))


def _scalars(call: Call, operands: Operands) -> str:
    """Returns the text of the arguments that are not tensors, such as `dim=1, keepdim=True`."""
    parts = []
    for name, value in (*zip(call.schema.arguments, operands.args), *operands.kwargs.items()):
        is_plain_list = type(value) is list and not (call.schema.takes_lists and tensors_of(value))
        if type(value) in _PLAIN or is_plain_list:
            parts.append(f"{name}={value!r:.200}")
        elif type(value) is torch.device:
            parts.append(f"{name}={value}")
        elif value is not None and not isinstance(value, Tensor | list):
            parts.append(f"{name}={type(value).__name__}")
    return ", ".join(parts)
