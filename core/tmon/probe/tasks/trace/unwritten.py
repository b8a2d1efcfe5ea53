"""Tracks which memory `empty` has left uninitialised, so that a dump never holds what happened to be there."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ...kernels import readable
from .schema import Schema

# These write only some of the elements of the tensor that they are given, and we cannot tell which.
_PARTIAL_WRITES = ("index_put", "index_copy", "index_fill", "scatter", "masked_", "put_", "_index_put")


class Unwritten:
    """The elements that nothing has written to since `empty` made them, on one step."""

    def __init__(self) -> None:
        # By storage: a flag for each element, and its values as `empty` left them.
        self._storages: dict[StorageWeakRef, tuple[Tensor, Tensor]] = {}

    def follow(self, schema: Schema, outputs: list[Tensor]) -> None:
        if not schema.uninitialised and (not self._storages or not schema.writes or schema.is_view):
            return
        for output in outputs:
            if readable(output) is not output:
                continue
            key = StorageWeakRef(output.untyped_storage())
            flat = _bits(output)
            if schema.uninitialised and not schema.writes:
                self._storages[key] = torch.ones(len(flat), dtype=torch.bool), flat.to("cpu", copy=True)
            elif key in self._storages and len(self._storages[key][0]) == len(flat):
                flags, initial = self._storages[key]
                if schema.short.startswith(_PARTIAL_WRITES):
                    flags &= flat.cpu() == initial
                else:
                    _like(flags, output).fill_(False)
                if not flags.any():
                    del self._storages[key]

    def blank(self, tensor: Tensor, values: Tensor) -> Tensor:
        """Returns `values`, a copy of the tensor, with zero wherever nothing has been written."""
        if not self._storages or readable(tensor) is not tensor:
            return values
        known = self._storages.get(StorageWeakRef(tensor.untyped_storage()))
        if known is None or len(known[0]) != len(_bits(tensor)):
            return values
        return torch.where(_like(known[0], tensor), torch.zeros((), dtype=values.dtype), values)


def _bits(tensor: Tensor) -> Tensor:
    """Returns the tensor's whole storage, as integers of its elements' size."""
    words = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((count,), (1,), 0).view(words[tensor.element_size()])


def _like(flags: Tensor, tensor: Tensor) -> Tensor:
    return flags.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
