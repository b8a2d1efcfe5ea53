"""Hugging Face's Trainer, with the trainers that extend it, such as TRL's.

Accelerate needs nothing here: it divides the loss before backward, and steps a torch optimizer.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ...common.epochs import epoch_of_last_step, epoch_of_next_step
from ...common.metric_names import is_objective
from ...events import BATCH, SO_FAR, Metric
from .adapter import Adapter, Loop
from .logged_names import split_and_metric


class HuggingFace(Adapter):
    """Reads the Trainer's step, epoch and history of logs."""

    FILES = ("transformers/trainer.py",)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._trainer: Callable[[], Any] = lambda: None
        self._history: list[Any] = []  # It holds plain data, and only ever grows.
        self._taken_from = self._history
        self._taken = 0

    def follow(self, owner: Any) -> bool:
        if not isinstance(getattr(getattr(owner, "state", None), "log_history", None), list):
            return False
        self._trainer = weakref.ref(owner)
        self._history = owner.state.log_history
        self.loop.last_number = owner.state.max_steps or None
        return True

    def read(self) -> None:
        trainer = self._trainer()
        if trainer is None or not getattr(trainer, "is_in_train", True):
            self.loop.number = None
            self.loop.epoch = None
            return
        state = trainer.state
        self._history = state.log_history  # Each call of `train` starts a new one.
        self.loop.number = state.global_step + 1  # Its logs count a step once it is done.
        self.loop.epoch = epoch_of_next_step(state.epoch or 0)

    def take_metrics(self) -> Iterator[Metric]:
        history = self._history
        start = self._taken if history is self._taken_from else 0
        entries = history[start:]
        self._taken_from = history
        self._taken = start + len(entries)
        for entry in entries:
            if "train_runtime" not in entry:  # The closing summary covers the whole run, and not a step.
                yield from _metrics_of(dict(entry))


def cosine_length_of(scheduler: object) -> int | None:
    """Returns the steps over which Hugging Face's cosine schedule falls once, or None for any other scheduler.

    That schedule is a LambdaLR of a partial function.
    """
    function = next(iter(vars(scheduler).get("lr_lambdas", ())), None)
    settings = getattr(function, "keywords", {})
    length = settings.get("num_training_steps") if settings.get("num_cycles") == 0.5 else None
    return None if length is None else int(length)


def _metrics_of(entry: dict[str, Any]) -> Iterator[Metric]:
    epoch = None if entry.get("epoch") is None else epoch_of_last_step(entry["epoch"])
    for name, value in entry.items():
        named = split_and_metric(name)
        if named is not None and isinstance(value, int | float):
            split, metric = named
            covers = BATCH if split == "train" and is_objective(metric) else SO_FAR
            yield Metric(
                "", epoch, entry.get("step"), split, metric, float(value), text=str(entry), covers=covers
            )
