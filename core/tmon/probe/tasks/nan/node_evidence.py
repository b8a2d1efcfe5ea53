"""How likely one node of the autograd graph is to have made a NaN or Inf, from what it saved."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...hooks.internals import saved_tensors
from ...job.autograd_nodes import behind_casts, kind_of
from ...kernels import all_finite, readable, summarize


class Suspicion(enum.IntEnum):
    """How likely a node of the graph is to have made the bad value, in rising order."""

    CLEARED = 0  # Its result was finite.
    PASSES_ON = 1  # It only moves or bounds values.
    UNLIKELY = 2  # It takes values near the dtype's limit.
    LIKELY = 3
    PROVEN = 4


_PASSES_ON = re.compile(
    r"(Neg|Abs|Relu|Gelu|Silu|Elu|LeakyRelu|Tanh|Sigmoid|Hardtanh|Clamp.*|Max|Min|.*Pool.*|(Unsafe)?View|Reshape.*"
    r"|Transpose|T|Permute|Expand|Squeeze|Unsqueeze|Slice|Select|Split.*|Unbind|Cat|Stack|Clone|Alias|AsStrided"
    r"|Index|IndexSelect|Gather|Embedding|Where|Repeat|Flip|Roll|ConstantPadNd|Copy|CopySlices|Sin|Cos)"
)
_UNLIKELY = re.compile("Add|Sub|Rsub|Mul|Sum|Mean|ToCopy|MaskedFill|.*Dropout")
_LIKELIHOODS = ("NllLoss", "NllLoss2D")
_MEAN = 1  # torch's code for that reduction.
_NORMS = re.compile(".*(LayerNorm|BatchNorm|GroupNorm|RmsNorm)")
# The names of a product's two factors, and their places among the node's inputs.
_PRODUCTS = {
    "Addmm": (("mat1", 1), ("mat2", 2)),
    "Mm": (("self", 0), ("mat2", 1)),
    "Bmm": (("self", 0), ("mat2", 1)),
    "Convolution": (("input", 0), ("weight", 1)),
}
# The ops that are cheap to run again: the names of their saved operands, and the function.
_REDONE: dict[str, tuple[tuple[str, ...], Callable[..., Tensor]]] = {
    "Div": (("self", "other"), torch.div),
    "Mul": (("self", "other"), torch.mul),
    "MseLoss": (("self", "target"), lambda x, target: (x - target).square().mean()),
    "Log": (("self",), torch.log),
    "Log1P": (("self",), torch.log1p),
}


def ignores_every_label(node: Any) -> bool:
    """Whether this is a negative log-likelihood that was reduced over no label at all."""
    if kind_of(node) not in _LIKELIHOODS or not node._saved_reduction:
        return False
    weight = readable(dict(saved_tensors(node) or ()).get("total_weight"))
    return weight is not None and bool(summarize(weight).zero)


def averages_nothing(node: Any) -> bool:
    """Whether this is a mean, or a loss that takes one, of an empty tensor, as when a mask selects no row."""
    if kind_of(node) == "Mean":
        return 0 in getattr(node, "_saved_self_sym_sizes", ())
    averages = getattr(node, "_saved_reduction", None) == _MEAN
    return averages and any(name == "self" and not value.numel() for name, value in saved_tensors(node) or ())


def suspicion_of(node: Any) -> Suspicion:
    kind = kind_of(node)
    if averages_nothing(node):
        return Suspicion.PROVEN
    saved = {
        name: tensor for name, value in saved_tensors(node) or () if (tensor := readable(value)) is not None
    }
    if kind in _PRODUCTS:
        return _of_product(node, kind, saved)
    if kind in _LIKELIHOODS:  # It only picks values and adds them up.
        divides_by_zero = ignores_every_label(node) and node._saved_reduction == _MEAN
        return Suspicion.PROVEN if divides_by_zero else Suspicion.UNLIKELY
    if kind in _REDONE:
        names, redo = _REDONE[kind]
        if all(name in saved and all_finite(saved[name]) for name in names):
            return Suspicion.CLEARED if all_finite(redo(*map(saved.get, names))) else Suspicion.PROVEN
    if _NORMS.fullmatch(kind):
        return Suspicion.CLEARED if _largest(saved.get("input")) < 1e15 else Suspicion.UNLIKELY
    if _PASSES_ON.fullmatch(kind):
        return Suspicion.PASSES_ON
    by_a_constant = kind == "Div" and "other" in saved and not summarize(saved["other"]).zero
    return Suspicion.UNLIKELY if _UNLIKELY.fullmatch(kind) or by_a_constant else Suspicion.LIKELY


def _of_product(node: Any, kind: str, saved: dict[str, Tensor]) -> Suspicion:
    """Judges a matrix product or a convolution by whether its factors are large enough to overflow."""
    # A factor is saved only if the other needs a gradient. One that is a parameter can be found all the same.
    factors = [saved[name] if name in saved else _parameter(node, place) for name, place in _PRODUCTS[kind]]
    left, right = factors
    sizes = [_largest(factor) for factor in factors]
    if left is None or right is None or math.inf in sizes:
        return Suspicion.UNLIKELY
    terms = right.numel() // max(1, right.shape[0]) if kind == "Convolution" else max(right.shape[-2:])
    if math.prod(sizes) * terms < min(torch.finfo(factor.dtype).max for factor in (left, right)) / 2:
        return Suspicion.CLEARED
    if kind == "Convolution" or not all(name in saved for name, _ in _PRODUCTS[kind]):
        return Suspicion.LIKELY
    return Suspicion.CLEARED if all_finite(left @ right) else Suspicion.PROVEN


def _parameter(node: Any, place: int) -> Tensor | None:
    source = behind_casts(node.next_functions[place][0])
    return readable(getattr(source, "variable", None))


def _largest(tensor: Tensor | None) -> float:
    summary = None if tensor is None else summarize(tensor)
    return math.inf if summary is None or summary.non_finite else summary.abs_max or 0.0
