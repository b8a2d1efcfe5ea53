"""Finds a loss, written by hand, that broadcasts a batch of predictions against a batch of targets.

A pairwise loss widens its operands too. But it then treats the pairs differently, by a mask, a minimum or a
softmax, or it also pairs the predictions with each other. A loss that only adds all pairs up has lost the
knowledge of which target belongs to which prediction.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ....events import LossBroadcast
from ...job.cross_entropies import saved
from ...job.loss_graph import Node, input_of, op_of
from ...job.models import Models

Shape = tuple[int, ...]

_MAX_NODES = 64
_BINARY = frozenset(("Add", "Sub", "Mul", "Div"))
# These treat all the pairs alike.
_SYMMETRIC = _BINARY | frozenset(
    """Sum Mean LinalgVectorNorm Abs Pow Sqrt Log Log1P Cosh Neg Rsub Reciprocal Minimum Maximum Where
    ToCopy Clone View UnsafeView Squeeze Stack""".split()
)
# These do too. But applied to the differences of all pairs, they make a ranking loss or a kernel on purpose.
_MARGINS = frozenset("Relu Clamp ClampMin ClampMax Softplus Sigmoid LogSigmoid Exp".split())
# A job that adds or moves a dim just before the op means to broadcast.
_RESHAPED_ON_PURPOSE = ("Unsqueeze", "T", "Transpose", "Permute")


def broadcast_by_hand(losses: Sequence[Tensor], models: Models) -> tuple[Node, LossBroadcast] | None:
    """Returns the node that broadcasts, and a fact that lacks its rank, its steps and its line."""
    found = None
    # Each node, and whether a margin is applied to all the pairs that it gives.
    nodes: list[tuple[Node, bool]] = [(loss.grad_fn, False) for loss in losses if loss.grad_fn is not None]
    for node, has_margin in nodes:
        op = op_of(node)
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        is_symmetric = (op in _SYMMETRIC or op in _MARGINS) and not (op == "Where" and len(edges) < 2)
        if not is_symmetric or not hasattr(node, "_input_metadata"):
            continue
        shape = _output_shape(node, 0)
        dims = _square_dims(shape)
        stretched = []
        if dims and op in _BINARY:
            stretched = [_stretched(_output_shape(*edge), shape, dims) for edge in edges]
        if len(stretched) == 2 and all(stretched) and stretched[0] != stretched[1]:
            return None  # Predictions are paired with each other.
        if len(stretched) == 1:
            constant = _stretched_constant(node, shape, dims, models)
            if constant == []:
                continue  # Each pair has a weight of its own.
            # The predictions are repeated along one of the two dims, and the targets along the other.
            is_crossed = not has_margin if constant is None else sorted(constant + stretched[0]) == [*dims]
            if is_crossed and len(stretched[0]) == 1 and not _is_reshaped_on_purpose(edges[0][0]):
                found = node, LossBroadcast(0, 0, op, _output_shape(*edges[0]), shape)
        if len(nodes) < _MAX_NODES:
            makers = [(maker, has_margin or (op in _MARGINS and bool(dims))) for maker, _ in edges]
            nodes += [each for each in makers if each not in nodes]
    return found


def _output_shape(node: Node, output_nr: int) -> Shape:
    output = node._input_metadata[output_nr]
    return () if getattr(output, "is_nested_tensor", False) else tuple(output.shape)


def _square_dims(shape: Shape) -> Shape:
    """Returns the first two dims that are longer than 1, if they are equal, as for a batch against itself."""
    dims = tuple(dim for dim, size in enumerate(shape) if size > 1)[:2]
    return dims if len(dims) == 2 and shape[dims[0]] == shape[dims[1]] and dims[0] == 0 else ()


def _stretched(own: Shape, shape: Shape, dims: Shape) -> list[int]:
    """Returns those of the dims along which an operand of shape `own` is repeated."""
    padded = (1,) * (len(shape) - len(own)) + own
    return [dim for dim in dims if padded[dim] == 1]


def _stretched_constant(node: Node, shape: Shape, dims: Shape, models: Models) -> list[int] | None:
    """Returns the dims along which the operand without a graph is repeated.

    Returns None for a sum or a difference, since autograd does not save their operands.
    """
    if op_of(node) in ("Add", "Sub"):
        return None
    name = "self" if input_of(node) is None else "other"
    constant = saved(node, name, models) if hasattr(node, f"_raw_saved_{name}") else None
    return list(dims) if constant is None else _stretched(tuple(constant.shape), shape, dims)


def _is_reshaped_on_purpose(maker: Node) -> bool:
    while op_of(maker) == "ToCopy":
        maker = input_of(maker)
    return op_of(maker) in _RESHAPED_ON_PURPOSE
