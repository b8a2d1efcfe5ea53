"""Estimates what it costs to sample each module, so that a sample can be kept to the budget before it is taken."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from ...budget.accounts import HOOK_S
from ...hooks.internals import quiet
from ...job.models import Held, Models
from ...job.parameters import values_of
from ...kernels import readable, summary_cost_s

# Our own Python for each tensor, from its hook to its event.
_HELD_S = 8 * HOOK_S
_OUTPUT_S = 20 * HOOK_S


class SampleCosts:
    """Estimates the cost of sampling each module, and finds each module's parameters and buffers by its name.

    It stores their positions in the lists of `Models`, so that it keeps no part of a dropped model alive.
    """

    def __init__(self, models: Models) -> None:
        self._models = models
        self._version = -1
        self._parameters: dict[str, list[int]] = {}
        self._buffers: dict[str, list[tuple[int, int]]] = {}  # The model's position, and the buffer's.
        self._held_s: dict[str, float] = {}
        self._outputs_s: dict[str, float] = {}  # With their gradients, as they were last seen.

    def _index(self) -> None:
        models = self._models
        if self._version == models.version:
            return
        self.clear()
        self._version = models.version
        for position, held in enumerate(models.held_parameters()):
            self._parameters.setdefault(held.site.name, []).append(position)
        for model_position, model in enumerate(models.all):
            for position, held in enumerate(model.buffers):
                self._buffers.setdefault(held.site.name, []).append((model_position, position))

    def parameters(self, names: Iterable[str] | None) -> list[Held]:
        """Returns the parameters of these modules, or of all."""
        everything = self._models.held_parameters()
        if names is None:
            return everything
        self._index()
        if self._models.held_parameters() is not everything:  # The garbage collector has just freed a model.
            return []
        return [everything[position] for name in names for position in self._parameters.get(name, ())]

    def buffers(self, names: Iterable[str] | None) -> list[Held]:
        """Returns the buffers of these modules, or of all."""
        if names is None:
            return self._models.buffers()
        self._index()
        lists = [model.buffers for model in self._models.all]
        if self._version != self._models.version:  # The garbage collector has just freed a model.
            return []
        return [lists[model][position] for name in names for model, position in self._buffers.get(name, ())]

    def trains_a_matrix(self, name: str) -> bool:
        with quiet():
            weights = [held.get() for held in self.parameters([name])]
            return any(each is not None and each.requires_grad and each.dim() > 1 for each in weights)

    def of(self, name: str) -> float:
        """Estimates the seconds for all of a module's tensors."""
        return self.of_held(name) + self._outputs_s.get(name, 2 * _OUTPUT_S)

    def of_held(self, name: str) -> float:
        """Estimates the seconds for a module's parameters, their gradients and its buffers."""
        self._index()
        if name not in self._held_s:
            held = [*self.parameters([name]), *self.buffers([name])]
            tensors = [tensor for each in held if (tensor := each.get()) is not None]
            with quiet():
                pairs = zip(tensors, map(readable, values_of(tensors, self._models)))
                costs = [_cost_s(tensor, value, _HELD_S) for tensor, value in pairs if value is not None]
            self._held_s[name] = sum(costs)
        return self._held_s[name]

    def see_outputs(self, name: str, tensors: list[Tensor], earlier_s: float) -> float:
        """Estimates one call's outputs. `earlier_s` is the estimate for the module's other calls on this step."""
        cost_s = sum(_cost_s(tensor, tensor, _OUTPUT_S) for tensor in tensors)
        self._outputs_s[name] = earlier_s + cost_s
        return cost_s

    def renew(self, names: Iterable[str]) -> None:
        """Drops these modules' estimates, since a kernel may have been compiled meanwhile."""
        for name in names:
            self._held_s.pop(name, None)

    def clear(self) -> None:
        self._version = -1
        self._parameters = {}
        self._buffers = {}
        self._held_s = {}


def _cost_s(tensor: Tensor, value: Tensor, python_s: float) -> float:
    """Estimates the cost of summarising a tensor's values, and its gradient if it will have one."""
    cost_s = python_s + summary_cost_s(value)
    return 2 * cost_s if tensor.requires_grad else cost_s
