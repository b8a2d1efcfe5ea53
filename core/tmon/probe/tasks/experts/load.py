"""Counts the tokens that each expert gets, on a step now and then."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor, nn

from ....events import ExpertLoad, LayerLoad
from ...hooks.internals import next_sequence_nr, quiet
from ...job.models import Site
from ...kernels import Batch, readable
from ...steps.records import LoopStep
from ...steps.task import Context, ModelCall, ModuleWatch, Passes, Task
from ..inspect.rechecks import steps_until_multiple
from .layers import ExpertLayer, expert_layers
from .routing import Routing, count_choices

_MIN_PERIOD = 32
_FIRST_READINGS = 6  # These are taken whatever the budget.
_MAX_MISSES = 2  # A layer that has shown no routing on so many readings is no mixture of experts.
_MAX_CALLS = 4  # Of each layer on one step.
_MAX_SEARCHES = 16


class _Counts(NamedTuple):
    """The number of tokens in one call, and then each expert's count: as numbers, or as a slot of the step's batch."""

    module: str
    values: list[int] | int


class Experts(Task):
    """Watches the layers that may be mixtures of experts. It is not due for a model that has none."""

    JOINS = False
    SENDS = (ExpertLoad,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._account = context.budget.open(periodic_share=0.05)
        self._searched_version = 0  # Of the models, when they were last searched.
        self._searches = 0
        self._layers: dict[int, ExpertLayer] = {}  # By the id of each one's block.
        self._readings_without_routing: Counter[int] = Counter()
        self._routing_blocks: set[int] = set()
        self._read_at: int | None = None
        self._readings = 0
        # Of the step under way.
        self._batch: Batch | None = None
        self._mask: Tensor | None = None  # Our own copy of the attention mask.
        self._current_call: tuple[ExpertLayer, Routing] | None = None
        self._calls: Counter[int] = Counter()
        self._counts: list[_Counts] = []

    @property
    def _must_search(self) -> bool:
        return self._searched_version != self.context.models.version and self._searches < _MAX_SEARCHES

    def due_in(self, clock: int) -> int | None:
        if self._must_search:
            return 0
        if not self._layers:
            return None
        if self._read_at is None or clock < self._read_at:
            return 0
        period = _MIN_PERIOD if self._readings < _FIRST_READINGS else max(_MIN_PERIOD, self._account.period)
        return steps_until_multiple(period, after=self._read_at, clock=clock)

    def begin_step(self, step: LoopStep) -> None:
        if self._must_search:
            self._search()
        if not self._layers:
            return
        self._account.begin()
        self._account.charge(self.context.budget.module_hooks_s)
        self._batch = Batch()
        sites = self.context.models.sites
        watched = (
            key
            for each in self._layers.values()
            for key in (each.block, each.holder, *each.routers, *each.listed)
        )
        names = {sites[key].name for key in watched if key in sites}
        step.attached(Passes).watches.append(ModuleWatch(names, self._on_output, self._on_input))

    def _search(self) -> None:
        models = self.context.models
        self._searched_version = models.version
        self._searches += 1
        roots = [root for model in models.all if (root := model.root()) is not None]
        self._layers = {layer.block: layer for root in roots for layer in expert_layers(root)}
        self._readings_without_routing.clear()
        self._routing_blocks = set()

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        mask = readable(call.kwargs.get("attention_mask")) if self._batch is not None else None
        with self._account, quiet():
            self._mask = None if mask is None or mask.ndim != 2 or mask.is_floating_point() else mask != 0

    def _on_input(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        key = id(module)
        if key in self._layers and self._batch is not None:
            self._calls[key] += 1
            layer = self._layers[key]
            self._current_call = None
            if self._calls[key] <= _MAX_CALLS:
                self._current_call = layer, Routing(layer.experts, next_sequence_nr())
        elif self._current_call is not None:
            layer, routing = self._current_call
            with self._account, quiet():
                if key in layer.listed:
                    routing.note_rows(layer.listed.index(key), args)
                elif key == layer.holder and routing.tokens:
                    self._count(layer, routing, routing.choices_among(args))

    def _on_output(self, site: Site, module: nn.Module, output: object) -> None:
        if self._current_call is None:
            return
        layer, routing = self._current_call
        with self._account, quiet():
            if id(module) in layer.routers and not routing.rows:
                routing.note_scores(output)
                self._count(layer, routing, routing.choices_among(output))
            elif id(module) == layer.block:
                self._current_call = None
                if not routing.is_counted:
                    self._count(layer, routing, routing.choices_in_graph(output))
                if not routing.is_counted and (counts := routing.counts_of_rows()):
                    self._add(layer, counts)

    def _count(self, layer: ExpertLayer, routing: Routing, choices: Tensor | None) -> None:
        if choices is not None and not routing.is_counted and self._batch is not None:
            routing.is_counted = True
            counts = count_choices(choices, layer.experts, self._mask)
            self._add(layer, self._batch.elements(counts, 0, len(counts)))

    def _add(self, layer: ExpertLayer, values: list[int] | int) -> None:
        self._routing_blocks.add(layer.block)
        self._counts.append(_Counts(self.context.models.sites[layer.block].name, values))

    def end_step(self, step: LoopStep) -> None:
        batch = self._batch
        counts = self._counts
        self.stop()
        if batch is None:
            return
        self._read_at = step.clock
        self._readings += 1
        self._readings_without_routing.update(key for key in self._layers if key not in self._routing_blocks)
        self._layers = {
            key: layer
            for key, layer in self._layers.items()
            if key in self._routing_blocks or self._readings_without_routing[key] < _MAX_MISSES
        }
        if counts:
            batch.seal()
            send = functools.partial(self._send, step, batch, counts)
            self.context.pending.add(step, [batch], send, self._account)

    def _send(self, step: LoopStep, batch: Batch, calls: list[_Counts]) -> None:
        totals: dict[str, list[int]] = {}
        for module, values in calls:
            counts = list(map(int, batch.values(values))) if isinstance(values, int) else values
            totals[module] = [sum(pair) for pair in zip(totals.get(module, [0] * len(counts)), counts)]
        layers = [
            LayerLoad(module, counts[0], counts[1:]) for module, counts in totals.items() if any(counts[1:])
        ]
        if layers:
            publisher = self.context.publisher
            publisher.put(ExpertLoad(publisher.rank, step.number or 0, layers))

    def stop(self) -> bool:
        self._batch = None
        self._mask = None
        self._current_call = None
        self._calls = Counter()
        self._counts = []
        return True
