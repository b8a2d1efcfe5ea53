"""Finds the random generators that a dataset can draw from, and reads their states without running its code."""

from __future__ import annotations

import dis
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from ...hooks import frames

_MAX_DEPTH = 6
_MAX_OBJECTS = 2000
_MAX_ITEMS = 32  # Of one container.
_MAX_GENERATORS = 8
_HOLDS_NOTHING = (str, bytes, int, float, type(None), type, ModuleType, torch.Tensor)


class HeldGenerator(NamedTuple):
    """A generator, with the path to it and the line of the job's code that uses it."""

    path: str
    generator: Any
    source: str | None = None


def global_generators() -> list[HeldGenerator]:
    found = [
        HeldGenerator("torch", torch.default_generator),
        HeldGenerator("random", vars(random)["_inst"]),
    ]
    numpy = sys.modules.get("numpy.random.mtrand")
    if numpy is not None:
        found.append(HeldGenerator("numpy.random", numpy._rand))
    return found


def generators_in(roots: dict[str, object]) -> list[HeldGenerator]:
    """Searches attributes, containers, closures, and the globals that the job's own methods name."""
    found: list[HeldGenerator] = []
    seen = {id(each.generator) for each in global_generators()}
    # Each value comes with the path to it, the line that uses it, and its depth.
    waiting: deque[tuple[str, object, str | None, int]] = deque(
        (name, root, None, 0) for name, root in roots.items()
    )
    kinds = _generator_classes()
    while waiting and len(seen) < _MAX_OBJECTS and len(found) < _MAX_GENERATORS:
        path, value, source, depth = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) in kinds:
            found.append(HeldGenerator(path, value, source))
        elif depth < _MAX_DEPTH:
            for child_path, child, line in _children_of(path, value):
                if not issubclass(type(child), _HOLDS_NOTHING):
                    waiting.append((child_path, child, line or source, depth + 1))
    return found


def state_of(generator: Any) -> int:
    """Returns a hash of a generator's state."""
    if isinstance(generator, torch.Generator):
        return zlib.crc32(bytes(generator.get_state().tolist()))
    if isinstance(generator, random.Random):
        return zlib.crc32(pickle.dumps(generator.getstate()))
    bits = getattr(generator, "bit_generator", None) or generator._bit_generator
    return zlib.crc32(pickle.dumps(bits.state))


def _generator_classes() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy.random")
    of_numpy = () if numpy is None else (numpy.RandomState, numpy.Generator)
    return torch.Generator, random.Random, *of_numpy


def _children_of(path: str, value: Any) -> Iterator[tuple[str, object, str | None]]:
    """Yields the values that one refers to, each with its path and, if known, the job's line that reads it."""
    kind = type(value)
    if kind in (list, tuple):
        yield from ((f"{path}[{at}]", item, None) for at, item in enumerate(value[:_MAX_ITEMS]))
    elif kind is MethodType:
        yield path, value.__self__, None
    elif kind is FunctionType:
        yield from _variables_of(value)
    else:
        methods = _own_methods(kind)
        lines = _first_lines(each.__code__ for each in methods)
        members = {
            name: member for each in kind.__mro__ for name, member in vars(each).items() if name in lines
        }
        for name, child in islice({**frames.attributes(value), **members}.items(), 4 * _MAX_ITEMS):
            if type(name) is str and not isinstance(members.get(name), FunctionType):
                yield f"{path}.{name}", child, lines.get(name)
        for method in methods:
            yield from _variables_of(method)


def _own_methods(kind: type) -> list[FunctionType]:
    """Returns the methods that the job's own files define for a class. `__init__` does not run in a worker."""
    return [
        member
        for each in kind.__mro__
        for name, member in vars(each).items()
        if type(member) is FunctionType and name != "__init__" and frames.definition_of(member)
    ]


def _variables_of(function: FunctionType) -> Iterator[tuple[str, object, str | None]]:
    """Yields the globals and the variables of enclosing functions that one of the job's own functions names."""
    if not frames.definition_of(function):
        return
    code = function.__code__
    values = {name: function.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # It is not assigned yet.
            continue
    lines = _first_lines([code])
    yield from ((name, value, lines.get(name)) for name, value in values.items())


def _first_lines(codes: Iterable[CodeType]) -> dict[str, str]:
    """Returns the `file:line` on which each attribute or variable is first read."""
    lines: dict[str, str] = {}
    for code in codes:
        starts = dict(dis.findlinestarts(code))
        line = code.co_firstlineno
        for instruction in dis.get_instructions(code):
            line = starts.get(instruction.offset) or line
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF"):
                lines.setdefault(instruction.argval, f"{code.co_filename}:{line}")
    return lines
