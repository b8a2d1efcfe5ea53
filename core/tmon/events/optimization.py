"""Facts about an optimizer's state, what its updates achieve, and the load on a model's experts."""

from __future__ import annotations

from typing import NamedTuple

from .base import RankFact
from .declaring import value_class


@value_class
class OptimizerCount(RankFact):
    """An optimizer's own count of its updates, which Adam keeps for its bias correction."""

    rank: int
    step: int
    optimizer: str  # Empty for the primary optimizer. Otherwise its name in `Step.others`.
    optimizer_class: str
    parameters: int  # How many tensors it holds.
    count: int  # After this step's update.
    trainer_step: int | None = None  # The count of the trainer that runs the loop, if there is one.
    updates_without_rise: int = 0  # How many of the latest updates in a row have not raised the count.
    made_anew: bool = False  # The latest of those was made by a new optimizer object.
    reset_step: int | None = None  # When the count of the same parameters was last seen to have fallen.
    count_before_reset: int = 0
    reset_in_place: bool = False  # The optimizer was kept, and its state was cleared.
    source: str | None = None  # The line that steps it.

    @property
    def part(self) -> str:
        return self.optimizer


@value_class
class WeightMovement(RankFact):
    """How many of a sample of 16-bit weights have changed since `first_step`, on which all had a gradient."""

    rank: int
    step: int
    first_step: int
    dtype: str
    elements: int
    moved: int
    # The elements whose spacing is several times the learning rate. If an update of Adam's size is rounded to
    # the nearest value, none of them can move.
    coarse: int
    coarse_moved: int
    # True for torch's own optimizers. Another may round stochastically or compensate.
    rounds_to_nearest: bool
    source: str | None = None  # The line that steps the optimizer.

    @property
    def part(self) -> str:
        return "primary"


class LayerLoad(NamedTuple):
    """The tokens that one mixture-of-experts layer has sent to each of its routed experts."""

    module: str
    tokens: int
    counts: list[int]  # A token counts once for each expert that it goes to.


@value_class
class ExpertLoad(RankFact):
    """The load on the experts of each layer, on one step."""

    rank: int
    step: int
    layers: list[LayerLoad]

    @property
    def part(self) -> str:
        return "experts"
