"""Finds layers that take the sequence first, and are given the batch first."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor, nn

from ....events import BatchGivenFirst, Outcome, Subject
from ...hooks import frames, internals, loaders
from ...hooks.structure import tensors_in
from ...job.loss_graph import Node, input_of, input_shape, loss_graph, op_of
from ...job.models import Site
from ...steps.batches import shapes_in
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, ModuleWatch, Passes
from .inspection import Inspection, runs_eagerly
from .rechecks import Rechecks

_FOLLOWED_STEPS = 4
_MAX_NODES = 32


class _Call(NamedTuple):
    """The first call of a layer on a step."""

    length: int  # The size of dim 0, which the layer takes for the length of the sequence.
    rows: int  # The size of dim 1, which it takes for the size of the batch.
    is_moved: bool  # The job has moved another dim to the front for it.
    source: str | None


class SequenceLayers(Inspection):
    """Watches the modules whose attribute `batch_first` is False, as it is by default in torch's own.

    The size of the batch is the DataLoader's. Without one, it is the number of rows that reach the loss.
    """

    SUBJECT = Subject.SEQUENCE_LAYERS
    SENDS = (BatchGivenFirst,)
    MAX_STEPS = 12

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._listed_version = -1  # Of the models whose layers have been listed.
        self._layers: set[str] = set()
        self._batch_first_layers: set[str] = set()
        self._batch_size: int | None = None
        self._is_watching = False
        self._correct_layers: set[str] = set()  # Those that have been seen to get the sequence first.
        self._undecided = False
        self._fact: BatchGivenFirst | None = None
        # Of the step under way.
        self._batches = 0
        self._loss_rows: int | None = None
        self._calls: dict[str, _Call] = {}

    def begin_inspected_step(self, step: LoopStep) -> None:
        self._batches = 0
        self._loss_rows = None
        self._calls = {}
        with self.account:
            self._list_layers()
        is_settled = self._fact is not None and self._fact.steps >= _FOLLOWED_STEPS
        self._is_watching = not is_settled and not self._layers <= self._correct_layers
        if self._is_watching:
            self.account.charge(self.context.budget.module_hooks_s)
            step.attached(Passes).watches.append(ModuleWatch(self._layers, on_input=self._on_input))

    def _list_layers(self) -> None:
        models = self.context.models
        if self._listed_version == models.version:
            return
        self._listed_version = models.version
        roots = [root for model in models.all if (root := model.root()) is not None]
        self._layers = set()
        self._batch_first_layers = set()
        for module in (each for root in roots for each in root.modules()):
            batch_first = vars(module).get("batch_first")
            site = models.sites.get(id(module))
            if site is not None and batch_first is True:
                self._batch_first_layers.add(site.name)
            elif site is not None and batch_first is False:
                self._layers.add(site.name)

    def after_batch(self, iterator: Any, batch: object) -> None:
        size = loaders.batching_of(iterator)[1]
        shapes = shapes_in(batch) if self._is_watching else []
        self._batches += 1
        self._batch_size = size if any(size in shape[:2] for shape in shapes) else None

    def _on_input(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        if site.name in self._calls or not runs_eagerly():
            return
        with self.account:
            # torch gives a global hook only the positional arguments. The others are variables of its caller.
            given = tensors_in(args or frames.variables(next(frames.stack())).get("kwargs"))
            tensor = given[0][1] if given else None
            if type(tensor) is not Tensor or tensor.is_nested or tensor.ndim != 3:
                self._correct_layers.add(site.name)  # A packed sequence, or a single one.
            else:
                is_moved = self._moves_first_dim(tensor.grad_fn)
                self._calls[site.name] = _Call(len(tensor), tensor.shape[1], is_moved, frames.own_line())

    def _moves_first_dim(self, node: Node | None) -> bool:
        """Whether one of the last ops that made a tensor has put another dim first."""
        step = self.context.tracker.step
        timeline = None if step is None else step.attached(Passes).timeline
        for _ in range(_MAX_NODES):
            if node is None or timeline is None:
                break
            maker = timeline.maker_of(node._sequence_nr())
            if maker is not None and maker.name in self._batch_first_layers:
                break
            op = op_of(node)
            if op == "Transpose" and 0 in (node._saved_dim0, node._saved_dim1):
                return True
            if op == "Stack" or (op == "Permute" and node._saved_dims[0] != 0):
                return True
            node = input_of(node)
        return False

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        if self._calls and self._batch_size is None and step.turn.backwards == 1:
            with self.account:
                shapes = {input_shape(term.node) or () for term in loss_graph(backward.losses).terms}
            sizes = {size for call in self._calls.values() for size in call[:2]}
            # One row for each example has only one of the layer's two sizes.
            rows = {
                shape[0] if 0 < len(shape) <= 2 and sizes.isdisjoint(shape[1:]) else None for shape in shapes
            }
            self._loss_rows = rows.pop() if len(rows) == 1 else None

    def end_inspected_step(self, step: LoopStep) -> None:
        size = self._batch_size or self._loss_rows
        is_split = self._batch_size is not None and step.turn.backwards > self._batches
        wrong = []
        if self._calls:
            self._undecided = False
        for name, call in self._calls.items():
            # The layer may get the batch with other dims folded in.
            is_folded = self._batch_size not in (None, call.length) and self._fact is None
            has_batch_second = call.rows == size and call.length != size
            if has_batch_second or is_folded:
                self._correct_layers.add(name)
            elif call.length != size or _may_be_meant(call, is_split):
                self._undecided = True
            elif name not in self._correct_layers:
                wrong.append(name)
        if wrong:
            self._count(wrong, step.number or step.clock)
        elif self._fact is not None and self._correct_layers.issuperset(self._fact.layers):
            self._fact = None
            self.send(BatchGivenFirst(self.rank, self.step_number))

    def _count(self, layers: list[str], number: int) -> None:
        call = self._calls[layers[0]]
        fact = self._fact or BatchGivenFirst(self.rank, number, first_step=number)
        self._fact = dataclasses.replace(
            fact, step=number, layers=tuple(layers), shape=call[:2], steps=fact.steps + 1, source=call.source
        )
        self.send(self._fact)
        if self._fact.steps < _FOLLOWED_STEPS:
            self.extend()

    def conclude(self) -> Outcome:
        if not self._layers:
            return Outcome.ABSENT
        if not self._is_watching or self._fact is not None:
            return Outcome.COMPLETE
        if not self._calls and not self._correct_layers and internals.has_compiled():
            return Outcome.COMPILED
        return Outcome.UNSEEN if self._undecided else Outcome.COMPLETE


def _may_be_meant(call: _Call, is_split: bool) -> bool:
    """Returns whether a layer's input may be right, though its first dim has the size of the batch.

    The sequence may happen to be as long as the batch, while the batch is cut into parts or has dims folded in.
    """
    if call.length == call.rows or 1 in (call.length, call.rows):
        return True
    return call.is_moved or (is_split and call.length % call.rows == 0)
