"""Finds the tensors in whatever a module takes or returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from torch import Tensor

_MOST_ITEMS = 64
_DEEPEST = 4


def tensors_in(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each with its place: `[0]`, `[logits]`, `[1][0]`, or nothing for a bare tensor."""
    if isinstance(value, Tensor):
        yield path, value
        return
    items: list[tuple[object, object]] = []
    if isinstance(value, dict):
        items = list(dict.items(value))
    elif isinstance(value, tuple | list):
        items = list(enumerate(value[:_MOST_ITEMS]))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if depth < _DEEPEST:
        for key, item in items[:_MOST_ITEMS]:
            yield from tensors_in(item, f"{path}[{key}]", depth + 1)
