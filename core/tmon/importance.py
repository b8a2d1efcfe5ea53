"""Each module's share of parameter importance: mean(abs(value)) x mean(abs(grad)) x element count."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .names import lineage

if TYPE_CHECKING:
    from .store.diagnostics import DiagnosticsIndex


def shares(weights: Mapping[str, float]) -> dict[str, float]:
    """The share of every prefix of the parameters' names, and of `*.SUFFIX` for every suffix of those.

    A parameter that is not finite makes NaN of the sums that hold it, and the others are shares of the finite
    total. With a total of zero nothing has a share, so all are NaN.
    """
    total = sum(weight for weight in weights.values() if math.isfinite(weight))
    prefixes: dict[str, float] = defaultdict(float)
    for name, weight in weights.items():
        share = weight / total if total > 0 and math.isfinite(weight) else math.nan
        for prefix in lineage(name):
            prefixes[prefix] += share
    suffixes: dict[str, float] = defaultdict(float)
    for prefix, share in prefixes.items():
        parts = prefix.split(".")
        for start in range(1, len(parts)):
            suffixes["*." + ".".join(parts[start:])] += share
    return {**prefixes, **suffixes}


def from_diagnostics(index: DiagnosticsIndex) -> dict[str, float]:
    """Empty for a file that holds no parameter with both a value and a gradient."""
    weights = {}
    for name in index.names():
        parameter = name.removesuffix(".param_value")
        if parameter == name or f"{parameter}.param_grad" not in index:
            continue
        value, grad = index.tensor(name), index.tensor(f"{parameter}.param_grad")
        if value.abs_mean is not None and grad.abs_mean is not None and all(map(str.isdigit, value.shape)):
            weights[parameter] = value.abs_mean * grad.abs_mean * math.prod(map(float, value.shape))
    return shares(weights)


def classic_lines(shares: Mapping[str, float]) -> list[str]:
    return [f"{name} {shares[name]:.4g}" for name in sorted(shares)]
