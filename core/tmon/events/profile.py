"""Where a step's time and memory go."""

from __future__ import annotations

from typing import NamedTuple

from .base import RankState
from .declaring import value_class


class ModuleCost(NamedTuple):
    """Means for one step. All but `self_s` and `calls` include the module's children."""

    module: str
    type: str
    calls: float
    forward_s: float | None
    backward_s: float | None
    self_s: float | None
    output_bytes: int | None
    saved_bytes: int | None
    parameters: int
    trainable: int
    apart: bool = False  # It is not inside the main model, as a second model or a loss module is not.


@value_class
class Profile(RankState):
    """The cost of each module, in the order in which they run."""

    rank: int
    step: int  # The latest that was profiled.
    steps: int  # How many the means are over.
    modules: list[ModuleCost]
    # It is of too few steps to be steady. A viewer who asks soon gets a better one.
    provisional: bool = False


@value_class
class MemorySplit(RankState):
    """What the memory of the model's device holds, in bytes."""

    rank: int
    step: int
    weights: int
    gradients: int | None
    optimizer_state: int | None
    activations: int | None  # Saved for backward.
