"""What a hunt keeps of an op until it has been judged: at once on a CPU, and some ops later on a GPU."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .....events.numerics import BadValues
from .....events.summary import Summary, unpack
from ....job.autograd_nodes import custom_function
from ....kernels import Batch, Skipped, all_finite, readable, summarize
from ....kernels.batch import LONGEST_WAIT_S
from ....kernels.errors import is_out_of_memory
from ....kernels.extremes import NAN, NEG_INF, POS_INF, Range, kinds_between
from ...trace.listener import Call

if TYPE_CHECKING:
    from .causes import Taint, Unfilled


class StorageState:
    """What is known of one storage on this step. It changes as ops are judged, in their order."""

    __slots__ = ("_reference", "state")

    def __init__(self, reference: object = None) -> None:
        self._reference = reference  # A weak reference, whose callback drops this when the storage is freed.
        self.state: Taint | Unfilled | None = None


class SeenTensor:
    """One tensor as an op found it or left it."""

    def __init__(self, value: Tensor, memory_of: Callable[[Any], StorageState]) -> None:
        tensor = readable(value)
        self.plain = type(value) in (Tensor, nn.Parameter)  # A script cannot stand in for a DTensor.
        self.identity = value._cdata
        self.dtype = value.dtype
        self.shape = () if value.is_nested else value.shape
        self.range = Range()
        # An alias, since autograd copies a gradient that someone else holds. None once overwritten or let go.
        self.values = None if tensor is None else tensor.detach()
        self.floating = tensor is not None and tensor.is_floating_point() and tensor.numel() > 0
        self.unreadable = tensor is None and value.is_floating_point() and not inner_tensors(value)
        self.function: tuple[str, int] | None = None  # The custom Function that returned it, and its node.
        if tensor is None:
            self.memory = StorageState()
            self.storage = 0
            self.whole = False
            self.weight = False
            return
        storage = tensor.untyped_storage()
        base = value._base
        self.memory = memory_of(storage)
        self.storage = storage._cdata
        self.whole = tensor.nbytes == storage.nbytes()
        base = value if base is None else base  # Asking a view for its own node may rebuild that, or raise.
        self.weight = isinstance(base, nn.Parameter)
        node = base.grad_fn
        if node is not None and (name := custom_function(node)):
            self.function = name, node._sequence_nr()

    @property
    def kinds(self) -> int | None:
        """The kinds of non-finite value in the tensor, or None if it was not read."""
        return self.range.kinds

    @property
    def holds_alias(self) -> bool:
        """Whether its values are still in the job's own storage, and not copied or let go."""
        return self.values is not None and self.values.untyped_storage()._cdata == self.storage

    def read_on_host(self) -> None:
        assert self.values is not None
        self.range.kinds = 0 if all_finite(self.values) else _kinds_in(summarize(self.values))

    def copy_values(self, max_bytes: int) -> int:
        """Swaps the alias for a copy with the same strides, or for None if that is too large. Returns its bytes."""
        tensor = readable(self.values) if max_bytes else None  # FSDP frees a storage under its tensors.
        self.values = None if tensor is None else strided_copy(tensor, max_bytes)
        return 0 if self.values is None else self.values.untyped_storage().nbytes()


@dataclass(slots=True)
class HuntedOp:
    """An op with its tensors. `args` and `kwargs` have a SeenTensor in place of each tensor."""

    call: Call
    position: int  # In the step's history.
    args: list[Any]
    kwargs: dict[str, Any]
    inputs: list[SeenTensor]
    outputs: list[SeenTensor] = field(default_factory=list)


class LateSummaries:
    """Summaries that are queued now, and waited for only if the value turns out to do harm."""

    def __init__(self, seen_tensors: Sequence[SeenTensor]) -> None:
        batch = Batch()
        self._batch = batch
        tensors = {each: readable(each.values) for each in seen_tensors}
        self._slots: dict[SeenTensor, int] = {}
        with contextlib.suppress(Skipped):
            slots = {each: batch.summary(t) for each, t in tensors.items() if t is not None}
            batch.seal()
            self._slots = slots

    def of(self, seen: SeenTensor) -> Summary | None:
        """Returns a tensor's summary, or None if the values were gone, or an unseen kernel had changed them."""
        slot = self._slots.get(seen)
        if slot is None or not self._batch.wait(LONGEST_WAIT_S):
            return None
        summary = unpack(self._batch.values(slot))
        ends = seen.range.ends
        if seen.kinds is not None and bool(seen.kinds) != bool(summary.non_finite):
            return None
        return None if ends and not kinds_between(*ends) and ends != (summary.min, summary.max) else summary

    def counts(self, seen: SeenTensor) -> BadValues | None:
        """Counts a tensor's bad values. If they were gone, only their kind is known, or not even that."""
        summary = self.of(seen)
        if summary is not None and summary.non_finite:
            return BadValues.of(summary)
        if not seen.kinds:
            return None
        return BadValues(1, 0, counted=False) if seen.kinds == NAN else BadValues(0, 1, counted=False)


def inner_tensors(value: Tensor) -> list[Tensor]:
    """Returns the plain tensors inside a wrapper subclass that cannot be read itself, such as a float8 tensor."""
    if type(value) is Tensor or not hasattr(value, "__tensor_flatten__") or readable(value) is not None:
        return []
    parts = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    return [each for part in parts if isinstance(part, Tensor) for each in inner_tensors(part) or [part]]


def strided_copy(tensor: Tensor, max_bytes: int) -> Tensor | None:
    """Returns a copy with the same strides, or None if it would take over `max_bytes`, or there is no memory."""
    try:
        if tensor.is_contiguous():
            return tensor.detach().clone() if tensor.nbytes <= max_bytes else None
        reach = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        if reach * tensor.itemsize <= max_bytes:
            return (
                tensor.detach().as_strided((reach,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
            )
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    return None


def deferred_summary(seen: SeenTensor) -> tuple[Callable[[], Summary | None], Callable[[], BadValues | None]]:
    """Returns a function that gives the tensor's summary, and one that gives its counts. Neither keeps it alive."""
    twin = copy.copy(seen)
    summaries = LateSummaries([twin])
    twin.values = None
    twin.memory = StorageState()
    return functools.partial(summaries.of, twin), functools.partial(summaries.counts, twin)


def _kinds_in(summary: Summary) -> int:
    if summary.nan:
        return NAN
    return (POS_INF if summary.pos_inf else 0) | (NEG_INF if summary.neg_inf else 0)
