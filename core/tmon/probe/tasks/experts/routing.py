"""Reads the experts that one call of a layer has chosen for its tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...hooks import internals
from ...hooks.graphs import nodes_behind
from ...hooks.structure import tensors_in
from ...job.autograd_nodes import kind_of
from ...job.cross_entropies import signed
from ...job.loss_graph import input_shape
from ...kernels import readable

_MAX_TOKENS = 2048  # Of a call. Of more than this, an even sample is counted.
# The ops that choose among a router's scores, and the name under which each saves its choice.
_CHOOSING_OPS = {"Topk": "indices", "Max": "indices", "Gather": "index"}
_INDEX_DTYPES = (torch.int64, torch.int32)


@dataclass(slots=True)
class Routing:
    """What has been seen of a call of a layer that is under way."""

    experts: int
    first_nr: int  # Autograd's sequence number as the call began.
    tokens: int = 0  # How many the router has scored. It stays 0 unless the router runs before the experts.
    rows: dict[int, int] = field(default_factory=dict)  # How many each listed expert was given, by its index.
    is_counted: bool = False

    def note_scores(self, output: object) -> None:
        for _, scores in tensors_in(output):
            if scores.is_floating_point() and not scores.is_nested and scores.shape[-1:] == (self.experts,):
                self.tokens = scores.numel() // self.experts

    def note_rows(self, expert: int, args: object) -> None:
        for _, given in tensors_in(args)[:1]:
            if not given.is_nested and given.ndim and given.shape[-1]:
                self.rows[expert] = self.rows.get(expert, 0) + given.numel() // given.shape[-1]

    def choices_among(self, values: object) -> Tensor | None:
        """Returns an integer tensor that has a few experts' indices for each token, if there is one."""
        for _, value in tensors_in(values):
            tensor = readable(value)
            if tensor is None or tensor.dtype not in _INDEX_DTYPES or tensor.ndim < 2:
                continue
            if tensor.numel() and tensor.shape[-1] < self.experts:
                return tensor.reshape(-1, tensor.shape[-1])
        return None

    def choices_in_graph(self, output: object) -> Tensor | None:
        """Returns the indices that autograd has saved for the op which picked the experts' scores.

        The last such op counts, since an earlier one may choose among groups of experts.
        """
        roots = [tensor.grad_fn for _, tensor in tensors_in(output)]
        for _, node in nodes_behind(roots, range(self.first_nr, internals.next_sequence_nr())):
            kind = kind_of(node)
            if kind == "Topk" or (kind in _CHOOSING_OPS and self.tokens):
                choices = self._choices_of(node)
                if choices is not None:
                    return choices
        return None

    def _choices_of(self, node: Any) -> Tensor | None:
        shape = input_shape(node)
        if not shape or shape[-1] != self.experts:
            return None
        if signed(getattr(node, "_saved_dim", 0)) not in (-1, len(shape) - 1):
            return None
        # Reading a tensor that a hook has packed would make a checkpoint run its forward again.
        saved = internals.saved_tensors(node) if internals.SHOWS_UNPACK_HOOKS else None
        indices = readable(dict(saved or ()).get(_CHOOSING_OPS[kind_of(node)]))
        tokens = math.prod(shape[:-1])
        if indices is None or not 0 < indices.numel() < tokens * self.experts or indices.numel() % tokens:
            return None
        return indices.reshape(tokens, -1)

    def counts_of_rows(self) -> list[int] | None:
        """Returns the number of tokens and then each expert's rows, unless those say nothing of the routing.

        They are all equal where every expert is given every token, or a buffer of a fixed capacity.
        """
        counts = [self.rows.get(expert, 0) for expert in range(self.experts)]
        if len(set(counts)) == 1 or not 0 < max(counts) <= self.tokens:
            return None
        return [self.tokens, *counts]


def count_choices(choices: Tensor, experts: int, mask: Tensor | None) -> Tensor:
    """Returns the number of tokens, and then how many go to each expert. Padding is left out if `mask` fits.

    It does not use `bincount`, which waits for the device.
    """
    stride = math.ceil(len(choices) / _MAX_TOKENS) | 1  # An odd stride does not keep to a few positions.
    chosen = (choices[::stride, :, None] == torch.arange(experts, device=choices.device)).any(1)
    chosen = torch.cat([torch.ones_like(chosen[:, :1]), chosen], 1)
    if mask is not None and mask.numel() == len(choices) and mask.device == choices.device:
        chosen &= mask.reshape(-1, 1)[::stride]
    return chosen.sum(0)
