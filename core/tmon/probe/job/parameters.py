"""Where a parameter's values and gradient really are, under the libraries that move them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from ..frameworks.megatron import has_main_gradients, main_gradient_of
from ..frameworks.quantization import unpacked_count
from ..frameworks.registry import local_values_of
from ..kernels import readable
from .models import Held, Models
from .updates import Update

_MAX_REPRESENTATIVES = 6


def trained_parameters(models: Models) -> list[Tensor]:
    return [parameter for parameter in models.parameter_tensors() if parameter.requires_grad]


def updated_by(update: Update, models: Models) -> list[Tensor]:
    """Returns the parameters that an update changes, or all trained ones if its optimizer holds only copies."""
    own = models.parameter_tensors()
    held = update.parameter_ids
    if 0 < len(held) != len(own):
        own = list(compress(own, map(held.__contains__, map(id, own)))) or own
    return [parameter for parameter in own if parameter.requires_grad]


def element_count(held: Held, parameter: Tensor) -> int:
    """Returns how many weights a parameter has in the whole model, before any sharding or packing."""
    module = held.owner() if held.packed else None
    if module is not None and (count := unpacked_count(module, held.key)):
        return count
    return getattr(parameter, "ds_numel", None) or parameter.numel() * (held.site.shards or 1)


def values_of(parameters: list[Tensor], models: Models) -> Sequence[Tensor | None]:
    """Returns this rank's values of each parameter, or None where they cannot be read as numbers."""
    stored = stored_values_of(parameters, models)
    packed = set(map(id, models.packed_tensors()))
    if not packed:
        return stored
    return [None if id(parameter) in packed else value for parameter, value in zip(parameters, stored)]


def is_packed(value: object, models: Models) -> bool:
    """Returns whether a tensor is a parameter of quantized codes, or a view of one such as its transpose.

    It takes time for each such parameter, so ask it only of a tensor that seems to hold a NaN or Inf.
    """
    tensor = readable(value)
    if tensor is None:
        return False
    for codes in map(readable, models.packed_tensors()):
        if codes is not None and 0 <= tensor.data_ptr() - codes.data_ptr() < codes.nbytes:
            return True
    return False


def stored_values_of(parameters: list[Tensor], models: Models) -> Sequence[Tensor | None]:
    """Returns the tensors that take up each parameter's memory on this rank, packed codes included."""
    return list(map(local_values_of, parameters)) if models.engines else parameters


def gradients_of(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Returns each parameter's gradient, also where a library has moved it to `main_grad`."""
    grads = [p.grad if type(p) is Parameter or p.is_leaf else None for p in parameters]
    if has_main_gradients(parameters):
        return list(map(main_gradient_of, parameters, grads))
    return grads


def representatives_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Picks a few small parameters from all along the model, which are cheap to read in place of all of them."""
    run = -(-len(parameters) // _MAX_REPRESENTATIVES) or 1
    return [min(parameters[at : at + run], key=Tensor.numel) for at in range(0, len(parameters), run)]


def gradient_of(parameter: Tensor | None) -> Tensor | None:
    return parameter.grad if parameter is not None and parameter.is_leaf else None


def placements_of(value: object) -> Sequence[Any]:
    """Returns a DTensor's placements, and nothing for any other value."""
    return getattr(value, "placements", ()) if type(value).__name__ == "DTensor" else ()


def shards_of(value: Any, world: int) -> float:
    """Returns into how many different parts the ranks have cut a DTensor, or NaN if those do not make up the whole."""
    placements = placements_of(value)
    mesh = getattr(value, "device_mesh", None)
    if mesh is None or not placements:
        return 1
    if mesh.size() != world or any(placement.is_partial() for placement in placements):
        return math.nan
    return math.prod(
        mesh.size(dim) for dim, placement in enumerate(placements) if not placement.is_replicate()
    )
