"""Sorts many tensors into groups that one call into C, or one launch, can read together."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from operator import add, attrgetter, le
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .allowlist import DTYPES, readable, summed_values
from .chunks import memory_order
from .errors import pass_on_if_from_a_signal
from .native import address_of

_KIND = attrgetter("dtype", "device", "is_nested")


class Runs:
    """Tensors of one dtype on one device, each a single run of adjacent elements."""

    __slots__ = ("addresses", "counts", "positions", "tensors")

    def __init__(self) -> None:
        self.positions: list[int] = []  # in the caller's list
        self.tensors: list[Tensor] = []
        self.addresses: list[int] = []
        self.counts: list[int] = []

    def select(self, members: Sequence[int]) -> Runs:
        part = Runs()
        for column in self.__slots__:
            whole = getattr(self, column)
            setattr(part, column, [whole[member] for member in members])
        return part

    def table(self) -> array[int]:
        """The addresses, then the counts."""
        return array("q", self.addresses + self.counts)


Sorted = tuple[list[Runs], list[tuple[int, Tensor]]]  # the groups, and the other tensors with their positions


def sort_tensors(ts: Sequence[Tensor]) -> Sorted:
    """Groups tensors that came from `readable`."""
    groups: dict[object, Runs] = {}
    rest = []
    dtype = device = None
    for position, t in enumerate(ts):
        if not ((count := t.numel()) and (t.is_contiguous() or _is_dense(t))):
            rest.append((position, t))
            continue
        if t.dtype is not dtype or t.device != device:
            dtype = t.dtype
            device = t.device
            runs = groups.get((dtype, device)) or groups.setdefault((dtype, device), Runs())
        runs.positions.append(position)
        runs.tensors.append(t)
        runs.addresses.append(address_of(t))
        runs.counts.append(count)
    return list(groups.values()), rest


def sort_values(values: Sequence[Any], densify: Callable[[object], object] = summed_values) -> Sorted:
    """Groups weights or gradients that have not been through `readable`.

    What cannot be read is left out, and signs are not kept. `densify` gives the values of a sparse tensor.
    """
    if whole := _as_one_group(values):
        return [whole], []
    groups: dict[object, Runs] = {}
    rest = []
    dtype = device = None
    for position, t in enumerate(values):
        if t is None:
            continue
        address = _plain_address(t)
        if not address:
            t = readable(densify(t))
            if t is None:
                continue
            if not (t.numel() and _is_dense(t)):
                rest.append((position, t))
                continue
            address = address_of(t)
        if t.dtype is not dtype or t.device != device:
            dtype = t.dtype
            device = t.device
            runs = groups.get((dtype, device)) or groups.setdefault((dtype, device), Runs())
        runs.positions.append(position)
        runs.tensors.append(t)
        runs.addresses.append(address)
        runs.counts.append(t.numel())
    return list(groups.values()), rest


def readable_weights(values: Sequence[Any]) -> list[Tensor | None]:
    """`readable` of each, for weights or their gradients."""
    return [t if _plain_address(t) and not t.is_neg() else readable(t) for t in values]


def readable_gradient(t: Any) -> Tensor | None:
    """`readable`, at less cost, for a gradient that a node of the graph is about to read whole.

    It trusts the size of the storage, which cannot be asked cheaply without changing what autograd does.
    """
    if type(t) is Tensor and t.dtype in DTYPES and (t.is_cpu or t.is_cuda):
        try:
            if address_of(t) and t.is_contiguous() and not (t.storage_offset() or t.is_nested or t.is_neg()):
                return t
        except RuntimeError as error:
            pass_on_if_from_a_signal(error)
    return readable(t)


def _plain_address(t: Any) -> int:
    """The address of a tensor's values, or 0 for anything but a contiguous tensor of the usual kind.

    This runs on a thousand gradients a step, at a third of the cost of `readable`. Tensors without memory of
    their own (sparse, meta, functional, batched, freed) either raise or have no address.
    """
    try:
        plain = (
            (type(t) is Tensor or type(t) is Parameter)
            and (address := address_of(t))
            and t.is_contiguous()
            and not t.is_nested
            and 0 < t.nbytes <= t.untyped_storage().nbytes() - t.storage_offset() * t.itemsize
            and t.dtype in DTYPES
            and (t.is_cpu or t.is_cuda)
        )
    except RuntimeError as error:
        pass_on_if_from_a_signal(error)
        return 0
    return address if plain else 0


def _as_one_group(ts: Sequence[Any]) -> Runs | None:
    """The usual case: all have one dtype and device, and would pass `_plain_address`.

    Each question is asked of the whole list at once, which takes three fifths of the time of a loop.
    """
    if not ts or not set(map(type, ts)) <= {Tensor, Parameter} or len(set(map(_KIND, ts))) > 1:
        return None
    first = ts[0]
    runs = Runs()
    try:
        if not (_plain_address(first) and all(map(Tensor.is_contiguous, ts))):
            return None
        runs.addresses = list(map(address_of, ts))
        runs.counts = list(map(Tensor.numel, ts))
        if not (all(runs.addresses) and all(runs.counts)):
            return None
        ends = map(first.itemsize.__mul__, map(add, map(Tensor.storage_offset, ts), runs.counts))
        if not all(map(le, ends, map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, ts)))):
            return None
    except RuntimeError as error:
        pass_on_if_from_a_signal(error)
        return None
    runs.positions = list(range(len(ts)))
    runs.tensors = list(ts)
    return runs


def _is_dense(t: Tensor) -> bool:
    """Whether some order of its dimensions makes it contiguous."""
    if t.is_contiguous() or t.is_contiguous(memory_format=torch.channels_last):
        return True
    expected = 1
    for dim in reversed(memory_order(t)):
        if t.shape[dim] > 1 and t.stride(dim) != expected:
            return False
        expected *= t.shape[dim]
    return True
