"""Records when each storage of a step comes and goes, and finds the moment at which they take most memory."""

from __future__ import annotations

import contextlib
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ....common.names import glob_of, without_indices
from ....events.peak import ACTIVATIONS, EARLIER_ACTIVATIONS, OTHER, PeakPart

_SAME_SHARE = 0.001  # The allocator may give out slightly larger blocks on another step.


class Allocator(NamedTuple):
    """The figures of CUDA's allocator, in bytes."""

    current: int
    peak: int
    cumulative: int  # All that it has ever given out.


class Moment(NamedTuple):
    """A point of the step at which memory was looked at, just after a module, a node or the optimizer has run."""

    phase: str
    module: str | None
    node: str | None
    freed: int  # How many of the ledger's storages had been freed.
    allocator: Allocator | None


@dataclass(slots=True)
class Entry:
    """One storage, with the first tensor that was seen to use it."""

    nbytes: int
    born: int  # The index of the first moment at which it was alive.
    kind: str
    module: str | None
    node: str | None
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_recomputed: bool = False  # By a checkpoint. The node that uses it frees it just before its moment.
    reference: weakref.ref[Any] | None = None

    def storage(self) -> object:
        return None if self.reference is None else self.reference()


class Ledger:
    """The storages of one step on one device.

    It holds only weak references. Their callback is a list's own method, so freeing a tensor runs no Python code.
    """

    def __init__(self, device: torch.device, has_allocator: bool) -> None:
        self.device = device
        self.moments: list[Moment] = []
        self._has_allocator = has_allocator
        self._entries: list[Entry] = []
        self._by_id: dict[int, Entry] = {}
        self._freed: list[weakref.ref[Any] | Entry] = []

    def on_device(self, value: object) -> Tensor | None:
        """Returns this rank's part of a tensor, as a plain one, if it is on the device. It runs no subclass's code."""
        tensor = getattr(value, "_local_tensor", None) if type(value).__name__ == "DTensor" else value
        if not isinstance(tensor, Tensor) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
        if has_torch_function_unary(tensor):  # As a quantized weight has.
            with torch._C.DisableTorchFunctionSubclass():
                tensor = tensor.data
        # A sparse tensor has no storage.
        with contextlib.suppress(RuntimeError, NotImplementedError):
            if tensor.device == self.device and not tensor.is_nested and tensor.data_ptr():
                return tensor
        return None

    def add(
        self, value: object, kind: str, module: str | None = None, node: str | None = None
    ) -> Entry | None:
        """Returns the entry of a tensor's storage, and makes one if it is new. None for anything not on the device."""
        tensor = self.on_device(value)
        if tensor is None:
            return None
        storage = tensor.untyped_storage()
        entry = self._by_id.get(id(storage))
        if entry is None or entry.storage() is not storage:
            entry = Entry(
                storage.nbytes(), len(self.moments), kind, module, node, tuple(tensor.shape), tensor.dtype
            )
            self._watch(storage, entry)
        return entry

    def _watch(self, storage: object, entry: Entry) -> None:
        entry.reference = weakref.ref(storage, self._freed.append)
        self._entries.append(entry)
        self._by_id[id(storage)] = entry

    def add_unwatched(self, tensor: Tensor, kind: str, module: str | None, node: str) -> Entry:
        """Makes an entry without touching the tensor's storage. It counts as alive until `end` is called."""
        shape = tuple(tensor.shape)
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, tensor.stride()))
        entry = Entry(
            span * tensor.element_size(), len(self.moments), kind, module, node, shape, tensor.dtype
        )
        self._entries.append(entry)
        return entry

    def end(self, entry: Entry) -> None:
        self._freed.append(entry)

    def activations(self) -> list[Entry]:
        """Returns the activations that are still alive."""
        kinds = ACTIVATIONS, EARLIER_ACTIVATIONS
        return [entry for entry in self._entries if entry.kind in kinds and entry.storage() is not None]

    def carry_over(self, entries: list[Entry]) -> None:
        """Adds an earlier step's activations that the job still holds, as in a variable of its loop."""
        for entry in entries:
            storage = entry.storage()
            if storage is not None and id(storage) not in self._by_id:
                self._watch(storage, replace(entry, born=0, kind=EARLIER_ACTIVATIONS))

    def mark(self, phase: str, module: str | None = None, node: str | None = None) -> None:
        allocator = None
        if self._has_allocator:
            stats = torch.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]
            allocator = Allocator(stats["current"], stats["peak"], stats.get("allocated", 0))
        self.moments.append(Moment(phase, module, node, len(self._freed), allocator))

    def peak(self) -> tuple[Moment, list[PeakPart]]:
        """Returns the highest moment, and what was alive at it."""
        counts = [moment.freed for moment in self.moments]
        # For each storage that has been freed, the first moment without it.
        deaths = {id(each): bisect_right(counts, order) for order, each in enumerate(self._freed)}
        changes = [0] * (len(counts) + 1)
        just_freed = [0] * len(counts)
        lives = []
        for entry in self._entries:
            death = deaths.get(id(entry.reference or entry), len(counts))
            if entry.is_recomputed and death < len(counts):
                just_freed[death] += entry.nbytes
                death += 1
            lives.append(range(entry.born, death))
            if entry.born < death:
                changes[entry.born] += entry.nbytes
                changes[death] -= entry.nbytes
        counted = list(accumulate(changes[:-1]))
        totals = counted
        if readings := [moment.allocator for moment in self.moments if moment.allocator is not None]:
            in_use = [reading.current + nbytes for reading, nbytes in zip(readings, just_freed)]
            totals = list(map(max, highs_of(readings), in_use))
        top = max(range(len(totals)), key=lambda index: (totals[index], counted[index]))
        parts = _parts_of([entry for entry, life in zip(self._entries, lives) if top in life])
        if totals[top] > counted[top]:
            parts.append(PeakPart(OTHER, None, totals[top] - counted[top], 0, None, None, None))
        return self.moments[top], sorted(parts, key=lambda part: -part.nbytes)


def highs_of(readings: Sequence[Allocator]) -> list[int]:
    """Returns the most that is known to have been in use at each reading, or since the one before.

    The allocator's peak is never reset, since the job may read it. But it was set between two readings if it has
    risen. It was met again if all that was allocated between them adds up to it, as in a `foreach` optimizer.
    """
    highs = [readings[0].current]
    for before, after in pairwise(readings):
        at_most = before.current + after.cumulative - before.cumulative
        if after.peak > before.peak:
            highs.append(after.peak)
        elif at_most > before.current and abs(at_most - after.peak) <= _SAME_SHARE * after.peak:
            highs.append(min(at_most, after.peak))
        else:
            highs.append(after.current)
    return highs


def _parts_of(entries: list[Entry]) -> list[PeakPart]:
    """Makes a part for each kind and module. Modules that differ only in their numbers and batch sizes share one."""
    by_module: dict[tuple[str, str | None], list[Entry]] = defaultdict(list)
    for entry in entries:
        by_module[entry.kind, entry.module].append(entry)
    groups: dict[object, list[Entry]] = defaultdict(list)
    for (kind, module), own in by_module.items():
        groups[kind, module and without_indices(module), _largest_of(own).shape[1:]] += own
    parts = []
    for group in groups.values():
        largest = _largest_of(group)
        module = largest.module and glob_of({entry.module or "" for entry in group})
        nbytes = sum(entry.nbytes for entry in group)
        dtype = str(largest.dtype).removeprefix("torch.")
        parts.append(PeakPart(largest.kind, module, nbytes, len(group), largest.shape, dtype, largest.node))
    return parts


def _largest_of(entries: list[Entry]) -> Entry:
    return max(entries, key=lambda entry: entry.nbytes)
