"""A process's place among its ranks, and fingerprints of what they must agree on. Never calls a collective."""

from __future__ import annotations

import functools
import os
import sys
import weakref
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...events import Fingerprint

_EVERY_STEPS = 25
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}

built: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def notice_construction() -> None:
    """A DistributedDataParallel whose forward the job bypasses may never show itself otherwise."""
    wrapper = nn.parallel.DistributedDataParallel
    original = wrapper.__init__

    @functools.wraps(original)
    def construct(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)  # type: ignore[arg-type]
        built.add(self)

    wrapper.__init__ = construct  # type: ignore[method-assign]


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def rank_and_world() -> tuple[int, int]:
    if is_distributed():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world)) if rank.isdigit() and world.isdigit() else (0, 1)


def is_data_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


@dataclass
class Pending:
    batch: Any
    slots: list[int]
    clock: int
    group: str
    names: list[str]

    def event(self, rank: int, step: int) -> Fingerprint:
        sums = [int(value) for slot in self.slots for value in self.batch.values(slot)]
        return Fingerprint(rank, step, self.clock, self.group, self.names, sums)


class Replicas:
    def __init__(self, seen: Iterable[nn.Module]) -> None:
        self._seen = seen
        self._collectives: int | None = None

    def _wrappers(self) -> list[Any]:
        return list({*built, *self._seen}) if is_distributed() else []

    def shared_clock(self) -> tuple[int, int] | None:
        """For ranks that have no step count in common: about the step, and the count of their collectives."""
        wrappers = self._wrappers()
        count = (
            getattr(wrappers[0].process_group, "_get_sequence_number_for_group", None) if wrappers else None
        )
        if count is None:
            return None
        before, self._collectives = self._collectives, count()
        if before is None or self._collectives <= before:
            return None
        return self._collectives // (self._collectives - before), self._collectives

    def fingerprints(self, clock: int, key: int, every: tuple[int, ...]) -> list[Pending]:
        if clock % _EVERY_STEPS and all(clock % n for n in every):
            return []
        return [_fingerprint(wrapper, key) for wrapper in self._wrappers()]


def _fingerprint(wrapper: Any, key: int) -> Pending:
    """Sums of each parameter's bits, which do not depend on the order of addition or on the back end."""
    from ..kernels import Batch, readable

    ignored = getattr(wrapper, "parameters_to_ignore", ())
    names, sums = [], []
    for name, parameter in wrapper.module.named_parameters():
        tensor = readable(parameter) if type(parameter) is nn.Parameter and name not in ignored else None
        if tensor is not None and tensor.requires_grad:
            word = _WORDS[tensor.element_size()]
            tensor = tensor.detach() if tensor.element_size() <= 4 else tensor.detach().reshape(-1)
            names.append(name.replace("_orig_mod.", ""))
            sums.append(tensor.view(word).sum(dtype=word))
    batch = Batch()
    slots = [batch.elements(total, 0, 1) for total in sums]
    batch.seal()
    ranks = torch.distributed.get_process_group_ranks(wrapper.process_group)
    identity = zlib.crc32(
        repr((ranks, names, [tuple(p.shape) for p in wrapper.module.parameters()])).encode()
    )
    return Pending(batch, slots, key, f"{identity:08x}", names)
