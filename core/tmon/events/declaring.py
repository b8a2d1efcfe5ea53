"""The decorator that declares an event, or a part of one."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        """Only type checkers read it, and `typing` has it only from Python 3.11."""
        return lambda function: function


T = TypeVar("T", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def value_class(cls: T) -> T:
    """Makes a dataclass that compares and hashes by its fields. The type checker forbids changing them.

    `dataclass(frozen=True)` compiles six methods for each class, which for all the events was a third of a command's
    start-up time. This compiles only `__init__`, and shares the rest.
    """
    for name, method in (("__eq__", _equals), ("__hash__", _hash), ("__repr__", _repr)):
        setattr(cls, name, method)
    dataclasses.dataclass(eq=False, repr=False)(cls)
    return cls


def _equals(self: Any, other: object) -> Any:
    return vars(self) == vars(other) if type(other) is type(self) else NotImplemented


def _hash(self: Any) -> int:
    return hash(tuple(vars(self).values()))


def _repr(self: Any) -> str:
    fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
    return f"{type(self).__qualname__}({fields})"
