"""The size of a batch, from whatever structure a DataLoader yields or a model takes."""

from __future__ import annotations

from collections import UserDict
from itertools import islice
from typing import Any

from torch import Tensor

from ..torch_api import frames

_MOST_ITEMS = 8
_DEEPEST = 3


def shapes_in(value: Any, depth: int = 0) -> list[tuple[int, ...]]:
    """Of its first few plain tensors, scalars left out. It runs none of the job's code."""
    kind = type(value)
    if kind is Tensor:
        return [] if value.is_nested or not value.dim() else [value.shape]
    if depth == _DEEPEST:
        return []
    if issubclass(kind, tuple | list):
        items = (tuple if issubclass(kind, tuple) else list).__iter__(value)
    elif issubclass(kind, dict):
        items = iter(dict.values(value))
    elif issubclass(kind, UserDict):  # As a tokenizer returns.
        return shapes_in(frames.attributes(value).get("data"), depth)
    else:
        return []
    return [shape for item in islice(items, _MOST_ITEMS) for shape in shapes_in(item, depth + 1)]


def samples_in(batch: object, batch_size: int | None) -> int | None:
    """`batch_size` is the loader's, if it has one. A pass's last batch may be smaller."""
    shapes = shapes_in(batch)
    leading = {shape[0] for shape in shapes}
    if batch_size is not None and (not shapes or any(batch_size in shape[:2] for shape in shapes)):
        return batch_size if shapes else None
    if len(leading) != 1:
        return None
    # One row may be many samples that a collate function has packed together.
    count = leading.pop()
    return count if batch_size is None or 1 < count < batch_size else None
