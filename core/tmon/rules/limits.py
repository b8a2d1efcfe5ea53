"""The limits that modules declare for their outputs, judged in real channels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..wording import number
from .ledger import Ledger
from .reading import Reading

# Rule: the per-channel statistic, what it is in words, and whether the limit is a floor.
_BALANCER = {
    "min_positive": ("positive", "a share of positive values", True),
    "max_positive": ("positive", "a share of positive values", False),
    "min_abs": ("abs", "a mean absolute value", True),
    "max_abs": ("abs", "a mean absolute value", False),
}
BALANCER_RULES = tuple(_BALANCER)  # In the order in which icefall prints their limits.
RULES = (*BALANCER_RULES, "abs_limit", "whitening")


def judge(reading: Reading, step: int, ledger: Ledger) -> None:
    assert reading.limits is not None
    for rule, limit in reading.limits.items():
        if rule == "whitening":
            _judge_whitening(reading, limit, step, ledger)
        elif reading.channels is not None and rule == "abs_limit":
            extremes = zip(reading.channels["min"], reading.channels["max"])
            values = [max(abs(low), abs(high)) for low, high in extremes]
            _judge_channels(reading, rule, values, "an absolute value", False, step, ledger)
        elif reading.channels is not None:
            stat, words, floor = _BALANCER[rule]
            _judge_channels(reading, rule, reading.channels[stat], words, floor, step, ledger)


def _judge_channels(
    reading: Reading, rule: str, values: Sequence[float], words: str, floor: bool, step: int, ledger: Ledger
) -> None:
    assert reading.limits is not None
    limit = reading.limits[rule]
    outside = [i for i, value in enumerate(values) if (value < limit if floor else value > limit)]
    if not outside:
        if reading.summary.finite:  # With no finite values nothing was checked, so nothing is cleared.
            ledger.clear(rule, reading.name, step)
        return
    worst = (min if floor else max)(values[i] for i in outside)
    share = len(outside) / len(values)
    ledger.report(
        rule,
        "warning",
        reading.name,
        step,
        f"{len(outside)} of {len(values)} channels of {reading.name} have {words} "
        f"{'below' if floor else 'above'} its {rule} of {number(limit)}, the worst {number(worst)}, "
        f"since step {ledger.since(rule, reading.name, step):,}.",
        dim=reading.channel_dim,
        count=len(outside),
        total=len(values),
        worst=worst,
        limit=limit,
        size=share * _miss(worst, limit),
        point=share,
        channels=tuple(outside[:1024]),
        details=_enforced(reading, rule, limit),
    )


def _miss(worst: float, limit: float) -> float:
    """From 0 at the limit to 1 far beyond it."""
    return abs(worst - limit) / max(abs(worst), abs(limit))


def enforced_bound(rule: str, limit: float) -> tuple[str, float] | None:
    """Zipformer's Balancer turns a declared limit into one on a statistic that it can differentiate."""
    if rule.endswith("_abs"):
        return "rms", 1.2533 * limit
    return ("mean/stddev", 0.81395 * math.atanh(2 * limit - 1)) if 0 < limit < 1 else None


def _enforced(reading: Reading, rule: str, limit: float) -> tuple[str, ...]:
    enforced = enforced_bound(rule, limit) if reading.type == "Balancer" else None
    if enforced is None or reading.channels is None:
        return ()
    (stat, bound), floor = enforced, _BALANCER[rule][2]
    values = reading.channels["rms"]
    if stat != "rms":
        values = [m / math.sqrt(max(r * r - m * m, 1e-20)) for m, r in zip(reading.channels["mean"], values)]
    outside = sum(value < bound if floor else value > bound for value in values)
    return (
        f"Zipformer's Balancer enforces this as {stat} {'>=' if floor else '<='} {number(bound)}, "
        f"which {outside} of {len(values)} channels miss.",
    )


def _judge_whitening(reading: Reading, limit: float, step: int, ledger: Ledger) -> None:
    metric = reading.whitening
    if metric is None or not math.isfinite(metric):
        message = (
            f"Could not check the whitening of {reading.name}: it has no finite covariance in such groups."
        )
        ledger.report("whitening", "info", reading.name, step, message, variant="unchecked")
        return
    ledger.withdraw("whitening", reading.name, "unchecked")
    if metric <= limit:
        ledger.clear("whitening", reading.name, step)
        return
    ledger.report(
        "whitening",
        "warning",
        reading.name,
        step,
        f"The whitening metric of {reading.name} is {number(metric)}, above its limit of {number(limit)}, "
        f"since step {ledger.since('whitening', reading.name, step):,}: a few directions hold most of its variance.",
        worst=metric,
        limit=limit,
        size=_miss(metric, limit) / 2,
        point=metric / limit if limit else metric,
    )
