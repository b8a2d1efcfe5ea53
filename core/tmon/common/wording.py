"""Numbers and lists as they appear in sentences and tables."""

from __future__ import annotations

import re
from collections.abc import Iterable

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, so that text from a file or a job cannot steer the terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def number(value: float | None, digits: int = 3) -> str:
    """Formats a number to `digits` significant digits, with no exponent below a million. Unknown is `-`."""
    if value is None:
        return "-"
    if 10**digits - 0.5 <= abs(value) < 999_999.5:
        return f"{value:.0f}"
    return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def shape_text(shape: Iterable[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(byte_count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:.3g} TB"


def percent(share: float | None) -> str:
    """Formats a share as a percentage. Only exactly 0 and 1 give 0% and 100%. Unknown is empty."""
    if share is None:
        return ""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99%" if 0.995 <= share < 0.999999 else f"{number(100 * share, 2)}%"


def amount(count: int) -> str:
    """Formats a count as the size of a model is written: 135 M, 8.03 B."""
    for unit, scale in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= max(0.9995 * scale, 10_000):
            return f"{number(count / scale)} {unit}"
    return f"{count:,}"


def short_time(seconds: float | None) -> str:
    """The time of a step or of a part of one, to three digits. Unknown is `-`."""
    if seconds is None:
        return "-"
    if seconds >= 0.9995:
        return f"{number(seconds)} s"
    return f"{number(seconds * 1000)} ms" if seconds >= 1e-3 else f"{round(seconds * 1000, 3):g} ms"


def long_time(seconds: float) -> str:
    """Formats a time in two units, as `2 h 10 min`."""
    minutes = round(seconds / 60)
    if minutes < 60:
        return duration(seconds)
    if minutes < 48 * 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes // 1440} days {minutes % 1440 // 60} h"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h" if seconds < 172_800 else f"{seconds / 86400:.0f} days"


def listed(items: Iterable[object], most: int = 3) -> str:
    """Joins items into a phrase such as `a, b, c and 2 more`."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
