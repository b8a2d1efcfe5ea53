"""Refers to the job's tensors without keeping them alive."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# A tensor of up to this size is copied, so that it can still be read after the job has dropped it.
MAX_COPY_BYTES = 256 << 10
_MAX_ITEMS = 16
_MAX_DEPTH = 2

# Where a tensor's values are: a weak reference to its storage, that storage's size, and the tensor's dtype, offset,
# shape and strides. It does not refer to the tensor, since `torch.utils.swap_tensors` refuses one that has a weak
# reference. It is a plain tuple, since one is made for each input of each step.
Location = tuple[weakref.ref[torch.UntypedStorage], int, torch.dtype, int, torch.Size, tuple[int, ...]]


def _location_of(tensor: Tensor) -> Location:
    storage = tensor.untyped_storage()
    offset = tensor.storage_offset()
    return weakref.ref(storage), storage.nbytes(), tensor.dtype, offset, tensor.shape, tensor.stride()  # type: ignore[return-value]


def _tensor_at(location: Location) -> Tensor | None:
    reference, nbytes, dtype, *view = location
    storage = reference()
    if storage is None or storage.nbytes() != nbytes:
        return None
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view)


class TensorReference:
    """The values of one of the job's tensors: a copy if it is small, and otherwise a weak reference.

    Make it and read it inside `quiet`.
    """

    __slots__ = ("_copy", "_location", "dtype", "shape")

    def __init__(self, tensor: Tensor, copies: bool = True) -> None:
        self.shape = tensor.shape
        self.dtype = tensor.dtype
        self._copy: Tensor | None = None
        if copies and tensor.nbytes <= MAX_COPY_BYTES:
            self._copy = tensor.detach().clone()
        else:
            self._location = _location_of(tensor)

    @property
    def is_copy(self) -> bool:
        return self._copy is not None

    @staticmethod
    def accepts(value: object) -> bool:
        """Whether a value is a dense tensor of torch's own class."""
        return (
            type(value) is Tensor and value.layout is torch.strided and not (value.is_nested or value.is_meta)
        )

    def get(self) -> Tensor | None:
        """Returns the values, or None if the job has freed a tensor that was too large to copy."""
        return _tensor_at(self._location) if self._copy is None else self._copy


def weakly(arguments: Iterable[Any], depth: int = 0) -> list[Any]:
    """Returns a call's arguments with a Location for each input tensor, and None for any other value.

    Containers among them become lists and dicts of the same.
    """
    found: list[Any] = []
    for item in arguments:
        if type(item) is Tensor:
            is_input = item.grad_fn is None and item.layout is torch.strided and not item.is_nested
            found.append(_location_of(item) if is_input else None)
        elif depth < _MAX_DEPTH and isinstance(item, dict):
            found.append(weakly_by_name(item, depth + 1))
        elif depth < _MAX_DEPTH and isinstance(item, (tuple, list)):
            found.append(weakly(item[:_MAX_ITEMS], depth + 1))
        else:
            found.append(None)
    return found


def weakly_by_name(keywords: dict[Any, Any], depth: int = 0) -> dict[Any, Any]:
    return dict(zip(dict.keys(keywords), weakly(dict.values(keywords), depth)))


def restored(value: Any) -> Any:
    """Undoes `weakly`, as far as the job still has the tensors. Call it inside `quiet`."""
    if isinstance(value, dict):
        return {key: restored(item) for key, item in value.items()}
    if isinstance(value, list):
        return tuple(map(restored, value))
    return None if value is None else _tensor_at(value)


def is_among(tensor: Tensor, value: Any) -> bool:
    """Whether a tensor begins where one of an earlier call's did, given what `weakly` returned for that call."""
    if isinstance(value, tuple):
        return bool(value[0]() is tensor.untyped_storage() and value[3] == tensor.storage_offset())
    items = value.values() if isinstance(value, dict) else value or ()
    return any(is_among(tensor, item) for item in items)
