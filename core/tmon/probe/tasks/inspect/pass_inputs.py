"""Tells the batch of one pass from that of another, without reading it or keeping it alive."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from ...hooks.frames import own_lines
from ...hooks.structure import tensors_in
from ...job.references import TensorReference
from ...steps.task import ModelCall


class PassInput(NamedTuple):
    """Identifies the first tensor that a module was given, by its memory and its version."""

    storage: weakref.ref[UntypedStorage]
    offset: int
    version: int
    lines: tuple[str, ...]  # The job's own lines on the call stack.

    def is_of(self, tensor: Tensor) -> bool:
        return self.storage() is tensor.untyped_storage() and self.offset == tensor.storage_offset()

    def is_same(self, other: PassInput) -> bool:
        """Whether a loop has passed one batch again. Two lines may pass it for two different metrics."""
        return self.storage() is other.storage() and self[1:] == other[1:]


def first_tensor(call: ModelCall) -> Tensor | None:
    tensor = next((each for _, each in tensors_in((call.args, call.kwargs))), None)
    return tensor if TensorReference.accepts(tensor) else None


def input_of(call: ModelCall) -> PassInput | None:
    tensor = first_tensor(call)
    if tensor is None:
        return None
    version = 0 if tensor.is_inference() else tensor._version
    return PassInput(
        weakref.ref(tensor.untyped_storage()), int(tensor.storage_offset()), version, own_lines()
    )
