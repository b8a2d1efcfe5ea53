"""Decides which values are tensors that the kernels may read.

`readable` serves any value. Its variants give the same answer sooner for the tensors that a step has thousands of.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from .errors import pass_on_if_from_a_signal
from .native import address_of

_DTYPE_NAMES = (
    "float64 float32 bfloat16 float16 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)
DTYPES = {getattr(torch, name) for name in _DTYPE_NAMES.split() if hasattr(torch, name)}

# Every kind of tensor that is not plain memory (sparse, nested, meta, batched, functional, a subclass
# with its own dispatch...) has a dispatch key to say so. Lazy devices such as XLA are left out, as our
# ops would become part of the job's graph.
_EAGER_DEVICES = {"CPU", "CUDA", "HIP", "MPS", "XPU", "PrivateUse1"}
_HARMLESS_KEYS = ("ADInplaceOrView", "Autograd", "Autocast", "Negative")

_dispatch_keys = torch._C._dispatch_keys
_identify = getattr(torch._C.DispatchKeySet, "raw_repr", repr)
_plain_key_sets: dict[object, bool] = {}


def readable(value: object) -> Tensor | None:
    """Returns `value` as a plain strided tensor whose memory is there, or None. A DTensor gives its local shard."""
    if type(value) is not Tensor and type(value) is not Parameter:
        return _readable_subclass(value) if isinstance(value, Tensor) else None
    if value.dtype not in DTYPES or not _has_plain_keys(value):
        return None
    try:
        if value.is_neg():
            return value.as_strided(value.shape, value.stride()).detach().resolve_neg()
        may_ask_storage = value.requires_grad or type(value) is Parameter
        if may_ask_storage and value.is_contiguous() and _fits_its_storage(value):
            return value
        # A slower check of the same bounds. untyped_storage() leaves a reference behind, and if this is a
        # gradient on its way through the graph, autograd would then stop adding to it in place.
        value.as_strided(value.shape, value.stride())
        return value
    except RuntimeError as error:
        pass_on_if_from_a_signal(error)
        return None


def readable_weights(values: Sequence[Any]) -> list[Tensor | None]:
    """`readable` of each, for weights or their gradients."""
    return [t if stored_address(t) and not t.is_neg() else readable(t) for t in values]


def readable_output(t: Any) -> Tensor | None:
    """`readable` for a module's output."""
    is_plain = type(t) is Tensor and t.requires_grad and stored_address(t) and not t.is_neg()
    return cast(Tensor, t) if is_plain else readable(t)


def readable_gradient(t: Any) -> Tensor | None:
    """`readable` for a gradient that a node of the graph is about to read whole.

    It trusts the size of the storage, which cannot be asked cheaply without changing what autograd does.
    """
    is_plain = plain_address(t) and not (t.storage_offset() or t.is_neg())
    return cast(Tensor, t) if is_plain else readable(t)


def plain_address(t: Any) -> int:
    """Returns the address of a tensor's values, or 0 for anything but a contiguous tensor of the usual kind.

    Tensors without memory of their own (sparse, meta, functional, batched, freed) either raise or have no address.
    """
    try:
        is_plain = (
            (type(t) is Tensor or type(t) is Parameter)
            and (address := address_of(t))
            and t.is_contiguous()
            and not t.is_nested
            and t.dtype in DTYPES
            and (t.is_cpu or t.is_cuda)
        )
    except RuntimeError as error:
        pass_on_if_from_a_signal(error)
        return 0
    return address if is_plain else 0


def stored_address(t: Any) -> int:
    """Returns `plain_address`, or 0 if the tensor is empty or its storage is too small for it."""
    address = plain_address(t)
    return address if address and t.nbytes and _fits_its_storage(t) else 0


def _fits_its_storage(t: Tensor) -> bool:
    """Whether all of a contiguous tensor lies within its storage, which the job may have shrunk."""
    return t.storage_offset() * t.itemsize + t.nbytes <= t.untyped_storage().nbytes()


def summed_values(value: object) -> object:
    """A sparse tensor's values, with those at one index added up. Anything else is returned as it is."""
    if type(value) is not Tensor or not value.is_sparse or value.is_meta:
        return value
    values = value._values().detach()
    if value.is_coalesced():
        return values
    # Not coalesce(), which waits for the device to learn how many are left.
    keys = torch.zeros(len(values), dtype=torch.int64, device=value.device)
    for size, indices in zip(value.shape, value._indices()):
        keys.mul_(size).add_(indices)
    return values.new_zeros(values.shape).index_add_(0, torch.searchsorted(keys.sort().values, keys), values)


def stored_values(value: object) -> object:
    """A sparse tensor's values as they are stored. Anything else is returned as it is."""
    return value._values() if type(value) is Tensor and value.is_sparse else value


def _has_plain_keys(t: Tensor) -> bool:
    keys = _dispatch_keys(t)
    identity = _identify(keys)
    plain = _plain_key_sets.get(identity)
    if plain is None:
        names = repr(keys).partition("(")[2].rstrip(")").split(", ")
        others = [name for name in names if not name.startswith(_HARMLESS_KEYS)]
        plain = _plain_key_sets[identity] = len(others) == 1 and others[0] in _EAGER_DEVICES
    return plain


def _readable_subclass(t: Tensor) -> Tensor | None:
    for name in ("torch.distributed.tensor", "torch.distributed._tensor"):
        dtensor = getattr(sys.modules.get(name), "DTensor", None)
        if dtensor is not None and isinstance(t, dtensor):
            return readable(t._local_tensor)
    with torch._C.DisableTorchFunction():
        if isinstance(t, UninitializedParameter | UninitializedBuffer) or not _has_plain_keys(t):
            return None
        # A plain alias, so that none of the subclass's overrides run in the kernels.
        return readable(Tensor.as_subclass(Tensor.detach(t), Tensor))
