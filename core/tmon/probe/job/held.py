"""Refers to the job's parameters and buffers by their places, so that none is kept alive.

No reference is to a tensor itself, since `torch.utils.swap_tensors` refuses a tensor that has a weak one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import UninitializedBuffer, UninitializedParameter
from torch.optim import Optimizer

if TYPE_CHECKING:
    from .models import Site

PARAMETERS = "_parameters"
BUFFERS = "_buffers"
# A lazy module has these until its first call. Nearly every method of theirs raises.
UNINITIALIZED = frozenset((UninitializedParameter, UninitializedBuffer))


@dataclass(slots=True, eq=False)
class Held:
    """The place of a parameter or a buffer. The tensor is looked up when needed, since FSDP and `.to()` swap them."""

    name: str
    site: Site
    owner: Callable[[], Any]  # A weak reference to its module.
    key: str
    packed: bool = False  # It holds quantized codes, which are no numbers whatever its dtype says.
    table: str = PARAMETERS  # The module's attribute that has it under `key`.

    def get(self) -> Tensor | None:
        """Returns the tensor, or None if its module has none now, has not initialized it, or has been dropped."""
        table: dict[str, Tensor | None] = getattr(self.owner(), self.table, {})
        if isinstance(table, dict):  # Not by its own method: ZeRO-3's would gather the parameter.
            tensor = dict.get(table, self.key)
        else:
            tensor = table[self.key] if self.key in table else None  # noqa: SIM401 (a scripted one has no `get`)
        return None if type(tensor) in UNINITIALIZED else tensor


class OptimizerSlot:
    """A tensor's place in an optimizer's groups. Calling it gives the tensor, or None once it has gone."""

    __slots__ = ("_group", "_index", "_optimizer", "identity")

    def __init__(self, optimizer: Optimizer, group: int, index: int, tensor: Tensor) -> None:
        self.identity = id(tensor)
        self._optimizer = weakref.ref(optimizer)
        self._group = group
        self._index = index

    def __call__(self) -> Tensor | None:
        groups = getattr(self._optimizer(), "param_groups", ())
        tensors: list[Tensor] = groups[self._group]["params"] if self._group < len(groups) else []
        if self._index < len(tensors) and id(tensors[self._index]) == self.identity:
            return tensors[self._index]
        everything = (tensor for group in groups for tensor in group["params"])  # The job has moved it.
        return next((tensor for tensor in everything if id(tensor) == self.identity), None)


class Loose(Held):
    """A trained tensor that no module holds. Its `owner` is its slot in an optimizer."""

    __slots__ = ()

    def get(self) -> Tensor | None:
        tensor: Tensor | None = self.owner()
        return tensor


def slots_of(optimizer: Optimizer, without: set[int]) -> Iterator[OptimizerSlot]:
    """Yields the slots of the optimizer's leaf tensors, except those whose ids are in `without`."""
    for group_index, group in enumerate(optimizer.param_groups):
        for index, tensor in enumerate(group["params"]):
            if id(tensor) not in without and tensor.is_leaf:
                yield OptimizerSlot(optimizer, group_index, index, tensor)
