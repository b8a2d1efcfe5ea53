"""Finds the containers that no variable of a running function leads to: registries and caches."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ...hooks import frames
from .source_lines import Scope

_CONTAINERS = frozenset((dict, list, set, deque, OrderedDict, defaultdict))
_LRU_CACHE: type = type(functools.lru_cache(len))
_MAX_COUNTED_OBJECTS = 1000


class Registry(NamedTuple):
    """A global, an attribute of a class, or the cache of a function."""

    path: str
    name: str
    scope: Scope  # The function, the class or the file whose code adds to it.
    value: Any


def registries(with_libraries: bool) -> Iterator[Registry]:
    """Yields those of the job's own modules. Those of its libraries take about a tenth of a second more."""
    for module_name, module in list(sys.modules.items()):
        if type(module) is not ModuleType:
            continue
        file = vars(module).get("__file__")
        if type(file) is not str or not frames.is_users_file(file):
            continue
        is_own = frames.is_own_file(file)
        if is_own or with_libraries:
            prefix = "" if module_name in ("__main__", "__mp_main__") else f"{module_name}."
            yield from _members(dict(vars(module)), prefix, file, module_name, is_own)


def _members(
    members: dict[str, Any], prefix: str, scope: type | str, module_name: str, is_own: bool
) -> Iterator[Registry]:
    for name, value in members.items():
        kind = type(value)
        if kind in (staticmethod, classmethod):
            value = value.__func__
            kind = type(value)
        if kind is FunctionType:
            if is_own:
                yield from _held_by_function(f"{prefix}{name}", value)
        elif kind is _LRU_CACHE:
            code = getattr(value.__wrapped__, "__code__", scope)
            yield Registry(f"{prefix}{name}.cache", "", code, _entries_of(value))
        elif issubclass(kind, type):
            own = type.__getattribute__(value, "__dict__")
            if type(scope) is str and type(own.get("__module__")) is str and own["__module__"] == module_name:
                yield from _members(dict(own), f"{prefix}{name}.", value, module_name, is_own)
        elif is_own or (type(kind) is type and kind in _CONTAINERS and len(value) > 1):
            yield Registry(f"{prefix}{name}", str(name), scope, value)


def _held_by_function(path: str, function: FunctionType) -> Iterator[Registry]:
    """Yields a function's closure, default arguments and attributes, where a cache written by hand may live."""
    code = function.__code__
    values = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ())))
    values |= vars(function)
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            values[name] = cell.cell_contents
    return (Registry(f"{path}.{name}", name, code, value) for name, value in values.items())


def _entries_of(cache: Any) -> deque[object]:
    """Returns a stand-in for an `lru_cache`, with its length and its limit, whose items are all one of its entries."""
    _, _, limit, length = cache.cache_info()
    if length < 2:
        return deque()
    parts = [each for each in gc.get_referents(cache) if not isinstance(each, type)]
    entry: object = tuple(parts[:2])  # A bounded cache refers first to its oldest key and result.
    if limit is None:
        tables = (each for each in parts if type(each) is dict and each is not vars(cache))
        entry = next(reversed(next(tables, {}).items()), None)
    return deque([entry] * length, limit)


def count_objects(item: object) -> int:
    """Returns how many objects an item leads to, up to a limit. It stands for a size that cannot be read."""
    seen = {id(item)}
    waiting = deque([item])
    while waiting and len(seen) < _MAX_COUNTED_OBJECTS:
        for each in gc.get_referents(waiting.popleft())[:_MAX_COUNTED_OBJECTS]:
            if id(each) not in seen and not issubclass(type(each), (type, ModuleType, FunctionType)):
                seen.add(id(each))
                waiting.append(each)
    return min(len(seen), _MAX_COUNTED_OBJECTS)
