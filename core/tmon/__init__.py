"""htop for the inside of a PyTorch training run. No job needs to import this: see `tmon attach`."""

from __future__ import annotations

import sys

from .common.errors import TmonError

TYPE_CHECKING = False  # `typing` is slow to import, and `tmon --help` imports this.
if TYPE_CHECKING:
    import os
    from collections.abc import Sequence

    from .api import OpenedRun
    from .readers.logs.profiles import LineForm as LineForm
    from .readers.logs.profiles import TrainerProfile as TrainerProfile
    from .rules.base import Rule as Rule

__version__ = "0.3.0"
__all__ = ["TmonError", "enable", "log"]  # Not `open`, which `import *` would put over the built-in.

_FOR_PLUGINS = {
    "Rule": ".rules.base",
    "TrainerProfile": ".readers.logs.profiles",
    "LineForm": ".readers.logs.profiles",
}
_SPLITS = {"train": "train", "valid": "valid", "val": "valid", "eval": "valid", "test": "test"}


def __getattr__(name: str) -> object:
    """Imports the classes for plugins on first use, so that `import tmon` stays quick."""
    if name not in _FOR_PLUGINS:
        raise AttributeError(f"module 'tmon' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_FOR_PLUGINS[name], __name__), name)


def open(
    source: int | str | os.PathLike[str],
    *,
    steps: int | None = None,
    only: str | Sequence[str] = (),
    watch: str | Sequence[str] = (),
    rules: str | Sequence[str] = (),
    plugin: str | Sequence[str] = (),
    timeout_s: float = 60,
) -> OpenedRun:
    """Reads a path, or watches the job of a pid for `steps` whole steps (1). The options are the commands'.

    Its methods, such as `findings()`, `steps()` and `batch()`, return what the commands print, as lists of dicts
    for `pandas.DataFrame`. It raises TmonError for a source that cannot be used.
    """
    from .api import OpenedRun, several
    from .rules.rule_file import read_config

    config = read_config(several(watch), several(rules), several(plugin))
    return OpenedRun(source, steps, only, config, timeout_s)


def enable(
    *,
    record: str | None = None,
    hunt: bool = False,
    hunt_on_fault: bool = False,
    every: int | None = None,
    keep_batches: bool = False,
) -> None:
    """Lets `tmon attach` into this process without ptrace rights, as `tmon run` does.

    The probe sleeps until a viewer comes, unless an option asks for work: they are those of `tmon run`.
    """
    import os

    from .probe.startup.entry import load

    request = load("feed.request").Request(
        record=record and os.path.abspath(record),
        hunt=hunt,
        hunt_on_fault=hunt_on_fault,
        every=every,
        keep_batches=keep_batches,
    )
    load("probe.startup.launch").enable(request)


def log(split: str = "train", epoch: int | None = None, **metrics: object) -> None:
    """Adds named terms of the objective, as numbers or one-element tensors. Never waits for the device.

    Each is averaged over its epoch. Call it before backward, and a term that goes NaN is named.
    """
    if split not in _SPLITS:
        raise ValueError(f"split must be train, valid or test, not {split!r}")
    torch = sys.modules.get("torch")
    if torch is None or torch.compiler.is_compiling():
        return
    agent = getattr(sys.modules.get("_tmon_probe_3.probe.service.agent"), "current", None)
    if agent is not None:
        agent.log(_SPLITS[split], epoch, metrics)
