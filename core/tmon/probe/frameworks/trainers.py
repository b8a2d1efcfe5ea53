"""Finds which libraries run the job's training loop, and puts the probe's questions to their adapters."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from types import CodeType, FrameType
from typing import Any, Protocol

from torch import Tensor

from ...events import Metric
from ..hooks import frames
from ..hooks.guard import Guard
from ..hooks.hooks import Hooks
from .adapter import Adapter, Loop, Losses
from .megatron import is_freed
from .registry import ADAPTERS


class _Models(Protocol):
    """The part of the job's models that is needed here."""

    engines: Collection[Any]


class Trainers(Loop):
    """Holds the adapters. It keeps no trainer, model or frame alive. Its numbers are None without a trainer."""

    def __init__(self, hooks: Hooks, guard: Guard, models: _Models) -> None:
        super().__init__(hooks, guard)
        self.followed: Adapter | None = None  # The adapter of the trainer that the latest look found.
        self._models = models
        self._adapters = [kind(self) for kind in ADAPTERS]
        self._uninstalled = [adapter for adapter in self._adapters if adapter.LIBRARY]
        self._by_code: dict[int, tuple[CodeType, Adapter | None]] = {}  # By the code's id.

    @property
    def engine(self) -> Any:
        """The engine that trains, if there is one. It handles the gradients and makes the updates itself."""
        return next((each for each in self._models.engines if self.meet(each)), None)

    def meet(self, engine: object) -> bool:
        """Offers an engine to the adapters, and returns whether one of them follows it, as it does if it trains."""
        return any(adapter.follow(engine) for adapter in self._adapters if not adapter.FILES)

    def install(self) -> None:
        """Installs the adapters of libraries that the job has imported. Call it as an attended step begins."""
        for adapter in [each for each in self._uninstalled if each.LIBRARY in sys.modules]:
            self._uninstalled.remove(adapter)
            adapter.install(sys.modules[adapter.LIBRARY])

    def look(self, stack: list[FrameType]) -> None:
        """Looks for a trainer among the running functions. On later steps, `followed.read()` is enough."""
        self.followed = None
        self.number = None
        self.epoch = None
        self.last_number = None
        for engine in self._models.engines:
            self.meet(engine)
        for frame in stack:
            adapter = (self._by_code.get(id(frame.f_code)) or self._classify(frame.f_code))[1]
            if adapter is not None and adapter.follow(frames.variables(frame).get("self")):
                self.followed = adapter
                adapter.read()
                return

    def _classify(self, code: CodeType) -> tuple[CodeType, Adapter | None]:
        owners = (each for each in self._adapters if any(part in code.co_filename for part in each.FILES))
        self._by_code[id(code)] = code, next(owners, None)
        return self._by_code[id(code)]

    def losses(self, roots: list[Tensor], gradients: Sequence[object]) -> Losses:
        """Finds the losses among the roots of a backward. `gradients` has one for each root, or is empty."""
        losses = Losses(roots) if self.driver is None else self.driver.losses(roots, gradients)
        if gradients and any(map(is_freed, losses.tensors)):
            return losses._replace(tensors=[])
        return losses

    def take_metrics(self) -> list[Metric]:
        """Returns what the libraries have logged since the last call. One thread at a time may call it."""
        return [metric for adapter in self._adapters for metric in adapter.take_metrics()]
