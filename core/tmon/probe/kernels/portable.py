"""The torch back end: any device, in chunks, and never waiting for a value.

Each chunk leaves a short row of partial results on the device, and the host merges the rows. Chunks are
small enough for their counts to be exact in float32, which is all that some devices have.

The results of each op are described at the method of the same name in batch.py.
"""

from __future__ import annotations

import functools
import math
import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from ...events.summary import HISTOGRAM_BINS, LOWEST_EXPONENT, WIDTH, pack, pool, unpack
from . import checksum
from .chunks import chunks, indices, memory_order, span
from .device_values import DeviceValues, column_sums, joined, unchanged

# 8 MB as float64. No function here holds more than six such temporaries.
CHUNK = 1 << 20

SUMMARY_TRAFFIC_BYTES = 160  # that a summary reads and writes, for each element
_SUMMARY_OPS = 28  # for each chunk
_ROW = 13  # values in a chunk's partial summary
_NARROW_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

# The integer of the same width, the bits of the mantissa, and the exponent's bias.
_FORMATS = {torch.float64: (torch.int64, 52, 1023), torch.float32: (torch.int32, 23, 127)}


@functools.cache
def wide_dtype(device: torch.device) -> torch.dtype:
    """The widest float that the device computes with."""
    if device.type == "xpu":
        has_float64 = getattr(torch.xpu.get_device_properties(device), "has_fp64", False)
    else:
        has_float64 = device.type in ("cpu", "cuda", "meta")
    return torch.float64 if has_float64 else torch.float32


def widened(t: Tensor) -> Tensor:
    """A contiguous copy that we may overwrite."""
    return t.detach().to(wide_dtype(t.device), memory_format=torch.contiguous_format, copy=True)


def wide_rows(t: Tensor) -> Iterator[Tensor]:
    """Wide copies of a few vectors along the last dimension at a time, as (vectors, size)."""
    for index in indices(t.shape[:-1], max(1, CHUNK // t.shape[-1])):
        yield widened(t[index]).view(-1, t.shape[-1])


def unit_for(largest: Tensor) -> Tensor:
    """A power of two near `largest`: dividing by it is exact, and keeps squares in range."""
    integer, mantissa_bits, bias = _FORMATS[largest.dtype]
    exponent = largest.view(integer) & ((2 * bias + 1) << mantissa_bits)
    # Short of the very top, where a device that multiplies by the reciprocal would flush it to zero.
    return exponent.view(largest.dtype).clamp(2.0 ** (1 - bias), 2.0 ** (bias - 1))


def _count(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return mask.sum(dtype=dtype)


def summary(t: Tensor) -> DeviceValues:
    pieces = chunks(t.detach(), _summary_chunk(t))
    return DeviceValues([_summary_rows(piece.unsqueeze(0)) for piece in pieces], _merge_summaries)


def summaries(ts: Sequence[Tensor]) -> DeviceValues:
    """Summarises each tensor. Small ones of one shape, of which a model has many, are stacked to share their ops."""
    alike: dict[object, list[int]] = {}
    for position, t in enumerate(ts):
        alike.setdefault((t.shape, t.dtype, t.device), []).append(position)
    order = []
    results = []
    for positions in alike.values():
        order += positions
        first = ts[positions[0]]
        together = CHUNK // first.numel() if first.numel() and first.element_size() > 1 else 0
        if together < 2 or len(positions) < 2:
            results += [summary(ts[position]) for position in positions]
            continue
        for at in range(0, len(positions), together):
            stacked = torch.stack([ts[position].detach() for position in positions[at : at + together]])
            results.append(DeviceValues([_summary_rows(stacked)], _each_summary))
    parts, finish = joined(results)

    def in_order(values: Sequence[float]) -> Sequence[float]:
        rows = finish(values)
        places = sorted(range(len(order)), key=order.__getitem__)
        return [value for place in places for value in rows[place * WIDTH : (place + 1) * WIDTH]]

    return DeviceValues(parts, in_order)


def summary_ops(t: Tensor) -> int:
    """About how many ops `summary` runs."""
    return _SUMMARY_OPS * -(-t.numel() // _summary_chunk(t))


def _summary_chunk(t: Tensor) -> int:
    """How many elements to summarise at a time.

    A narrow float's temporaries are small, so more of it fits. A CPU gains more from its cache.
    """
    if t.is_cpu or t.dtype not in _NARROW_FLOATS:
        return CHUNK
    return CHUNK * (4 if t.element_size() == 2 else 3)


def _summary_rows(x: Tensor) -> Tensor:
    """_ROW values for each index of the first dimension. Only the sums need a wide copy."""
    dtype = wide_dtype(x.device)
    rows = len(x)
    size = x[0].numel()
    x = (x if x.dtype in _NARROW_FLOATS else widened(x)).reshape(rows, size)
    counted = torch.float32 if x.dtype in _NARROW_FLOATS else dtype

    def nonzero(values: Tensor) -> Tensor:
        return cast(Tensor, torch.linalg.vector_norm(values, 0, 1, dtype=counted))

    spare = x.nan_to_num(math.inf, math.inf, math.inf)
    low = spare.amin(1)
    high = torch.nan_to_num(x, -math.inf, -math.inf, -math.inf, out=spare).amax(1)
    # Each of these also counts the finite values that are not zero, which the host takes off.
    with_all = nonzero(x)
    with_neg_inf = nonzero(torch.nan_to_num(x, 0, 0, 1, out=spare))
    with_pos_inf = nonzero(torch.nan_to_num(x, 0, 1, 0, out=spare))
    with_none = nonzero(torch.nan_to_num(x, 0, 0, 0, out=spare))
    left_out = spare != x
    del x
    wide = spare.to(dtype, copy=True)
    positive = nonzero(spare.clamp_(min=0))
    finite = (with_none - with_all).add_(size)
    if spare.dtype is dtype or dtype is torch.float32:  # Then squares could overflow.
        unit = unit_for(torch.maximum(-low, high).to(dtype))
        wide.div_(unit.unsqueeze(1))
        abs_sum = wide.abs().sum(1)
    else:
        abs_sum = torch.linalg.vector_norm(wide, 1, 1)
        unit = torch.ones_like(abs_sum)
    shift = wide.sum(1).div_(finite)
    rest = wide.sub_(shift.unsqueeze(1)).masked_fill_(left_out, 0).sum(1)
    square = wide.square_().sum(1)
    counts = finite, positive, with_all, with_neg_inf, with_pos_inf, with_none
    return torch.stack([*counts, low, high, unit, abs_sum, shift, rest, square], 1).view(-1)


def _each_summary(values: Sequence[float]) -> Sequence[float]:
    """Turns the partial summaries of stacked tensors into a packed summary for each."""
    return [value for at in range(0, len(values), _ROW) for value in _merge_summaries(values[at : at + _ROW])]


def _merge_summaries(values: Sequence[float]) -> Sequence[float]:
    """Turns the partial summaries of one tensor's chunks into its packed summary."""
    rows = array("d")
    for at in range(0, len(values), _ROW):
        n, positive, with_all, with_neg_inf, with_pos_inf, with_none = values[at : at + 6]
        negative = with_none - positive
        neg_inf = with_neg_inf - with_none
        pos_inf = with_pos_inf - with_none
        nan = with_all - with_none - neg_inf - pos_inf
        low, high, unit, abs_sum, shift, rest, square = values[at + 6 : at + _ROW]
        zero = n - negative - positive
        total = n + nan + neg_inf + pos_inf
        rows.extend([total, negative, zero, positive, nan, neg_inf, pos_inf])
        if not n:
            rows.extend([math.nan] * 5)
        elif low == high:
            rows.extend([low, high, low, 0.0, abs(low)])
        else:
            std = math.sqrt(max(square - rest * rest / n, 0.0) / (n - 1)) * unit
            rows.extend([low, high, (shift + rest / n) * unit, std, abs_sum / n * unit])
    if len(rows) == WIDTH:
        return rows
    whole = pool(rows.tobytes())
    if whole.finite and whole.min == whole.max:
        whole = whole._replace(mean=whole.min, std=0.0)
    return array("d", pack(whole))


def squares(ts: Sequence[Tensor]) -> DeviceValues:
    """For tensors of one dtype on one device: each one's sum of squares, NaN or Inf only if it holds one."""
    first = ts[0]
    if not first.is_floating_point() or first.element_size() == 1:
        summed = summaries(ts)
        return DeviceValues(summed.parts, lambda values: _squares_of_summaries(summed.finish(values)))
    # CUDA's kernel widens as it reads. Other devices make a wide copy first, as does CUDA of a strided tensor.
    fused = first.is_cuda and all(map(Tensor.is_contiguous, ts))
    pieces = list(ts)
    owners = list(range(len(ts)))
    count = len(ts)
    if not fused and not all(0 < t.numel() <= CHUNK for t in ts):
        cut = [(at, chunk) for at, t in enumerate(ts) for chunk in chunks(t.detach(), CHUNK)]
        owners = [at for at, _ in cut]
        pieces = [chunk for _, chunk in cut]
    wide = wide_dtype(first.device)
    parts = []
    if pieces:
        with torch.no_grad():
            parts.append(torch.stack(torch._foreach_norm(pieces, 2, dtype=wide)))
            if wide in (first.dtype, torch.float32):  # The squares may overflow, and the peaks will tell.
                parts.append(torch.stack(torch._foreach_norm(pieces, math.inf, dtype=wide)))

    def finish(values: Sequence[float]) -> Sequence[float]:
        totals = [0.0] * count
        infinite = set()
        for owner, norm, peak in zip(owners, values, values[-len(owners) :]):
            totals[owner] += max(peak * peak, torch.finfo(wide).max) if norm == math.inf else norm * norm
            if peak == math.inf:
                infinite.add(owner)
        return [total if at in infinite else _saturated(total) for at, total in enumerate(totals)]

    return DeviceValues(parts, finish)


def _saturated(total: float) -> float:
    return sys.float_info.max if total == math.inf else total


def _squares_of_summaries(values: Sequence[float]) -> Sequence[float]:
    totals = []
    for at in range(0, len(values), WIDTH):
        s = unpack(values[at : at + WIDTH])
        if s.finite < s.total:
            totals.append(math.nan if s.nan else math.inf)
        else:
            totals.append(s.finite * (s.mean or 0.0) ** 2 + max(s.finite - 1, 0) * (s.std or 0.0) ** 2)
    return totals


def checksums(ts: Sequence[Tensor]) -> DeviceValues:
    return checksum.checksums(ts, wide_dtype(ts[0].device))


def finite(ts: Sequence[Tensor]) -> DeviceValues:
    """Flags the tensors, all on one device, that are not finite. It reads their extremes, which cannot overflow."""
    count = len(ts)
    groups: dict[torch.dtype, list[tuple[int, Tensor]]] = {}
    for position, t in enumerate(ts):
        if t.is_floating_point():
            for extreme in extremes(t.detach()):
                groups.setdefault(extreme.dtype, []).append((position, extreme))
    owners = [position for group in groups.values() for position, _ in group]

    def finish(values: Sequence[float]) -> Sequence[float]:
        flags = [0.0] * count
        for position, value in zip(owners, values):
            if not math.isfinite(value):
                flags[position] = 1.0
        return flags

    stacks = (torch.stack([extreme for _, extreme in group]) for group in groups.values())
    return DeviceValues([widened(stack) for stack in stacks], finish)


def extremes(t: Tensor) -> Sequence[Tensor]:
    """Scalars among which are the tensor's minimum and maximum, or a NaN if it holds one."""
    if t.element_size() > 1 and t.is_contiguous() and t.numel():
        return torch.aminmax(t)
    if t.element_size() == 1:  # fp8 has no reductions
        return [extreme for chunk in chunks(t, CHUNK) for extreme in torch.aminmax(chunk.float())]
    if not t.is_contiguous():
        t = t.permute(memory_order(t))
    # aminmax copies a tensor that is not contiguous.
    limit = t.numel() if t.is_contiguous() else CHUNK
    return [extreme for chunk in chunks(t, limit) for extreme in torch.aminmax(chunk)]


def channels(t: Tensor, dim: int) -> DeviceValues:
    t = t.detach()
    order = memory_order(t)
    dim = order.index(dim % t.dim())
    t = t.permute(order)
    # The count, then CHANNEL_STATS.
    stats = torch.zeros(7, t.shape[dim], dtype=wide_dtype(t.device), device=t.device)
    stats[5].fill_(math.inf)
    stats[6].fill_(-math.inf)
    for index in indices(t.shape, CHUNK):
        x = widened(t[index].movedim(dim, 0))
        _add_channels(stats[:, index[dim]], x.view(x.shape[0], -1))
    return DeviceValues([stats[1:].masked_fill(stats[0] == 0, math.nan).view(-1)], unchanged)


def _add_channels(stats: Tensor, x: Tensor) -> None:
    """Adds a chunk, as (channels, values), to `stats`. Those are running means, since sums could overflow."""
    low = x.nan_to_num(math.inf, math.inf, math.inf).amin(1)
    high = x.nan_to_num(-math.inf, -math.inf, -math.inf).amax(1)
    count = (x.abs() < math.inf).sum(1, dtype=x.dtype)
    x.nan_to_num_(0, 0, 0)
    total = (stats[0] + count).clamp_(min=1)
    kept = stats[0] / total
    positive = (x > 0).sum(1, dtype=x.dtype) / total
    unit = unit_for(torch.maximum(-low, high))
    x.div_(unit.unsqueeze(1))
    stats[1:4].mul_(kept).add_(
        torch.stack([positive, x.abs().sum(1) / total * unit, x.sum(1) / total * unit])
    )
    stats[4].mul_(kept.sqrt_()).hypot_((x.square_().sum(1) / total).sqrt_() * unit)
    stats[5].clamp_(max=low)
    stats[6].clamp_(min=high)
    stats[0].add_(count)


def in_range(t: Tensor, low: float, high: float) -> DeviceValues:
    dtype = wide_dtype(t.device)
    if dtype is torch.float32:
        low = float32_at_least(low)
        high = -float32_at_least(-high)
    wide = (widened(chunk) for chunk in chunks(t.detach(), CHUNK))
    return DeviceValues([_count((x >= low) & (x <= high), dtype).view(1) for x in wide], column_sums(1))


def float32_at_least(bound: float) -> float:
    """The lowest float32 that is not below `bound`, so that comparing with it gives the same answers."""
    if not math.isfinite(bound):
        return bound
    largest = torch.finfo(torch.float32).max
    if abs(bound) > largest:
        return math.inf if bound > 0 else -largest
    spacing = 2.0 ** max(math.frexp(bound)[1] - 24, -149)
    return math.ceil(bound / spacing) * spacing


def compare(x: Tensor, previous: Tensor, rtol: float, atol: float) -> DeviceValues:
    order = memory_order(x)
    x = x.detach().permute(order)
    previous = previous.detach().permute(order)
    rows = []
    for index in indices(x.shape, CHUNK):
        now = widened(x[index])
        then = widened(previous[index])
        both = (now.abs() < math.inf) & (then.abs() < math.inf)
        equal = now == then
        gap = now.sub_(then).abs_()
        size = then.abs_()
        outside = ~(equal | (both & (gap <= (size * rtol).add_(atol))))
        sums = [part.masked_fill_(~both, 0).sum() for part in (gap, size)]
        rows.append(torch.stack([*sums, _count(both, gap.dtype), _count(outside, gap.dtype)]))
    return DeviceValues(rows, column_sums(4))


def histogram(t: Tensor) -> DeviceValues:
    """Counts the bins by sorting: bincount waits for the device, and so does scatter_add in deterministic mode."""
    dtype = wide_dtype(t.device)
    integer, mantissa_bits, bias = _FORMATS[dtype]
    edges = torch.arange(HISTOGRAM_BINS + 1, dtype=torch.int32, device=t.device)
    counts = torch.zeros(HISTOGRAM_BINS, dtype=torch.int64, device=t.device)
    for chunk in chunks(t.detach(), CHUNK):
        x = widened(chunk).view(-1).nan_to_num_(0, 0, 0).abs_()
        # Subnormals have their exponent in the mantissa, so small values are lifted first.
        small = x < 1
        exponents = (
            torch.where(small, x * 2.0**64, x).view(integer) >> mantissa_bits
        ).int() - small.int() * 64
        bins = exponents.sub_(bias + LOWEST_EXPONENT).clamp_(0, HISTOGRAM_BINS - 1).masked_fill_(x == 0, -1)
        del x
        counts += torch.searchsorted(bins.sort().values, edges).diff()
    # In two halves, each exact in float32.
    return DeviceValues(
        [(counts >> 24).to(dtype), (counts & (2**24 - 1)).to(dtype)],
        lambda halves: [high * 2**24 + low for high, low in zip(halves, halves[HISTOGRAM_BINS:])],
    )


def elements(t: Tensor, start: int, count: int) -> DeviceValues:
    if start <= 0 < count + start and t.numel() == 1:
        return DeviceValues([widened(t).view(1)], unchanged)
    pieces = span(t.detach(), max(start, 0), min(start + count, t.numel()))
    return DeviceValues([widened(piece).view(-1) for piece in pieces], unchanged)
