"""Finds a NaN or Inf that the job has refused to pass to backward. It is still among the job's variables."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from ...hooks import frames
from ...kernels import readable, summarize
from ...steps.pending import PATIENCE_S, Scalars

Variables = dict[str, Any]

_MAX_OBJECTS = 5000
_MAX_ITEMS = 128
_MAX_DEPTH = 2
_NAMES_A_BAD_VALUE = re.compile(r"(?<![a-z])(nans?|infs?|(in|non)?finite)(?![a-z])", re.IGNORECASE)
_CHECKS = AssertionError, ValueError, ArithmeticError, RuntimeError


def bad_losses(scopes: Iterable[Variables], since_nr: int | None) -> list[Tensor]:
    """Returns the scalars that are NaN or +Inf, of those made since autograd's sequence number was `since_nr`."""
    losses = [tensor for tensor in _results(scopes, since_nr, _MAX_DEPTH) if tensor.numel() == 1]
    if not losses or not (scalars := Scalars(losses)).batch.wait(PATIENCE_S):
        return []
    return [loss for loss, value in zip(losses, scalars.values()) if not value < math.inf]


def rejected_tensors(error: BaseException, innermost: Variables, since_nr: int | None) -> list[Tensor]:
    """Returns the tensors with a NaN in the function that raised, as when a distribution refuses its logits."""
    if not isinstance(error, _CHECKS) or "memory" in _text_of(error):
        return []
    return [tensor for tensor in _results([innermost], since_nr, 0) if summarize(tensor).nan]


def names_a_bad_value(error: BaseException | None) -> bool:
    return error is not None and bool(_NAMES_A_BAD_VALUE.search(_text_of(error)))


def _text_of(error: BaseException) -> str:
    return " ".join(part for part in error.args if isinstance(part, str))


def _results(scopes: Iterable[Variables], since_nr: int | None, max_depth: int) -> Iterator[Tensor]:
    """Yields the tensors with a graph, also from containers and attributes. It runs none of the job's code."""
    waiting = deque((value, 0) for scope in scopes for value in scope.values())
    seen: dict[int, object] = {}
    while waiting and len(seen) < _MAX_OBJECTS:
        value, depth = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if type(value) is not Tensor:
            if depth < max_depth:
                waiting += ((item, depth + 1) for item in _items_of(value))
            continue
        node: Any = value.grad_fn
        is_new = node is not None and node._sequence_nr() >= (since_nr or 0)
        if is_new and value.is_floating_point() and readable(value) is value:
            yield value


def _items_of(value: Any) -> list[object]:
    kind = type(value)
    if issubclass(kind, (type, ModuleType, FunctionType)):
        return []
    if issubclass(kind, (list, tuple)):
        items = list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value)
    else:
        items = iter(dict.values(value if issubclass(kind, dict) else frames.attributes(value)))
    return list(islice(items, _MAX_ITEMS))
