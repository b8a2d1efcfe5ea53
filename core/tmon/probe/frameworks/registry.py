"""The list of adapters, and the questions about modules and parameters that are put to all of them."""

from __future__ import annotations

from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor, nn

from .adapter import Adapter, Wrapper, class_names_of
from .deepspeed import DeepSpeed
from .fsdp import Fsdp
from .hugging_face import HuggingFace
from .lightning import Lightning
from .megatron import Megatron
from .pipelines import Pipelines

ADAPTERS: tuple[type[Adapter], ...] = (HuggingFace, Lightning, DeepSpeed, Fsdp, Pipelines, Megatron)

# The functions that step an optimizer only to make its state. torch's is for loading a distributed checkpoint.
PREPARING = {"_init_optim_state", *(name for adapter in ADAPTERS for name in adapter.PREPARING)}

# torch's own wrappers, by the name of the class.
_TORCH_WRAPPERS = {
    "DistributedDataParallel": Wrapper("module"),
    "DataParallel": Wrapper("module"),
    "ActivationWrapper": Wrapper("_checkpoint_wrapped_module"),
    "OptimizedModule": Wrapper("_orig_mod"),
}


def wrapper_of(module: nn.Module) -> Wrapper | None:
    """Describes a module that only wraps the user's, and so adds nothing to a name. None for any other."""
    classes = class_names_of(module)
    for name in classes.intersection(_TORCH_WRAPPERS):
        return _TORCH_WRAPPERS[name]
    for adapter in ADAPTERS:
        wrapper = adapter.describe(module, classes)
        if wrapper is not None:
            return wrapper
    return None


def is_engine(module: nn.Module) -> bool:
    wrapper = wrapper_of(module)
    return wrapper is not None and wrapper.is_engine


def hides_gradients(module: nn.Module) -> bool:
    wrapper = wrapper_of(module)
    return wrapper is not None and wrapper.hides_gradients


def local_values_of(parameter: Tensor) -> Tensor | None:
    """Returns this rank's values of a parameter of an engine, or None if they are not in memory."""
    for adapter in ADAPTERS:
        values = adapter.values_of(parameter)
        if values is not parameter:
            return values
    return parameter


def data_parallel_group(modules: Iterable[nn.Module], parameters: list[Tensor]) -> dist.ProcessGroup | None:
    """Returns the group whose ranks give one of these modules different batches, if a library says which it is."""
    for module in modules:
        own = vars(module).get(
            "process_group"
        )  # As DistributedDataParallel and FullyShardedDataParallel keep it.
        for group in (own, *(adapter.data_parallel_group(module, parameters) for adapter in ADAPTERS)):
            if isinstance(group, dist.ProcessGroup):
                return group
    return None
