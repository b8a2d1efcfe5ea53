"""Counts the bytes that tensors take, each byte once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor


class Footprint(NamedTuple):
    """Where a tensor's values are."""

    storage: int  # Its address.
    storage_bytes: int
    offset: int
    nbytes: int


def footprint_of(tensor: Tensor) -> Footprint | None:
    """Returns where this rank's part of a tensor is, or None if it has no plain memory, as a sparse tensor."""
    if type(tensor).__name__ == "DTensor":
        tensor = getattr(tensor, "_local_tensor", tensor)
    try:
        storage = Tensor.untyped_storage(tensor)
        nbytes = tensor.numel() * tensor.element_size()
        return Footprint(storage.data_ptr(), storage.nbytes(), int(tensor.storage_offset()), nbytes)
    except (RuntimeError, NotImplementedError):
        return None


def bytes_of(footprints: Iterable[Footprint]) -> int:
    """Sums the bytes. Views of one storage count as its size at most, and a slice of a dataset as the slice."""
    used: dict[int, int] = {}
    for storage, storage_bytes, _, nbytes in set(footprints):
        used[storage] = min(storage_bytes, used.get(storage, 0) + nbytes)
    return sum(used.values())
