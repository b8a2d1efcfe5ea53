"""Rules on the limits that Balancers and AbsValuePenalizers declare in a diagnostics file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from ...common.names import split_name
from ...events.diagnostics import FileTensor, LimitDeclared, StatLine
from ..base import Rule, Scope
from ..tensors import limits as live

_MAX_MISS = 10.0  # A channel at exactly 0 misses a lower limit by any factor; it must not drown the count.


class _FileLimit(Rule):
    """A limit on a statistic of each channel, of which a file may hold only percentiles."""

    scope = Scope.FILES
    needs = (LimitDeclared,)
    like: ClassVar[type[live.ChannelLimit]]  # The rule that declares this limit, and judges it in a job.

    def on_fact(self, fact: LimitDeclared) -> None:
        if fact.name != self.name:
            return
        values = _magnitudes(fact.lines) if self.name == "abs_limit" else list(fact.lines[0].values)
        limit = fact.limit
        outside = self.like.outside(values, limit)
        if not outside:
            return
        worst = self.like.worst([values[at] for at in outside])
        percentiles = fact.lines[0].percentiles
        unit = "percentiles" if percentiles else "channels"
        guess = " (a guess at the channel dim)" if fact.tensor.channel_dim_guessed else ""
        self.report(
            f"{len(outside)}/{len(values)} {unit} of {fact.tensor.name} on dim {fact.dim}{guess} have "
            f"{self.like.words} {self.like.side()} {self.name}={limit:.4g}; the worst is {worst:g}.",
            tensor=fact.tensor.name,
            size=sum(_miss(self.name, values[at], limit) for at in outside) / len(values),
            dim=fact.dim,
            count=len(outside),
            total=len(values),
            worst=worst,
            limit=limit,
            channels=() if percentiles else tuple(outside),
            module=split_name(fact.tensor.name)[0],
            source=fact.source,
            details=_details(fact, worst),
        )


def _for_files(rule: type[live.ChannelLimit]) -> type[_FileLimit]:
    """Returns the rule that judges, in a file, the limit that `rule` judges in a job."""
    members = {"name": rule.name, "like": rule, "__doc__": rule.__doc__, "__module__": __name__}
    return type(f"File{rule.__name__}", (_FileLimit,), members)


FileMinPositive = _for_files(live.MinPositive)
FileMaxPositive = _for_files(live.MaxPositive)
FileMinAbs = _for_files(live.MinAbs)
FileMaxAbs = _for_files(live.MaxAbs)
FileAbsLimit = _for_files(live.AbsLimit)


def _details(fact: LimitDeclared, worst: float) -> tuple[str, ...]:
    details = [line.text for line in fact.lines]
    if fact.lines[0].percentiles:
        details.append(f"The file holds 11 percentiles of the {fact.lines[0].size} values, not the values.")
    if f"{fact.limit:.2g}" == f"{worst:.2g}":
        details.append("The file prints two digits, and this miss is within their rounding.")
    return *details, *_enforced(fact.tensor, fact.name, fact.limit)


def _magnitudes(lines: Sequence[StatLine]) -> list[float]:
    """The larger of abs(min) and abs(max). Percentiles are paired by rank, which never overstates a count."""
    columns = [[0.0 if math.isnan(value) else abs(value) for value in line.values] for line in lines]
    if lines[0].percentiles:
        columns = [sorted(column) for column in columns]
    return [max(pair) for pair in zip(*columns)]


def _miss(rule: str, value: float, limit: float) -> float:
    """The log of the factor by which a limit is missed."""
    if rule == "max_positive":  # The mirror image of min_positive.
        value = 1 - value
        limit = 1 - limit
    small, large = sorted((value, limit))
    return min(math.log(large / small), _MAX_MISS) if small > 0 else _MAX_MISS


def _enforced(tensor: FileTensor, rule: str, limit: float) -> list[str]:
    enforced = live.enforced_bound(rule, limit) if (tensor.type or "").startswith("Balancer[") else None
    if enforced is None:
        return []
    stat, bound = enforced
    return [f"Zipformer's Balancer enforces this as {'an' if stat == 'rms' else 'a'} {stat} of {bound:.3g}."]
