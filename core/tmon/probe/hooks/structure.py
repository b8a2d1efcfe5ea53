"""Finds the tensors in whatever a module takes or returns."""

from __future__ import annotations

import dataclasses
from collections import UserDict
from itertools import islice

from torch import Tensor

_MAX_ITEMS = 64
_DEEPEST = 4


def items_in(value: object) -> list[tuple[object, object]]:
    """The first items of a sequence, a mapping or a dataclass, each with its key. Nothing for any other value."""
    if isinstance(value, (tuple, list)):
        return list(enumerate(value[:_MAX_ITEMS]))
    if isinstance(value, dict):
        return list(islice(dict.items(value), _MAX_ITEMS))
    if issubclass(type(value), UserDict):  # As a tokenizer returns.
        return items_in(vars(value).get("data"))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)[:_MAX_ITEMS]
        return [(field.name, getattr(value, field.name, None)) for field in fields]
    return []


def tensors_in(value: object, path: str = "", depth: int = 0) -> list[tuple[str, Tensor]]:
    """The tensors in a value, each with its place: `[0]`, `[logits]`, `[1][0]`, or nothing for a bare tensor."""
    if isinstance(value, Tensor):
        return [(path, value)]
    found: list[tuple[str, Tensor]] = []
    for key, item in items_in(value) if depth < _DEEPEST else ():
        if item is not None:
            found += tensors_in(item, f"{path}[{key}]", depth + 1)
    return found
