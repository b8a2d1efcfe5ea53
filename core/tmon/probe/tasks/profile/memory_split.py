"""What the model's device holds: weights, gradients and the optimizers' state."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...frameworks.registry import hides_gradients
from ...hooks.structure import tensors_in
from ...job.footprints import Footprint, bytes_of, footprint_of
from ...job.models import Models
from ...job.parameters import gradients_of, stored_values_of
from ...job.scope import parameters_of, state_of
from .module_tree import Piecemeal

_AT_ONCE = 64  # Parameters.


def _footprints(values: Iterable[object], device: torch.device) -> list[Footprint]:
    """Returns the footprints of the tensors that are on this kind of device."""
    kind = device.type
    there = (t for t in values if isinstance(t, Tensor) and t.device.type == kind)
    return list(filter(None, map(footprint_of, there)))


def weight_bytes(models: Models, device: torch.device) -> Piecemeal[int]:
    """Counts the bytes of the weights and the buffers. It holds none of them between pieces."""
    found: list[Footprint] = []
    for start in range(0, len(models.held_parameters()) + len(models.buffers()), _AT_ONCE):
        found += _of_weights(models, start, device)
        yield
    return bytes_of(found)


def _of_weights(models: Models, start: int, device: torch.device) -> list[Footprint]:
    part = (models.held_parameters() + models.buffers())[start : start + _AT_ONCE]
    tensors = [tensor for held in part if (tensor := held.get()) is not None]
    return _footprints(stored_values_of(tensors, models), device)


def gradient_bytes(models: Models, device: torch.device) -> int | None:
    if any(map(hides_gradients, models.engines)):
        return None
    return bytes_of(_footprints(gradients_of(models.parameter_tensors()), device))


def optimizer_bytes(models: Models, device: torch.device) -> Piecemeal[int | None]:
    """Counts the bytes of the optimizers' state and of any master weights. It holds no tensor between pieces."""
    weights = set(map(id, models.parameter_tensors()))
    total = None
    for reference in [weakref.ref(optimizer) for optimizer in models.optimizers]:
        start = 0
        while (found := _of_optimizer(reference(), start, weights, device)) is not None:
            total = (total or 0) + found
            start += _AT_ONCE
            yield
    return total


def _of_optimizer(optimizer: Any, start: int, weights: set[int], device: torch.device) -> int | None:
    """Returns the bytes of state for some of an optimizer's parameters, or None once there are no more."""
    if optimizer is None:
        return None
    states = state_of(optimizer)
    # ZeRO-3 puts its flat copies of the weights in the groups only while it steps.
    parameters = (parameters_of(optimizer) or list(states))[start : start + _AT_ONCE]
    if not parameters:
        return None
    values: list[object] = [parameter for parameter in parameters if id(parameter) not in weights]
    for parameter in parameters:
        values += [tensor for _, tensor in tensors_in(states.get(parameter))]
    return bytes_of(_footprints(values, device))
