"""Reads from the autograd graph whether one loss function has been given the wrong input."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from torch import Tensor

from ....events import LossBroadcast, LossInput
from ....events.inspection import LOG_PROBABILITY_ROUNDING
from ....events.summary import unpack
from ...job.cross_entropies import signed
from ...job.loss_graph import (
    Function,
    LossTerm,
    Node,
    input_of,
    input_shape,
    maker_of_values,
    op_of,
    saved_by,
)
from ...job.models import Models
from ...kernels import Batch, readable

_MAX_VALUES = 1 << 16
_ELEMENT_WISE = Function.ELEMENT_WISE, Function.ABSOLUTE


@dataclass(frozen=True, slots=True)
class LossFault:
    """A fact that lacks its rank, its steps and its line. Where values must confirm it, `batch` reads them."""

    fact: LossInput | LossBroadcast
    batch: Batch | None = None
    slot: int = 0

    def confirmed(self) -> LossInput | LossBroadcast | None:
        """Returns the fact, or None if the values may be log-probabilities after all. `batch` must be ready.

        Values of at most 0 need not be normalised, as in a focal loss. But if log_softmax made them, their
        probabilities must add up to 1 over the classes.
        """
        if self.batch is None or isinstance(self.fact, LossBroadcast):
            return self.fact
        found = unpack(self.batch.values(self.slot))
        excess = (found.abs_max if self.fact.made_by == "log_softmax" else found.max) or 0.0
        return dataclasses.replace(self.fact, excess=excess) if excess > LOG_PROBABILITY_ROUNDING else None


def fault_of(term: LossTerm, graph_ops: set[str], models: Models) -> LossFault | None:
    """Returns what is or may be wrong with the input of one loss function. Call it inside `quiet`."""
    node = term.node
    function = term.function
    if function in _ELEMENT_WISE:
        return None if term.chosen_from else _broadcast(term, models)
    maker, whole = maker_of_values(node)
    if function is Function.LOG_SOFTMAX:
        return _probabilities_for_logits(maker, "cross_entropy")
    if function is Function.BCE_WITH_LOGITS:
        return _probabilities_for_logits(maker, "binary_cross_entropy_with_logits")
    if function not in (Function.NLL, Function.CTC):
        return None
    normalised = op_of(maker) == "LogSoftmax"
    given_probabilities = (
        _probabilities_for_logits(maker_of_values(maker)[0], "cross_entropy") if normalised else None
    )
    # In a loss that takes logsumexp itself, nll_loss only picks the target's logit.
    if given_probabilities is not None or "Logsumexp" in graph_ops:
        return given_probabilities
    name = "nll_loss" if function is Function.NLL else "ctc_loss"
    if op_of(maker) == "Softmax":
        return LossFault(LossInput(0, 0, name, "softmax"))
    inputs = saved_by(node, models)
    values = readable(inputs.get("self", inputs.get("log_probs")))
    if values is None or not values.numel():
        return None
    dim = min(1, values.dim() - 1) if function is Function.NLL else values.dim() - 1
    if normalised and not whole:
        return None
    if normalised and maker is input_of(node) and maker is not None:
        is_over_classes = signed(maker._saved_dim) % values.dim() == dim
        if is_over_classes:
            return None
    rows = _first_rows(values, dim)
    batch = Batch()
    slot = batch.summary(rows.float().logsumexp(dim) if normalised else rows)
    batch.seal()
    return LossFault(LossInput(0, 0, name, "log_softmax" if normalised else ""), batch, slot)


def _probabilities_for_logits(maker: Node, function: str) -> LossFault | None:
    """Finds probabilities that go into a function which takes logits."""
    op = op_of(maker)
    if op == "Softmax" or (op == "Exp" and op_of(maker_of_values(maker)[0]) == "LogSoftmax"):
        return LossFault(LossInput(0, 0, function, "softmax"))
    if op == "Sigmoid" and function != "cross_entropy":
        return LossFault(LossInput(0, 0, function, "sigmoid"))
    return None


def _first_rows(values: Tensor, dim: int) -> Tensor:
    """Returns a few of the rows, each with all its classes."""
    for other in range(values.dim()):
        if other != dim and values.numel() > _MAX_VALUES:
            values = values.narrow(other, 0, max(1, values.shape[other] * _MAX_VALUES // values.numel()))
    return values


def _broadcast(term: LossTerm, models: Models) -> LossFault | None:
    """Finds an element-wise loss that repeats its input along some dims, and its target along others."""
    node = term.node if term.function is Function.ELEMENT_WISE else input_of(term.node)
    if node is None:
        return None
    swapped = input_of(node) is None  # The model's output was passed as the target.
    given = node.next_functions[1 if swapped else 0][0]
    expand = given
    while op_of(expand) == "ToCopy":
        expand = input_of(expand)
    own = input_shape(expand) if op_of(expand) == "Expand" else None
    if expand is None or own is None:
        return None
    shape = tuple(expand._input_metadata[0].shape)
    padded = (1,) * (len(shape) - len(own)) + own
    stretched = [dim for dim, size in enumerate(shape) if size > padded[dim]]
    kept = [dim for dim, size in enumerate(padded) if size > 1]
    target = saved_by(node, models).get("self" if swapped else "target")
    if target is not None and not target.is_contiguous():
        target_stretched = [dim for dim in kept if target.stride(dim) == 0]
        if all(target.stride(dim) == 0 for dim in stretched):
            return None  # The target is a scalar.
    elif target is None or given is not expand:
        # l1_loss saves no target, and autocast may save a copy. A batch against itself gives a square.
        target_stretched = [
            dim for dim in kept if any(abs(dim - d) == 1 and shape[d] == shape[dim] for d in stretched)
        ]
    else:
        return None
    if not stretched or not target_stretched:
        return None
    return LossFault(LossBroadcast(0, 0, op_of(term.node), own, shape))
