"""The Triton back end's launches: which kernel reads a tensor, on what grid, with what arguments.

Nothing here imports Triton. A function returns None for a tensor that has no kernel.
"""

from __future__ import annotations

import functools
import itertools
import operator
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...events.summary import CHANNEL_STATS, WIDTH
from . import checksum, transfer
from .device_values import DeviceValues, Finish, unchanged
from .driver import Kernel
from .forks import parked_at_fork
from .layout import VECTOR_BYTES, layout_of
from .native import address_of
from .portable import float32_at_least
from .runs import Runs
from .summary_block import PARTIAL_WIDTH, SummaryBlock

FLOATS = {torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2}
# Masks, token ids and BatchNorm's counters are common enough to deserve a summary kernel.
SUMMARIZED = FLOATS | {torch.bool, torch.uint8, torch.int64}
# The ops that read a list of tensors in one launch.
LIST_OPS = ("summaries", "finite", "squares", "checksums")

_LEVELS = 12  # of the search for a program's tensor
MOST_TENSORS = 1 << _LEVELS  # in one launch
_MAX_TABLES = 16
_MAX_PLANS = 1024
_MAX_CHANNELS = 1 << 17  # bounds the partial sums' memory
_PROGRAMS = 2048  # several for each multiprocessor of the largest GPUs
_ACROSS = 64  # channels for each program, where they are adjacent in memory
_MERGE_COLUMNS = 8


class Variant(NamedTuple):
    """What selects compiled code. No size or stride is part of it."""

    op: str
    dtype: torch.dtype
    vec: int  # as in RowLayout
    flat: bool = True  # as in RowLayout; for `channels`, whether the channels are adjacent

    @property
    def tile_rows(self) -> int:
        """Rows in a tile of 128 threads. Each keeps several loads in flight, or as many sums as its registers hold."""
        if self.op == "channels":
            return 16 if self.flat else max(128, 512 // self.vec)
        if self.op == "compare" or self.vec == VECTOR_BYTES:
            return 256
        return 1024 if self.vec == 1 and self.flat else 512

    def kernels(self, fast_float64: bool) -> list[tuple[str, dict[str, object]]]:
        """The names in triton_kernels.py that it launches, in order, with their constants."""
        common = {"DTYPE": str(self.dtype).removeprefix("torch."), "VEC": self.vec, "ROWS": self.tile_rows}
        wide = fast_float64 or self.dtype is torch.int64
        if self.op == "summary":
            return [("summary", {**common, "FLAT": self.flat, "WIDE": wide}), ("summary_merge", {})]
        if self.op == "summaries":
            return [("summaries", {**common, "WIDE": wide, "LEVELS": _LEVELS}), ("summaries_merge", {})]
        if self.op in LIST_OPS:
            return [(self.op, {**common, "LEVELS": _LEVELS})]
        if self.op == "channels":
            across = _ACROSS if self.flat else 1
            return [
                ("channels", {**common, "ACROSS": across}),
                ("channels_merge", {"COLUMNS": _MERGE_COLUMNS}),
            ]
        return [(self.op, {**common, "FLAT": self.flat})]


class KernelLaunch(NamedTuple):
    """One read of some tensors, ready to be queued once its variant has been compiled."""

    variant: Variant
    run: Callable[..., DeviceValues]  # given the variant's kernels


class SummaryPlan(NamedTuple):
    """How the `summary` kernel reads any tensor of one dtype and layout."""

    variant: Variant
    programs: int
    segment: int  # rows for each program
    layout: tuple[int, ...]  # the kernel's last arguments

    def arguments_for(self, t: Tensor) -> tuple[int, ...]:
        return self.segment, address_of(t), *self.layout


_summary_plans: dict[object, SummaryPlan] = {}


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _segment(rows: int, variant: Variant, programs: int = _PROGRAMS) -> int:
    """Rows for each program: enough to pay for its final reductions."""
    tile = variant.tile_rows
    return max(4, _ceil_div(rows, tile * programs)) * tile


def _summary_segment(rows: int, variant: Variant) -> int:
    """Rows for each program: few enough for float32 sums to stay accurate, short of filling memory with partials."""
    return max(min(_segment(rows, variant), 256 * variant.tile_rows), _segment(rows, variant, 1 << 17))


def _empty(count: int, like: Tensor) -> Tensor:
    return torch.empty(count, dtype=torch.float64, device=like.device)


def _zeros(count: int, like: Tensor) -> Tensor:
    return torch.zeros(count, dtype=torch.float64, device=like.device)


def _bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


def summary_plan(t: Tensor) -> SummaryPlan | None:
    """Plans the summary of one tensor. Plans are kept, since a job's tensors come in the same few layouts."""
    key = t.dtype, t.shape, t.stride(), address_of(t) % VECTOR_BYTES
    plan = _summary_plans.get(key)
    if plan is None and t.dtype in SUMMARIZED and t.numel() and (layout := layout_of(t)):
        variant = Variant("summary", t.dtype, layout.vec, layout.flat)
        segment = _summary_segment(layout.rows, variant)
        programs = _ceil_div(layout.rows, segment)
        plan = SummaryPlan(variant, programs, segment, (layout.rows, *layout.sizes, *layout.strides[0]))
        if len(_summary_plans) >= _MAX_PLANS:
            _summary_plans.clear()
        _summary_plans[key] = plan
    return plan


def summary(t: Tensor) -> KernelLaunch | None:
    """The launch that summarises a tensor in a block of its own."""
    plan = summary_plan(t)
    if plan is None:
        return None

    def run(*kernels: Kernel) -> DeviceValues:
        block = SummaryBlock(t.device, plan.programs)
        block.add(0, kernels, plan.programs, plan.arguments_for(t))
        block.merge()
        return DeviceValues([block.rows[:WIDTH]], unchanged)

    return KernelLaunch(plan.variant, run)


def sharing(runs: Runs) -> list[tuple[Runs, int]]:
    """Splits `runs` into groups that can each share a launch, with their `vec`."""
    vec = VECTOR_BYTES // runs.tensors[0].element_size()
    count = len(runs.counts)
    if (
        count <= MOST_TENSORS
        and not _bitwise_or(runs.addresses) % VECTOR_BYTES
        and not _bitwise_or(runs.counts) % vec
    ):
        return [(runs, vec)]
    groups: dict[int, list[int]] = {}
    for member, (address, size) in enumerate(zip(runs.addresses, runs.counts)):
        groups.setdefault(1 if address % VECTOR_BYTES or size % vec else vec, []).append(member)
    return [
        (runs.select(members[at : at + MOST_TENSORS]), width)
        for width, members in groups.items()
        for at in range(0, len(members), MOST_TENSORS)
    ]


def _bitwise_or(numbers: Sequence[int]) -> int:
    return functools.reduce(operator.or_, numbers)


def _table(runs: Runs, variant: Variant) -> tuple[Tensor, int, int]:
    """Returns the table for `_find` in triton_kernels.py, the rows for each program, and the number of programs."""
    device = runs.tensors[0].device
    return _kept_table(runs.table().tobytes(), variant, device, transfer.stream_handle(device))


@functools.lru_cache(_MAX_TABLES)
def _kept_table(
    packed: bytes, variant: Variant, device: torch.device, stream: int | None
) -> tuple[Tensor, int, int]:
    """Makes a table and copies it to the device.

    It is cached, since gradients mostly keep their addresses from step to step. It serves only the stream that
    copied it.
    """
    columns = array("q", packed)
    count = len(columns) // 2
    rows = [size // variant.vec for size in columns[count:]]
    segment = _summary_segment(sum(rows), variant)
    firsts = list(itertools.accumulate((_ceil_div(size, segment) for size in rows), initial=0))
    table = torch.frombuffer(array("q", [*firsts, *columns[:count], *rows]), dtype=torch.int64)
    if stream is not None:
        staged = transfer.pinned(len(table), torch.int64).copy_(table)
        table = parked_at_fork(torch.empty_like(table, device=device)).copy_(staged, non_blocking=True)
    return table, segment, firsts[-1]


def summaries(runs: Runs, vec: int) -> KernelLaunch | None:
    """The launch that summarises one of `sharing`'s groups."""
    variant = Variant("summaries", runs.tensors[0].dtype, vec)
    count = len(runs.counts)

    def run(read: Kernel, merge: Kernel) -> DeviceValues:
        table, segment, programs = _table(runs, variant)
        partials = _empty(programs * PARTIAL_WIDTH, table)
        out = _empty(count * WIDTH, table)
        read(programs, 1, partials.data_ptr(), segment, table.data_ptr(), count)
        merge(count, 1, out.data_ptr(), partials.data_ptr(), table.data_ptr())
        return DeviceValues([out], unchanged)

    return KernelLaunch(variant, run) if variant.dtype in SUMMARIZED else None


def _one_value_each(variant: Variant, runs: Runs, finish: Finish = unchanged) -> KernelLaunch:
    count = len(runs.counts)

    def run(read: Kernel) -> DeviceValues:
        table, segment, programs = _table(runs, variant)
        out = _zeros(count, table)
        read(programs, 1, out.data_ptr(), segment, table.data_ptr(), count)
        return DeviceValues([out], finish)

    return KernelLaunch(variant, run)


def finite(runs: Runs, vec: int) -> KernelLaunch | None:
    dtype = runs.tensors[0].dtype
    return _one_value_each(Variant("finite", dtype, vec), runs) if dtype in FLOATS else None


def squares(runs: Runs, vec: int) -> KernelLaunch | None:
    dtype = runs.tensors[0].dtype
    return _one_value_each(Variant("squares", dtype, vec), runs) if dtype in FLOATS else None


def checksums(runs: Runs, vec: int) -> KernelLaunch:
    word = checksum.WORDS[runs.tensors[0].element_size()]
    return _one_value_each(Variant("checksums", word, vec), runs, checksum.wrapped)


def in_range(t: Tensor, low: float, high: float) -> KernelLaunch | None:
    if t.dtype not in FLOATS or not t.numel() or not (layout := layout_of(t)):
        return None
    variant = Variant("in_range", t.dtype, layout.vec, layout.flat)

    def run(read: Kernel) -> DeviceValues:
        segment = _segment(layout.rows, variant)
        out = _zeros(1, t)
        bounds = _bits(float32_at_least(low)), _bits(-float32_at_least(-high))
        tensor = address_of(t), layout.rows, *layout.sizes, *layout.strides[0]
        read(_ceil_div(layout.rows, segment), 1, out.data_ptr(), segment, *bounds, *tensor)
        return DeviceValues([out], unchanged)

    return KernelLaunch(variant, run)


def compare(x: Tensor, previous: Tensor, rtol: float, atol: float) -> KernelLaunch | None:
    if x.dtype not in FLOATS or x.dtype != previous.dtype or not x.numel():
        return None
    if not (layout := layout_of(x, previous)):
        return None
    variant = Variant("compare", x.dtype, layout.vec, layout.flat)

    def run(read: Kernel) -> DeviceValues:
        segment = _segment(layout.rows, variant)
        out = _zeros(4, x)
        now = address_of(x), layout.rows, *layout.sizes, *layout.strides[0]
        then = address_of(previous), *layout.strides[1]
        read(
            _ceil_div(layout.rows, segment), 1, out.data_ptr(), segment, _bits(rtol), _bits(atol), *now, *then
        )
        return DeviceValues([out], unchanged)

    return KernelLaunch(variant, run)


def channels(t: Tensor, dim: int) -> KernelLaunch | None:
    count = t.shape[dim]
    stride = t.stride(dim)
    if t.dtype not in FLOATS or not t.numel() or count > _MAX_CHANNELS:
        return None
    adjacent = stride == 1 and count > 1
    if not (layout := layout_of(t, without=dim % t.dim(), vectors=not adjacent)):
        return None
    variant = Variant("channels", t.dtype, layout.vec, adjacent)

    def run(read: Kernel, merge: Kernel) -> DeviceValues:
        blocks = _ceil_div(count, _ACROSS) if adjacent else count
        segment = _segment(layout.rows, variant, _ceil_div(_PROGRAMS // 2, blocks))
        parts = _ceil_div(layout.rows, segment)
        partials = _empty(parts * 7 * count, t)
        out = _empty(len(CHANNEL_STATS) * count, t)
        tensor = address_of(t), layout.rows, *layout.sizes, *layout.strides[0]
        read(blocks, parts, partials.data_ptr(), segment, count, stride // layout.vec, *tensor)
        merge(_ceil_div(count, _MERGE_COLUMNS), 1, out.data_ptr(), partials.data_ptr(), count, parts)
        return DeviceValues([out], unchanged)

    return KernelLaunch(variant, run)
