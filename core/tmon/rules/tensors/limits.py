"""Rules on the limits that modules such as icefall's Balancer declare for their outputs."""

from __future__ import annotations

import math
import operator
from array import array
from collections.abc import Sequence
from typing import ClassVar

from ...common.wording import number
from ...events.diagnostics import BALANCER_LIMITS
from ...events.measurements import Measurement
from .base import SampledTensors, TensorRule

RULES = (*BALANCER_LIMITS, "abs_limit", "whitening")

_MAX_LISTED_CHANNELS = 1024


def enforced_bound(rule: str, limit: float) -> tuple[str, float] | None:
    """Returns the statistic and the bound by which Zipformer's Balancer enforces a declared limit."""
    if rule.endswith("_abs"):
        return "rms", 1.2533 * limit
    return ("mean/stddev", 0.81395 * math.atanh(2 * limit - 1)) if 0 < limit < 1 else None


def _miss(worst: float, limit: float) -> float:
    """Returns how far a limit is broken, from 0 at the limit to 1 far beyond it."""
    return abs(worst - limit) / max(abs(worst), abs(limit))


def _channels(output: Measurement, statistic: str) -> Sequence[float]:
    return array("f", (output.extras.channels or {}).get(statistic, b""))


def _as_float32(limit: float) -> float:
    """Rounds a limit as the channels' values were rounded, so that a value at the limit is not beyond it."""
    return array("f", [limit])[0]


class ChannelLimit(TensorRule):
    """A limit on a statistic of each channel. rules/files/limits.py applies each to diagnostics files too."""

    statistic: ClassVar[str]
    words: ClassVar[str]  # That statistic, as a message names it.

    def on_sample(self, tensors: SampledTensors) -> None:
        for output in tensors.outputs:
            limits = output.extras.limits
            if limits and self.name in limits and output.extras.channels:
                self._judge(output, limits[self.name], tensors.step)

    def values(self, output: Measurement) -> Sequence[float]:
        return _channels(output, self.statistic)

    @classmethod
    def is_floor(cls) -> bool:
        return cls.name.startswith("min_")

    @classmethod
    def side(cls) -> str:
        return "below" if cls.is_floor() else "above"

    @classmethod
    def outside(cls, values: Sequence[float], limit: float) -> list[int]:
        """Returns the positions of the values that break the limit."""
        is_beyond = operator.lt if cls.is_floor() else operator.gt
        return [at for at, value in enumerate(values) if is_beyond(value, limit)]

    @classmethod
    def worst(cls, values: Sequence[float]) -> float:
        return min(values) if cls.is_floor() else max(values)

    def _judge(self, output: Measurement, limit: float, step: int) -> None:
        values = self.values(output)
        outside = self.outside(values, _as_float32(limit))
        if not outside:
            if output.summary.finite:  # With no finite values nothing was checked, so nothing is cleared.
                self.clear(output.name)
            return
        worst = self.worst([values[at] for at in outside])
        share = len(outside) / len(values)
        self.report(
            f"{len(outside)} of {len(values)} channels of {output.name} have {self.words} "
            f"{self.side()} its {self.name} of {number(limit)}, the worst {number(worst)}, "
            f"since step {self.first_step(output.name, step):,}.",
            tensor=output.name,
            dim=output.extras.channel_dim,
            count=len(outside),
            total=len(values),
            worst=worst,
            limit=limit,
            size=share * _miss(worst, limit),
            point=share,
            channels=tuple(outside[:_MAX_LISTED_CHANNELS]),
            details=self._enforced(output, limit),
        )

    def _enforced(self, output: Measurement, limit: float) -> tuple[str, ...]:
        enforced = enforced_bound(self.name, limit) if output.type == "Balancer" else None
        if enforced is None:
            return ()
        statistic, bound = enforced
        values = _channels(output, "rms")
        if statistic != "rms":
            pairs = zip(_channels(output, "mean"), values)
            values = [mean / math.sqrt(max(rms * rms - mean * mean, 1e-20)) for mean, rms in pairs]
        return (
            f"Zipformer's Balancer enforces this as {statistic} {'>=' if self.is_floor() else '<='} {number(bound)}, "
            f"which {len(self.outside(values, _as_float32(bound)))} of {len(values)} channels miss.",
        )


class MinPositive(ChannelLimit):
    """Channels of a Balancer are positive less often than it declares."""

    name = "min_positive"
    statistic = "positive"
    words = "a share of positive values"


class MaxPositive(MinPositive):
    """Channels of a Balancer are positive more often than it declares."""

    name = "max_positive"


class MinAbs(ChannelLimit):
    """Channels of a Balancer are smaller than it declares."""

    name = "min_abs"
    statistic = "abs"
    words = "a mean absolute value"


class MaxAbs(MinAbs):
    """Channels of a Balancer are larger than it declares."""

    name = "max_abs"


class AbsLimit(ChannelLimit):
    """Values of an AbsValuePenalizer exceed its limit."""

    name = "abs_limit"
    words = "an absolute value"

    def values(self, output: Measurement) -> Sequence[float]:
        return [
            max(abs(low), abs(high)) for low, high in zip(_channels(output, "min"), _channels(output, "max"))
        ]


class Whitening(TensorRule):
    """A few directions hold more of a Whiten module's variance than its limit allows."""

    name = "whitening"

    def on_sample(self, tensors: SampledTensors) -> None:
        for output in tensors.outputs:
            limits = output.extras.limits
            if limits and self.name in limits:
                self._judge(output.name, output.extras.whitening, limits[self.name], tensors.step)

    def _judge(self, name: str, metric: float | None, limit: float, step: int) -> None:
        if metric is None or not math.isfinite(metric):
            seen = f"Could not check the whitening of {name}: it has no finite covariance in such groups."
            self.report(seen, severity="info", tensor=name, variant="unchecked", unchecked=True)
            return
        self.withdraw(name, "unchecked")
        if metric <= limit:
            self.clear(name)
            return
        self.report(
            f"The whitening metric of {name} is {number(metric)}, above its limit of {number(limit)}, "
            f"since step {self.first_step(name, step):,}:",
            "a few directions hold most of its variance.",
            tensor=name,
            worst=metric,
            limit=limit,
            size=_miss(metric, limit) / 2,
            point=metric / limit if limit else metric,
        )
