"""Says where a gradient went non-finite, from which parameters it reached."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from ....common.names import common_module
from ....events.numerics import Cause, Origin
from ...frameworks.megatron import has_main_gradients
from ...hooks.graphs import backward_is_compiled
from ...hooks.internals import quiet
from ...job.autograd_nodes import is_a_weight
from ...job.models import Held, Site
from ...job.squares import Squares
from ...job.timeline import Timeline
from ...kernels import all_finite, readable
from ...steps.pending import PATIENCE_S, value_of
from ...steps.records import LoopStep, Turn
from ...steps.task import Context, Passes
from ..gradients.gradient_norm import GradientReadings
from .evidence import Evidence
from .loss_ops import SteepOp, steep_ops_before
from .parameter_names import ParameterNames

if TYPE_CHECKING:
    from .hunt.hunter import Trail

# An optimizer's running mean of the gradients, which is finite unless one of them was not.
_GRADIENT_MEANS = ("exp_avg", "momentum_buffer")
# Modules whose backward only masks, moves or shrinks a gradient.
_CANNOT_OVERFLOW = re.compile(
    r"(Leaky)?ReLU6?|[GS]?ELU|SiLU|Mish|Tanh|Sigmoid|(Log)?Softmax|Dropout(\dd)?|(Unf|F)latten|(Adaptive)?(Avg|Max)Pool\dd"
)


class GradientOrigins:
    """Works out where a bad gradient began, from the order in which the modules ran."""

    def __init__(self, context: Context) -> None:
        self.parameter_names = ParameterNames(context.models)
        self._context = context
        self._steep: list[SteepOp] | None = None  # As of the last pass that had every module hooked.

    def look_at_loss(self, step: LoopStep, losses: Sequence[Tensor]) -> None:
        """Notes the ops of the loss whose backward can overflow.

        The graph is gone by the time a gradient is known to be bad.
        """
        passes = step.attached(Passes)
        if passes.timeline is not None and not passes.missed and losses and step.turn.backwards == 1:
            self._steep = steep_ops_before(losses, passes.timeline)

    def watch_local_gradient(self, evidence: Evidence, losses: Sequence[Tensor]) -> None:
        """Reads one gradient before the ranks average theirs, after which a NaN shows on all of them alike.

        It is the one that reaches the pass's first op, since a bad gradient flows on towards the input.
        """
        if has_main_gradients(self._context.models.parameter_tensors()):
            return  # Then the graph may carry uninitialised memory in place of a weight's gradient.
        node = _first_node(losses)

        def read(gradients: tuple[Tensor | None, ...]) -> None:
            with quiet():
                summable = filter(_is_dense_float, gradients)
                sums = [each.sum(dtype=torch.float32) for each in summable]
                if sums:
                    evidence.local.append(Squares(sums, range(len(sums))))

        if node is not None and not backward_is_compiled():
            node.register_prehook(self._context.guard(read))

    def locate(
        self,
        step: LoopStep,
        evidence: Evidence,
        squares: list[Squares],
        trail: Trail | None,
        clipped: bool = False,
    ) -> Origin:
        """Returns the origin of the bad gradients in `squares`. `trail` is what any hunt knew of them when read."""
        held = self.parameter_names.by_id()
        bad = {key for each in squares for key in each.bad() if key in held}
        good = [held[key].site for each in squares for key in each.read() if key in held and key not in bad]
        if not bad:  # Of parameters that FSDP has swapped since.
            return Origin(Cause.GRADIENT, "backward")
        hunted = trail.origin(bad) if trail is not None else None
        if hunted is not None:
            return hunted
        if evidence.local and all(each.batch.wait(PATIENCE_S) and not each.bad() for each in evidence.local):
            return Origin(Cause.GRADIENTS_POOLED, "backward", spread=True)
        if clipped and not good and len(bad) > 1:
            return Origin(Cause.GRADIENTS_CLIPPED, "backward")
        return _boundary(
            [held[key].site for key in held if key in bad], good, self._timeline(step), self._steep
        )

    def read_late(self, step: LoopStep, turn: Turn, evidence: Evidence) -> None:
        """Judges the gradients once the device has done the turn's work, which on a GPU is long after backward."""
        readings = turn.find(GradientReadings)
        if readings is None or not turn.updates:
            return
        trainers_norm = value_of(readings.trainers_norm)
        norms = [math.inf if trainers_norm == -1 else trainers_norm, readings.jobs_norm()]
        if any(each.bad() for each in readings.squares):
            evidence.gradient_origin = self.locate(step, evidence, readings.squares, evidence.gradient_trail)
        elif readings.squares or (trainers_norm is not None and math.isfinite(norms[0] or 0.0)):
            evidence.gradients_finite = True
        elif not all(math.isfinite(norm or 0.0) for norm in norms):
            evidence.gradient_origin = Origin(Cause.GRADIENT_NORM, "backward")

    def from_weights(self, harmed: list[Held]) -> Origin:
        """Returns the origin of weights that were found bad later.

        With no gradient left to read, the optimizer's state tells a bad gradient from a bad update.
        """
        models = self._context.models
        tensor = f"{harmed[0].name}.param_value"
        states = [optimizer.state.get(harmed[0].get(), {}) for optimizer in models.optimizers]  # type: ignore[arg-type]
        means = [
            mean
            for state in states
            for key in _GRADIENT_MEANS
            if (mean := readable(state.get(key))) is not None
        ]
        names = tuple(held.name for held in harmed)
        bad = set(names)
        good = [
            held.site
            for held, parameter in models.parameters()
            if parameter.requires_grad and held.name not in bad
        ]
        if not (means and good):  # With none spared, the fault has spread, and the state tells nothing.
            return Origin(Cause.GRADIENT_OR_UPDATE, None, tensor=tensor, names=names)
        if all(map(all_finite, means)):
            return Origin(Cause.UPDATE, "optimizer", tensor=tensor, names=names)
        return _boundary([held.site for held in harmed], good, models.last_pass or Timeline(), self._steep)

    def _timeline(self, step: LoopStep) -> Timeline:
        passes = step.attached(Passes)
        return (None if passes.missed else passes.timeline) or self._context.models.last_pass or Timeline()


def _boundary(bad: list[Site], good: list[Site], timeline: Timeline, steep: list[SteepOp] | None) -> Origin:
    """Returns the origin between the last module whose gradient is bad and the next whose gradient is finite.

    A bad gradient flows towards the input, so it reaches no module that ran after its origin.
    """
    order: dict[str, int] = {}
    for at, site in enumerate(timeline.sites):
        if site is not None:
            order.setdefault(site.name, at)
    names = list(dict.fromkeys(site.name for site in bad))
    reached = [name for name in names if name in order]
    if not reached:  # As under torch.compile.
        whole = common_module([*names, *(site.name for site in good)])
        return Origin(
            Cause.GRADIENTS_OF, "backward", module=whole, tensor=f"{whole}.grad", modules=tuple(names)
        )
    last = max(reached, key=order.__getitem__)
    spared = [site.name for site in good if site.name in order and site.name not in names]
    after = min((name for name in spared if order[name] > order[last]), key=order.__getitem__, default=None)
    ops: list[str] = []
    if after is not None:
        suspects = _suspects(timeline.makers_between(order[last] + 1, order[after])) or [last, after]
    elif steep:
        suspects = [op.module for op in steep]
        ops = list(dict.fromkeys(op.name for op in steep))
    else:
        suspects = _suspects([*timeline.makers_between(order[last] + 1, len(timeline.sites)), None])
    if len(names) == 1 and any(order[name] < order[last] for name in spared):  # It did not flow on.
        return Origin(Cause.GRADIENT_ALONE, "backward", tensor=f"{last}.grad", reached=last, spared=after)
    modules = tuple(dict.fromkeys(filter(None, suspects)))
    module = None if None in suspects else common_module(modules)
    return Origin(
        Cause.GRADIENT_BETWEEN,
        "backward",
        module=module,
        tensor=module and f"{module}.grad",
        ops=tuple(ops),
        modules=modules,
        reached=last,
        spared=after,
    )


def _suspects(makers: list[Site | None]) -> list[str | None]:
    """Names the modules to suspect. Those whose backward cannot overflow count only if there are no others."""
    others = [site for site in makers if site is None or not _CANNOT_OVERFLOW.fullmatch(site.type)]
    return [site.name if site else None for site in others or makers]


def _is_dense_float(tensor: Tensor | None) -> TypeGuard[Tensor]:
    """Summing any other kind into a float may raise, or print a warning in the job's log."""
    if tensor is None:
        return False
    return tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_nested


def _first_node(losses: Sequence[Tensor]) -> Any:
    """Returns the node of the pass's first op. It follows each node's earliest input, as along a residual stream."""
    node: Any = next((loss.grad_fn for loss in losses if loss.grad_fn is not None), None)
    while node is not None:
        deeper = [parent for parent, _ in node.next_functions if not is_a_weight(parent)]
        if not deeper:
            break
        node = min(deeper, key=lambda each: each._sequence_nr())
    return node
