"""Turns the measurements of the latest profiled steps into a row for each module."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence

from ...events import ModuleCost
from ...names import TOP_LEVEL, lineage
from ..job.models import Models
from .profiled_step import ModuleFigures

_MOST_STEPS = 8


class ModuleTree:
    """A module's children are those that it holds, whoever calls them."""

    def __init__(self, models: Models) -> None:
        self.steps: deque[ModuleFigures] = deque(maxlen=_MOST_STEPS)
        self._models = models
        self._version = -1
        self._types: dict[str, str] = {}
        self._in_main: set[str] = set()
        self._holders: dict[str, Sequence[str]] = {}

    def refresh(self) -> None:
        sites = list(self._models.sites.values())
        if self._version == self._models.version and all(site.name in self._types for site in sites):
            return
        self._version, self._holders = self._models.version, {}
        self._types = {site.name: site.type for site in sites}
        self._in_main = {site.name for site in sites if site.model is not None and not site.model.prefix}

    def holders(self, name: str) -> Sequence[str]:
        """The module and all that hold it, outermost first."""
        found = self._holders.get(name)
        if found is None:
            root = [TOP_LEVEL] if name in self._in_main and name != TOP_LEVEL else []
            inner = [path for path in lineage(name) if path in self._types or path == name]
            found = self._holders[name] = [*root, *inner]
        return found

    def rows(self) -> list[ModuleCost]:
        """In the order in which they run."""
        self.refresh()
        steps = self.steps
        calls, forward = _means(step.calls for step in steps), _means(step.forward_s for step in steps)
        backwards = [step.backward_s for step in steps if step.backward_s is not None]
        saves = [step.saved_bytes for step in steps if step.saved_bytes is not None]
        backward, saved, outputs = _means(backwards), _means(saves), _means(s.output_bytes for s in steps)
        hidden = {name for step in steps for name in step.hidden}
        shown = {holder for name in calls if name not in hidden for holder in self.holders(name)}
        forward_all, backward_all = self._with_children(forward), self._with_children(backward)
        parameters, trainable = self._parameters()
        rows = []
        for name in dict.fromkeys(holder for called in calls for holder in self.holders(called)):
            known = name in shown or name in backward_all
            rows.append(
                ModuleCost(
                    name,
                    self._types.get(name, ""),
                    calls.get(name, 0.0),
                    _rounded(forward_all.get(name, 0.0)),
                    _rounded(backward_all.get(name, 0.0)) if backwards and known else None,
                    _rounded(forward.get(name, 0.0) + backward.get(name, 0.0)),
                    round(outputs[name]) if name in outputs else None,
                    round(saved.get(name, 0)) if saves else None,
                    parameters[name],
                    trainable[name],
                    apart=self.holders(name)[0] != TOP_LEVEL,
                )
            )
        return rows

    def _with_children(self, own: Mapping[str, float]) -> dict[str, float]:
        totals: dict[str, float] = {}
        for name, value in own.items():
            for holder in self.holders(name):
                totals[holder] = totals.get(holder, 0.0) + value
        return totals

    def _parameters(self) -> tuple[Counter[str], Counter[str]]:
        """A tied parameter counts in each module that has it, and once in those that hold several of them."""
        counts: Counter[str] = Counter()
        trained: Counter[str] = Counter()
        counted: dict[int, set[str]] = {}
        for held in (held for model in self._models.all for held in model.parameters):
            parameter = held.get()
            if parameter is None or type(parameter).__name__ == "UninitializedParameter":
                continue
            count = getattr(parameter, "ds_numel", None) or parameter.numel() * (held.site.shards or 1)
            already, trains = counted.setdefault(id(parameter), set()), parameter.requires_grad
            for holder in self.holders(held.site.name):
                if holder not in already:
                    already.add(holder)
                    counts[holder] += count
                    trained[holder] += count * trains
        return counts, trained


def _means(steps: Iterable[Mapping[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    count = 0
    for step in steps:
        count += 1
        for name, value in step.items():
            totals[name] = totals.get(name, 0.0) + value
    return {name: total / count for name, total in totals.items()}


def _rounded(seconds: float) -> float:
    """To a nanosecond, which keeps a thousand rows short on the feed."""
    return round(seconds, 9)
