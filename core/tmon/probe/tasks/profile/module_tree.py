"""Turns the latest measurements of the whole model into a row for each module."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import TypeVar

from ....common.names import TOP_LEVEL
from ....events import ModuleCost
from ...job.models import Held, Models
from ...job.parameters import element_count
from .profiled_step import ModuleFigures
from .robust_mean import Timing, robust_mean

T = TypeVar("T")
# Work that grows with the model. It yields often, so that it can be spread over several steps.
Piecemeal = Generator[None, None, T]

_MAX_STEPS = 8


class ModuleTree:
    """Keeps the latest steps' figures, and sums them by module. A module's children are those that it holds."""

    def __init__(self, models: Models) -> None:
        self.steps: deque[ModuleFigures] = deque(maxlen=_MAX_STEPS)
        self._models = models
        self._known = -1, 0
        self._types: dict[str, str] = {}
        self._in_main: set[str] = set()
        self._holders: dict[str, Sequence[str]] = {}

    def refresh(self) -> None:
        known = self._models.version, len(self._models.sites)
        if known != self._known:
            sites = list(self._models.sites.values())
            self._known = known
            self._holders = {}
            self._types = {site.name: site.type for site in sites}
            self._in_main = {site.name for site in sites if site.model is not None and not site.model.prefix}

    def holders(self, name: str) -> Sequence[str]:
        """Returns the names of a module and of all that hold it, outermost first."""
        found = self._holders.get(name)
        if found is None:
            outer = name.rpartition(".")[0]
            while outer and outer not in self._types:
                outer = outer.rpartition(".")[0]
            outer = outer or (TOP_LEVEL if name in self._in_main and name != TOP_LEVEL else "")
            found = self._holders[name] = (*(self.holders(outer) if outer else ()), name)
        return found

    def rows(self) -> Piecemeal[list[ModuleCost]]:
        """Makes a row for each module, in the order in which they run."""
        self.refresh()
        steps = list(self.steps)
        backwards = [step for step in steps if step.has_backward]
        saves = [step for step in steps if step.has_saved]
        parameters, trainable = yield from self._parameters()
        calls = yield from _means(step.calls for step in steps)
        forward = yield from _mean_times(steps, lambda step: step.forward_s)
        backward = yield from _mean_times(backwards, lambda step: step.backward_s)
        outputs = yield from _means(step.output_bytes for step in steps)
        saved = yield from _means(step.saved_bytes for step in saves)
        forward_all = yield from self._with_children(forward)
        backward_all = yield from self._with_children(backward)
        hidden = set().union(*(step.hidden for step in steps)) - backward_all.keys()
        rows: dict[str, ModuleCost] = {}
        for called in calls:
            for name in (name for name in self.holders(called) if name not in rows):
                known = backwards and (name in backward_all or called not in hidden)
                rows[name] = ModuleCost(
                    name,
                    self._types.get(name, ""),
                    calls.get(name, 0.0),
                    _rounded(forward_all.get(name, 0.0)),
                    _rounded(backward_all.get(name, 0.0)) if known else None,
                    _rounded(forward.get(name, 0.0) + backward.get(name, 0.0)),
                    round(outputs[name]) if name in outputs else None,
                    round(saved.get(name, 0)) if saves else None,
                    parameters.get(name, 0),
                    trainable.get(name, 0),
                )
            yield
        return list(rows.values())

    def _with_children(self, own: Mapping[str, float]) -> Piecemeal[dict[str, float]]:
        totals: dict[str, float] = {}
        for name, value in own.items():
            for holder in self.holders(name):
                totals[holder] = totals.get(holder, 0.0) + value
            yield
        return totals

    def _parameters(self) -> Piecemeal[tuple[Counter[str], Counter[str]]]:
        """Counts each module's weights, and its trained ones. A tied parameter counts once in each that holds it."""
        counts: Counter[str] = Counter()
        trained: Counter[str] = Counter()
        counted: dict[int, set[str]] = defaultdict(set)  # The modules that have counted each parameter.

        def count(held: Held) -> None:  # A function, so that no tensor is held across a yield.
            parameter = held.get()
            if parameter is None:
                return
            size = element_count(held, parameter)
            for holder in set(self.holders(held.site.name)) - counted[id(parameter)]:
                counted[id(parameter)].add(holder)
                counts[holder] += size
                if parameter.requires_grad:
                    trained[holder] += size

        for model in self._models.all:
            for held in model.parameters:
                count(held)
                yield
        return counts, trained


def _means(steps: Iterable[Mapping[str, float]]) -> Piecemeal[dict[str, float]]:
    totals: dict[str, float] = {}
    count = 0
    for step in steps:
        count += 1
        for name, value in step.items():
            totals[name] = totals.get(name, 0.0) + value
        yield
    return {name: total / count for name, total in totals.items()}


def _mean_times(
    steps: Sequence[ModuleFigures], times_of: Callable[[ModuleFigures], Mapping[str, float]]
) -> Piecemeal[dict[str, float]]:
    """Returns each module's robust mean. A step on which it did not run counts as one on which it took no time."""
    timings: dict[str, list[Timing]] = defaultdict(list)
    for step in steps:
        for name, seconds in times_of(step).items():
            timings[name].append(Timing(seconds, step.calls.get(name, 0), step.output_bytes.get(name, 0)))
        yield
    means = {}
    for name, own in timings.items():
        means[name] = robust_mean(own) * len(own) / len(steps)
        yield
    return means


def _rounded(seconds: float) -> float:
    """Rounds to a nanosecond, which keeps a thousand rows short on the feed."""
    return round(seconds, 9)
