"""Names the nodes of the autograd graph."""

from __future__ import annotations

import functools
import re
from typing import Any

from torch.autograd.function import BackwardCFunction

COMPILED_FUNCTION = "CompiledFunction"  # The Function in which torch.compile wraps a graph.


def kind_of(node: Any) -> str:
    """Returns `NllLoss` for a `NllLossBackward0`."""
    return _names(type(node).__name__)[0]


def op_name(node: Any) -> str | None:
    """Returns `nll_loss` for a `NllLossBackward0`, and None for the node of a custom Function."""
    return _names(type(node).__name__)[1]


def custom_function(node: Any) -> str | None:
    """Returns the name of the autograd Function that made this node, if it is not one of torch's own ops."""
    if isinstance(node, BackwardCFunction):
        return type(node).__name__.removesuffix("Backward")
    if node is not None and type(node).__name__ == "CppFunction" and "CppNode<" in node.name():
        return str(node.name().partition("<")[2].rstrip(">"))
    return None


def behind_casts(node: Any, also: tuple[str, ...] = ()) -> Any:
    """Returns the node behind any transposes and casts, as lie between a parameter and the op that uses it.

    `also` names further kinds of node to look through.
    """
    while node is not None and kind_of(node) in ("T", "Transpose", "ToCopy", *also):
        node = node.next_functions[0][0]
    return node


def is_a_weight(node: Any) -> bool:
    """Whether a node's result is a parameter or another leaf, perhaps transposed or cast."""
    source = behind_casts(node)
    return source is None or not source.next_functions


@functools.lru_cache(1024)
def _names(node_type: str) -> tuple[str, str | None]:
    kind = re.sub(r"Backward\d*$", "", node_type)
    is_op = re.search(r"Backward\d+$|^CopySlices$|^CopyBackwards$", node_type)
    return kind, re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind).lower() if is_op else None
