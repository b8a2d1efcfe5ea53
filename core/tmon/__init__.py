"""htop for the inside of a PyTorch training run. No job needs to import this: see `tmon attach`."""

from __future__ import annotations

import sys

__version__ = "0.1.0"
__all__ = ["enable", "log"]

_SPLITS = {"train": "train", "valid": "valid", "val": "valid", "eval": "valid", "test": "test"}


def enable(*, record: str | None = None, hunt: bool = False, every: int | None = None) -> None:
    """Lets `tmon attach` into this process without ptrace rights, as `tmon run` does.

    The probe sleeps until a viewer comes, unless an option asks for work: they are those of `tmon run`.
    """
    import os

    from .probe.startup.entry import load

    request = load("request").Request(record=record and os.path.abspath(record), hunt=hunt, every=every)
    load("probe.startup.launch").when_torch_is_imported(request if request.asks_for_work else None)


def log(split: str = "train", epoch: int | None = None, **metrics: object) -> None:
    """Adds named terms of the objective, as numbers or one-element tensors. Never waits for the device.

    Each is averaged over its epoch. Call it before backward, and a term that goes NaN is named.
    """
    if split not in _SPLITS:
        raise ValueError(f"split must be train, valid or test, not {split!r}")
    torch = sys.modules.get("torch")
    if torch is None or torch.compiler.is_compiling():
        return
    agent = getattr(sys.modules.get("_tmon_probe_2.probe.service.agent"), "current", None)
    if agent is not None:
        agent.log(_SPLITS[split], epoch, metrics)
