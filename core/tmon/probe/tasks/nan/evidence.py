"""What the checks found on one turn, and the origin that follows from it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ....common.names import common_module
from ....events.numerics import Cause, Harm, Origin
from ...job.models import Held
from ...job.squares import Squares

if TYPE_CHECKING:
    from .hunt.hunter import Trail


class UpdateReadings(NamedTuple):
    """The weights and the gradients as an update left them, each with where any hunt saw them come from."""

    weights: Squares
    weight_trail: Trail | None
    gradients: Squares
    gradient_trail: Trail | None


@dataclass(slots=True)
class Evidence:
    """What the checks for NaN and Inf have found on the turn that this is attached to."""

    refused: bool = False  # The job ended on a bad value that was not its loss.
    local: list[Squares] = field(default_factory=list)  # A gradient from before the ranks pooled theirs.
    weights: list[Squares] = field(default_factory=list)
    loss_origin: Origin | None = None
    gradient_origin: Origin | None = None
    weight_origin: Origin | None = None  # From a hunt.
    earlier: list[int] = field(default_factory=list)  # Weights that were bad before this turn's forward pass.
    earlier_origin: Origin | None = None
    # What a hunt has noted, to be asked only if the values turn out not to be finite.
    loss_trails: list[Trail] = field(default_factory=list)
    gradient_trail: Trail | None = None
    updates: list[UpdateReadings] = field(default_factory=list)  # Those that the device has yet to do.
    gradients_applied: bool = False  # Gradients that are not finite were applied.
    gradients_finite: bool = False  # All gradients were seen to be finite.

    @property
    def suspicious(self) -> bool:
        return self.loss_origin is not None or self.gradient_origin is not None

    def hunted_loss_origin(self) -> Origin | None:
        """Returns the origin that a hunt saw, for a loss that has turned out not to be finite."""
        return next(filter(None, (trail.origin() for trail in self.loss_trails)), None)

    def origin(self, harm: Harm, harmed: list[Held]) -> Origin | None:
        """Returns the origin of this harm, or that of a bad gradient that did none."""
        if harm.ended:
            return self.loss_origin or self.gradient_origin
        if harm.loss:
            return self.loss_origin or Origin(Cause.GRAPH_GONE, "forward")
        if self.gradient_origin is None:
            return self._origin_in_update(harmed) if harmed else None
        if harm.loss is None and not self.gradient_origin.hunted:
            return Origin(Cause.LOSS_UNSEEN, None)
        return self.gradient_origin

    def _origin_in_update(self, harmed: list[Held]) -> Origin:
        names = tuple(held.name for held in harmed)
        tensor = f"{names[0]}.param_value"
        module = common_module(name.rpartition(".")[0] for name in names)
        if self.weight_origin is not None:
            return dataclasses.replace(self.weight_origin, tensor=tensor, module=module)
        if self.gradients_finite:
            return Origin(Cause.UPDATE, "optimizer", module=module, tensor=tensor, names=names)
        return Origin(Cause.GRADIENT_OR_UPDATE, None, tensor=tensor, names=names)
