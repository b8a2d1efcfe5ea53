"""Whether a cross-entropy has stayed at what guessing scores."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from ...wording import number

STEPS = 300
# A model that guesses cannot do better than chance on balanced labels. A restless one does a little worse.
_BELOW, _ABOVE = 0.985, 1.12
# A fall counts if it is certain, in standard errors of the slope, or likely and of some size.
_CERTAIN, _LIKELY, _SIZEABLE = 3.0, 1.0, 0.005


def is_near(loss: float, chance: float) -> bool:
    """For the mean of a few steps, which is noisy."""
    return 0.95 * chance <= loss <= 1.25 * chance


def is_below(means: Sequence[float], chance: float) -> bool:
    return statistics.fmean(means[len(means) // 2 :]) < _BELOW * chance


def stays_at(means: Sequence[float], chance: float) -> bool:
    """`means` are of equal runs of steps, four at least. A loss that falls, however slowly, does not stay."""
    level = statistics.fmean(means[len(means) // 2 :])
    return level <= _ABOVE * chance and not (is_below(means, chance) or _falls(means))


def _falls(means: Sequence[float]) -> bool:
    places = range(len(means))
    slope, intercept = statistics.linear_regression(places, means)
    residual = sum((mean - intercept - slope * at) ** 2 for at, mean in enumerate(means)) / (len(means) - 2)
    error = math.sqrt(residual / (len(means) * statistics.pvariance(places)))
    return -slope > error * (_LIKELY if -slope * len(means) > _SIZEABLE * means[-1] else _CERTAIN)


def message(loss: str, level: float, classes: int, span: str, lr: float | None) -> str:
    rate = f"the learning rate ({number(lr)})" if lr else "the learning rate"
    return (
        f"{loss} has stayed at {number(level)} {span}, which is what guessing among {classes:,} classes scores "
        f"(ln {classes:,} = {number(math.log(classes))}): the model has learnt nothing from its inputs. Check that "
        f"each label belongs to its input, and that {rate} is not far too high or too low. Then try to overfit "
        "one batch."
    )
