"""Takes one sample as a step, or a validation pass, goes by."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ....common.names import TOP_LEVEL
from ...budget.accounts import Account
from ...job.loss_graph import targets_of
from ...job.models import Site
from ...job.timeline import Timeline
from ...kernels import readable
from ...steps.model_inputs import inputs_of
from ...steps.task import Context, ModelCall
from .allowance import Allowance
from .closer_looks import CloserLooks
from .collection import Collection, Entry
from .costs import SampleCosts
from .gradient_hooks import GradientHooks
from .held import HeldSampler
from .outputs import OutputSampler
from .planner import Share
from .previous import Previous
from .rectifiers import Rectifiers
from .sample import OpenSample, measuring, remark_on
from .watchpoints import Watchpoints

# Only the first step shows an update that overwrites the weights, and on a GPU no kernel is compiled by then.
_WEIGHTS_ON_FIRST_STEP = 3


@dataclass
class SamplerMemory:
    """What one sample leaves for the next."""

    costs: SampleCosts
    gradient_hooks: GradientHooks
    watchpoints: Watchpoints
    rectifiers: Rectifiers = field(default_factory=Rectifiers)
    previous: Previous = field(default_factory=Previous)
    update_looked_at: dict[str, int] = field(default_factory=dict)
    spare_entries: list[Entry] = field(default_factory=list)


class Sampler:
    """Measures the model's inputs and the targets itself, and leaves the rest to `outputs` and `held`.

    `clock` is the step's, or None for a validation pass.
    """

    def __init__(
        self, context: Context, memory: SamplerMemory, timeline: Timeline, account: Account, clock: int | None
    ) -> None:
        collection = Collection(clock is not None, memory.spare_entries)
        watched = collection.training and memory.watchpoints.current().on_tensors
        watchpoints = memory.watchpoints if watched else None
        looks = CloserLooks(collection, timeline, memory.previous, memory.rectifiers, watchpoints)
        self.sample = OpenSample(collection, looks, account)
        self.outputs = OutputSampler(self.sample, memory.gradient_hooks, timeline)
        self.held = HeldSampler(
            self.sample, context.models, memory.costs, memory.update_looked_at, clock or 0
        )
        self._context = context
        self._costs = memory.costs
        self._least_weights = _WEIGHTS_ON_FIRST_STEP if clock == 0 else 0
        self._called: Site | None = None

    def choose(self, share: Share | None, focus: set[str], following: Share | None) -> None:
        """Sets the modules to sample: those of `share`, and those in `focus`, which are sampled out of turn.

        `following` is the next step's share, for which watched tensors are copied now.
        """
        orders = self._context.requests.orders
        sample = self.sample

        def names_of(share: Share | None) -> set[str] | None:
            if share is not None and share.names is None and orders.only:
                return set(filter(orders.covers, self._context.models.names()))
            return set() if share is None else share.names

        due = names_of(share)
        sample.looks.following = names_of(following)
        sample.due = None if due is None else due | focus
        if sample.due is not None and sample.looks.following is not None:
            sample.concerned = sample.due | sample.looks.following
        if sample.collection.training and focus:
            sample.looks.select(dict(orders.selected))
        if share is not None and share.allowance_s is not None:
            training = sample.collection.training
            sample.allowance = Allowance(self._costs, share.allowance_s, focus, training, self._least_weights)
            self._costs.renew(due or ())

    # ---- The batch ----

    def on_call(self, call: ModelCall) -> None:
        if call.site.model is not None and call.site.model.parameters:
            self._called = call.site
            if self._concerns(call.site):
                self._measure_inputs(call.site, inputs_of(call))

    def on_losses(self, losses: list[Tensor]) -> None:
        """Measures the losses' targets. They go under the name of the module that was called last."""
        site = self._called or Site(TOP_LEVEL, "Tensor")
        if self._concerns(site):
            self._measure_targets(site, losses)

    def _concerns(self, site: Site) -> bool:
        return self.sample.concerned is None or site.name in self.sample.concerned

    @measuring
    def _measure_inputs(self, site: Site, inputs: list[tuple[str, Tensor]]) -> None:
        self._measure_batch("input", site, inputs)

    @measuring
    def _measure_targets(self, site: Site, losses: list[Tensor]) -> None:
        targets = targets_of(losses, self._context.models)
        places = [f"[{at}]" if len(targets) > 1 else "" for at in range(len(targets))]
        self._measure_batch(
            "target", site, [(f"{site.name}.target{at}", t) for at, t in zip(places, targets)]
        )

    def _measure_batch(self, kind: str, site: Site, tensors: list[tuple[str, Tensor]]) -> None:
        for name, value in tensors:
            tensor = readable(value)
            if tensor is not None:
                self.sample.measure(name, kind, site, tensor, remark_on(value))

    # ---- The rest of the step ----

    @measuring
    def set_scale(self, scale: Tensor | float | None) -> None:
        """Notes the loss scale that the gradients to come are multiplied by."""
        sample = self.sample
        sample.scale = torch.tensor(scale, device="cpu") if isinstance(scale, float) else scale
        sample.scale_slot = (
            None if sample.scale is None else sample.collection.batch.elements(sample.scale, 0, 1)
        )

    def finish(self, idle: set[int]) -> None:
        """Measures what is left as a training step ends.

        `idle` are the parameters whose gradients are an earlier step's.
        """
        if not self.held.has_parameters:
            self.held.on_parameters(None, False)
        self.held.on_buffers()
        self.held.finish(idle)
        self.seal()

    @measuring
    def seal(self) -> None:
        self.sample.looks.finish()
        self.sample.collection.batch.seal()

    def release(self) -> Collection | None:
        """Hands over the measurements. A hook that a retained graph still runs then does nothing."""
        self.outputs.release()
        self.held.release()
        self.sample.ended = True
        self.sample.scale = None
        return None if self.sample.failed else self.sample.collection
