"""What icefall's diagnostics need along each dimension of a tensor. Results stay on its device.

Unlike the summaries, these let NaN and Inf spread into their results, as icefall's do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from ...events.summary import unpack
from . import batch, native, portable
from .chunks import indices, memory_order
from .portable import unit_for, wide_dtype, wide_rows, widened

# A covariance is symmetric, so only the bands of its lower triangle are computed and kept.
_BAND = 64
_MOST_SORTED = 1 << 21
_MAX_COPIED = 1 << 24
_EXACT_AS_FLOAT32 = native.DTYPES[: native.CODES[torch.float64]]

T = TypeVar("T")


def always() -> bool:
    return True


def bands(size: int) -> list[tuple[int, int]]:
    """The first and last rows of each band. It spans the columns up to its last row."""
    return [(first, min(first + _BAND, size)) for first in range(0, size, _BAND)]


def axes_of(t: Tensor, wanted: Callable[[], bool] = always) -> Axes:
    """Chooses how to measure a tensor along its dimensions. It must have at least one element and one dimension.

    The work is done in pieces of bounded size, and raises InterruptedError before one that is not `wanted`.
    """
    t = t.detach()
    library = batch.library
    if library and t.is_cpu and t.dtype in _EXACT_AS_FLOAT32 and t.numel() <= _MAX_COPIED:
        summary = unpack(library.summary(t))
        largest = summary.abs_max or 0.0
        if not summary.non_finite and (largest == 0 or 1e-14 < largest < 1e14):
            return _CpuAxes(t, wanted, library)
    return Axes(t, wanted)


class Axes:
    """Measures a tensor along its dimensions with torch ops, in chunks, on any device."""

    def __init__(self, t: Tensor, wanted: Callable[[], bool] = always) -> None:
        self._tensor = t
        self._wanted = wanted

    def _stop_unless_wanted(self) -> None:
        if not self._wanted():
            raise InterruptedError("the viewer left")

    def _while_wanted(self, pieces: Iterable[T]) -> Iterator[T]:
        for piece in pieces:
            self._stop_unless_wanted()
            yield piece

    def stats(self, dim: int) -> Tensor:
        """CHANNEL_STATS, as (6, size)."""
        t = self._tensor.movedim(dim, 0)
        count = t.numel() // t.shape[0]
        stats = torch.zeros(6, t.shape[0], dtype=wide_dtype(t.device), device=t.device)
        stats[4].fill_(math.inf)
        stats[5].fill_(-math.inf)
        for index in self._while_wanted(indices(t.shape, portable.CHUNK)):
            x = widened(t[index])
            x = x.view(x.shape[0], -1)
            part = stats[:, index[0]]
            low = x.amin(1)
            high = x.amax(1)
            unit = unit_for(torch.maximum(-low, high))
            part[0].add_((x > 0).sum(1, dtype=x.dtype) / count)
            x.div_(unit.unsqueeze(1))
            part[1:3].add_(torch.stack([x.abs().sum(1), x.sum(1)]).div_(count).mul_(unit))
            part[3].hypot_(x.square_().sum(1).div_(count).sqrt_().mul_(unit))
            part[4:].copy_(torch.stack([torch.minimum(part[4], low), torch.maximum(part[5], high)]))
        return stats

    def rms_deciles(self, dim: int) -> Tensor:
        """The rms over `dim`, sorted, at 11 ranks. Beyond _MOST_SORTED values, the inner nine are sampled."""
        count = self._tensor.numel() // self._tensor.shape[dim]
        # An odd step does not keep landing on the same few channels.
        step = -(-count // _MOST_SORTED) | 1
        pieces = []
        ends = []
        for x in self._while_wanted(wide_rows(self._tensor.movedim(dim, -1))):
            unit = unit_for(x.abs().amax(1))
            rms = x.div_(unit.unsqueeze(1)).square_().mean(1).sqrt_().mul_(unit)
            pieces.append(rms[::step].clone())
            if step > 1:
                ends += [rms.nan_to_num(math.inf, math.inf).amin(), rms.amax()]
        if ends:
            pieces.append(torch.stack(ends))
        ordered = torch.cat(pieces).sort().values
        ranks = torch.arange(11, device=ordered.device).mul_(len(ordered)).floor_divide_(10)
        return ordered.index_select(0, ranks.clamp_(max=len(ordered) - 1))

    def add_products(self, dim: int, sums: list[Tensor]) -> None:
        """Adds the outer products of the vectors along `dim` to `sums`, one for each of `bands`."""
        for x in self._while_wanted(wide_rows(self._tensor.movedim(dim, -1))):
            unit = unit_for(x.abs().amax())
            x = x.div_(unit).to(torch.float64 if self._tensor.dtype is torch.float64 else torch.float32)
            # One large product is quicker than several on a GPU.
            products = (x.T @ x).to(unit.dtype).mul_(unit).mul_(unit)
            for total, (first, last) in zip(sums, bands(x.shape[1])):
                total.add_(products[first:last, :last])


class _CpuAxes(Axes):
    """The same with the C kernels, for finite values whose squares are well within float32's range."""

    def __init__(self, t: Tensor, wanted: Callable[[], bool], library: native.Library) -> None:
        super().__init__(t, wanted)
        self._library = library
        self._order = memory_order(t)
        self._dense = t.permute(self._order).float().contiguous()

    def _cube(self, dim: int) -> Tensor:
        at = self._order.index(dim)
        return self._dense.view(math.prod(self._dense.shape[:at]), self._dense.shape[at], -1)

    def stats(self, dim: int) -> Tensor:
        self._stop_unless_wanted()
        stats = self._library.channels(self._dense, self._order.index(dim))
        return torch.frombuffer(stats, dtype=torch.float64).view(6, -1)

    def rms_deciles(self, dim: int) -> Tensor:
        self._stop_unless_wanted()
        return torch.frombuffer(self._library.rms_deciles(self._cube(dim)), dtype=torch.float64)

    def add_products(self, dim: int, sums: list[Tensor]) -> None:
        cube = self._cube(dim)
        outer, size, inner = cube.shape
        if inner == 1:
            cube = cube.permute(2, 1, 0)
        elif inner < size and outer > 1:
            cube = cube.transpose(1, 2).reshape(1, -1, size).transpose(1, 2)
        for total, (first, last) in self._while_wanted(zip(sums, bands(size))):
            products = torch.bmm(cube[:, first:last], cube[:, :last].transpose(1, 2))
            total.add_(products.sum(0) if len(products) > 1 else products[0])
