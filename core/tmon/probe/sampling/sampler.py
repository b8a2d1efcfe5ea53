"""Chooses what to measure of each tensor on a sampled step."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...names import TOP_LEVEL, split_name
from ...rules.job.activations import Activations
from ...rules.job.judge import Judge
from ...rules.measurement import DEFAULT_TOLERANCE
from ..job.models import Held, Models, Site, parameters_of
from ..job.timeline import Timeline
from ..kernels import Skipped, readable
from ..service.requests import Orders
from ..torch_api.guard import Guard
from ..torch_api.internals import quiet
from ..torch_api.structure import tensors_in
from .collection import MOST_CALLS, Collection, Entry, dtype_name
from .declared_limits import read_limits, type_with_limits
from .previous import Previous
from .schedule import Part

if TYPE_CHECKING:
    from ..icefall.diagnostics import Diagnostics

_UPDATE_EVERY_STEPS = 10
_CHANNELS_FIRST = ("Conv", "BatchNorm", "InstanceNorm", "GroupNorm", "Pool")


def _skippable(method: Callable[..., None]) -> Callable[..., None]:
    """Out of memory, or a CUDA graph being captured, costs the sample and nothing else."""

    @functools.wraps(method)
    def attempt(self: Sampler, *args: Any) -> None:
        if self.collection is None:
            return
        try:
            with quiet():
                method(self, *args)
        except (Skipped, torch.cuda.OutOfMemoryError):
            self.collection = None

    return attempt


class Sampler:
    """Lives for one step, or one validation pass."""

    def __init__(
        self,
        context: SamplerContext,
        orders: Orders,
        part: Part | None,
        step: int,
        timeline: Timeline,
        training: bool,
    ) -> None:
        self.part = part
        self.collection: Collection | None = Collection(training)
        self.next_part: Part | None = None  # The next step's, for which watched tensors are copied now.
        self.selected: dict[str, int] = {}
        self.diagnostics: Sequence[Diagnostics] = ()
        self._step = step
        self._timeline = timeline
        self._context = context
        self._orders = orders
        self._scale: Tensor | None = None
        self._scale_slot: int | None = None
        self._handles: list[Any] = []
        self._hooked: Counter[str] = Counter()
        self._last: Site | None = None
        self._last_leaf: Site | None = None
        self._channels_first = False
        self.updated: set[int] = set()  # Parameters whose optimizer has stepped.
        self._before_update: dict[str, tuple[Held, Tensor]] = {}

    def _wants(self, site: Site, part: Part | None) -> bool:
        if part is None or site.index % part.of != part.number:
            return False
        return not self._orders.only or self._context.covers(self._orders, site)

    def _concerns(self, site: Site) -> bool:
        if self._wants(site, self.part) or self._wants(site, self.next_part):
            return True
        # A parameter's name is its module's and one more part.
        owners = (split_name(name)[0] for name in self.selected)
        return any(site.name in (owner, owner.rpartition(".")[0] or TOP_LEVEL) for owner in owners)

    def on_output(self, site: Site, module: nn.Module, output: object) -> None:
        last, self._last = self._last, site
        self._last_leaf = site if site.leaf else self._last_leaf
        if not self._timeline.stack and self._last_leaf is not None and self._last_leaf.type == "Sigmoid":
            self._excuse_saturation(self._last_leaf)
        if site.leaf and (
            site.type.startswith(_CHANNELS_FIRST) or "Linear" in site.type or "Norm" in site.type
        ):
            self._channels_first = site.type.startswith(_CHANNELS_FIRST)
        if self._concerns(site) and not (site.wrapper and last is not None and last.name == site.name):
            # Outside `quiet`, where a view's grad_fn could not be rebuilt.
            tensors = list(tensors_in(output))
            self._measure_outputs(site, module, tensors)
            for place, tensor in tensors:
                if tensor.requires_grad and self.collection is not None and self.collection.training:
                    self._hook_gradient(site, module, f"{site.name}.grad{place}", tensor)

    def _excuse_saturation(self, site: Site) -> None:
        """A model that ends in a sigmoid is meant to grow sure of its answers."""
        entry = self.collection.entries.get(f"{site.name}.output") if self.collection else None
        if entry is not None and entry.extras is not None:
            entry.extras.ranges.pop(
                Activations.unsaturated_range(site.type, dtype_name(entry.dtype)) or (1, 0), None
            )

    @_skippable
    def _measure_outputs(self, site: Site, module: nn.Module, tensors: list[tuple[str, Tensor]]) -> None:
        for place, output in tensors:
            tensor = readable(output)
            if tensor is None:
                continue
            name = f"{site.name}.output{place}"
            entry = self._measure(name, "output", site, tensor, _remark(output, site.compiled), module)
            if (
                entry is not None
                and self.collection is not None
                and self.collection.training
                and tensor.numel()
            ):
                self._measure_for_rules(name, entry, site, module, tensor)

    def _measure_for_rules(
        self, name: str, entry: Entry, site: Site, module: nn.Module, tensor: Tensor
    ) -> None:
        assert self.collection is not None
        batch, activations = self.collection.batch, self._context.judge.activations
        if site.declares_limits and tensor.dim():
            limits = entry.more().limits = read_limits(module)
            groups = getattr(module, "num_groups", 1)
            if "whitening" in limits:
                if entry.more().whitening is None and tensor.dim() > 1 and tensor.shape[-1] % groups == 0:
                    entry.more().whitening = batch.whitening(tensor, groups)
            elif limits:
                self._measure_channels(entry, tensor, getattr(module, "channel_dim", None))
        elif activations.is_rectifier(site.type) and tensor.dim() > 1 and activations.wants_channels(name):
            self._measure_channels(entry, tensor, None)
        elif span := activations.unsaturated_range(site.type, dtype_name(tensor.dtype)):
            entry.more().ranges.setdefault(span, []).append(batch.in_range(tensor, *span))

    def _measure_channels(self, entry: Entry, tensor: Tensor, declared: object) -> None:
        assert self.collection is not None
        extras, rank = entry.more(), tensor.dim()
        if isinstance(declared, int) and -rank <= declared < rank:
            dim = declared % rank
        elif entry.kind.startswith("param"):
            dim = 0
        else:
            dim = 1 if rank > 2 and self._channels_first else rank - 1
        if len(extras.channels) == len(entry.slots):  # The detail view got there first, with a guess.
            extras.channels.pop()
        extras.channel_dim = dim
        extras.channels.append(self.collection.batch.channels(tensor, dim))

    def _hook_gradient(self, site: Site, module: nn.Module, name: str, output: Tensor) -> None:
        """On the graph's node, not the tensor, so that nothing of ours travels with a tensor that is saved."""
        node = output.grad_fn
        self._hooked[name] += 1
        if node is None or self._hooked[name] > MOST_CALLS:
            return
        label = type_with_limits(module) if self.diagnostics else None
        gradient = _Gradient(self, site, name, label, tuple(output.shape), self._channels_first)
        guard = self._context.guard
        self._handles.append(node.register_prehook(guard(functools.partial(gradient.take, output.output_nr))))
        # A view that is later changed in place drops out of the graph; the tensor that it views stays.
        base = output._base
        if base is None or base.grad_fn is None or base.numel() != output.numel():
            return
        maker = self._timeline.maker_of(base.grad_fn._sequence_nr())
        inside = maker is not None and (maker is site or maker.name.startswith(f"{site.name}."))
        if inside and base.is_contiguous() and output.is_contiguous():
            hook = guard(functools.partial(gradient.take_from_base, base.output_nr))
            self._handles.append(base.grad_fn.register_prehook(hook))

    @_skippable
    def on_gradient(self, gradient: _Gradient, value: Tensor | None) -> None:
        tensor = readable(value)
        if tensor is not None:
            self._channels_first = gradient.channels_first
            if tensor is value and tensor.shape != gradient.shape:  # It came by way of the view's base.
                tensor = tensor.reshape(gradient.shape)
            remark = _remark(value, gradient.site.compiled)
            self._measure(gradient.name, "grad", gradient.site, tensor, remark, gradient.label)

    @_skippable
    def set_scale(self, scale: Tensor | None) -> None:
        """The loss scale that the gradients to come are multiplied by."""
        assert self.collection is not None
        self._scale = scale
        self._scale_slot = None if scale is None else self.collection.batch.elements(scale, 0, 1)

    @_skippable
    def on_parameters(self, models: Models) -> None:
        """Before the update and before any clipping. After a later backward, it replaces what it took."""
        assert self.collection is not None
        found = []
        for held, parameter in models.parameters():
            if id(parameter) in self.updated or not self._concerns(held.site):
                continue
            remark = _remark(parameter, False) or ("shard" if held.site.sharded else "")
            grad = parameter.grad if parameter.is_leaf else None
            for kind, tensor in (("param_value", readable(parameter)), ("param_grad", readable(grad))):
                self.collection.entries.pop(f"{held.name}.{kind}", None)
                if tensor is not None:
                    found.append((held, kind, tensor, remark, id(parameter)))
        self._measure_held(found)

    @_skippable
    def on_buffers(self, models: Models) -> None:
        everything = [held for model in models.all for held in model.buffers if self._concerns(held.site)]
        tensors = [(held, readable(held.get())) for held in everything]
        self._measure_held(
            [(held, "buffer", tensor, "", 0) for held, tensor in tensors if tensor is not None]
        )

    def _measure_held(self, found: list[tuple[Held, str, Tensor, str, int]]) -> None:
        assert self.collection is not None
        due = [self._is_due(held.site, f"{held.name}.{kind}") for held, kind, *_ in found]
        slots = iter(self.collection.batch.summaries([item[2] for item, now in zip(found, due) if now]))
        looked_at = self._context.update_looked_at
        for (held, kind, tensor, remark, parameter), now in zip(found, due):
            name = f"{held.name}.{kind}"
            entry = self._measure(name, kind, held.site, tensor, remark, None, next(slots) if now else None)
            if entry is None:
                continue
            entry.parameter = parameter
            if kind == "param_value" and tensor.dim() > 1 and tensor.is_floating_point():
                last = looked_at.get(name, self._step - _UPDATE_EVERY_STEPS)
                if not 0 < self._step - last < _UPDATE_EVERY_STEPS:
                    looked_at[name] = self._step
                    self._before_update[name] = held, _subsample(tensor).clone()

    def _is_due(self, site: Site, name: str) -> bool:
        return name in self.selected or self._wants(site, self.part)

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
        assert self.collection is not None
        scaled = self._scale is not None and kind.endswith("grad")
        entry, batch = None, self.collection.batch
        if self._is_due(site, name):
            entry = self.collection.entries.get(name)
            if entry is None:
                entry = Entry(kind, site.type, tuple(tensor.shape), tensor.dtype, remark, [])
                entry.scale = self._scale_slot if scaled else None
                self.collection.entries[name] = entry
            elif len(entry.slots) >= MOST_CALLS:
                return None
            entry.slots.append(batch.summary(tensor) if slot is None else slot)
        watches = self._context.judge.watches
        closer = self.diagnostics or name in self.selected
        if closer or (watches and self.collection.training and watches.needs_values(name)):
            if scaled and self._scale is not None:
                tensor = tensor.float() / self._scale.to(tensor.device)
            self._look_closer(name, site, entry, tensor, label)
        return entry

    def _look_closer(
        self, name: str, site: Site, entry: Entry | None, tensor: Tensor, label: nn.Module | str | None
    ) -> None:
        assert self.collection is not None
        watches, previous, batch = self._context.judge.watches, self._context.previous, self.collection.batch
        tolerances = watches.tolerances(name) if self.collection.training else []
        if entry is not None:
            for span in watches.ranges(name):
                entry.more().ranges.setdefault(span, []).append(batch.in_range(tensor, *span))
            if tolerances and len(entry.slots) == 1:
                copy = previous.of(name, tensor)
                if isinstance(copy, str):
                    entry.more().missing = copy
                else:
                    entry.more().changes = {pair: batch.compare(tensor, copy, *pair) for pair in tolerances}
            if name in self.selected and len(entry.slots) == 1 and tensor.numel():
                self.collection.add_detail(entry, tensor, self.selected[name])
                if tensor.dim():
                    self._measure_channels(entry, tensor, None)
            for diagnostics in self.diagnostics if entry.kind != "buffer" else ():
                diagnostics.add(
                    name, type_with_limits(label) if isinstance(label, nn.Module) else label, tensor
                )
        if tolerances and self._wants(site, self.next_part):
            previous.keep(name, tensor, replace=".param_" in name)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self.updated.update(map(id, parameters_of(optimizer)))

    @_skippable
    def measure_updates(self) -> None:
        assert self.collection is not None
        for name, (held, before) in self._before_update.items():
            now, entry = readable(held.get()), self.collection.entries.get(name)
            after = None if now is None or now.dim() < 2 else _subsample(now)
            if (
                entry is not None
                and after is not None
                and (after.shape, after.dtype) == (before.shape, before.dtype)
            ):
                entry.more().update = self.collection.batch.compare(after, before, *DEFAULT_TOLERANCE)

    @_skippable
    def seal(self) -> None:
        assert self.collection is not None
        self.collection.batch.seal()

    def release(self) -> Collection | None:
        """Hands over the measurements. A hook that a retained graph still runs then does nothing."""
        for handle in self._handles:
            handle.remove()
        collection, self.collection = self.collection, None
        self._handles, self._before_update, self._scale = [], {}, None
        return collection


class SamplerContext:
    """What outlives a step."""

    def __init__(self, guard: Guard, judge: Judge) -> None:
        self.guard = guard
        self.judge = judge
        self.previous = Previous()
        self.update_looked_at: dict[str, int] = {}
        self._covered: tuple[Orders | None, dict[str, bool]] = None, {}

    def covers(self, orders: Orders, site: Site) -> bool:
        if self._covered[0] is not orders:
            self._covered = orders, {}
        known = self._covered[1]
        if site.name not in known:
            known[site.name] = orders.covers(site.name)
        return known[site.name]


class _Gradient:
    """Waits for the gradient of one output."""

    __slots__ = ("_sampler", "_taken", "channels_first", "label", "name", "shape", "site")

    def __init__(
        self, sampler: Sampler, site: Site, name: str, label: str | None, shape: tuple[int, ...], first: bool
    ) -> None:
        self._sampler = sampler
        self._taken = False
        self.site, self.name, self.label, self.shape, self.channels_first = site, name, label, shape, first

    def take(self, position: int, gradients: tuple[Tensor | None, ...]) -> None:
        self._taken = True
        self._sampler.on_gradient(self, gradients[position])

    def take_from_base(self, position: int, gradients: tuple[Tensor | None, ...]) -> None:
        if not self._taken:
            self._sampler.on_gradient(self, gradients[position])


def _remark(value: object, compiled: bool) -> str:
    placements = getattr(value, "placements", ()) if type(value).__name__ == "DTensor" else ()
    if not all(placement.is_replicate() for placement in placements):
        return "partial" if any(placement.is_partial() for placement in placements) else "shard"
    return "compiled" if compiled else ""


def _subsample(weight: Tensor) -> Tensor:
    rows = weight[:: max(1, weight.shape[0] // 8)]
    return rows[:, :: max(1, rows.numel() // 4096)]
