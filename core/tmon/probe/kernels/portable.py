"""The torch back end: any device, in chunks, and never waiting for a value.

Each chunk leaves a short row of partial results on the device, and the host merges the rows. Chunks are
small enough for their counts to be exact in float32, which is all that some devices have.
"""

from __future__ import annotations

import functools
import math
import sys
from array import array
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...summary import HISTOGRAM_BINS, LOWEST_EXPONENT, WIDTH, pack, pool, unpack
from .chunks import chunks, indices, memory_order, span
from .device_values import DeviceValues, column_sums, joined, unchanged

# 8 MB as float64. No function here holds more than six such temporaries.
CHUNK = 1 << 20
SUMMARY_TRAFFIC_BYTES = 250  # that a summary reads and writes, for each element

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
    return DeviceValues(
        [_summary_row(widened(chunk)) for chunk in chunks(t.detach(), CHUNK)], _merge_summaries
    )


def summaries(ts: Sequence[Tensor]) -> DeviceValues:
    return joined([summary(t) for t in ts])


def summary_ops(t: Tensor) -> int:
    """About how many ops `summary` runs."""
    return 36 * -(-t.numel() // CHUNK)


def _summary_row(x: Tensor) -> Tensor:
    size = x.numel()
    nan, neg_inf, pos_inf = (_count(mask, x.dtype) for mask in (x != x, x == -math.inf, x == math.inf))
    low = x.nan_to_num(math.inf, math.inf, math.inf).amin()
    high = x.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
    left_out = ~(x.abs() < math.inf)
    x.masked_fill_(left_out, 0)
    negative, positive = _count(x < 0, x.dtype), _count(x > 0, x.dtype)
    finite = size - _count(left_out, x.dtype)
    unit = unit_for(torch.maximum(-low, high))
    abs_sum = x.div_(unit).abs().sum()
    shift = x.sum() / finite
    rest = x.sub_(shift).masked_fill_(left_out, 0).sum()
    square = x.square_().sum()
    return torch.stack(
        [finite, negative, positive, nan, neg_inf, pos_inf, low, high, unit, abs_sum, shift, rest, square]
    )


def _merge_summaries(values: Sequence[float]) -> Sequence[float]:
    rows = array("d")
    for at in range(0, len(values), 13):
        n, negative, positive, nan, neg_inf, pos_inf = values[at : at + 6]
        low, high, unit, abs_sum, shift, rest, square = values[at + 6 : at + 13]
        zero, total = n - negative - positive, n + nan + neg_inf + pos_inf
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
    pieces, owners, count = list(ts), list(range(len(ts))), len(ts)
    if not fused and not all(0 < t.numel() <= CHUNK for t in ts):
        cut = [(at, chunk) for at, t in enumerate(ts) for chunk in chunks(t.detach(), CHUNK)]
        owners, pieces = [at for at, _ in cut], [chunk for _, chunk in cut]
    wide = wide_dtype(first.device)
    parts = []
    if pieces:
        with torch.no_grad():
            parts.append(torch.stack(torch._foreach_norm(pieces, 2, dtype=wide)))
            if wide in (first.dtype, torch.float32):  # The squares may overflow, and the peaks will tell.
                parts.append(torch.stack(torch._foreach_norm(pieces, math.inf, dtype=wide)))

    def finish(values: Sequence[float]) -> Sequence[float]:
        totals, infinite = [0.0] * count, set()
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


def finite(ts: Sequence[Tensor]) -> DeviceValues:
    """For tensors on one device. A tensor is finite if its extremes are, and those cannot overflow."""
    count = len(ts)
    groups: dict[torch.dtype, list[tuple[int, Tensor]]] = {}
    for position, t in enumerate(ts):
        if t.is_floating_point():
            for extreme in _extremes(t.detach()):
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


def _extremes(t: Tensor) -> Sequence[Tensor]:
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
    """Running means rather than sums, which would overflow."""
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
        low, high = float32_at_least(low), -float32_at_least(-high)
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
    x, previous = x.detach().permute(order), previous.detach().permute(order)
    rows = []
    for index in indices(x.shape, CHUNK):
        now, then = widened(x[index]), widened(previous[index])
        both = (now.abs() < math.inf) & (then.abs() < math.inf)
        equal = now == then
        gap, size = now.sub_(then).abs_(), then.abs_()
        outside = ~(equal | (both & (gap <= (size * rtol).add_(atol))))
        sums = [part.masked_fill_(~both, 0).sum() for part in (gap, size)]
        rows.append(torch.stack([*sums, _count(both, gap.dtype), _count(outside, gap.dtype)]))
    return DeviceValues(rows, column_sums(4))


def histogram(t: Tensor) -> DeviceValues:
    """By sorting: bincount waits for the device, and so does scatter_add in deterministic mode."""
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
