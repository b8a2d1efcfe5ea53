"""Shows a ledger the tensors of one step: the model's own, and those of each module and each node of the graph."""

from __future__ import annotations

import functools
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from ....common.names import TOP_LEVEL, common_module
from ....events.peak import ACTIVATIONS, GRADIENTS, OPTIMIZER, WEIGHTS
from ...hooks import graphs
from ...hooks.guard import Guard
from ...hooks.internals import next_sequence_nr, quiet, transforms_active
from ...hooks.structure import tensors_in
from ...job.models import Models, Site
from ...job.parameters import gradients_of, stored_values_of
from ...job.scope import parameters_of, state_of
from ...job.timeline import Timeline
from ...kernels import device_memory
from .gradient_flow import GradientFlow, Node
from .ledger import Ledger

# The second micro-batch is the first to meet gradients. Later ones are measured only while the ledger is short.
_MIN_BACKWARDS = 2
_ENOUGH_MOMENTS = 5_000
_MAX_MOMENTS = 100_000


class MeasuredStep:
    """Fills the ledger of one step, from its first forward pass to its update."""

    def __init__(
        self, models: Models, guard: Guard, timeline: Timeline, device: torch.device, first_nr: int
    ) -> None:
        """`first_nr` is autograd's sequence number as the step began."""
        self.ledger = Ledger(device, has_allocator=device_memory(device) is not None)
        self.backwards = 0
        self.nodes = 0  # That have run our hook.
        self.nodes_s = 0.0  # The time in those hooks.
        self._models = models
        self._guard = guard
        self._timeline = timeline
        self._first_nr = first_nr
        self._numbers: list[int] = []  # Autograd's next sequence number at each moment.
        self._handles: list[Any] = []
        self._flow: GradientFlow | None = None  # While backward runs.
        # By a node's number: its call of `checkpoint`, and the block that is computed again.
        self._checkpoints: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._add_state()
        self._add_gradients()
        self._mark("forward")

    @property
    def _is_measuring(self) -> bool:
        enough = _ENOUGH_MOMENTS if self.backwards >= _MIN_BACKWARDS else _MAX_MOMENTS
        return len(self._numbers) < enough

    def _mark(self, phase: str, module: str | None = None, node: str | None = None) -> None:
        self._numbers.append(self._numbers[-1] if phase == "backward" else next_sequence_nr())
        self.ledger.mark(phase, module, node)

    def _add_state(self) -> None:
        models = self._models
        held = (each.get() for each in (*models.held_parameters(), *models.buffers()))
        for tensor in stored_values_of([each for each in held if each is not None], models):
            self.ledger.add(tensor, WEIGHTS)
        for optimizer in list(models.optimizers):
            tensors = [tensor for state in state_of(optimizer).values() for _, tensor in tensors_in(state)]
            # Parameters that are not weights are master copies.
            for tensor in (*parameters_of(optimizer), *tensors):
                self.ledger.add(tensor, OPTIMIZER)

    def _add_gradients(self) -> None:
        for gradient in gradients_of(self._models.parameter_tensors()):
            self.ledger.add(gradient, GRADIENTS)

    def on_output(self, site: Site, module: nn.Module, output: object) -> None:
        if self._is_measuring and not transforms_active():
            with quiet():
                for _, tensor in tensors_in(output):
                    self.ledger.add(tensor, ACTIVATIONS, site.name)
            self._mark("forward", site.name)

    def before_backward(self, losses: Sequence[Tensor]) -> None:
        if not self._is_measuring:
            return
        self.release()
        roots = [loss.grad_fn for loss in losses]
        nodes = graphs.nodes_behind(roots, range(self._first_nr, next_sequence_nr()))
        makers = [self._timeline.maker_of(number) for number, _ in nodes]
        owned = [(number, node, site.name if site else None) for (number, node), site in zip(nodes, makers)]
        if graphs.SHOWS_SAVED_DATA or not self._models.saves_through_hooks:
            self._add_saved(owned[::-1])
        self._mark("forward")
        if not graphs.backward_is_compiled():
            after_node = self._guard(self._after_node)
            self._flow = GradientFlow(self.ledger)
            for number, node, module in owned:
                hook = functools.partial(after_node, self._flow.describe(number, node, module))
                self._handles.append(node.register_hook(hook))

    def _add_saved(self, nodes: list[tuple[int, Any, str | None]]) -> None:
        """Adds what the nodes have saved. It is found only now, but has been alive since its node was made."""

        def add(tensors: Sequence[Tensor], number: int, module: str | None, node: str | None) -> None:
            for tensor in tensors:
                if entry := self.ledger.add(tensor, ACTIVATIONS, module, node):
                    entry.born = min(entry.born, bisect_right(self._numbers, number))

        inside: dict[Any, dict[int, str]] = defaultdict(dict)
        for number, node, module in nodes:
            tensors, checkpoint = graphs.kept_by(node)
            add(tensors, number, module, node.name())
            if checkpoint is not None:
                inside[checkpoint][number] = module or TOP_LEVEL
        for checkpoint, modules in inside.items():
            block = common_module(modules.values())
            add(graphs.inputs_of_checkpoint(checkpoint), min(modules), block, None)
            self._checkpoints[max(modules)] = weakref.ref(checkpoint), block

    def _after_node(self, node: Node, made: Sequence[object], given: Sequence[object]) -> None:
        """Marks the moment after a node has run, when its gradients and its saved tensors are all still alive."""
        if self._flow is None:
            return
        with quiet():
            self._flow.after_node(node, made, given)
            if node.number in self._checkpoints:
                self._add_recomputed(*self._checkpoints[node.number])
        self._mark("backward", node.module, node.name)
        self.nodes += 1
        self.nodes_s += perf_counter() - self._guard.began

    def _add_recomputed(self, checkpoint: weakref.ref[Any], block: str) -> None:
        for tensors in list(getattr(checkpoint(), "recomputed", {}).values()):
            for tensor in list(tensors.values()):
                entry = self.ledger.add(tensor, ACTIVATIONS, block)
                if entry and entry.born == len(self.ledger.moments):
                    entry.is_recomputed = True

    def after_backward(self) -> None:
        self.release()
        if self._is_measuring:
            self._add_gradients()
            self._mark("backward")
        self.backwards += 1

    def before_update(self) -> None:
        self._mark("optimizer")

    def after_update(self) -> None:
        self._add_state()
        self._mark("optimizer")

    def release(self) -> None:
        """Removes our hooks, since the job may keep the graph."""
        for handle in self._handles:
            handle.remove()
        if self._flow is not None:
            self._flow.finish()
        self._flow = None
        self._handles = []
        self._checkpoints = {}
