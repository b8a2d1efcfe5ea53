"""The ops between the last trained layer and the loss, any of which may have sent a bad gradient to every layer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...job.autograd_nodes import is_a_weight, kind_of, op_name
from ...job.timeline import Timeline

_MAX_NODES = 96
# The gradient of these ops can be infinite, or 0 times infinity, where their result is finite.
_STEEP = re.compile(
    r"Pow|R?[Ss]qrt|Log(2|10|1P|it|det|sumexp)?|Xlogy|Div|Reciprocal|Exp.*|Acosh?|Asin|Atan[h2]|Tan|Erfinv|Std.*|"
    r"Norm|Linalg.*|Prod|Cumprod|C?[Dd]ist|Pdist|EuclideanDist|Angle|Hypot|Lgamma|Digamma|KlDiv|CtcLoss"
)


class SteepOp(NamedTuple):
    """An op whose backward can make a NaN or Inf, and its module if it ran in one."""

    name: str
    module: str | None


def steep_ops_before(losses: Sequence[Tensor], timeline: Timeline) -> list[SteepOp] | None:
    """Returns the steep ops between the parameters' ops and the loss, or None if that is too far to walk."""
    waiting: list[Any] = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    seen = set(waiting)
    found = []
    while waiting:
        node = waiting.pop()
        parents = [parent for parent, _ in node.next_functions if parent is not None]
        if any(map(is_a_weight, parents)) and kind_of(node) not in ("Pow", "Sqrt", "Div", "Mul", "Exp"):
            continue
        name = op_name(node)
        if name is None or _STEEP.fullmatch(kind_of(node)):
            site = timeline.maker_of(node._sequence_nr())
            found.append(SteepOp(name or kind_of(node), site.name if site else None))
        parents = [parent for parent in parents if parent not in seen and parent.next_functions]
        seen.update(parents)
        waiting += parents
        if len(seen) > _MAX_NODES:
            return None
    return found
