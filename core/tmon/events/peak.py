"""What is alive when a step's memory peaks."""

from __future__ import annotations

from typing import NamedTuple

from .base import RankState
from .declaring import value_class

# The kinds of part.
WEIGHTS = "weights"
GRADIENTS = "gradients"
OPTIMIZER = "optimizer"
ACTIVATIONS = "activations"
EARLIER_ACTIVATIONS = "earlier activations"  # Of an earlier step, which the job still holds.
TEMPORARY_GRADIENTS = "temporary gradients"  # Those that backward passes from one node to the next.
OTHER = "other"  # What the allocator has given out beyond the tensors that were counted.


class PeakPart(NamedTuple):
    """The tensors of one kind that belong to one module. `layers.*.mlp` stands for that module in several blocks."""

    kind: str
    module: str | None  # None outside all modules, and for the kinds that are not split by module.
    nbytes: int
    tensors: int
    # Of the largest tensor. `node` is the autograd node that has saved it or made it.
    shape: tuple[int, ...] | None
    dtype: str | None
    node: str | None


@value_class
class PeakMemory(RankState):
    """The highest point of the steps that were measured, on the model's device."""

    rank: int
    step: int
    device: str
    phase: str  # forward, backward or optimizer
    module: str | None  # What was running, with `node` in backward.
    node: str | None
    parts: list[PeakPart]  # The largest first.
    allocator_peak_bytes: int | None  # CUDA's own figure, since the job last reset it.

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)
