"""What changed between two diagnostics files."""

from __future__ import annotations

import math

from ..events.diagnostics import StatLine, TensorChange
from ..run.diagnostics import DiagnosticsIndex

# The ratio of these statistics says how much a tensor grew. That of a mean near zero says nothing.
_MAGNITUDES = ("abs", "rms")
_STATUSES = ("differs", "only_a", "only_b", "equal")


def compare(a: DiagnosticsIndex, b: DiagnosticsIndex) -> list[TensorChange]:
    """What changed between two diagnostics files.

    Most changed first; then the tensors that only one file has; then the equal ones.
    """
    names_a = _by_current_name(a)
    names_b = _by_current_name(b)
    changes = [
        _compare(names_b[key], a.lines(name), b.lines(names_b[key]))
        if key in names_b
        else TensorChange(name, "only_a")
        for key, name in names_a.items()
    ]
    changes += [TensorChange(name, "only_b") for key, name in names_b.items() if key not in names_a]
    return sorted(
        changes,
        key=lambda change: (
            _STATUSES.index(change.status),
            change.stat not in _MAGNITUDES,
            -_factor(change.a, change.b),
        ),
    )


def _by_current_name(index: DiagnosticsIndex) -> dict[str, str]:
    """Older files write `.grad[0]` for a module's only gradient."""
    names = {}
    for name in index.names():
        bare = name.removesuffix("[0]")
        sole = name.endswith(".grad[0]") and bare not in index and f"{bare}[1]" not in index
        names[bare if sole else name] = name
    return names


def _compare(name: str, lines_a: list[StatLine], lines_b: list[StatLine]) -> TensorChange:
    unmatched = {(line.dim, line.stat): line for line in lines_b}
    gaps: list[float] = []
    num_different = 0
    changed = []
    for line in lines_a:
        other = unmatched.pop((line.dim, line.stat), None)
        if other is None or len(line.values) != len(other.values):
            num_different += len(line.values)
            continue
        pairs = zip(
            (*line.values, line.mean, line.rms, line.norm), (*other.values, other.mean, other.rms, other.norm)
        )
        found = [abs(x - y) for x, y in pairs if x is not None and y is not None and not _same(x, y)]
        num_different += len(found)
        if line.size != other.size:
            num_different += 1
        gaps += found
        if found:
            changed.append((line, mean_of(line), mean_of(other)))
    num_different += sum(len(line.values) for line in unmatched.values())
    if not num_different:
        return TensorChange(name, "equal", max_diff=0.0, num_different=0)
    if not changed:
        return TensorChange(name, "differs", num_different=num_different)
    line, x, y = max(
        changed, key=lambda item: (item[0].stat in _MAGNITUDES, item[0].size.isdigit(), _factor(*item[1:]))
    )
    max_diff = math.nan if any(map(math.isnan, gaps)) else max(gaps)
    return TensorChange(
        name, "differs", line.stat, line.dim, x, y, y / x if x else None, max_diff, num_different
    )


def _same(x: float, y: float) -> bool:
    return x == y or (math.isnan(x) and math.isnan(y))


def mean_of(line: StatLine) -> float:
    """Returns the mean that the line prints, or else that of its values."""
    return sum(line.values) / len(line.values) if line.mean is None else line.mean


def _factor(x: float | None, y: float | None) -> float:
    """How many times the one is the other."""
    if x is None or y is None or _same(x, y):
        return 1.0
    if not (math.isfinite(x) and math.isfinite(y)):
        return math.inf
    small, large = sorted((abs(x), abs(y)))
    return large / max(small, 1e-45)  # The least float32, so that zero ranks below NaN.
