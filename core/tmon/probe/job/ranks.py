"""A process's place among its ranks. The probe never calls a collective."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch
from torch import nn

from ..hooks.internals import never_compiled
from ..hooks.patches import wrapper_of
from ..hooks.weak import WeakSet

built: WeakSet[nn.Module] = WeakSet()  # The job's DistributedDataParallel modules.


def notice_construction() -> None:
    """Adds each new DistributedDataParallel to `built`, since one whose forward the job bypasses calls no hook."""
    kind = nn.parallel.DistributedDataParallel
    kind.__init__ = wrapper_of(kind.__init__, None, _after_construction, None)  # type: ignore[method-assign]


@never_compiled
def _after_construction(args: tuple[Any, ...], *_: object) -> None:
    built.add(args[0])


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def rank_and_world() -> tuple[int, int]:
    if is_distributed():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank = os.environ.get("RANK", "")
    world = os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world)) if rank.isdigit() and world.isdigit() else (0, 1)


def is_data_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None
