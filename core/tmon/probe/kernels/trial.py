"""Checks a compiled variant against the torch back end on a small tensor, before it is trusted."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import fused, portable
from .device_values import DeviceValues, joined
from .driver import Kernel
from .fused import KernelLaunch, Variant
from .layout import layout_of
from .runs import sort_tensors


def trial(variant: Variant, kernels: Sequence[Kernel], device: torch.device) -> DeviceValues:
    """Runs a compiled kernel beside the torch back end. The result is [1.0] if the two agree."""
    for launch, arguments in _cases(variant, device):
        if launch and launch.variant == variant:
            both = joined([launch.run(*kernels), getattr(portable, variant.op)(*arguments)])
            return DeviceValues(both.parts, lambda values: [float(_halves_agree(both.finish(values)))])  # noqa: B023
    raise LookupError(f"no sample has the layout of {variant}")


def _halves_agree(values: Sequence[float]) -> bool:
    half = len(values) // 2
    return all(
        math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-6) or (math.isnan(a) and math.isnan(b))
        for a, b in zip(values[:half], values[half:], strict=True)
    )


def _sample(dtype: torch.dtype, device: torch.device, phase: float) -> Tensor:
    """Makes a tensor that is large enough for several programs, of which the first meets NaN and Inf."""
    x = torch.arange(3 * 48 * 160, dtype=torch.float32, device=device).add_(phase).sin_().mul_(3).add_(1)
    if dtype.is_floating_point:
        for at, value in enumerate((math.nan, math.inf, -math.inf, 0.0)):
            x[2 * at + 2 : 2 * at + 4].fill_(value)
    else:
        x.clamp_(min=0)
    return x.to(dtype).view(3, 48, 160)


def _layouts(x: Tensor) -> list[Tensor]:
    """Returns views of it that are flat and strided, each aligned and not."""
    return [x, x.view(-1)[1:], x[:, :45, :144], x[:, :45, ::2]]


def _cases(variant: Variant, device: torch.device) -> Iterator[tuple[KernelLaunch | None, tuple[Any, ...]]]:
    """Yields launches of the variant's op in each layout, with the arguments for the same op of portable.py."""
    now, then = (_layouts(_sample(variant.dtype, device, phase)) for phase in (0.0, 0.25))
    for x, previous in zip(now, then):
        if variant.op in fused.LIST_OPS:
            if (layout := layout_of(x)) and layout.flat:
                ts = [x.view(-1)[48:], x]
                (runs,), _ = sort_tensors(ts)
                yield getattr(fused, variant.op)(runs, layout.vec), (ts,)
            continue
        choices: dict[str, list[tuple[Any, ...]]] = {
            "summary": [(x,)],
            "in_range": [(x, -0.3, 1.1)],
            "compare": [(x, previous, 0.1, 0.2)],
            "channels": [(x, dim) for dim in range(1, x.dim())],
        }
        for arguments in choices[variant.op]:
            yield getattr(fused, variant.op)(*arguments), arguments
