"""Finds the loss functions in the few nodes of the graph that lie between the model and backward."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..hooks import internals
from .models import Models

Node = Any  # Of autograd's graph.

_MAX_NODES = 160


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These ops keep every value, and change at most its place or its dtype.
_REARRANGING = _ops(
    "View UnsafeView Reshape ReshapeAlias Permute Transpose T Squeeze Unsqueeze Clone ToCopy Alias Expand"
)
_PICKING = _ops("Slice Select Index IndexSelect MaskedSelect Split SplitWithSizes Unbind Cat Stack")
# These nodes, of DistributedDataParallel and of hooks on modules, pass each input on unchanged.
_PASSING_ON = _ops("_DDPSink BackwardHookFunction")
_LAYERS = _ops("Addmm Mm Bmm Linear Convolution Embedding NativeLayerNorm NativeBatchNorm AccumulateGrad")
_CHOOSING = _ops("Min Amin Max Amax Topk Gather Index")


class Function(enum.Enum):
    """A kind of loss function."""

    NLL = enum.auto()  # Also the second half of `cross_entropy`.
    LOG_SOFTMAX = enum.auto()  # Cross-entropy with soft targets, or written by hand.
    CTC = enum.auto()
    BCE = enum.auto()
    BCE_WITH_LOGITS = enum.auto()
    ELEMENT_WISE = enum.auto()  # `mse_loss`, `smooth_l1_loss` and `huber_loss`.
    ABSOLUTE = enum.auto()  # `l1_loss`, or the same by hand.
    SQUARED = enum.auto()  # By hand.


_FUNCTIONS = {
    **dict.fromkeys(("NllLoss", "NllLoss2D"), Function.NLL),
    **dict.fromkeys(("MseLoss", "SmoothL1Loss", "HuberLoss"), Function.ELEMENT_WISE),
    "LogSoftmax": Function.LOG_SOFTMAX,
    **dict.fromkeys(("CtcLoss", "CudnnCtcLoss", "MiopenCtcLoss"), Function.CTC),
    "BinaryCrossEntropy": Function.BCE,
    "BinaryCrossEntropyWithLogits": Function.BCE_WITH_LOGITS,
}
_OF_A_DIFFERENCE = {"Abs": Function.ABSOLUTE, "Pow": Function.SQUARED}


class LossTerm(NamedTuple):
    """One call of a loss function."""

    function: Function
    node: Node
    weighted: bool  # Its values are multiplied one by one, as by a mask or by rewards.
    chosen_from: bool  # Only some of its values count, as of the distances between all pairs.


@dataclass(slots=True)
class LossGraph:
    """The loss functions and ops near the root of a graph. It holds the job's graph, so it must not be kept."""

    terms: list[LossTerm] = field(default_factory=list)
    ops: set[str] = field(default_factory=set)  # All those between the terms, or the model, and backward.
    hidden: bool = False  # Some of it is inside compiled code or a custom Function.


def op_of(node: Node) -> str:
    """Returns `NllLoss` for a `NllLossBackward0`."""
    name = type(node).__name__
    return name.rpartition("Backward")[0] or name


def is_opaque(node: Node) -> bool:
    """Whether the node is a custom Function's or compiled code's, whose ops cannot be seen."""
    return hasattr(node, "_forward_cls") and op_of(node) not in _PASSING_ON


def input_of(node: Node) -> Node | None:
    return node.next_functions[0][0] if node.next_functions else None


def input_shape(node: Node) -> tuple[int, ...] | None:
    """Returns the shape of a node's first input. It reads no saved tensor."""
    maker, output_nr = node.next_functions[0]
    outputs = getattr(maker, "_input_metadata", None)
    return tuple(outputs[output_nr].shape) if outputs else None


def maker_of_values(node: Node) -> tuple[Node | None, bool]:
    """Returns the node that computed the values of a node's first input, and whether that input has all of them.

    It looks through ops that only move or select values, such as `view` and slicing.
    """
    maker, output_nr = node.next_functions[0]
    has_all_values = True
    while maker is not None:
        op = op_of(maker)
        if op in _PASSING_ON and output_nr < len(maker.next_functions):
            maker, output_nr = maker.next_functions[output_nr]
        elif op in _REARRANGING or op in _PICKING:
            maker, output_nr = maker.next_functions[0]
            if op in _PICKING:
                has_all_values = False
        else:
            break
    return maker, has_all_values


def loss_graph(losses: Sequence[Tensor]) -> LossGraph:
    """Walks from the losses towards the model, and stops at each loss function or layer."""
    graph = LossGraph()
    seen: set[Node] = set()
    queue = deque((loss.grad_fn, False, False) for loss in losses)
    while queue and len(seen) < _MAX_NODES:
        node, weighted, chosen_from = queue.popleft()
        if node is None or node in seen:
            continue
        seen.add(node)
        op = op_of(node)
        function = _FUNCTIONS.get(op)
        if op in _OF_A_DIFFERENCE and op_of(input_of(node)) == "Sub":
            function = _OF_A_DIFFERENCE[op]
        if function is not None:
            graph.terms.append(LossTerm(function, node, weighted, chosen_from))
            seen.add(maker_of_values(node)[0])  # Label smoothing reaches the same log_softmax again.
        elif is_opaque(node):
            graph.hidden = True
        elif op not in _LAYERS:
            graph.ops.add(op)
            outputs = getattr(node, "_input_metadata", None) if op == "Mul" else None
            if outputs and len(outputs[0].shape):  # A product that is not a scalar.
                weighted = True
            queue.extend((each, weighted, chosen_from or op in _CHOOSING) for each, _ in node.next_functions)
    return graph


def saved_by(node: Node, models: Models) -> dict[str, Tensor]:
    """Returns the tensors that a node has saved, unless hooks hold them: unpacking could recompute or communicate."""
    if models.saves_through_hooks and not internals.SHOWS_UNPACK_HOOKS:
        return {}
    return dict(internals.saved_tensors(node) or ())


def targets_of(losses: Sequence[Tensor], models: Models) -> list[Tensor]:
    """Returns the targets of the loss functions that save theirs, in the order in which they were called."""
    nodes = sorted((term.node for term in loss_graph(losses).terms), key=lambda node: node._sequence_nr())
    saved = (saved_by(node, models) for node in nodes)
    return [target for each in saved if (target := each.get("target", each.get("targets"))) is not None]


def leaves_of(losses: Sequence[Tensor]) -> list[Tensor]:
    """Returns the tensors that backward will give a gradient. It walks the whole graph."""
    nodes: list[Any] = [loss.grad_fn for loss in losses]
    seen = set()
    leaves = []
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
            if op_of(node) == "AccumulateGrad":
                leaves.append(node.variable)
    return leaves
