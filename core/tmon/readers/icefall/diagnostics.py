"""The lines of an icefall diagnostics file, in every version of the format."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence

from ...events.diagnostics import FileTensor, StatLine
from ...run.stat_lines import OLD_STATS, STAT, parse_vector, stat_lines
from ..base.limits import MAX_TEXT_CHARACTERS

_NUMBER = r"-?(?:\d+(?:\.\d+|)(?:e[-+]\d+|)|nan|inf)"
# The regular expression engine takes some hundred bytes for each repetition, so their number is bounded.
_VECTOR = rf"\[{_NUMBER}(?: {_NUMBER}){{0,{MAX_TEXT_CHARACTERS // 2}}}\]"
_STAT_BODY = (
    rf"dim=\d{{1,2}}, size=\d{{1,18}}(?:\.\.\d+|), [a-z-]+ (?:percentiles: |){_VECTOR}"
    rf"(?:, norm={_NUMBER}|)(?:, mean={_NUMBER}, rms={_NUMBER}|)"
)
_BODY = rf" (?:{_STAT_BODY}|bin-boundaries={_VECTOR}, rel_grad={_VECTOR}, grad_conf={_VECTOR})[ \t\r]*\n"

# Consecutive lines of one tensor, each of them whole. Whatever a launcher puts in front is passed over.
BLOCK = re.compile(
    rf"(?P<head>(?:(?!module=).){{0,1000}}"
    rf"module=(?P<name>[^,\n]{{1,1000}}),(?: type=(?P<type>\S{{1,1000}}),|))"
    rf"{_BODY}(?:(?P=head){_BODY})*"
)
LOOKS_LIKE_DATA = re.compile(
    r"module=\S{1,1000}\.(?:output|grad|param_|scalar)|dim=\d+, size=\d|percentiles: \["
)


# A line's fields as text, at these positions. They are plain tuples, since a file may have millions.
Fields = tuple[str, ...]
_DIM, _SIZE, _STAT, _PERCENTILES, _VALUES, _NORM, _MEAN, _RMS = range(8)
Block = tuple[str, str, int]  # The text that BLOCK matched, its file, and the number of its first line.
Rows = dict[tuple[str, str], Fields]  # By dim and stat.


def rows_of(block: str) -> Rows:
    return {(row[_DIM], OLD_STATS.get(row[_STAT], row[_STAT])): row for row in STAT.findall(block)}


def find_line(blocks: Sequence[Block], tensor: FileTensor, dim: int, stat: str) -> StatLine | None:
    """Returns the last line of one statistic, without the cost of reading the others."""
    for text, path, first_line in reversed(blocks):
        at = text.rfind(f" dim={dim}, size={tensor.shape[dim]}, {stat} ")
        if at >= 0:
            line = text[text.rfind("\n", 0, at) + 1 : text.find("\n", at)]
            return stat_lines(line, path, first_line + text.count("\n", 0, at))[0]
    return None


def describe(name: str, type_: str | None, rows: Rows) -> FileTensor:
    """Works out a tensor's shape, channel dim and overall statistics from its lines."""
    sizes = {int(dim): row[_SIZE] for (dim, stat), row in rows.items() if stat != "rms-sort"}
    shape = tuple(sizes.get(dim, "?") for dim in range(max(sizes, default=-1) + 1))
    fixed = [dim for dim, size in enumerate(shape) if size.isdigit()]
    if len(shape) == 4 and 1 in fixed:
        channel_dim: int | None = 1
    else:
        channel_dim = max(fixed, key=lambda dim: (int(shape[dim]), dim), default=None)

    def along(stat: str, dims: list[int]) -> Fields | None:
        for dim in dims:
            if row := rows.get((str(dim), stat)):
                return row
        return None

    # A dim of varying size weighs its sizes alike, however often each came, so its mean is not the tensor's.
    mean, abs_mean, positive = (_mean(along(stat, fixed)) for stat in ("value", "abs", "positive"))
    rms_row = along("rms", fixed)
    rms = float(rms_row[_RMS]) if rms_row and rms_row[_RMS] else None
    low = _extreme(along("min", list(sizes)), min)
    high = _extreme(along("max", list(sizes)), max)
    if low is not None and high is not None:
        # Only these two are proof: sums overflow, and stddev takes the root of a rounding error.
        non_finite = not (math.isfinite(low) and math.isfinite(high))
    else:
        # Only "nan" and "inf" have an "n".
        non_finite = any(
            "n" in row[_VALUES] for (_, stat), row in rows.items() if stat in ("value", "abs", "min", "max")
        )
    guessed = channel_dim is not None and (len(fixed) > 1 or "?" in shape)
    return FileTensor(
        name,
        type_,
        shape,
        channel_dim,
        guessed,
        non_finite,
        low,
        high,
        mean,
        _std(mean, rms),
        abs_mean,
        rms,
        positive,
    )


def _mean(row: Fields | None) -> float | None:
    if row is None:
        return None
    if row[_MEAN]:
        return float(row[_MEAN])
    values = parse_vector(row[_VALUES])
    return None if row[_PERCENTILES] else sum(values) / len(values)


def _extreme(row: Fields | None, pick: Callable[[Iterable[float]], float]) -> float | None:
    if row is None:
        return None
    return math.nan if "nan" in row[_VALUES] else pick(map(float, row[_VALUES].split()))


def _std(mean: float | None, rms: float | None) -> float | None:
    if mean is None or rms is None:
        return None
    variance = rms * rms - mean * mean
    # Both have three digits at most, so a small difference between their squares is only rounding.
    return math.sqrt(variance) if variance >= 0.1 * mean * mean else None
