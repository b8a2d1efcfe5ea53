"""Finds the cross-entropies near the root of a graph. It is quick enough for every step."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..hooks import internals
from .loss_graph import Node
from .models import Models

_MAX_NODES = 64
_NO_REDUCTION = 0
_UNSIGNED = 1 << 64
_NLL = ("NllLossBackward0", "NllLoss2DBackward0")
_GATHER = "GatherBackward0"
_LOG_SOFTMAX = "LogSoftmaxBackward0"
# The search does not go past these nodes.
_ENDS = ("Addmm", "Mm", "Bmm", "Convolution", "LogSoftmax", "Softmax", "AccumulateGrad", "CompiledFunction")


def cross_entropies(losses: Sequence[Tensor]) -> list[Node]:
    """Returns the nodes of `nll_loss`, and those that gather from a `log_softmax`, as in DPO written by hand."""
    found = []
    nodes: list[Node] = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    for node in nodes:
        name = type(node).__name__
        if name in _NLL or (name == _GATHER and type(node.next_functions[0][0]).__name__ == _LOG_SOFTMAX):
            found.append(node)
        elif len(nodes) < _MAX_NODES and not name.startswith(_ENDS):
            for each, _ in node.next_functions[:_MAX_NODES]:
                if each is not None and each not in nodes:
                    nodes.append(each)
    return found


def gathers(node: Node) -> bool:
    return type(node).__name__ == _GATHER


def is_reduced_by_job(node: Node) -> bool:
    """Whether the node gives a loss for each target, of which the job may yet mask some."""
    return gathers(node) or bool(node._saved_reduction == _NO_REDUCTION)


def saved(node: Node, name: str, models: Models) -> Tensor | None:
    """Returns a tensor that a node has saved, unless hooks hold it, since unpacking could recompute or communicate."""
    if models.saves_through_hooks and not internals.SHOWS_UNPACK_HOOKS:
        return None
    try:
        if getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", None) is not None:
            return None
        tensor = getattr(node, f"_saved_{name}")
    except RuntimeError:  # Backward has freed it, or the job has changed it in place.
        return None
    return tensor if type(tensor) is Tensor and not tensor.is_nested else None


def signed(value: int) -> int:
    """Restores the sign of an integer that a node has saved, since autograd gives it as unsigned."""
    return value - _UNSIGNED if value >= _UNSIGNED // 2 else value
