"""Finds the line of the job's code that adds to a variable, by searching the text of the code that uses it."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

from ...hooks import frames

Scope = CodeType | type | str  # A function, a class, or the path of a file.


def source_of(name: str, scope: Scope, value: object) -> str | None:
    """Returns the line that adds to a variable, or the one that makes the objects which register themselves in it."""
    if isinstance(scope, CodeType) and not name:  # A cached function.
        return f"{scope.co_filename}:{scope.co_firstlineno}"
    if not isinstance(scope, type):
        return _line_that_adds(name, [scope])
    running = [frame.f_code for frame in frames.stack() if is_own_code(frame.f_code)]
    constructor = getattr(vars(scope).get("__init__"), "__code__", None)
    if vars(scope).get(name) is value and name in getattr(constructor, "co_names", ()):
        makes = re.compile(rf"(?<!class )\b{re.escape(scope.__name__)}\(")
        if line := _first_line(makes, dict.fromkeys(code.co_filename for code in running)):
            return line
    return _line_that_adds(name, [scope, *running])  # An object's list may be filled from outside its class.


def is_own_code(code: CodeType) -> bool:
    """Whether code is the job's own. That includes code with no file, such as a notebook's."""
    return frames.is_users_file(code.co_filename) and "-packages" not in code.co_filename


def _line_that_adds(name: str, scopes: Iterable[Scope]) -> str | None:
    """Returns the first line that adds to a variable, or that makes its new value from its old one."""
    if not name:
        return None
    word = rf"\b{re.escape(name)}\b(\[[^=]*\])?"
    adds = re.compile(
        rf"{word}(\.(append|appendleft|extend|add|insert|update|setdefault)\(|\s*\+=|(?<=\])\s*=[^=])"
        rf"|{word}\s*=[^=].*\b{re.escape(name)}\b"
    )
    return _first_line(adds, scopes)


def _first_line(pattern: re.Pattern[str], scopes: Iterable[Scope]) -> str | None:
    for scope in scopes:
        for file, first, last in _line_ranges_of(scope):
            lines = linecache.getlines(file)[first - 1 : last] if frames.is_users_file(file) else []
            for number, text in enumerate(lines, first):
                if pattern.search(text.partition("#")[0]):
                    return f"{file}:{number}"
    return None


def _line_ranges_of(scope: Scope) -> Iterator[tuple[str, int, int | None]]:
    """Yields the file, the first line and the last line of each piece of a scope's code."""
    if isinstance(scope, str):
        yield scope, 1, None
        return
    if isinstance(scope, type):
        members = (member for kind in scope.__mro__ for member in vars(kind).values())
        members = (each.__func__ if type(each) in (classmethod, staticmethod) else each for each in members)
        codes = [member.__code__ for member in members if type(member) is FunctionType]
    else:
        codes = [scope]
    for code in codes:
        last = max((line or 0 for _, _, line in code.co_lines()), default=0)
        yield code.co_filename, code.co_firstlineno, last
