"""Finds the origin of a loss that is not finite, while its graph is still there."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ...steps.records import LoopStep
from ...steps.task import Context, Passes
from ..faults import Faults
from .evidence import Evidence
from .weight_check import WeightCheck


@dataclass(slots=True)
class SinceBackward:
    """Where the forward passes since the last backward begin. Attached to a step."""

    first_input: int = 0  # An index into the step's inputs.
    passes_before: int = 0  # What `Passes.seen` was.

    def begin(self, step: LoopStep) -> None:
        self.first_input = len(step.attached(Passes).inputs)
        self.passes_before = step.attached(Passes).seen


@dataclass(slots=True)
class ForwardPass:
    """What the search of a graph starts from. It holds the graph, so it must not be kept."""

    losses: list[Tensor]
    first_input: int
    # Autograd's sequence numbers on the training thread.
    began_nr: int | None
    end_nr: int

    @staticmethod
    def latest(step: LoopStep, losses: list[Tensor], end_nr: int) -> ForwardPass:
        """Describes the passes that have led to these losses."""
        return ForwardPass(
            losses, step.attached(SinceBackward).first_input, step.attached(Passes).began_nr, end_nr
        )


class LossOrigins:
    """Explains a bad loss. It looks at the weights, then at what a hunt saw, and then at the graph."""

    def __init__(self, context: Context, faults: Faults, weights: WeightCheck) -> None:
        self._context = context
        self._faults = faults
        self._weights = weights

    def explain(self, step: LoopStep, forward: ForwardPass) -> None:
        """Puts the origin into the turn's evidence. Call it inside `quiet`."""
        evidence = step.turn.attached(Evidence)
        if not (self._faults.poisoned or evidence.earlier):
            self._weights.look_for_earlier_harm(step, evidence)
        if not (self._faults.poisoned or evidence.earlier):
            evidence.loss_origin = evidence.hunted_loss_origin()
            if evidence.loss_origin is None:
                self._search_graph(step, forward, evidence)

    def _search_graph(self, step: LoopStep, forward: ForwardPass, evidence: Evidence) -> None:
        from . import graph_search
        from .graph import Graph
        from .recalled_timeline import recalled_timeline

        models = self._context.models
        passes = step.attached(Passes)
        graph = Graph(forward.losses, forward.end_nr)
        timeline = passes.timeline
        if timeline is None or passes.missed:
            timeline = recalled_timeline(graph, models, forward.began_nr, forward.end_nr)
        inputs = [
            (site, tensor)
            for each in step.attached(Passes).inputs[forward.first_input :]
            for site, _, reference in each
            if reference.dtype.is_floating_point and (tensor := reference.get()) is not None
        ]
        evidence.loss_origin = graph_search.in_forward(graph, inputs, timeline, models)
