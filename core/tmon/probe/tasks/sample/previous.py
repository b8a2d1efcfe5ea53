"""Copies of watched tensors from the step before, for `update_ratio` and `unchanged`."""

from __future__ import annotations

import torch
from torch import Tensor

from ....common.wording import size
from ....events.measurements import NO_EARLIER_STEP

MOST_BYTES = 256_000_000


class Previous:
    """Copies of tensors from an earlier step, up to a limit in bytes, to compare later values with."""

    def __init__(self) -> None:
        self._earlier: dict[str, Tensor | str] = {}
        self._kept: dict[str, Tensor | str] = {}
        self._bytes = 0

    def keep(self, name: str, tensor: Tensor, replace: bool) -> None:
        """Copies a tensor for the next step. Without `replace`, the step's first copy under a name stays."""
        known = self._kept.get(name)
        if known is not None and not replace:
            return
        self._bytes -= known.nbytes if isinstance(known, Tensor) else 0
        if self._bytes + tensor.nbytes > MOST_BYTES:
            self._kept[name] = f"out of memory: copies of watched tensors may take {size(MOST_BYTES)} a step"
            return
        try:
            self._kept[name] = tensor.clone()
            self._bytes += tensor.nbytes
        except torch.cuda.OutOfMemoryError:
            self._kept[name] = "out of memory"

    def of(self, name: str, tensor: Tensor) -> Tensor | str:
        """Returns the earlier copy, or why there is none to compare with."""
        copy = self._earlier.get(name, NO_EARLIER_STEP)
        if isinstance(copy, Tensor) and copy.shape != tensor.shape:
            return "its shape changed"
        if isinstance(copy, Tensor) and (copy.dtype, copy.device) != (tensor.dtype, tensor.device):
            return "its dtype or device changed"
        return copy

    def clear(self) -> None:
        self._kept = {}
        self.advance()

    def advance(self) -> None:
        """Makes this step's copies the earlier ones."""
        self._earlier = self._kept
        self._kept = {}
        self._bytes = 0
