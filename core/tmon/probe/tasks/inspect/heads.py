"""Finds a model's heads, which are the last modules with parameters before the loss, and reads one pass of them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from ...hooks.frames import own_line
from ...hooks.internals import quiet
from ...hooks.structure import tensors_in
from ...job.loss_graph import Node, op_of
from ...job.models import Models, Site
from ...job.timeline import Timeline
from ...kernels import Batch
from ...steps.model_inputs import inputs_of
from ...steps.task import ModelCall
from .gradient_hooks import GradientHooks
from .row_spreads import Spread, rows_of, spread_of

_MAX_NODES = 160
_MAX_HEADS = 8
_MAX_CALLS = 16
_MAX_INPUTS = 8
_MAX_CHANNELS = 1024
_MAX_MODULES = 4096


def heads_of(losses: Sequence[Tensor], timeline: Timeline, models: Models) -> list[str]:
    """Returns the modules that the losses reach without passing through another, nearest first."""
    owners = {held.site for held in models.held_parameters()}
    heads: dict[str, None] = {}
    nodes: list[Node] = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    for node in nodes:
        if op_of(node) == "AccumulateGrad" or len(heads) >= _MAX_HEADS:
            continue
        site = timeline.maker_of(node._sequence_nr())
        if site is not None and (site in owners or site.name in models.compiled):
            heads[site.name] = None
        elif len(nodes) < _MAX_NODES:
            nodes += [maker for maker, _ in node.next_functions if maker is not None and maker not in nodes]
    return list(heads)


@dataclass(slots=True)
class HeadCall:
    """One call of a head. What is read of its gradient stays None if backward does not reach it."""

    name: str
    input: Spread | None
    output: Spread | None
    gradient: Spread | None = None
    channels: int | None = None  # The slot of each output's largest gradient.


@dataclass(slots=True)
class ModuleRows:
    """How much the rows differ in the output of one call of any module."""

    name: str
    output: Spread
    source: str | None


class HeadReadings:
    """Measures how much the rows differ in the model's inputs and in its heads' inputs, outputs and gradients.

    Read its results once `batch` is ready.
    """

    def __init__(self, heads: Collection[str], hooks: GradientHooks, reads_all_modules: bool) -> None:
        self.batch = Batch()
        self.heads = heads
        self.reads_all_modules = reads_all_modules
        self.calls: list[HeadCall] = []
        self.modules: list[ModuleRows] = []  # Empty unless it `reads_all_modules`.
        self.has_all_calls = True
        self.has_all_inputs = True
        self.model_source: str | None = None
        self._hooks = hooks
        self._model_inputs: list[tuple[str, int]] = []  # Each with the slot that says if its rows differ.
        self._input: Spread | None = None  # Of the head that is running.

    def on_model_call(self, call: ModelCall) -> None:
        given = [*call.args, *call.kwargs.values()]
        if not all(isinstance(each, Tensor | int | float | None) for each in given):
            self.has_all_inputs = False
        self.model_source = self.model_source or own_line()
        with quiet():
            for name, tensor in inputs_of(call):
                rows = rows_of(tensor)
                if rows is None or len(self._model_inputs) >= _MAX_INPUTS:
                    self.has_all_inputs = False
                else:
                    rows_differ = (rows != rows[0]).any().float()
                    self._model_inputs.append((name, self.batch.elements(rows_differ, 0, 1)))

    def on_input(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        if site.name in self.heads and len(self.calls) < _MAX_CALLS:
            with quiet():
                self._input = spread_of(self.batch, args[0]) if args and site.leaf else None

    def on_output(self, site: Site, module: nn.Module, output: object) -> None:
        tensors = (each for _, each in tensors_in(output) if type(each) is Tensor and each.ndim)
        tensor = next((each for each in tensors if each.is_floating_point() and not each.is_nested), None)
        is_head = site.name in self.heads and tensor is not None and tensor.grad_fn is not None
        if is_head and len(self.calls) >= _MAX_CALLS:
            self.has_all_calls = False
            return
        with quiet():
            spread = spread_of(self.batch, tensor) if len(self.modules) < _MAX_MODULES else None
        if self.reads_all_modules and spread is not None:
            self.modules.append(ModuleRows(site.name, spread, own_line()))
        if tensor is not None and is_head:
            call = HeadCall(site.name, self._input, spread)
            self.calls.append(call)
            read = functools.partial(_read_gradient, self.batch, call, _channel_dim(site, module, tensor))
            self._hooks.add(tensor.grad_fn, tensor.output_nr, read)

    def equal_inputs(self) -> tuple[tuple[str, ...], bool]:
        """Returns the model's inputs whose rows are equal, and whether those are all that it is given."""
        names = tuple(name for name, slot in self._model_inputs if not self.batch.values(slot)[0])
        return names, self.has_all_inputs and 0 < len(names) == len(self._model_inputs)


def _channel_dim(site: Site, module: nn.Module, output: Tensor) -> int | None:
    """Returns the dim in which a layer that trains has one output for each row of its weight, if there is one."""
    if site.compiled:
        return 1 if output.ndim == 2 else None
    weight = dict(module._parameters.items()).get("weight")
    if weight is None or weight.ndim < 2 or not weight.requires_grad:
        return None
    dim = output.ndim - weight.ndim + 1
    return dim if dim >= 0 and output.shape[dim] == len(weight) else None


def _read_gradient(batch: Batch, call: HeadCall, channel_dim: int | None, gradient: Tensor) -> None:
    call.gradient = spread_of(batch, gradient)
    if channel_dim is not None and gradient.numel() and 1 < gradient.shape[channel_dim] <= _MAX_CHANNELS:
        others = [0, *(dim + 1 for dim in range(gradient.ndim) if dim != channel_dim)]
        sizes = torch.linalg.vector_norm(gradient[None], inf, dim=others)
        call.channels = batch.elements(sizes, 0, len(sizes))
