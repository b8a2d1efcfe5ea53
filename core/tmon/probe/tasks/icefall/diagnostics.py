"""Accumulates the statistics of icefall's `--print-diagnostics`, on each tensor's own device."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...kernels import Skipped, capturing
from ...kernels.axes import Axes, always, axes_of, bands
from ...kernels.errors import skipping_on_out_of_memory
from ...kernels.portable import wide_dtype
from .lines import dim_lines

MAX_EIG_DIM = 512
MAX_DIM = 1 << 20
MAX_BYTES = 1 << 30


@dataclass
class _Vectors:
    """CHANNEL_STATS along a dimension of one size, over `count` values each."""

    stats: Tensor
    count: int

    def add(self, stats: Tensor, count: int) -> None:
        # Means rather than sums, which could overflow.
        share = count / (self.count + count)
        means = torch.add(self.stats[:3] * (1 - share), stats[:3], alpha=share)
        rms = torch.hypot(self.stats[3:4] * math.sqrt(1 - share), stats[3:4] * math.sqrt(share))
        low = torch.minimum(self.stats[4:5], stats[4:5])
        high = torch.maximum(self.stats[5:], stats[5:])
        self.stats = torch.cat([means, rms, low, high])
        self.count += count


@dataclass
class _Dim:
    """What has been summed along one dimension."""

    vectors: dict[int, _Vectors] = field(default_factory=dict)  # by size
    deciles: Tensor | None = None  # summed over `batches`; None while only 1-d tensors have come
    batches: int = 0
    products: list[Tensor] | None = None  # the bands of a sum of `frames` outer products
    frames: int = 0


@dataclass
class _TensorSums:
    """What has been summed for one named tensor."""

    type_name: str | None = None
    # Each device and stream has sums of its own, so that none has to wait for another.
    places: dict[tuple[torch.device, Any], list[_Dim]] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)


class Diagnostics:
    """The sums for one diagnostics file.

    `wanted` is asked between bounded pieces of work, so that a huge tensor does not hold the job once the
    viewer has gone. Its first False ends the work for good.
    """

    def __init__(self, wanted: Callable[[], bool] = always) -> None:
        self._wanted = wanted
        self._given_up = False
        self._sites: dict[str, _TensorSums] = {}
        self._allowances: dict[torch.device, int] = {}
        self._held: dict[torch.device, int] = {}
        self._lock = threading.Lock()

    def add(self, name: str, type_name: str | None, tensor: Tensor) -> None:
        """Adds a tensor that `kernels.readable` has returned. It never waits for the device."""
        if not tensor.numel() or not self._goes_on():
            return
        # Sums begun during the job's inference mode could not be updated outside it.
        with self._lock, torch.inference_mode():
            site = self._sites.setdefault(name, _TensorSums())
            site.type_name = type_name or site.type_name
            try:
                with skipping_on_out_of_memory():
                    self._accumulate(site, tensor if tensor.dim() else tensor.detach().view(1))
            except Skipped as reason:
                site.warnings.add(f"some batches are left out ({reason})")
            except InterruptedError:
                if not self._given_up:  # The job's own, from a signal handler.
                    raise
                self._sites.clear()

    def _goes_on(self) -> bool:
        self._given_up = self._given_up or not self._wanted()
        return not self._given_up

    def _accumulate(self, site: _TensorSums, tensor: Tensor) -> None:
        stream = None
        if tensor.is_cuda:
            with torch.cuda.device(tensor.device):
                if capturing():
                    raise Skipped("a CUDA graph was being captured")
                stream = torch.cuda.current_stream()
        dims = site.places.setdefault((tensor.device, stream), [])
        dims += [_Dim() for _ in range(tensor.dim() - len(dims))]
        axes = axes_of(tensor, self._goes_on)
        for index, (dim, size) in enumerate(zip(dims, tensor.shape)):
            count = tensor.numel() // size
            if size in dim.vectors:
                dim.vectors[size].add(axes.stats(index), count)
            elif size <= MAX_DIM and self._reserve(tensor.device, 6 * size, share=1):
                dim.vectors[size] = _Vectors(axes.stats(index), count)
            else:
                site.warnings.add(f"size {size} of dim {index} is left out, to save memory")
                continue
            if tensor.dim() > 1:
                deciles = axes.rms_deciles(index)
                dim.deciles = deciles if dim.deciles is None else dim.deciles + deciles
                dim.batches += 1
                self._add_products(site, dim, axes, index, tensor)

    def _add_products(self, site: _TensorSums, dim: _Dim, axes: Axes, index: int, tensor: Tensor) -> None:
        size = tensor.shape[index]
        # Taken out while in use, so that running out of memory cannot leave half a sum.
        products = dim.products
        dim.products = None
        if len(dim.vectors) > 1 or size > MAX_EIG_DIM:
            self._held[tensor.device] -= 8 * sum(band.numel() for band in products or ())
            return
        if dim.batches == 1:
            shapes = [(last - first, last) for first, last in bands(size)]
            # They are the largest by far, so they leave room for the vectors of tensors yet to come.
            if self._reserve(tensor.device, sum(map(math.prod, shapes)), share=0.75):
                products = [
                    torch.zeros(shape, dtype=wide_dtype(tensor.device), device=tensor.device)
                    for shape in shapes
                ]
            else:
                site.warnings.add(f"eigs of dim {index} are left out, to save memory")
        if products:
            axes.add_products(index, products)
            dim.products = products
            dim.frames += tensor.numel() // size

    def _reserve(self, device: torch.device, values: int, share: float) -> bool:
        if device not in self._allowances:
            self._allowances[device] = _allowance(device)
            self._held[device] = 0
        if self._held[device] + 8 * values > share * self._allowances[device]:
            return False
        self._held[device] += 8 * values
        return True

    def lines(self) -> Iterator[str]:
        """Yields the file's lines, without line ends. It waits for the devices, so call it once accumulation has ended.

        Raises InterruptedError once it is not wanted.
        """
        for name, site in sorted(self._sites.items()):
            if not self._goes_on():
                break
            for warning in sorted(site.warnings):
                yield f"Warning: for {name}, {warning}."
            prefix = f"module={name}," + (f" type={site.type_name}," if site.type_name else "")
            for _, stream in site.places:
                if stream is not None:
                    stream.synchronize()
            places = site.places.values()
            for index in range(max(map(len, places), default=0)):
                dims = [dims[index] for dims in places if index < len(dims)]
                yield from (f"{prefix} dim={index}, {line}" for line in _pooled_lines(dims))
        if self._given_up:
            raise InterruptedError("the viewer left")


def _allowance(device: torch.device) -> int:
    """Returns the bytes that our sums may take."""
    if device.type == "cuda":
        return min(MAX_BYTES, torch.cuda.mem_get_info(device)[0] // 4)
    return min(MAX_BYTES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 16)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.cpu().double()


def _pooled_lines(dims: list[_Dim]) -> Iterator[str]:
    """Yields the lines for one dimension, as accumulated in one or more places."""
    pooled: dict[int, _Vectors] = {}
    for dim in dims:
        for size, vectors in dim.vectors.items():
            if size in pooled:
                pooled[size].add(_on_host(vectors.stats), vectors.count)
            else:
                pooled[size] = _Vectors(_on_host(vectors.stats), vectors.count)
    if not pooled:
        return
    deciles = None
    covariance = None
    if batches := sum(dim.batches for dim in dims):
        deciles = (
            torch.stack([_on_host(dim.deciles) for dim in dims if dim.deciles is not None]).sum(0) / batches
        )
    if len(pooled) == 1 and (frames := sum(dim.frames for dim in dims if dim.products)):
        (size,) = pooled
        covariance = torch.zeros(size, size, dtype=torch.float64, device="cpu")
        for dim in dims:
            for band, (first, last) in zip(dim.products or (), bands(size)):
                covariance[first:last, :last] += _on_host(band) / frames
    yield from dim_lines([vectors.stats for vectors in pooled.values()], deciles, covariance)
