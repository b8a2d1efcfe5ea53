"""Weak references to the job's objects that run no Python code, neither ours nor the job's.

The standard weak containers run Python code as an object is freed, which would swallow a signal handler's
exception. They also hash and compare their keys, which a class of the job's may forbid or redefine.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_CALL = operator.methodcaller("__call__")


def is_in(value: object, items: Iterable[object]) -> bool:
    """Returns `value in items` by identity, so that no `__eq__` of the job's is called."""
    return id(value) in map(id, items)


def when_freed(value: K, *calls: Callable[[], object]) -> weakref.ref[K]:
    """Returns a weak reference which, as long as it is kept, makes these calls when the value is freed.

    Each must be a C callable, such as a `functools.partial` of `setattr`. The callback is `next(iterator, reference)`.
    """
    return weakref.ref(value, functools.partial(next, map(list, [map(_CALL, calls)])))


class WeakTable(Generic[K, V]):
    """A mapping from objects, by their identity, that loses each entry when its object is freed."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[K], V]] = {}

    def __setitem__(self, key: K, value: V) -> None:
        self._entries[id(key)] = weakref.ref(key, functools.partial(self._entries.pop, id(key))), value

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[K]:
        return (key for key, _ in self.items())

    def get(self, key: K) -> V | None:
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def setdefault(self, key: K, value: V) -> V:
        if id(key) not in self._entries:
            self[key] = value
        return self._entries[id(key)][1]

    def discard(self, key: K) -> None:
        self._entries.pop(id(key), None)

    def items(self) -> Iterator[tuple[K, V]]:
        entries = self._entries.copy().values()
        return ((key, value) for reference, value in entries if (key := reference()) is not None)

    def values(self) -> list[V]:
        return [value for _, value in self._entries.copy().values()]


class WeakSet(WeakTable[K, None]):
    """A set of objects, by their identity and in the order in which they were added."""

    def __init__(self, keys: Iterable[K] = ()) -> None:
        super().__init__()
        self.update(keys)

    def add(self, key: K) -> None:
        self.setdefault(key, None)

    def update(self, keys: Iterable[K]) -> None:
        for key in keys:
            self.add(key)
