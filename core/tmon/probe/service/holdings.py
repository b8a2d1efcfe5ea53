"""What holds the memory of a job that has just run out of it. The exception keeps the failed step's tensors alive."""

from __future__ import annotations

import contextlib
import gc
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...common.wording import counted, shape_text
from ...events import Holding

_MAX_SHAPES = 3


def holdings(message: str) -> tuple[Holding, ...]:
    """Returns what holds the memory of the device that the error's `message` names, largest first.

    It runs no op, and returns nothing if it fails.
    """
    sizes: Counter[str] = Counter()
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        device = _device_named_in(message)
        sizes = _by_kind(device)
        if device.type == "cuda":
            allocated = torch.cuda.memory_allocated(device)
            sizes["activations saved for backward"] = allocated - sizes.total()
            sizes["free in torch's cache"] = torch.cuda.memory_reserved(device) - allocated
    return tuple(Holding(what, size) for what, size in sizes.most_common() if size > 0)


def _device_named_in(message: str) -> torch.device:
    """A model may be spread over several GPUs, and the allocator's message says which of them is full."""
    if not re.search("CUDA|CUBLAS|CUDNN|HIP|GPU", message) or not torch.cuda.is_initialized():
        return torch.device("cpu")
    index = re.search(r"\bGPU (\d+)", message)
    return torch.device("cuda", int(index[1]) if index else torch.cuda.current_device())


def _by_kind(device: torch.device) -> Counter[str]:
    sizes: Counter[str] = Counter()
    by_shape: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    seen = set()
    for kind, tensor in _tensors():
        try:
            storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
        except Exception:  # Sparse, or a subclass with no memory of its own.
            continue
        if storage.device != device or storage._cdata in seen:
            continue
        seen.add(storage._cdata)
        if kind:
            sizes[kind] += storage.nbytes()
            continue
        graph = " with an autograd graph" if tensor.grad_fn is not None else ""
        description = f"{shape_text(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}{graph}"
        by_shape[description] += storage.nbytes()
        counts[description] += 1
    for description, size in by_shape.most_common(_MAX_SHAPES):
        sizes[f"{counted(counts[description], 'tensor')} of {description}"] = size
        del by_shape[description]
    sizes["other tensors"] = by_shape.total()
    return sizes


def _tensors() -> Iterator[tuple[str, Tensor]]:
    """Yields every tensor that Python knows with its kind, those of a known kind first."""
    found: list[Any] = gc.get_objects()
    # `isinstance` could run the job's code.
    tensors = [each for each in found if issubclass(type(each), Tensor)]
    parameters = [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]
    yield from (("weights", parameter) for parameter in parameters)
    yield from (("gradients", parameter.grad) for parameter in parameters if parameter.grad is not None)
    for optimizer in (each for each in found if issubclass(type(each), torch.optim.Optimizer)):
        for state in vars(optimizer).get("state", {}).values():
            values = state.values() if isinstance(state, dict) else ()
            yield from (("optimizer state", value) for value in values if isinstance(value, Tensor))
    yield from (("", tensor) for tensor in tensors)
