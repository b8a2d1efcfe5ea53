"""What a rule keeps for each optimizer's curve."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST = 64


class Curves(Generic[T]):
    """Makes an entry on first use. Some jobs make optimizers without end, so the longest unused are dropped."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._entries: dict[Hashable, T] = {}

    def __getitem__(self, curve: Hashable) -> T:
        entry = self._entries[curve] = self._entries.pop(curve, None) or self._make()
        if len(self._entries) > _MOST:
            del self._entries[next(iter(self._entries))]
        return entry

    def __setitem__(self, curve: Hashable, entry: T) -> None:
        self._entries[curve] = entry
