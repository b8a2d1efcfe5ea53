"""Finds a watchpoint's quantities in the tensors of files: checkpoints, histograms and diagnostics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

from ...events.diagnostics import FileTensor
from ...events.measurements import Measurement
from ...feed.watch_syntax import Condition, WatchList
from ...run.run import Run
from ...run.tensor_set import Tensor

Measure = Callable[[Condition], float | str]  # Gives a condition's quantity, or why it is not known.

_ABSENT = "not in this file"


def measured(tensor: Measurement) -> Measure:
    return lambda condition: condition.measure(tensor)


def unread(reason: str) -> Measure:
    """Stands for a tensor that exists and cannot be read."""
    return lambda _: f"it could not be read: {reason.rstrip('.')}"


def stored_tensors(run: Run, name: str, watches: WatchList) -> Iterator[tuple[str, Measure]]:
    """Yields the watched tensors in the files of one run."""
    if name in run.diagnostics:
        index = run.diagnostics[name]
        for each in filter(watches.on, index.names()):
            yield each, functools.partial(_diagnosed, index.tensor(each))
        return
    tensors = run.tensors.files[name]
    reasons = tensors.unread()
    for each in filter(watches.on, tensors.names()):
        tensor = None if each in reasons else tensors.get(each)
        if each in reasons:
            yield each, unread(reasons[each])
        elif tensor is not None and tensor.summary is not None:
            yield each, measured(Measurement(each, tensor.summary))
        elif tensor is not None:
            yield each, functools.partial(_statistic, tensor)


def _statistic(tensor: Tensor, condition: Condition) -> float | str:
    if condition.quantity == "max_min" and tensor.min is not None and tensor.max is not None:
        return tensor.max - tensor.min
    value: float | None = getattr(tensor, condition.quantity, None)
    return _ABSENT if value is None else value


def _diagnosed(tensor: FileTensor, condition: Condition) -> float | str:
    quantity = condition.quantity
    value: float | None
    if quantity in ("nan", "inf"):
        return "a diagnostics file does not count them" if tensor.non_finite else 0
    if quantity in ("abs_max", "max_min") and tensor.min is not None and tensor.max is not None:
        value = tensor.max - tensor.min if quantity == "max_min" else max(abs(tensor.min), abs(tensor.max))
        value = value if math.isfinite(tensor.min + tensor.max) else math.nan
    else:
        value = getattr(tensor, quantity, None)
    if value is None:
        return _ABSENT
    return value if math.isfinite(value) else "NaN or Inf has spoilt the file's statistic"
