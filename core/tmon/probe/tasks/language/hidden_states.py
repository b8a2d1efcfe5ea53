"""Follows one pass from its embeddings to its last hidden state, and reads how much gradient each position gets.

The gradient shows what the loss depends on, however the loss and the attention are written.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf, isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...hooks.internals import quiet
from ...job.models import Models
from ...kernels import Batch, readable
from ..inspect.gradient_hooks import GradientHooks

Table = list[list[float]]  # A value for each position of each row.

_MAX_STATES = 512
_MAX_EMBEDDING_CALLS = 8
_MAX_NODES = 4096
_MAX_FEATURES = 16_384  # Anything wider is logits. The state before them says the same at far less cost.
_MIN_EXPERTS = 4


class WatchedModules:
    """The names of the modules to watch: the embeddings, the numbered layers, and every module outside those layers."""

    def __init__(self, root: nn.Module, models: Models) -> None:
        self.version = models.version
        self.embeddings: set[str] = set()
        self.layers: set[str] = set()
        self.watched: set[str] = set()
        self.has_experts = False
        for module in root.modules():  # Each comes before those inside it.
            site = models.sites.get(id(module))
            if site is None:
                continue
            parts = site.name.split(".")
            if type(vars(module).get("num_embeddings")) is int:
                self.embeddings.add(site.name)
            elif any(".".join(parts[:end]) in self.layers for end in range(1, len(parts))):
                if _holds_experts(module):
                    self.has_experts = True
                continue
            elif parts[-1].isdigit() and not site.leaf:
                self.layers.add(site.name)
            self.watched.add(site.name)


def _holds_experts(module: nn.Module) -> bool:
    """Whether a module inside a layer has many copies of one module, or a stack of many matrices."""
    children = [type(child) for child in module.children()]
    if len(children) >= _MIN_EXPERTS and len(set(children)) == 1 and next(module.children())._modules:
        return True
    stacks = (
        each for each in dict(module._parameters.items()).values() if each is not None and each.ndim == 3
    )
    return any(min(each.shape) >= _MIN_EXPERTS for each in stacks)


@dataclass(slots=True)
class _State:
    """A hidden state, which is a tensor with a vector for each position."""

    index: int  # In the order of the forward pass.
    width: int
    is_time_first: bool
    is_wanted: bool = False  # Its gradient is yet to be read.
    slot: int | None = None  # Of the size of its gradient at each position.


@dataclass(slots=True)
class EmbeddingCall:
    """The ids that one call of an embedding got. They may not be among the model's inputs, as for a decoder."""

    embedding: str
    slot: int
    width: int
    state: _State | None = None  # Its output, unless the embedding is frozen.


class _Call(NamedTuple):
    """A call of a watched module that was given a state."""

    name: str
    input: _State
    end: int  # The index of its output.


class HiddenStates:
    """Hooks the hidden states of one forward pass, and reads their gradients. Read those once `batch` is ready."""

    def __init__(self, hooks: GradientHooks, modules: WatchedModules, rows: int, count: int) -> None:
        """Of the batch's `rows`, the first `count` are read."""
        self.batch = Batch()
        self.modules = modules
        self.embedding_calls: list[EmbeddingCall] = []
        self.has_side_loss = False
        self.reads_every_layer = False
        self._rows = rows
        self._count = count
        self._hooks = hooks
        self._states: dict[tuple[int, int], _State] = {}  # By the node's sequence number and `output_nr`.
        self._inputs: dict[str, _State] = {}  # Of the calls under way.
        self._calls: list[_Call] = []
        self._last: _State | None = None
        self._first_layer: _State | None = None

    # ---- Forward and backward ----

    def on_input(self, name: str, value: object) -> None:
        if name not in self.modules.embeddings:
            if (state := self._state_of(value)) is not None:
                self._inputs[name] = state
            return
        with quiet():
            ids = readable(value)
            fits = ids is not None and ids.ndim == 2 and len(ids) == self._rows and ids.shape[1] > 1
            if (
                ids is not None
                and fits
                and not ids.is_floating_point()
                and len(self.embedding_calls) < _MAX_EMBEDDING_CALLS
            ):
                part = ids[: self._count].contiguous()
                self.embedding_calls.append(
                    EmbeddingCall(name, self.batch.elements(part, 0, part.numel()), ids.shape[1])
                )

    def on_output(self, name: str, output: object) -> None:
        state = self._state_of(output[0] if type(output) is tuple and output else output)
        given = self._inputs.pop(name, None)
        if given is not None:
            # Under reentrant checkpointing, the output joins the graph only after the call.
            self._calls.append(_Call(name, given, len(self._states) if state is None else state.index))
        elif (
            self.embedding_calls
            and self.embedding_calls[-1].embedding == name
            and self.embedding_calls[-1].state is None
        ):
            self.embedding_calls[-1].state = state

    def _state_of(self, value: object) -> _State | None:
        if type(value) is not Tensor or value.is_nested or value.ndim != 3:
            return None
        node = value.grad_fn
        if node is None or self._rows not in value.shape[:2] or not 0 < value.shape[2] <= _MAX_FEATURES:
            return None
        key = node._sequence_nr(), value.output_nr
        if key not in self._states and len(self._states) < _MAX_STATES:
            is_time_first = len(value) != self._rows
            state = _State(len(self._states), value.shape[0 if is_time_first else 1], is_time_first)
            self._states[key] = state
            self._hooks.add(node, value.output_nr, functools.partial(self._on_gradient, state))
        return self._states.get(key)

    def before_backward(self, losses: Sequence[Tensor], every_layer: bool) -> None:
        """Chooses the states whose gradients are read: the last and the lowest, or else those of every layer."""
        reached = self._states_below(losses)
        if not reached:
            return
        last = max(reached, key=lambda state: state.index)
        self._last = last
        self.has_side_loss = len(reached) > 1
        self.reads_every_layer = every_layer
        layers = [call for call in self._calls if call.name in self.modules.layers]
        if layers:
            stack = layers[-1].name.rpartition(".")[
                0
            ]  # The list of layers that ran last, such as a decoder's.
            self._first_layer = next(call.input for call in layers if call.name.rpartition(".")[0] == stack)
        lowest = [self._first_layer, *(embedding_call.state for embedding_call in self.embedding_calls)]
        for state in self._states.values() if every_layer else (last, *lowest):
            if state is not None and state.width == last.width:
                state.is_wanted = True

    def _states_below(self, losses: Sequence[Tensor]) -> list[_State]:
        """Returns the states that the losses reach without passing through another."""
        oldest = min((number for number, _ in self._states), default=inf)
        edges: list[Any] = [(loss.grad_fn, loss.output_nr) for loss in losses]
        seen: set[Any] = set()
        reached = {}
        while edges:
            node, output_nr = edges.pop()
            if node is None or (number := node._sequence_nr()) < oldest:
                continue
            if (state := self._states.get((number, output_nr))) is not None:
                reached[state.index] = state
            elif len(seen) >= _MAX_NODES:
                return []
            elif node not in seen:
                seen.add(node)
                edges += node.next_functions
        return list(reached.values())

    def _on_gradient(self, state: _State, gradient: Tensor) -> None:
        if not state.is_wanted or gradient.ndim != 3:
            return
        state.is_wanted = False
        rows = (gradient.transpose(0, 1) if state.is_time_first else gradient)[: self._count]
        # The largest element neither overflows nor underflows in float16, as a sum of squares would.
        sizes = torch.linalg.vector_norm(rows, inf, dim=2).contiguous()
        state.slot = self.batch.elements(sizes, 0, sizes.numel())

    # ---- Results ----

    def ids(self, embedding_call: EmbeddingCall) -> list[list[int]]:
        values = list(map(int, self.batch.values(embedding_call.slot)))
        return [
            values[start : start + embedding_call.width]
            for start in range(0, len(values), embedding_call.width)
        ]

    def output_gradient(self) -> Table | None:
        """The gradient of the last hidden state, which is 0 at each position that has no loss."""
        return self._table(self._last)

    def input_gradient(self, embedding_call: EmbeddingCall | None) -> Table | None:
        """The gradient of an embedding's output or, if the embedding is frozen, of the lowest layer's input."""
        state = None if embedding_call is None else embedding_call.state
        if state is None:
            state = self._first_layer
        return None if state is self._last else self._table(state)

    def _table(self, state: _State | None) -> Table | None:
        if state is None or state.slot is None:
            return None
        values = list(self.batch.values(state.slot))
        total = sum(values)
        if not (total and isfinite(total)):
            return None
        return [values[start : start + state.width] for start in range(0, len(values), state.width)]

    def layer_that_reaches(self, row: int, positions: Iterable[int]) -> str | None:
        """Names the topmost module whose input gets a gradient at these positions while its output does not."""
        places = list(positions)
        reached = set()
        for state in self._states.values():
            table = self._table(state)
            if table is not None and any(table[row][place] for place in places):
                reached.add(state.index)
        names = (call.name for call in self._calls if call.input.index in reached and call.end > max(reached))
        return next(names, None)
