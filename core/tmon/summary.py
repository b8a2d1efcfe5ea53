"""The summary of a tensor, and its packed form."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Summary(NamedTuple):
    """Counts of every class of value, and statistics of the finite ones (None when there are none)."""

    total: int
    negative: int
    zero: int
    positive: int
    nan: int
    neg_inf: int
    pos_inf: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    abs_mean: float | None

    @property
    def finite(self) -> int:
        return self.negative + self.zero + self.positive

    @property
    def non_finite(self) -> int:
        return self.nan + self.neg_inf + self.pos_inf

    @property
    def abs_max(self) -> float | None:
        return None if self.min is None or self.max is None else max(abs(self.min), abs(self.max))

    @property
    def rms(self) -> float | None:
        if self.mean is None or self.std is None:
            return None
        return math.hypot(self.mean, self.std * math.sqrt(1 - 1 / self.finite))


# A packed summary is this many float64s in the order of Summary's fields, with NaN for None.
WIDTH = len(Summary._fields)

# Per-channel statistics, over each channel's finite values. `positive` is a share and `abs` a mean.
CHANNEL_STATS = ("positive", "abs", "mean", "rms", "min", "max")

# Bin i of a histogram counts the finite values with floor(log2(abs(x))) == LOWEST_EXPONENT + i.
# Zeros are left out, and the two end bins take whatever lies beyond them.
LOWEST_EXPONENT = -149
HISTOGRAM_BINS = 277


def unpack(row: Sequence[float]) -> Summary:
    total, negative, zero, positive, nan, neg_inf, pos_inf, low, high, mean, std, abs_mean = row
    counts = int(total), int(negative), int(zero), int(positive), int(nan), int(neg_inf), int(pos_inf)
    if negative + zero + positive:
        return Summary(*counts, low, high, mean, std, abs_mean)
    return Summary(*counts, None, None, None, None, None)


def pack(summary: Summary) -> list[float]:
    return [math.nan if value is None else value for value in summary]


def pool(summaries: Iterable[Summary]) -> Summary:
    """The summary of several tensors taken as one."""
    parts = list(summaries)
    counts = [sum(column) for column in zip(*(part[:7] for part in parts))]
    rows = [(part.finite, *pack(part)[7:]) for part in parts if part.finite]
    if not rows:
        return unpack([*counts, *[math.nan] * 5])
    sizes, lows, highs, means, stds, abs_means = zip(*rows)
    size = sum(sizes)
    mean = math.fsum(n / size * m for n, m in zip(sizes, means))
    # hypot keeps squares of 1e200 from overflowing.
    within = (s * math.sqrt(n - 1) for n, s in zip(sizes, stds))
    between = ((m - mean) * math.sqrt(n) for n, m in zip(sizes, means))
    std = math.hypot(*within, *between) / math.sqrt(size - 1) if size > 1 else 0.0
    abs_mean = math.fsum(n / size * a for n, a in zip(sizes, abs_means))
    return unpack([*counts, min(lows), max(highs), mean, std, abs_mean])
