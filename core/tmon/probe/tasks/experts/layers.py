"""Finds the modules that may be mixtures of experts, from the shapes of their parameters alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

_MAX_ROUTER_DEPTH = 3


class ExpertLayer(NamedTuple):
    """A module that holds E experts beside a matrix with E rows or columns, which may be their router.

    Modules are given by their ids. Only a pass can show that it really routes tokens.
    """

    block: int
    experts: int  # E.
    routers: list[int]  # Empty if the matrix is the block's own.
    holder: int  # The module that has the experts, which may be the block itself.
    listed: list[int]  # Each expert, unless their weights are fused into tensors of 3 dimensions.


class _Experts(NamedTuple):
    """Experts for which no router has been found yet."""

    size: int
    listed: list[int]


def expert_layers(root: nn.Module) -> list[ExpertLayer]:
    found: list[ExpertLayer] = []
    _search(root, found, set())
    return found


def _search(module: nn.Module, found: list[ExpertLayer], seen: set[int]) -> _Experts | None:
    """Adds the innermost layers to `found`. Returns experts whose router may be further out."""
    if id(module) in seen:
        return None
    seen.add(id(module))
    children = _children_of(module)
    found_before = len(found)
    held = [(child, experts) for child in children if (experts := _search(child, found, seen))]
    if len(found) > found_before:
        return None
    own = _own_experts(module, children)
    if own is not None:
        held.insert(0, (module, own))
    holders = {id(holder) for holder, _ in held}
    for holder, experts in held:
        others = [child for child in children if id(child) not in holders and id(child) not in experts.listed]
        routers = [id(child) for child in others if _has_matrix(child, experts.size, _MAX_ROUTER_DEPTH)]
        if routers or _has_matrix(module, experts.size, 0):
            found.append(ExpertLayer(id(module), experts.size, routers, id(holder), experts.listed))
            return None
    # Only a plain container or a wrapper, such as an adapter's, may stand between the experts and their block.
    return held[0][1] if own is not None or len(held) == 1 else None


def _own_experts(module: nn.Module, children: list[nn.Module]) -> _Experts | None:
    """Returns the experts that a module may hold: a list of modules of one class, or a weight of 3 dimensions."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        if len(children) > 1 and len({type(child) for child in children}) == 1:
            return _Experts(len(children), list(map(id, children)))
    elif "kernel_size" not in vars(module):
        for parameter in _parameters_of(module):
            if parameter.ndim == 3 and min(parameter.shape) > 1:
                return _Experts(parameter.shape[0], [])
    return None


def _has_matrix(module: nn.Module, size: int, depth: int) -> bool:
    """Returns whether a module, or one up to `depth` levels inside it, has a matrix with `size` rows or columns."""
    if any(parameter.ndim == 2 and size in parameter.shape for parameter in _parameters_of(module)):
        return True
    return depth > 0 and any(_has_matrix(child, size, depth - 1) for child in _children_of(module))


def _children_of(module: nn.Module) -> list[nn.Module]:
    return [child for _, child in module._modules.items() if child is not None]


def _parameters_of(module: nn.Module) -> Iterator[Tensor]:
    return (
        each for _, each in module._parameters.items() if each is not None and not nn.parameter.is_lazy(each)
    )
