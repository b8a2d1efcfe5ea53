"""Sums of squares of many tensors in one pass, which give both their norm and whether they are finite."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from ..kernels import Batch


class Squares:
    """Reads the tensors now, in stream order. Make it inside `quiet`. On a GPU the answer comes later."""

    __slots__ = ("_slot", "_values", "batch", "keys")

    def __init__(self, tensors: Sequence[object], keys: Sequence[int] = ()) -> None:
        self.keys = keys  # What the caller knows each tensor by.
        self.batch = Batch()
        self._slot = self.batch.squares(tensors)
        self._values: Sequence[float] | None = None
        self.batch.seal()

    def values(self) -> Sequence[float]:
        """Each tensor's sum of squares, or -1 for what was absent or could not be read."""
        if self._values is None:
            self._values = self.batch.values(self._slot)
        return self._values

    def read(self) -> list[int]:
        """Returns the keys of the tensors that could be read."""
        return [key for key, square in zip(self.keys, self.values()) if square != -1]

    def bad(self) -> list[int]:
        """Returns the keys of the tensors that hold a NaN or Inf."""
        values = self.values()
        if math.isfinite(sum(values)):
            return []
        return [key for key, square in zip(self.keys, values) if not math.isfinite(square)]


def squares_cost_s(tensors: Sequence[Tensor]) -> float:
    """Estimates the seconds that `Squares` takes, for use until it has been measured."""
    on_host = sum(tensor.nbytes for tensor in tensors if tensor.is_cpu and not tensor.is_sparse)
    on_device = sum(tensor.nbytes for tensor in tensors if not tensor.is_cpu and not tensor.is_sparse)
    return 2e-5 + 2e-6 * len(tensors) + on_host / 1e10 + on_device / 1e12
