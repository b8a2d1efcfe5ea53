"""Tells a list of observers of each point of a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..kernels import Skipped
from .observer import Observer

_POINTS = [name for name, member in vars(Observer).items() if callable(member) and not name.startswith("_")]


class Observers:
    """Calls only the methods that each observer overrides, in the order of the list."""

    def __init__(self, observers: Sequence[Observer], on_skipped: Callable[[], None]) -> None:
        self._on_skipped = on_skipped
        self._methods: dict[str, list[Callable[..., object]]] = {
            point: [getattr(each, point) for each in observers if _overrides(each, point)]
            for point in _POINTS
        }

    def tell(self, point: Callable[..., object], *arguments: Any) -> None:
        """`point` is a method of Observer. Lack of memory costs one observer its measurement, and no more."""
        for method in self._methods[point.__name__]:
            try:
                method(*arguments)
            except (Skipped, torch.cuda.OutOfMemoryError):
                self._on_skipped()

    def stop(self) -> bool:
        """Whether every one has stopped."""
        stopped = [stop() for stop in self._methods["stop"]]
        return all(stopped)


def _overrides(observer: Observer, point: str) -> bool:
    return getattr(type(observer), point) is not getattr(Observer, point)
