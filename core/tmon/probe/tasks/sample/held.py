"""Samples the tensors that modules hold: parameters with their gradients and updates, and buffers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from ....events import TensorExtras
from ....events.measurements import DEFAULT_TOLERANCE
from ...job.models import Held, Models
from ...job.parameters import gradients_of, values_of
from ...job.updates import Update
from ...kernels import readable, readable_weights
from ...kernels.allowlist import summed_values
from .collection import Entry
from .costs import SampleCosts
from .sample import UNREADABLE, OpenSample, measuring, remark_on

_UPDATE_EVERY_STEPS = 10
_AT_ONCE = 128
_COMPARED_VALUES = 4096
_PACKED = "it holds packed quantized codes"

# A tensor to summarise: its holder, its kind, its values, its remark, and its parameter's id or 0.
_Found = tuple[Held, str, Tensor | None, str, int]


class HeldSampler:
    """Summarises the parameters, their gradients and the buffers for one sample, and measures the weights' updates.

    `looked_at` outlives the sample. It has the step on which each weight's update was last measured.
    """

    def __init__(
        self, sample: OpenSample, models: Models, costs: SampleCosts, looked_at: dict[str, int], clock: int
    ) -> None:
        self.sample = sample
        self.has_parameters = False
        self._models = models
        self._costs = costs
        self._looked_at = looked_at
        self._clock = clock
        self._rates: dict[int, float] = {}  # By each parameter's id. NaN where it is not known.
        self._default_rate: float | None = None  # For a parameter that no optimizer holds.
        self._updated: set[int] = set()  # Parameters whose optimizer has stepped.
        # By each weight's name: its module's name, and a copy of a few thousand of its values.
        self._before_update: dict[str, tuple[str, Tensor]] = {}

    def add_rates(self, extras: dict[str, TensorExtras]) -> float | None:
        """Returns the commonest learning rate, and puts any other into the extras of its parameters.

        Parameters that got no gradient are left out, since they may be frozen.
        """
        rates = {
            name: self._rates.get(entry.parameter, self._default_rate)
            for name, entry in self.sample.collection.entries.items()
            if entry.kind == "param_grad" or (entry.kind == "param_value" and name in extras)
        }
        counts = Counter(rates.values())
        usual = max((rate for rate in counts if rate is not None), key=counts.__getitem__, default=None)
        if len(counts) > 1 or usual is None:
            for name, rate in rates.items():
                if rate is None or (rate is not usual and rate != usual):
                    own = extras.setdefault(f"{name.rpartition('.')[0]}.param_value", TensorExtras())
                    own.lr = rate
                    own.without_optimizer = rate is None or None
        return None if usual is None or math.isnan(usual) else usual

    @measuring
    def on_parameters(self, only: list[Tensor] | None, with_gradients: bool) -> None:
        """Measures the parameters and their gradients, before any clipping.

        With no `only`, it takes those whose optimizer has not stepped yet. A later call replaces the earlier entries.
        """
        self.has_parameters = True
        sample = self.sample
        wanted = None if only is None else set(map(id, only))
        holders = []
        parameters = []
        for held in self._admitted(self._costs.parameters(sample.concerned)):
            parameter = held.get()
            if parameter is None or not (sample.collection.training or sample.is_due(held.site.name)):
                continue
            is_wanted = id(parameter) not in self._updated if wanted is None else id(parameter) in wanted
            if is_wanted:
                holders.append(held)
                parameters.append(parameter)
        self._updated |= wanted or set()
        # In slices, or the objects that pile up here would set off the job's garbage collector.
        for start in range(0, len(holders), _AT_ONCE):
            some = parameters[start : start + _AT_ONCE]
            grads = gradients_of(some) if with_gradients else [None] * len(some)
            self._measure(self._with_gradients(holders[start : start + _AT_ONCE], some, grads))

    def _admitted(self, everything: list[Held]) -> list[Held]:
        """Returns those whose modules fit the allowance, or are copied for the next step.

        The allowance is asked here too, since modules inside torch.compile are never seen to be called.
        """
        sample = self.sample
        if sample.allowance is None:
            return everything
        for held in everything:
            sample.admit(held.site.name)
        copied = sample.looks.following
        if copied is None:
            return everything
        return [
            held for held in everything if held.site.name not in sample.left_out or held.site.name in copied
        ]

    def _with_gradients(
        self, holders: list[Held], parameters: list[Tensor], grads: Sequence[Tensor | None]
    ) -> list[_Found]:
        """Lists each parameter's values, followed by its gradient if it has one."""
        found: list[_Found] = []
        values = values_of(parameters, self._models)
        for held, parameter, value, grad in zip(holders, parameters, values, grads):
            remark = "shard" if held.site.shards > 1 or value is not parameter else remark_on(parameter)
            found.append((held, "param_value", value, remark, id(parameter)))
            if grad is not None:
                found.append(
                    (held, "param_grad", grad, remark and (remark_on(grad) or remark), id(parameter))
                )
        return found

    @measuring
    def on_buffers(self) -> None:
        buffers = self._admitted(self._costs.buffers(self.sample.concerned))
        self._measure(
            [(held, "buffer", value, "", 0) for held in buffers if (value := held.get()) is not None]
        )

    def _measure(self, found: list[_Found]) -> None:
        sample = self.sample
        entries = sample.collection.entries
        tensors = readable_weights([each[2] for each in found])
        for (held, kind, value, remark, parameter), tensor, slot in zip(
            found, tensors, self._slots(found, tensors)
        ):
            name = f"{held.name}.{kind}"
            if name in entries:
                del entries[name]
            if tensor is None:
                entry = self._measure_sparse(name, kind, held, value)
            else:
                entry = sample.measure(name, kind, held.site, tensor, remark, None, slot)
            if entry is None:
                continue
            entry.parameter = parameter
            is_matrix = kind == "param_value" and len(entry.shape) > 1
            if is_matrix and tensor is not None and tensor.requires_grad:
                self._keep_for_update(name, held, tensor)

    def _slots(self, found: list[_Found], tensors: list[Tensor | None]) -> list[int | None]:
        """Queues the summaries of those that are due and readable. Returns the slot of each, and None for the rest."""
        sample = self.sample
        if sample.due is not None or sample.left_out:
            tensors = [t if sample.is_due(held.site.name) else None for (held, *_), t in zip(found, tensors)]
        slots = iter(sample.collection.batch.summaries([t for t in tensors if t is not None]))
        return [None if t is None else next(slots) for t in tensors]

    def _measure_sparse(self, name: str, kind: str, held: Held, value: Tensor | None) -> Entry | None:
        tensor = readable(_sparse_values(value)) if value is not None and value.is_sparse else None
        if value is None or tensor is None:
            self.sample.collection.unread[name] = _PACKED if held.packed else UNREADABLE
            return None
        entry = self.sample.measure(name, kind, held.site, tensor, "sparse")
        if entry is not None:
            entry.shape = tuple(value.shape)
            entry.zeros = value.numel() - tensor.numel()
        return entry

    def _keep_for_update(self, name: str, held: Held, tensor: Tensor) -> None:
        """Copies some of a weight's values, unless its update was measured on one of the last few steps."""
        steps_since = self._clock - self._looked_at.get(name, -_UPDATE_EVERY_STEPS)
        if steps_since <= 0 or steps_since >= _UPDATE_EVERY_STEPS:
            self._looked_at[name] = self._clock
            self._before_update[name] = held.site.name, _subsample(tensor).clone()

    def after_update(self, update: Update) -> None:
        """Notes the learning rate with which each parameter was updated."""
        for group in update.groups:
            lr = group.get("lr")
            known = isinstance(lr, int | float) or (isinstance(lr, Tensor) and lr.is_cpu)
            known &= "line_search_fn" not in group  # LBFGS finds its own step length, and rightly stops.
            self._rates.update(dict.fromkeys(map(id, group["params"]), float(lr) if known else math.nan))
        self._updated.update(self._rates)
        if not update.optimizers:  # An engine, whose optimizer holds copies of the weights.
            self._default_rate = math.nan

    @measuring
    def finish(self, idle: set[int]) -> None:
        """Measures the updates as a training step ends.

        `idle` are the parameters whose gradients are an earlier step's.
        """
        collection = self.sample.collection
        self._mark_unknown_rates()
        if idle:
            collection.entries = {
                name: entry
                for name, entry in collection.entries.items()
                if entry.kind != "param_grad" or entry.parameter not in idle
            }
        for held in self._costs.parameters({module for module, _ in self._before_update.values()}):
            name = f"{held.name}.param_value"
            if name not in self._before_update:
                continue
            before = self._before_update[name][1]
            now = readable(held.get())
            found = collection.entries.get(name)
            after = None if now is None or now.dim() < 2 else _subsample(now)
            if found and after is not None and (after.shape, after.dtype) == (before.shape, before.dtype):
                found.ensure_extras().update = collection.batch.compare(after, before, *DEFAULT_TOLERANCE)

    def _mark_unknown_rates(self) -> None:
        """Gives NaN as the rate of parameters whose optimizer is unknown, so that no rule takes them to have none."""
        models = self._models
        rates = self._rates
        if rates and not any(id(parameter) in rates for _, parameter in models.parameters()):
            self._default_rate = math.nan  # The optimizer holds copies of the weights.
        for model in models.all:  # A model that is only differentiated through, as for an attack or a loss.
            root = model.root()
            if root is not None and not root.training:
                held = [id(each.get()) for each in model.parameters]
                if rates.keys().isdisjoint(held):
                    rates.update(dict.fromkeys(held, math.nan))
        if len(models.optimizers) > 1 or not self._updated:  # Some optimizer may not have stepped.
            for optimizer in models.optimizers:
                for group in optimizer.param_groups:
                    self._rates = dict.fromkeys(map(id, group["params"]), math.nan) | self._rates

    def release(self) -> None:
        self._before_update = {}


def _sparse_values(value: Tensor) -> object:
    """Returns a sparse tensor's values with some or all of its zeros, without waiting for its device."""
    return value.to_dense() if value._values().numel() > value.numel() else summed_values(value)


def _subsample(weight: Tensor) -> Tensor:
    """Returns a view of a few thousand values, from about eight rows."""
    if weight.numel() <= _COMPARED_VALUES:
        return weight
    rows = weight[:: max(1, weight.shape[0] // 8)]
    return rows[:, :: max(1, rows.numel() // _COMPARED_VALUES)]
