"""The summary of a tensor, and its packed form."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from itertools import compress
from operator import add, mul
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
    def spoilt(self) -> bool:
        """Whether it holds a NaN or +Inf. -Inf alone may be a mask."""
        return bool(self.nan or self.pos_inf)

    @property
    def abs_max(self) -> float | None:
        return None if self.min is None or self.max is None else max(abs(self.min), abs(self.max))

    @property
    def zero_share(self) -> float | None:
        return self.zero / self.total if self.total else None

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


def pool(rows: bytes) -> Summary:
    """The summary of several tensors taken as one, from their packed summaries."""
    values = array("d", rows)
    columns: list[Sequence[float]] = [values[i::WIDTH] for i in range(WIDTH)]
    counts = [sum(column) for column in columns[:7]]
    negatives, zeros, positives = columns[1:4]
    sizes = list(map(add, map(add, negatives, zeros), positives))  # Of each tensor's finite values.
    if not all(sizes):
        columns = [list(compress(column, sizes)) for column in columns]
        sizes = list(filter(None, sizes))
    if not sizes:
        return unpack([*counts, *[math.nan] * 5])
    lows, highs, means, stds, abs_means = columns[7:]
    size = sum(sizes)
    shares = [n / size for n in sizes]
    mean = math.fsum(map(mul, shares, means))
    # hypot keeps squares of 1e200 from overflowing.
    within = [std * math.sqrt(n - 1) for n, std in zip(sizes, stds)]
    between = [(own - mean) * math.sqrt(n) for n, own in zip(sizes, means)]
    std = math.hypot(*within, *between) / math.sqrt(size - 1) if size > 1 else 0.0
    return unpack([*counts, min(lows), max(highs), mean, std, math.fsum(map(mul, shares, abs_means))])
