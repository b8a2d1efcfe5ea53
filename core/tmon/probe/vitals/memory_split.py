"""What the model's device holds: weights, gradients and the optimizers' state."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ..job import deepspeed
from ..job.models import Models
from ..job.parameters import all_parameters, gradients_of, values_of
from ..job.scope import parameters_of
from ..torch_api.structure import tensors_in
from .footprints import bytes_on


def weight_bytes(models: Models, device: torch.device) -> int:
    """With the buffers."""
    buffers = (held.get() for held in models.buffers())
    return bytes_on([*values_of(all_parameters(models), models), *buffers], device)


def gradient_bytes(models: Models, device: torch.device) -> int | None:
    if any(map(deepspeed.keeps_gradients, models.engines)):
        return None
    return bytes_on(gradients_of(all_parameters(models)), device)


def optimizer_bytes(models: Models, device: torch.device) -> int | None:
    """With any copies of the weights that an optimizer updates in their place."""
    return bytes_on(_optimizer_tensors(models), device) if models.optimizers else None


def _optimizer_tensors(models: Models) -> Iterator[object]:
    weights = set(map(id, all_parameters(models)))
    for optimizer in list(models.optimizers):
        inner = vars(optimizer).get("optim", optimizer)  # ZeroRedundancyOptimizer keeps its state there.
        for state in list(getattr(inner, "state", {}).values()):
            for value in state.values() if isinstance(state, dict) else (state,):
                if isinstance(value, list | tuple | dict):
                    yield from (tensor for _, tensor in tensors_in(value))
                else:
                    yield value
        yield from (parameter for parameter in parameters_of(optimizer) if id(parameter) not in weights)
