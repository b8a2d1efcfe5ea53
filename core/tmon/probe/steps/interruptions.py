"""The time that Python's garbage collector and torch.compile take from a step, in whichever phase."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Sequence
from typing import Any

from ..hooks.stretches import Stretches
from .task import Context, Task


class Interruptions(Task):
    """Logs collections and compilations as they happen. They are shared out among steps as the rows are made."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.collections = Stretches()
        self.compilations = context.hooks.compilations
        self._callback = self.collections.gc_callback()
        self._latest: tuple[int, dict[str, list[Any]]] | None = None

    def start(self) -> None:
        gc.callbacks.insert(0, self._callback)  # A job may pop its own callback off the end.

    def figures_of(self, numbers: Sequence[int], ends: Sequence[float]) -> dict[str, list[Any]]:
        """Returns two columns of the rows of these steps. Call it for the rows in order, on one thread at a time."""
        if self._latest is not None and self._latest[0] == numbers[-1]:  # The row is being sent again.
            return self._latest[1]
        figures: dict[str, list[Any]] = {
            "gc_s": self.collections.take_until(ends),
            "compile_s": [seconds or None for seconds in self.compilations.take_until(ends)],
        }
        self._latest = numbers[-1], {name: column[-1:] for name, column in figures.items()}
        return figures

    def abandon(self) -> None:
        self.stop()

    def stop(self) -> bool:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)
        return True
