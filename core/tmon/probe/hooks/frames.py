"""Reads the job's call stack: the variables of its training loop, and the line of its code that is running."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

_OURS = os.path.abspath(os.path.join(__file__, "..", "..", "..")) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STDLIB = os.path.dirname(os.__file__) + os.sep


def stack() -> Iterator[FrameType]:
    """The frames that are not ours, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OURS):
            yield frame
        frame = frame.f_back


def callers() -> list[FrameType]:
    """All frames, ours too, innermost first. It is for every step, where `stack` would be slow."""
    found: list[FrameType] = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        found += (frame,)
        frame = frame.f_back
    return found


def count_of(code: CodeType) -> int:
    """How many calls of this code the thread is inside."""
    count = 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is code:
            count += 1
        frame = frame.f_back
    return count


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's variables, which leaves the frame as it was."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    # Before Python 3.13, f_locals refills the very dict that `locals()` gave the job, and that dict then
    # keeps every tensor in it alive.
    if frame.f_trace is not None or _uses_its_locals(code):
        return {}
    snapshot = frame.f_locals
    copy = dict(snapshot)
    snapshot.clear()
    return copy


@functools.lru_cache(maxsize=1024)
def _uses_its_locals(code: CodeType) -> bool:
    builtins = {"locals", "vars", "exec", "eval"}
    if builtins.isdisjoint(code.co_names):
        return False
    return any(op.opname == "LOAD_GLOBAL" and op.argval in builtins for op in dis.get_instructions(code))


def attributes(value: object) -> dict[str, Any]:
    """An object's own attributes, read without running any of its code."""
    if issubclass(type(value), dict):
        return dict(dict.items(value))  # type: ignore[arg-type]
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def is_users_file(file: str) -> bool:
    if file.startswith((_OURS, _TORCH, "<frozen", "<eval_with_key")) or "torchinductor_" in file:
        return False
    return not file.startswith(_STDLIB) or "-packages" in file


def is_own_file(file: str) -> bool:
    """Whether a file is the job's own, and not an installed library's."""
    return is_users_file(file) and "-packages" + os.sep not in file and not file.startswith("<")


def own_lines() -> tuple[str, ...]:
    """Returns the `file:line` of each frame of the job's own code, innermost first, or else of its libraries'."""
    places = [(frame.f_code.co_filename, frame.f_lineno) for frame in stack()]
    own = [place for place in places if is_own_file(place[0])]
    return tuple(f"{file}:{line}" for file, line in own or places if is_users_file(file))


def own_line() -> str | None:
    """Returns the line of the job's code to which a finding on the present call should point."""
    return next(iter(own_lines()), None)


def definition_of(function: object) -> str | None:
    """Returns the `file:line` at which a function begins, if it is the job's own."""
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code and is_own_file(code.co_filename) else None
