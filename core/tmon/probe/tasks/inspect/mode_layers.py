"""Recognises the layers that behave differently in train mode and in eval mode."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

_DROPOUTS = frozenset(("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"))


def is_training(module: nn.Module) -> bool:
    """Returns `module.training`. A frozen TorchScript module lacks that flag, and is always in eval mode."""
    return bool(getattr(module, "training", False))


def runs_in_train_mode(module: nn.Module) -> bool:
    """Returns whether a module and at least one of its layers are in train mode.

    Its own flag is not enough, since a wrapper keeps that when the job calls `eval()` on the model inside it.
    """
    return is_training(module) and any(is_training(each) for each in module.modules() if not each._modules)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and module.track_running_stats


def applies_dropout(module: nn.Module) -> bool:
    """Returns whether a module applies dropout in train mode, as a Dropout or by an attribute such as `dropout`."""
    if isinstance(module, _DropoutNd) or type(module).__name__ == "StochasticDepth":
        return bool(vars(module).get("p"))
    rates = [value for name, value in vars(module).items() if "drop" in name]
    if rates or any("drop" in name for name, _ in module._modules.items()):
        return any(type(rate) is float and 0 < rate < 1 for rate in rates)
    return _calls_dropout_by_its_mode(type(module))


def _calls_dropout_by_its_mode(kind: type[nn.Module]) -> bool:
    """Whether its `forward` has a call such as `F.dropout(x, training=self.training)`."""
    code = getattr(inspect.getattr_static(kind, "forward", None), "__code__", None)
    return code is not None and "training" in code.co_names and not _DROPOUTS.isdisjoint(code.co_names)


def mode_layers_in(modules: Iterable[nn.Module]) -> tuple[str, ...]:
    """Returns which of `Dropout` and `BatchNorm` are among these modules."""
    modules = list(modules)
    tests = {"Dropout": applies_dropout, "BatchNorm": is_batch_norm}
    return tuple(kind for kind, test in tests.items() if any(map(test, modules)))
