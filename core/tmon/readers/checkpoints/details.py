"""A closer look at one stored tensor: its magnitudes, its channels and some of its values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...events.summary import CHANNEL_STATS, HISTOGRAM_BINS, LOWEST_EXPONENT
from .arrays import PIECE_ELEMENTS, Array, arrays_of
from .stored import StoredTensor

_VALUES = 512
_MAX_CHANNELS = 16_384


class Distribution(NamedTuple):
    """A tensor's histogram of magnitudes, and the statistics of its channels along dim 0."""

    histogram: list[int]
    channels: dict[str, list[float]]


def distribution_of(tensor: StoredTensor) -> Distribution:
    has_channels = len(tensor.shape) > 1 and 0 < tensor.count <= tensor.shape[0] * 2**24
    width = tensor.count // tensor.shape[0] if has_channels else 1
    bins = np.zeros(HISTOGRAM_BINS, np.int64)
    rows = []
    seen = 0
    with np.errstate(all="ignore"):
        for piece in arrays_of(tensor, most=max(1, PIECE_ELEMENTS // width) * width):
            values = piece.astype(np.float64)
            exponents = np.frexp(values[np.isfinite(values) & (values != 0)])[1] - 1 - LOWEST_EXPONENT
            bins += np.bincount(exponents.clip(0, HISTOGRAM_BINS - 1), minlength=HISTOGRAM_BINS)
            if has_channels and seen < _MAX_CHANNELS:
                rows.append(_channel_stats(values.reshape(-1, width)))
                seen += len(values) // width
    channels = np.concatenate(rows, axis=1)[:, :_MAX_CHANNELS].tolist() if rows else []
    return Distribution(bins.tolist(), dict(zip(CHANNEL_STATS, channels)))


def values_from(tensor: StoredTensor, offset: int) -> list[float]:
    return [float(value) for piece in arrays_of(tensor, offset, offset + _VALUES) for value in piece]


def _channel_stats(rows: Array) -> Array:
    """Returns each row's statistics over its finite values, in the order of CHANNEL_STATS."""
    finite = np.isfinite(rows)
    kept = np.where(finite, rows, 0.0)
    count = finite.sum(1)
    means = [part.sum(1) / count for part in (kept > 0, np.abs(kept), kept)]
    rms = np.sqrt((kept * kept).sum(1) / count)
    blanked = np.where(finite, rows, np.nan)
    return np.stack([*means, rms, np.fmin.reduce(blanked, 1), np.fmax.reduce(blanked, 1)])
