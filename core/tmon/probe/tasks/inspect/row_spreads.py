"""Measures how much the rows of a tensor differ, on a sample of its values. Call its functions inside `quiet`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...kernels import Batch, readable

_MAX_ROWS = 64
_MAX_VALUES = 1 << 16


def subsample(tensor: Tensor, first_dim: int = 0) -> Tensor:
    """Returns a view of evenly spaced values. It strides `first_dim` first, and later dims only if it must."""
    for dim in range(first_dim, tensor.ndim):
        stride = math.ceil(tensor.numel() / _MAX_VALUES)
        if stride > 1:
            tensor = tensor[(*[slice(None)] * dim, slice(None, None, stride))]
    return tensor


def rows_of(value: object) -> Tensor | None:
    """Returns a tensor with at least two rows, or None. The rows of a batch of one sequence are its positions."""
    tensor = readable(value)
    if tensor is None or not tensor.ndim or not tensor.numel():
        return None
    if len(tensor) == 1 and tensor.ndim == 3:
        tensor = tensor[0]
    return tensor if len(tensor) > 1 else None


class Spread:
    """The standard deviation between rows, as a share of the values' RMS. Read it once the batch is ready."""

    def __init__(self, batch: Batch, rows: Tensor) -> None:
        sample = subsample(rows[:: math.ceil(len(rows) / _MAX_ROWS)], first_dim=1).float()
        both = torch.stack([sample - sample.mean(0), sample]).reshape(2, -1)
        self._batch = batch
        self._slot = batch.elements(torch.linalg.vector_norm(both, dim=1), 0, 2)

    def value(self) -> float:
        """It is NaN if the sample holds a NaN or Inf."""
        deviation, size = self._batch.values(self._slot)
        return deviation / size if size else 0.0


def spread_of(batch: Batch, value: object) -> Spread | None:
    rows = rows_of(value)
    return Spread(batch, rows) if rows is not None and rows.is_floating_point() else None
