"""Callbacks of Python's garbage collector, and a guard against collections on the probe's threads."""

from __future__ import annotations

import contextlib
import gc
import os
import time
from _thread import get_ident
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from types import ModuleType
from typing import Any

from ...common.threads import HiddenThread

_SLEEP_S = 0.001
_MAX_SLEEPS = 5000  # A finalizer may be waiting for a lock that the waiting thread holds.


def collector_callback(start: Iterator[object], stop: Iterator[object]) -> Callable[..., object]:
    """Returns a function for `gc.callbacks` that advances one iterator before each collection, and one after it.

    They must be made of C callables alone. In Python code, the GIL could pass to another thread, or a signal's
    handler could run, whose exception the collector would swallow.

    The collector calls `callback(phase, info)`, which here is `getattr(phases, phase, info)`.
    """
    properties = {"start": property(partial(next, start)), "stop": property(partial(next, stop))}
    return partial(getattr, type("Phases", (), properties)())


class CollectionGuard:
    """Makes `gc.collect` and `os.fork` wait for a collection that is under way on a thread of the probe's.

    An allocation on any thread can start a collection, which releases the GIL when it frees a tensor. Meanwhile
    `gc.collect()` would do nothing and leave a dropped model alive, and a forked child could never collect.
    The functions are replaced only for the length of such a collection.
    """

    def __init__(self) -> None:
        self._stand_ins = _StandIn(gc, "collect"), _StandIn(os, "fork")
        self._restore = zip(*(each.restore for each in self._stand_ins))
        self._callback = collector_callback(zip(*(each.install for each in self._stand_ins)), self._restore)
        gc.callbacks.insert(0, self._callback)  # A job may pop its own callback off the end.

    def remove(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)
        next(self._restore)


class _StandIn:
    """Takes the place of a module's function. A call waits until the function has been restored, and then runs it."""

    def __init__(self, module: ModuleType, name: str) -> None:
        self._module = module
        self._name = name
        self._original = getattr(module, name)
        on_our_thread = map(HiddenThread.idents.__contains__, iter(get_ident, None))
        self.install = self._replacements(self._original, self, on_our_thread)
        self.restore = self._replacements(self, self._original, repeat(True))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if get_ident() not in HiddenThread.idents:  # Otherwise a finalizer of that collection is calling.
            for _ in range(_MAX_SLEEPS):
                if getattr(self._module, self._name) is not self:
                    break
                time.sleep(_SLEEP_S)
            else:
                next(self.restore)
        return self._original(*args, **kwargs)

    def _replacements(self, old: object, new: object, wanted: Iterator[bool]) -> Iterator[object]:
        """Returns an iterator whose every step does `if next(wanted) and module.name is old: module.name = new`."""
        current = map(vars(self._module).get, repeat(self._name))
        chosen = map({(True, id(old)): new}.get, zip(wanted, map(id, current)), current)
        return map(partial(setattr, self._module, self._name), chosen)
