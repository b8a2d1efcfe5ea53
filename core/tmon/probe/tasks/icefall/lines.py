"""The text of icefall's diagnostics for one dimension of one tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_WITH_NORM = ("value", "rms", "stddev", "eigs")


def dim_lines(stats: Sequence[Tensor], deciles: Tensor | None, covariance: Tensor | None) -> Iterator[str]:
    """Yields the statistics of one dimension as icefall prints them, each line from `size=` on.

    `stats` holds CHANNEL_STATS for each size that the dimension had, `deciles` is None for a
    one-dimensional tensor, and only the lower triangle of `covariance` is read. All are float64, on the CPU.
    """
    sizes = [part.shape[1] for part in stats]
    positive, absolute, mean, rms, low, high = torch.cat(list(stats), 1)
    if deciles is None:
        vectors = {"value": mean, "abs": absolute, "max": high, "min": low}
    else:
        rms = torch.where(high.isnan(), high, rms)  # hypot lets an Inf hide a NaN
        vectors = {"abs": absolute, "max": high, "min": low, "positive": positive, "value": mean, "rms": rms}
        vectors["rms-sort"] = deciles
        if covariance is not None:
            vectors["eigs"] = _eigs(covariance)
        # Neither overflows nor rounds below zero, as rms^2 - mean^2 would.
        stddev = rms * (1 - (mean / rms) ** 2).clamp(min=0).sqrt()
        vectors["stddev"] = stddev.masked_fill(((low == high) & high.isfinite()) | (rms == 0), 0)
    for name, vector in vectors.items():
        yield _line(name, vector, [len(vector)] if name == "rms-sort" else sizes)


def _eigs(covariance: Tensor) -> Tensor:
    if not covariance.isfinite().all():
        return torch.full_like(covariance[0], math.nan)
    eigenvalues: Tensor = torch.linalg.eigvalsh(covariance)
    return eigenvalues.abs().sqrt()


def _line(name: str, vector: Tensor, sizes: Sequence[int]) -> str:
    count = len(vector)
    summarized = len(sizes) > 1 or (count > 10 and count != 31)
    values = (vector.sort().values if summarized else vector).tolist()
    shown = [values[i * (count - 1) // 10] for i in range(11)] if summarized else values
    size = sizes[0] if len(sizes) == 1 else f"{min(sizes)}..{max(sizes)}"
    label = f"{name} percentiles:" if summarized else name
    numbers = " ".join(f"{value:.2g}" for value in shown)
    text = f"size={size}, {label} [{numbers}]"
    norm = math.nan if any(map(math.isnan, values)) else math.hypot(*values)
    if name in _WITH_NORM:
        text += f", norm={norm:.2g}"
    return f"{text}, mean={float((vector / count).sum()):.3g}, rms={norm / math.sqrt(count):.3g}"
