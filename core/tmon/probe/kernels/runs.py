"""Sorts many tensors into groups that one call into C, or one launch, can read together."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from operator import add, attrgetter, le
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .allowlist import readable, stored_address, summed_values
from .chunks import memory_order
from .errors import pass_on_if_from_a_signal
from .native import address_of

_KIND = attrgetter("dtype", "device", "is_nested")


class Runs:
    """Tensors of one dtype on one device, each of which fills one unbroken stretch, or run, of memory."""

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
        address = stored_address(t)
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


def _as_one_group(ts: Sequence[Any]) -> Runs | None:
    """Returns the one group of the usual case, in which all have one dtype and device and a `stored_address`.

    Each question is asked of the whole list at once, which takes three fifths of the time of a loop.
    """
    if not ts or not set(map(type, ts)) <= {Tensor, Parameter} or len(set(map(_KIND, ts))) > 1:
        return None
    first = ts[0]
    runs = Runs()
    try:
        if not (stored_address(first) and all(map(Tensor.is_contiguous, ts))):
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
