"""What the profile reads of an autograd graph. It unpacks nothing that a hook holds."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import internals
from .weak import WeakTable

_SAVED_TENSOR: Any = getattr(torch._C._autograd, "SavedTensor", None)
SHOWS_SAVED_DATA = internals.SHOWS_UNPACK_HOOKS and hasattr(_SAVED_TENSOR, "data")


class Kept(NamedTuple):
    """What one node keeps for backward."""

    tensors: Sequence[Tensor] = ()
    checkpoint: Any = None  # The call of `checkpoint` that will compute the rest again.


_NOTHING = Kept()
# Weak, since the class of a custom Function's node holds that Function, with any tensors in its closure.
_SAVED_ATTRIBUTES: WeakTable[type, tuple[str, ...]] = WeakTable()


def nodes_behind(roots: Iterable[Any], wanted: range) -> list[tuple[int, Any]]:
    """The nodes behind these roots, each with its sequence number, in the order in which backward runs them.

    It stops at nodes whose numbers are not `wanted`. A leaf has the highest number that there is.
    """
    seen = set(roots) - {None}
    waiting = list(seen)
    found = []
    while waiting:
        node = waiting.pop()
        number = node._sequence_nr()
        if number in wanted:
            found.append((number, node))
            for parent, _ in node.next_functions:
                if parent is not None and parent not in seen:
                    seen.add(parent)
                    waiting.append(parent)
    return sorted(found, key=operator.itemgetter(0), reverse=True)


def _saved_attributes(kind: type) -> tuple[str, ...]:
    names = _SAVED_ATTRIBUTES.get(kind)
    if names is None:
        names = _SAVED_ATTRIBUTES[kind] = tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))
    return names


def kept_by(node: Any) -> Kept:
    """What a node keeps for backward.

    Where torch does not show saved data, the caller must know that the job sets no hooks on it.
    """
    names = _saved_attributes(type(node))
    if not names:
        return _NOTHING
    if not SHOWS_SAVED_DATA:
        return Kept([tensor for _, tensor in internals.saved_tensors(node) or ()])
    tensors = []
    checkpoint = None
    for name in names:
        try:
            raw = getattr(node, name)
            for part in raw if type(raw) is tuple else (raw,):
                data = None if part is None else part.data
                if isinstance(data, Tensor):
                    tensors.append(data)
                elif data is not None and checkpoint is None:
                    checkpoint = _checkpoint_of(part.unpack_hook)
        except RuntimeError:  # Freed by an earlier backward.
            continue
    return Kept(tensors, checkpoint)


def saves_tensors(node: Any) -> bool:
    """Whether a node that was made inside a checkpoint needs tensors from its recomputation.

    Where torch does not show saved data, any node of a kind that can save a tensor is taken to have done so.
    """
    return kept_by(node).checkpoint is not None if SHOWS_SAVED_DATA else bool(_saved_attributes(type(node)))


def _checkpoint_of(unpack_hook: Any) -> Any:
    cells = (cell.cell_contents for cell in getattr(unpack_hook, "__closure__", None) or ())
    return next((each for each in cells if type(each).__name__ == "_CheckpointFrame"), None)


def inputs_of_checkpoint(checkpoint: Any) -> list[Tensor]:
    own = vars(checkpoint)
    saver = getattr(own.get("input_saver"), "grad_fn", None)
    if saver is not None:
        return list(kept_by(saver).tensors)
    saved = (each.data for each in own.get("saved_args", ()) if isinstance(each, _SAVED_TENSOR))
    return [each for each in saved if isinstance(each, Tensor)]


def recomputation_bounds() -> list[tuple[type, str]]:
    """The methods that are called as a checkpoint's recomputation begins, and as it ends. Empty if unknown."""
    module = sys.modules.get("torch.utils.checkpoint")
    bounds = [
        (getattr(module, "_recomputation_hook", object), "__init__"),
        (getattr(module, "_CheckpointFrame", object), "check_recomputed_tensors_match"),
    ]
    return bounds if all(name in vars(owner) for owner, name in bounds) else []


def backward_is_compiled() -> bool:
    """Returns whether the job uses compiled autograd, which would trace a hook on a node and compile again for it.

    A job may switch it on only around each backward, so an earlier capture counts too.
    """
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    if module is None:
        return False
    config = sys.modules.get("torch._dynamo.config")
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(
        getattr(module, "compiled_autograd_enabled", False)
        or getattr(config, "compiled_autograd", False)
        or counters.get("compiled_autograd", {}).get("captures")
    )
