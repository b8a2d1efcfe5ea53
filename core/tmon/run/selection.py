"""`--only`, for data that has been stored whole: keeps what is of some modules and of those inside them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import compress

from ..common.names import glob_pattern, lineage, module_of
from ..events import Event, Finding, Profile, Sample, Unread
from ..events.summary import WIDTH
from .tensor_set import Tensor, TensorSet

_ROW_BYTES = 8 * WIDTH
_DELEGATED = ("statistic", "history", "validation", "select", "detail", "lines", "channel_dim", "passed_on")


class Selection:
    """The modules that `--only` selects, matched as the probe does. With no globs it is false, and keeps everything."""

    def __init__(self, globs: Sequence[str] = ()) -> None:
        self.globs = tuple(globs)
        self._patterns = list(map(glob_pattern, globs))
        self._covered: dict[str, bool] = {}

    def __bool__(self) -> bool:
        return bool(self.globs)

    def covers(self, module: str | None) -> bool:
        module = module or ""
        if module not in self._covered:
            matches = (pattern.match(path) for pattern in self._patterns for path in lineage(module))
            self._covered[module] = not self or any(matches)
        return self._covered[module]

    def has(self, tensor: str) -> bool:
        return self.covers(module_of(tensor))

    def of_event(self, event: Event) -> Event | None:
        """Returns the selected part of an event, or None. A NaN's finding is kept whatever is selected."""
        match event:
            case Finding() if event.tensor is not None and event.rule != "non_finite":
                return event if self.has(event.tensor) or self.covers(event.tensor) else None
            case Sample():
                return self._of_sample(event)
            case Unread():
                return dataclasses.replace(event, names=list(filter(self.has, event.names)))
            case Profile():
                return dataclasses.replace(event, modules=[m for m in event.modules if self.covers(m.module)])
        return event

    def _of_sample(self, sample: Sample) -> Sample | None:
        kept = list(map(self.has, sample.names))
        rows = (sample.rows[at : at + _ROW_BYTES] for at in range(0, len(sample.rows), _ROW_BYTES))
        columns = {
            name: list(compress(getattr(sample, name), kept))
            for name in ("names", "types", "shapes", "dtypes", "remarks")
        }
        selected = dataclasses.replace(sample, rows=b"".join(compress(rows, kept)), **columns)  # type: ignore[arg-type]
        return selected if any(kept) else None

    def of_tensors(self, tensors: TensorSet) -> TensorSet:
        return _SelectedTensors(tensors, self) if self else tensors


class _SelectedTensors(TensorSet):
    """Those of a file's tensors that are selected."""

    def __init__(self, tensors: TensorSet, selection: Selection) -> None:
        self._tensors = tensors
        self._selection = selection
        self._names: tuple[list[str], int, list[str]] = [], 0, []  # All of them, their number, and ours.
        self.history_axis = tensors.history_axis
        self.in_natural_order = tensors.in_natural_order
        for method in _DELEGATED:
            setattr(self, method, getattr(tensors, method))

    def names(self) -> list[str]:
        names = self._tensors.names()
        if names is not self._names[0] or len(names) != self._names[1]:
            self._names = names, len(names), list(filter(self._selection.has, names))
        return self._names[2]

    def get(self, name: str) -> Tensor | None:
        return self._tensors.get(name) if self._selection.has(name) else None

    def unread(self) -> Mapping[str, str]:
        return {name: reason for name, reason in self._tensors.unread().items() if self._selection.has(name)}

    def for_importance(self) -> TensorSet:
        tensors = self._tensors.for_importance()
        return self if tensors is self._tensors else _SelectedTensors(tensors, self._selection)
