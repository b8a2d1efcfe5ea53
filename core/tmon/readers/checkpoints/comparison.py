"""What changed between two checkpoints."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...common.wording import shape_text
from ...events.diagnostics import TensorChange
from .arrays import Array, arrays_of
from .contents import NamedTensor
from .stored import StoredTensor

_STATUSES = ("differs", "only_a", "only_b", "unread", "equal")
_MAX_ALIKE = 8  # A shape that more tensors have is a block's, and no embedding's.


def compare(
    a: Sequence[NamedTensor], b: Sequence[NamedTensor], eps: float, on_progress: Callable[[float], None]
) -> list[TensorChange]:
    """Returns what changed between two checkpoints.

    Most changed first, and weights before buffers; then the tensors that only one has; then the equal ones.
    """
    ours = {each.name: each.stored for each in a}
    theirs = {each.name: each.stored for each in b}
    total = sum(tensor.byte_count for name, tensor in ours.items() if name in theirs)
    done = 0
    changes = [TensorChange(name, "only_b") for name in theirs if name not in ours]
    for name, tensor in ours.items():
        if name in theirs:
            changes.append(_compare(name, tensor, theirs[name], eps))
            done += tensor.byte_count
        else:
            changes.append(TensorChange(name, "only_a"))
        on_progress(done / max(total, 1))
    ties_a = _ties(ours, theirs)
    ties_b = _ties(theirs, ours)
    changes = [_with_tie(each, ties_a.get(each.tensor), ties_b.get(each.tensor)) for each in changes]
    return sorted(changes, key=lambda change: _sort_key(change, ours))


def _sort_key(change: TensorChange, tensors: dict[str, StoredTensor]) -> tuple[int, int, float]:
    if change.status != "differs":
        return _STATUSES.index(change.status), 0, 0.0
    size = math.inf if change.change is None else change.change
    # BatchNorm's statistics and counters move far more than any weight, and would bury them all.
    if not tensors[change.tensor].is_floating and "param" not in change.tensor:
        return 0, 2, -size
    if change.tensor.endswith(".buffer") and size < math.inf:
        return 0, 1, -size
    return 0, 0, -size


def _ties(own: dict[str, StoredTensor], other: dict[str, StoredTensor]) -> dict[str, str]:
    """Returns the original of each tensor that is only a copy, as an output layer is of a tied embedding.

    `torch.save` stores such tensors once. Other writers store a second copy or none, so a matrix that only one
    checkpoint has is also compared with the others of its shape.
    """
    originals: dict[StoredTensor, str] = {}
    shapes: dict[tuple[tuple[int, ...], str], list[str]] = {}
    ties = {}
    for name in sorted(own, key=lambda name: name not in other):
        tensor = own[name]
        if not tensor.byte_count:
            continue
        alike = shapes.setdefault((tensor.shape, tensor.dtype), [])
        if originals.setdefault(tensor, name) != name:
            ties[name] = originals[tensor]
        elif name in other:
            alike.append(name)
        elif len(tensor.shape) > 1 and len(alike) <= _MAX_ALIKE:
            ties.update((name, each) for each in alike if _is_copy(tensor, own[each]))
    return ties


def _is_copy(a: StoredTensor, b: StoredTensor) -> bool:
    """Whether they hold the same values. Constants do not count, since many tensors start as zeros."""
    varies = False
    for x, y in zip(arrays_of(a), arrays_of(b)):
        if not np.array_equal(x, y):
            return False
        varies = varies or bool((x != x[0]).any())
    return varies


def _with_tie(change: TensorChange, in_a: str | None, in_b: str | None) -> TensorChange:
    original = in_a or in_b
    if original is None:
        return change
    tie = f"a tied copy of {original}"
    if not (in_a and in_b) and change.status not in ("only_a", "only_b"):
        tie += " in A" if in_a else " in B"
    return replace(change, tied_to=original, remark=", ".join(filter(None, (change.remark, tie))))


@dataclass
class _Totals:
    """Running totals over the elements of two tensors. Each norm is of the finite ones."""

    norm_a: float = 0.0
    norm_b: float = 0.0
    norm_gap: float = 0.0
    largest_gap: float = 0.0
    different: int = 0
    spoilt: int = 0  # Elements that differ, and of which one is NaN or Inf.

    def add(self, x: Array, y: Array, eps: float) -> None:
        unequal = x != y
        x = x.astype(np.float64)
        y = y.astype(np.float64)
        if not math.isfinite(x.sum() + y.sum()):
            finite_x = np.isfinite(x)
            finite_y = np.isfinite(y)
            both = finite_x & finite_y
            spoilt = np.count_nonzero(unequal & ~both & ~(np.isnan(x) & np.isnan(y)))
            self.spoilt += int(spoilt)
            self.different += int(spoilt)
            self.norm_a = math.hypot(self.norm_a, _norm(x[finite_x & ~both]))
            self.norm_b = math.hypot(self.norm_b, _norm(y[finite_y & ~both]))
            x = x[both]
            y = y[both]
            unequal = unequal[both]
        self.norm_a = math.hypot(self.norm_a, _norm(x))
        self.norm_b = math.hypot(self.norm_b, _norm(y))
        if unequal.any():
            gaps = np.abs(y - x)
            if eps:
                unequal = gaps > eps * np.maximum(np.maximum(np.abs(x), np.abs(y)), 1)
            self.different += int(np.count_nonzero(unequal))
            self.largest_gap = max(self.largest_gap, float(gaps.max()))
            self.norm_gap = math.hypot(self.norm_gap, _norm(gaps))


def _norm(values: Array) -> float:
    """Returns the Euclidean norm, also where the sum of squares overflows."""
    squares = float(np.einsum("i,i", values, values))
    if squares < math.inf:
        return math.sqrt(squares)
    largest = float(np.abs(values).max())
    return largest * _norm(values / largest) if largest < math.inf else largest


def _compare(name: str, a: StoredTensor, b: StoredTensor, eps: float) -> TensorChange:
    if a.unread or b.unread:
        return TensorChange(name, "unread", remark=a.unread or b.unread)
    if a.is_packed != b.is_packed and (a.is_floating or b.is_floating):
        return TensorChange(name, "differs", remark="packed codes against unquantized values")
    if a.shape != b.shape:
        return TensorChange(
            name, "differs", remark=f"shape {shape_text(a.shape)} against {shape_text(b.shape)}"
        )
    if a.is_packed or b.is_packed:
        return _compare_codes(name, a, b)
    totals = _Totals()
    with np.errstate(all="ignore"):
        for x, y in zip(arrays_of(a), arrays_of(b)):
            totals.add(x, y, eps if a.is_floating or b.is_floating else 0.0)
    rms_a = totals.norm_a / math.sqrt(max(a.count, 1))
    rms_b = totals.norm_b / math.sqrt(max(b.count, 1))
    remarks = []
    if a.dtype != b.dtype:
        remarks.append(f"{a.dtype} against {b.dtype}")
    if totals.spoilt:
        remarks.append(f"NaN or Inf in {totals.spoilt:,} of them")
    return TensorChange(
        name,
        "differs" if totals.different else "equal",
        stat="rms",
        a=rms_a,
        b=rms_b,
        ratio=rms_b / rms_a if rms_a else None,
        max_diff=math.inf if totals.spoilt else totals.largest_gap,
        num_different=totals.different,
        change=math.inf if totals.spoilt else totals.norm_gap / (max(totals.norm_a, totals.norm_b) or 1),
        remark=", ".join(remarks),
    )


def _compare_codes(name: str, a: StoredTensor, b: StoredTensor) -> TensorChange:
    """Counts the bytes that differ. The distance between two codes means nothing."""
    different = sum(int(np.count_nonzero(x != y)) for x, y in zip(arrays_of(a), arrays_of(b)))
    status = "differs" if different else "equal"
    return TensorChange(name, status, num_different=different, remark="packed codes, compared as bytes")
