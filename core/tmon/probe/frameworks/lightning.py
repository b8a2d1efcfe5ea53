"""Lightning's Trainer, under both of its package names."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

from ..hooks import frames
from .adapter import Adapter, Args, Keywords, Loop
from .logged_names import split_and_metric


class Lightning(Adapter):
    """Reads the Trainer's step and epoch, and passes on what the job logs through it."""

    FILES = ("lightning/pytorch/loops/", "pytorch_lightning/loops/")

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._trainer: Callable[[], Any] = lambda: None
        self._connectors: set[type] = set()  # Those whose `log_metrics` is wrapped.

    def follow(self, owner: Any) -> bool:
        trainer = frames.attributes(owner).get("trainer")
        connector = type(getattr(trainer, "_logger_connector", None))
        if not hasattr(connector, "log_metrics"):
            return False
        if connector not in self._connectors:
            self._connectors.add(connector)
            self.loop.hooks.around(connector, "log_metrics", self.loop.guard(self._on_log), None)
        self._trainer = weakref.ref(trainer)
        self.loop.last_number = _last_number(trainer)
        return True

    def read(self) -> None:
        trainer = self._trainer()
        # The public properties for these would each be a call.
        if trainer is None or trainer.state.stage is None:
            self.loop.number = None
            self.loop.epoch = None
            return
        self.loop.number = getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", None)
        self.loop.epoch = trainer.fit_loop.epoch_progress.current.processed

    def _on_log(self, args: Args, keywords: Keywords) -> None:
        epoch = args[0].trainer.current_epoch
        for name, value in dict(args[1] if len(args) > 1 else keywords["metrics"]).items():
            named = split_and_metric(name.removesuffix("_epoch").removesuffix("_step"))
            if named is not None:
                self.loop.listener.on_logged(*named, epoch, name.endswith("_epoch"), value)


def _last_number(trainer: Any) -> int | None:
    """Works out the last step without `estimated_stepping_batches`, which may set up the DataLoader again."""
    batches = trainer.num_training_batches / trainer.accumulate_grad_batches
    by_epochs = math.ceil(batches) * (trainer.max_epochs or 0) if math.isfinite(batches) else 0
    limits = [limit for limit in (by_epochs, trainer.max_steps) if limit > 0]
    return min(limits) - 1 if limits else None
