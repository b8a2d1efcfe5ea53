"""Measures the tensors of the chosen modules as one step, or one validation pass, goes by."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...names import TOP_LEVEL
from ...rules.measurement import DEFAULT_TOLERANCE
from ..job.loss_graph import targets_of
from ..job.model_inputs import inputs_of
from ..job.models import Held, Site
from ..job.parameters import gradients_of, placements_of, values_of
from ..job.timeline import Timeline
from ..kernels import Skipped, readable
from ..step.observer import Context, ModelCall
from ..step.records import Update
from ..torch_api.internals import quiet
from ..torch_api.structure import tensors_in
from .budget import Account
from .closer_looks import CloserLooks
from .collection import MOST_CALLS, Collection, Entry
from .costs import SampleCosts
from .declared_limits import type_with_limits
from .planner import Share
from .previous import Previous

if TYPE_CHECKING:
    from ..icefall.diagnostics import Diagnostics

_UPDATE_EVERY_STEPS = 10
_UNREADABLE = "tmon cannot read this kind of tensor"


@dataclass
class SamplerMemory:
    """What outlives a step."""

    costs: SampleCosts
    previous: Previous = field(default_factory=Previous)
    update_looked_at: dict[str, int] = field(default_factory=dict)


def _measuring(method: Callable[..., None]) -> Callable[..., None]:
    """Runs it quietly, on the sample's account. Out of memory, or a graph capture, costs the sample and no more."""

    @functools.wraps(method)
    def attempt(self: Sampler, *args: Any, **kwargs: Any) -> None:
        if self._ended:
            return
        began = perf_counter()
        try:
            with quiet():
                method(self, *args, **kwargs)
        except (Skipped, torch.cuda.OutOfMemoryError):
            self._ended = self._failed = True
        self.account.charge(perf_counter() - began)

    return attempt


class Sampler:
    """`clock` is the step's, and None for a validation pass."""

    def __init__(
        self, context: Context, memory: SamplerMemory, timeline: Timeline, account: Account, clock: int | None
    ) -> None:
        self.account = account
        self.concerned: set[str] | None = None  # The modules that it must be told of. None for all.
        self.left_out: dict[str, None] = {}  # Modules that were due, and whose outputs did not fit.
        self.estimate_s = 0.0
        self.has_parameters = False
        self.rates: dict[int, float] = {}  # By each parameter's id. NaN where it is not known.
        self.default_rate: float | None = None  # For a parameter that no optimizer holds.
        self._context = context
        self._memory = memory
        self._timeline = timeline
        self._clock = clock or 0
        self._collection = Collection(training=clock is not None)
        self._looks = CloserLooks(context, self._collection, memory.previous, timeline)
        self._due: set[str] | None = None
        self._focus: set[str] = set()
        self._allowance_s: float | None = None
        self._outputs_s: dict[str, float] = {}
        self._ended = self._failed = False
        self._scale: Tensor | None = None
        self._scale_slot: int | None = None
        self._handles: list[Any] = []
        self._hooked: dict[str, int] = {}
        self._last_name = ""
        self._called: Site | None = None
        self._updated: set[int] = set()  # Parameters whose optimizer has stepped.
        self._before_update: dict[str, tuple[Held, Tensor]] = {}

    def choose(self, share: Share | None, focus: set[str], following: Share | None) -> None:
        """`following` is the next step's share, for which watched tensors are copied now."""
        orders = self._context.requests.orders

        def names_of(share: Share | None) -> set[str] | None:
            if share is not None and share.names is None and orders.only:
                return set(filter(orders.covers, self._context.models.names()))
            return set() if share is None else share.names

        due, self._looks.following = names_of(share), names_of(following)
        self._due, self._focus = None if due is None else due | focus, focus
        self._allowance_s = None if share is None else share.allowance_s
        if self._due is not None and self._looks.following is not None:
            self.concerned = self._due | self._looks.following
        if self._collection.training and focus:
            self._looks.selected = dict(orders.selected)
        if self._allowance_s is not None and self._collection.training:
            self.estimate_s = sum(map(self._memory.costs.of_held, due or self._context.models.names()))
            self._memory.costs.renew(due or ())

    @property
    def diagnostics(self) -> Sequence[Diagnostics]:
        return self._looks.diagnostics

    @diagnostics.setter
    def diagnostics(self, diagnostics: Sequence[Diagnostics]) -> None:
        self._looks.diagnostics = diagnostics

    def _is_due(self, name: str) -> bool:
        return (self._due is None or name in self._due) and name not in self.left_out

    # ---- The batch ----

    def on_call(self, call: ModelCall) -> None:
        if call.site.model is not None and call.site.model.parameters:
            self._called = call.site
            if self._concerns(call.site):
                self._measure_batch("input", call.site, inputs_of(call))

    def on_losses(self, losses: list[Tensor]) -> None:
        """The targets go under the name of the module that was called last."""
        site = self._called or Site(TOP_LEVEL, "Tensor")
        if self._concerns(site):
            self._measure_targets(site, losses)

    def _concerns(self, site: Site) -> bool:
        return self.concerned is None or site.name in self.concerned

    @_measuring
    def _measure_targets(self, site: Site, losses: list[Tensor]) -> None:
        targets = targets_of(losses, self._context.models)
        places = [f"[{at}]" if len(targets) > 1 else "" for at in range(len(targets))]
        self._take_batch("target", site, [(f"{site.name}.target{at}", t) for at, t in zip(places, targets)])

    def _take_batch(self, kind: str, site: Site, tensors: list[tuple[str, Tensor]]) -> None:
        for name, value in tensors:
            tensor = readable(value)
            if tensor is not None:
                self._measure(name, kind, site, tensor, _remark(value, False), None)

    _measure_batch = _measuring(_take_batch)

    # ---- Outputs and their gradients ----

    def on_output(self, site: Site, module: nn.Module, output: object) -> None:
        last, self._last_name = self._last_name, site.name
        if self._ended or (site.wrapper and last == site.name):
            return
        tensors = [("", output)] if type(output) is Tensor else list(tensors_in(output))
        self._measure_outputs(site, module, tensors)
        if self._collection.training and site.name not in self.left_out:
            began = perf_counter()
            for place, tensor in tensors:  # Outside `quiet`, where a view's grad_fn could not be rebuilt.
                if tensor.requires_grad:
                    self._hook_gradient(site, module, f"{site.name}.grad{place}", tensor)
            self.account.charge(perf_counter() - began)

    @_measuring
    def _measure_outputs(self, site: Site, module: nn.Module, outputs: list[tuple[str, Tensor]]) -> None:
        tensors = [readable(output) for _, output in outputs]
        if self._allowance_s is not None and self._is_due(site.name):
            self._keep_to_allowance(site.name, [tensor for tensor in tensors if tensor is not None])
        for (place, output), tensor in zip(outputs, tensors):
            name = f"{site.name}.output{place}"
            if tensor is None:
                self._collection.unread[name] = _UNREADABLE
                continue
            entry = self._measure(name, "output", site, tensor, _remark(output, site.compiled), module)
            if entry is not None and self._collection.training and tensor.numel():
                self._looks.for_rules(name, entry, site, module, tensor)

    def _keep_to_allowance(self, name: str, tensors: list[Tensor]) -> None:
        assert self._allowance_s is not None
        earlier_s = self._outputs_s.get(name, 0.0)
        cost_s = self._memory.costs.see_outputs(name, tensors, earlier_s)
        over = self.estimate_s + cost_s > 1.3 * self._allowance_s
        if over and self._outputs_s and not earlier_s and name not in self._focus:
            self.left_out[name] = None
            self.estimate_s -= self._memory.costs.of_held(name) * self._collection.training
        else:
            self._outputs_s[name] = earlier_s + cost_s
            self.estimate_s += cost_s

    def _hook_gradient(self, site: Site, module: nn.Module, name: str, output: Tensor) -> None:
        """On the graph's node, not the tensor, so that nothing of ours travels with a tensor that is saved."""
        node = output.grad_fn
        calls = self._hooked[name] = self._hooked.get(name, 0) + 1
        if node is None or calls > MOST_CALLS:
            return
        label = type_with_limits(module) if self._looks.diagnostics else None
        gradient = _Gradient(site, name, label, output.shape)
        take = self._context.guard(functools.partial(self._on_gradient, gradient, output.output_nr, False))
        self._handles.append(node.register_prehook(take))
        # A view that is later changed in place drops out of the graph; the tensor that it views stays.
        base = output._base
        if base is None or base.grad_fn is None or base.numel() != output.numel():
            return
        maker = self._timeline.maker_of(base.grad_fn._sequence_nr())
        inside = maker is not None and (maker is site or maker.name.startswith(f"{site.name}."))
        if inside and base.is_contiguous() and output.is_contiguous():
            take = self._context.guard(functools.partial(self._on_gradient, gradient, base.output_nr, True))
            self._handles.append(base.grad_fn.register_prehook(take))

    @_measuring
    def _on_gradient(
        self, gradient: _Gradient, at: int, of_base: bool, values: tuple[Tensor | None, ...]
    ) -> None:
        taken, gradient.taken, value = gradient.taken, gradient.taken or not of_base, values[at]
        tensor = None if of_base and taken else readable(value)
        if tensor is not None:
            if of_base and tensor is value:
                tensor = tensor.reshape(gradient.shape)
            remark = _remark(value, gradient.site.compiled)
            self._measure(gradient.name, "grad", gradient.site, tensor, remark, gradient.label)

    @_measuring
    def set_scale(self, scale: Tensor | float | None) -> None:
        """The loss scale that the gradients to come are multiplied by."""
        self._scale = torch.tensor(scale, device="cpu") if isinstance(scale, float) else scale
        self._scale_slot = None if self._scale is None else self._collection.batch.elements(self._scale, 0, 1)

    # ---- Parameters and buffers ----

    @_measuring
    def on_parameters(self, only: list[Tensor] | None, with_gradients: bool) -> None:
        """Before the update and before any clipping. After a later backward, it replaces what it took."""
        self.has_parameters = True
        wanted = None if only is None else set(map(id, only))
        pairs = [
            (held, parameter)
            for held in self._memory.costs.parameters(self.concerned)
            if (parameter := held.get()) is not None
            and (id(parameter) not in self._updated if wanted is None else id(parameter) in wanted)
            and (self._collection.training or self._is_due(held.site.name))
        ]
        parameters = [parameter for _, parameter in pairs]
        values = values_of(parameters, self._context.models)
        grads = gradients_of(parameters) if with_gradients else [None] * len(pairs)
        found = []
        for (held, parameter), value, grad in zip(pairs, values, grads):
            remark = "shard" if held.site.shards > 1 or value is not parameter else _remark(parameter, False)
            found.append((held, "param_value", value, remark, id(parameter)))
            if grad is not None:
                found.append(
                    (held, "param_grad", grad, remark and (_remark(grad, False) or remark), id(parameter))
                )
        self._updated |= wanted or set()
        self._measure_held(found)

    @_measuring
    def on_buffers(self) -> None:
        buffers = self._memory.costs.buffers(self.concerned)
        self._measure_held(
            [(held, "buffer", value, "", 0) for held in buffers if (value := held.get()) is not None]
        )

    def _measure_held(self, found: Sequence[tuple[Held, str, Tensor | None, str, int]]) -> None:
        collection, read = self._collection, []
        for held, kind, value, remark, parameter in found:
            name, zeros = f"{held.name}.{kind}", 0
            collection.entries.pop(name, None)
            tensor = readable(value)
            if tensor is None and value is not None and value.is_sparse:
                tensor = readable(value.coalesce()._values())
                zeros, remark = value.numel() - (0 if tensor is None else tensor.numel()), "sparse"
            if tensor is None or value is None:
                collection.unread[name] = _UNREADABLE
            else:
                read.append(
                    (name, held, kind, tensor, remark, parameter, value, zeros, self._is_due(held.site.name))
                )
        slots = iter(collection.batch.summaries([item[3] for item in read if item[-1]]))
        for name, held, kind, tensor, remark, parameter, value, zeros, due in read:
            entry = self._measure(name, kind, held.site, tensor, remark, None, next(slots) if due else None)
            if entry is None:
                continue
            entry.parameter = parameter
            if remark == "sparse":
                entry.shape, entry.zeros = tuple(value.shape), zeros
            elif kind == "param_value" and len(entry.shape) > 1 and value.requires_grad:
                self._keep_for_update(name, held, tensor)

    def _keep_for_update(self, name: str, held: Held, tensor: Tensor) -> None:
        looked_at = self._memory.update_looked_at
        if not 0 < self._clock - looked_at.get(name, -_UPDATE_EVERY_STEPS) < _UPDATE_EVERY_STEPS:
            looked_at[name] = self._clock
            self._before_update[name] = held, _subsample(tensor).clone()

    def _measure(
        self,
        name: str,
        kind: str,
        site: Site,
        tensor: Tensor,
        remark: str,
        label: nn.Module | str | None,
        slot: int | None = None,
    ) -> Entry | None:
        """None if the tensor is not due on this step."""
        scale = self._scale if kind.endswith("grad") else None
        entry, entries = None, self._collection.entries
        if self._is_due(site.name):
            entry = entries.get(name)
            if entry is None:
                entry = entries[name] = Entry(kind, site.type, tuple(tensor.shape), tensor.dtype, remark, [])
                entry.scale = None if scale is None else self._scale_slot
            elif len(entry.slots) >= MOST_CALLS:
                return None
            entry.slots.append(self._collection.batch.summary(tensor) if slot is None else slot)
        if self._looks.wants(name):
            if remark == "sparse" and entry is not None:
                entry.more().missing = "it is sparse"
            elif remark != "sparse":
                self._looks.look(
                    name,
                    site,
                    entry,
                    tensor if scale is None else tensor.float() / scale.to(tensor.device),
                    label,
                )
        return entry

    def after_update(self, update: Update) -> None:
        for group in update.groups:
            lr = group.get("lr")
            known = isinstance(lr, int | float) or (isinstance(lr, Tensor) and lr.is_cpu)
            known &= "line_search_fn" not in group  # LBFGS finds its own step length, and rightly stops.
            self.rates.update(dict.fromkeys(map(id, group["params"]), float(lr) if known else math.nan))
        self._updated.update(self.rates)
        if not update.optimizers:  # An engine, whose optimizer holds copies of the weights.
            self.default_rate = math.nan

    def finish(self, idle: set[int]) -> None:
        """At the end of a training step. `idle` are the parameters whose gradients are an earlier step's."""
        if not self.has_parameters:
            self.on_parameters(None, with_gradients=False)
        self.on_buffers()
        self._measure_updates(idle)
        self.seal()

    @_measuring
    def _measure_updates(self, idle: set[int]) -> None:
        entries, models = self._collection.entries, self._context.models
        if self.rates and not any(id(parameter) in self.rates for _, parameter in models.parameters()):
            self.default_rate = math.nan  # The optimizer holds copies of the weights.
        for model in models.all:  # A model that is only differentiated through, as for an attack or a loss.
            root = model.root()
            if root is not None and not root.training:
                held = [id(each.get()) for each in model.parameters]
                self.rates |= dict.fromkeys(held if self.rates.keys().isdisjoint(held) else (), math.nan)
        for optimizer in models.optimizers if len(models.optimizers) > 1 or not self._updated else ():
            for group in optimizer.param_groups:
                self.rates = dict.fromkeys(map(id, group["params"]), math.nan) | self.rates
        for name in (
            [n for n, e in entries.items() if e.parameter in idle and e.kind == "param_grad"] if idle else ()
        ):
            del entries[name]
        for name, (held, before) in self._before_update.items():
            now, entry = readable(held.get()), entries.get(name)
            after = None if now is None or now.dim() < 2 else _subsample(now)
            if entry and after is not None and (after.shape, after.dtype) == (before.shape, before.dtype):
                entry.more().update = self._collection.batch.compare(after, before, *DEFAULT_TOLERANCE)

    @_measuring
    def seal(self) -> None:
        self._looks.finish()
        self._collection.batch.seal()

    def release(self) -> Collection | None:
        """Hands over the measurements. A hook that a retained graph still runs then does nothing."""
        for handle in self._handles:
            handle.remove()
        self._ended, self._handles, self._before_update, self._scale = True, [], {}, None
        return None if self._failed else self._collection


@dataclass(slots=True)
class _Gradient:
    """The gradient of one output, which is still to come."""

    site: Site
    name: str
    label: str | None
    shape: tuple[int, ...]
    taken: bool = False


def _remark(value: object, compiled: bool) -> str:
    placements = placements_of(value)
    if placements and not all(placement.is_replicate() for placement in placements):
        return "partial" if any(placement.is_partial() for placement in placements) else "shard"
    return "compiled" if compiled else ""


def _subsample(weight: Tensor) -> Tensor:
    if weight.numel() <= 4096:
        return weight
    rows = weight[:: max(1, weight.shape[0] // 8)]
    return rows[:, :: max(1, rows.numel() // 4096)]
