"""A strided tensor as the Triton kernels see it: rows of adjacent elements along at most four dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .native import address_of

VECTOR_BYTES = 16
_MAX_DIMS = 4


class RowLayout(NamedTuple):
    """Where the rows of one tensor, or of several that are visited together, lie in memory."""

    vec: int  # elements in a row: VECTOR_BYTES' worth where every row is aligned, else 1
    flat: bool  # the rows follow one another
    rows: int
    sizes: Sequence[int]  # of the three inner dimensions, innermost first
    strides: Sequence[Sequence[int]]  # four for each tensor, in rows


def layout_of(*ts: Tensor, without: int | None = None, vectors: bool = True) -> RowLayout | None:
    """The layout of non-empty tensors of one shape and dtype, visited together. None if they need more dimensions.

    The dimension `without` is left out, but counts for alignment.
    """
    first = ts[0]
    all_strides = list(zip(*(t.stride() for t in ts)))
    dims = sorted(
        (strides[0] == 0, strides, size)
        for dim, (size, strides) in enumerate(zip(first.shape, all_strides))
        if size > 1 and dim != without
    )
    sizes: list[int] = []
    steps: list[Sequence[int]] = []
    rows = 1
    for _, strides, size in dims:
        rows *= size
        if sizes and all(outer == inner * sizes[-1] for outer, inner in zip(strides, steps[-1])):
            sizes[-1] *= size
        else:
            sizes.append(size)
            steps.append(strides)
    if len(sizes) > _MAX_DIMS:
        return None
    if not sizes:
        sizes = [1]
        steps = [[1] * len(ts)]

    adjacent = all(stride == 1 for stride in steps[0])
    vec = VECTOR_BYTES // first.element_size()
    jumps = [sizes[0], *(stride for strides in steps[1:] for stride in strides)]
    if without is not None:
        jumps += all_strides[without]
    aligned = not any(jump % vec for jump in jumps) and not any(address_of(t) % VECTOR_BYTES for t in ts)
    if vectors and adjacent and aligned:
        sizes[0] //= vec
        steps[1:] = [[stride // vec for stride in strides] for strides in steps[1:]]
    else:
        vec = 1
    flat = adjacent and len(sizes) == 1
    steps += [[0] * len(ts)] * (_MAX_DIMS - len(steps))
    return RowLayout(vec, flat, rows // vec, (*sizes, 1, 1)[:3], list(zip(*steps)))
