"""Works out the FLOPs of module calls from their shapes.

The graph has no node for a product whose factors need no gradient, as in a frozen backbone, and it does not show what
a quantized layer does. The calls that are noted here fill those gaps.
"""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.rnn import PackedSequence

from ...hooks.internals import any_autocast_on, in_function_forward, next_sequence_nr, quiet
from ...job.models import Site
from .checkpoints import Checkpoint, Checkpoints
from .products import Product, dtype_name, is_matrix

_ATTENTION = re.compile(r"attention|attn", re.IGNORECASE)
# A layer with one of these attributes is linear, whatever its class. `nf` is that of Transformers' Conv1D.
_LINEAR_ATTRIBUTES = frozenset({"in_features", "infeatures", "nf"})
_LAYERS = (nn.Linear, _ConvNd, nn.RNNBase, nn.MultiheadAttention)
# Before one backward. A job may call its model with gradients for hours, and never train.
_MAX_CALLS = 100_000
_ADAPTER_RATIO = 4  # A projection that is this many times narrower than another is an adapter.


class Kind(enum.Enum):
    """How far a call's FLOPs can be trusted."""

    LAYER = enum.auto()  # They are exact, since it is one of torch's.
    LINEAR_LIKE = enum.auto()  # They are those of a dense linear layer, unless the graph shows others.
    ATTENTION = enum.auto()  # They are those of dense attention between the module's projections.
    GUESS = enum.auto()  # They only say whether what cannot be counted is large enough to matter.


class Call(NamedTuple):
    """A call of a module that may have multiplied matrices."""

    kind: Kind
    name: str
    product: Product
    start: int  # Autograd's sequence numbers as it began and ended.
    end: int
    checkpoint: Checkpoint | None
    in_function: bool  # It was inside a custom Function's forward, as under reentrant checkpointing.


class _Projection(NamedTuple):
    """A call of a linear layer."""

    shape: Sequence[int]  # Of its input.
    narrower: int  # The smaller of its two widths.
    dtype: str
    has_gradient: bool


class _Entry(NamedTuple):
    """A call that has not returned yet."""

    site: Site
    start: int
    shapes: list[Sequence[int]]  # Of its leading inputs.
    needs_gradient: bool  # Its first input does.
    calls_before: int
    projections_before: int


class Layers:
    """Is told of every module call on a step. It keeps only numbers."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self.devices: set[torch.device] = set()
        self.autocast: str | None = None
        self.overflowed = False  # Some calls were not noted.
        self._checkpoints = checkpoints
        self._calls: list[Call] = []
        self._open: list[_Entry] = []
        self.entered = 0  # Calls of any module.
        # Of the attention modules that are open. The innermost takes them as it returns.
        self._projections: list[_Projection] = []

    def take(self) -> list[Call]:
        """Returns the calls since the last backward."""
        calls = self._calls
        self._calls = []
        self._open = []
        self._projections = []
        return calls

    def on_input(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        autocasts = self.autocast is None and any_autocast_on()
        with quiet():
            inputs = _plain(args[: 2 if isinstance(module, nn.MultiheadAttention) else 1])
            shapes: list[Sequence[int]] = [each.shape for each in inputs]
            needs_gradient = bool(inputs) and inputs[0].requires_grad
            device_type = inputs[0].device.type if autocasts and inputs else None
        if device_type is not None:
            self.autocast = _autocast_dtype(device_type)
        self.entered += 1
        start = next_sequence_nr()
        self._open.append(_Entry(site, start, shapes, needs_gradient, self.entered, len(self._projections)))

    def on_output(self, site: Site, module: nn.Module, output: object) -> None:
        while self._open and self._open[-1].site is not site:
            self._open.pop()
        if not self._open:
            return
        entry = self._open.pop()
        self.overflowed |= len(self._calls) >= _MAX_CALLS
        if self.overflowed:
            return
        with quiet():
            outputs = _plain(output[:1] if type(output) is tuple else (output,))
            product = self._layer(module, entry, outputs[0]) if outputs and entry.shapes else None
            if product is not None:
                self._add(Kind.LAYER if isinstance(module, _LAYERS) else Kind.LINEAR_LIKE, entry, product)
            elif _ATTENTION.search(site.type) and len(self._projections) > entry.projections_before + 1:
                self._add_attention(entry)
            else:
                self._add_guess(module, entry)

    def _add(self, kind: Kind, entry: _Entry, product: Product) -> None:
        end = next_sequence_nr()
        checkpoint = self._checkpoints.current
        self._calls.append(
            Call(kind, entry.site.name, product, entry.start, end, checkpoint, in_function_forward())
        )

    def _layer(self, module: nn.Module, entry: _Entry, output: Tensor) -> Product | None:
        """Returns None unless the module is a layer whose cost is known."""
        shape = entry.shapes[0]
        dtype = dtype_name(output.dtype)
        recurrent = 0  # The part of forward whose input is the layer's own state.
        if _is_linear(module, entry.site):
            forward = 2 * output.numel() * shape[-1]
            narrower = min(shape[-1], output.shape[-1])
            self._projections.append(_Projection(shape, narrower, dtype, output.requires_grad))
        elif isinstance(module, _ConvNd):
            forward = _convolution_flops(module, math.prod(shape), output.numel())
        elif isinstance(module, nn.RNNBase):
            forward, recurrent = _rnn_flops(module, math.prod(shape[:-1]))
        elif isinstance(module, nn.MultiheadAttention) and len(entry.shapes) == 2:
            forward = _multihead_flops(module, *entry.shapes)
        else:
            return None
        self.devices.add(output.device)
        weights = module._parameters.values()
        trains = any(weight is not None and weight.requires_grad and weight.ndim > 1 for weight in weights)
        backward = forward + recurrent if trains else 0
        if entry.needs_gradient:
            backward = 2 * forward if trains else forward
        return Product(forward, backward, dtype, isinstance(module, _ConvNd))

    def _add_attention(self, entry: _Entry) -> None:
        """The first projection takes the queries' rows, and the last takes the heads' outputs."""
        projections = self._projections[entry.projections_before :]
        del self._projections[entry.projections_before :]
        widest = max(each.narrower for each in projections)
        projections = [each for each in projections if each.narrower * _ADAPTER_RATIO > widest]
        first = projections[0]
        if len(first.shape) < 2:
            return
        others = (each.shape for each in projections if each.shape[:-1] != first.shape[:-1])
        keys = next((shape for shape in others if len(shape) == len(first.shape)), first.shape)
        forward = 4 * math.prod(first.shape[:-1]) * keys[-2] * projections[-1].shape[-1]
        backward = 2 * forward if first.has_gradient else 0
        # Rows without a batch dimension may be many sequences, packed together.
        kind = Kind.ATTENTION if len(first.shape) > 2 else Kind.GUESS
        self._add(kind, entry, Product(forward, backward, first.dtype))

    def _add_guess(self, module: nn.Module, entry: _Entry) -> None:
        """Takes each row of the input to meet each weight matrix that no inner call has accounted for."""
        if not entry.shapes or isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return
        shape = entry.shapes[0]
        is_opaque = self.entered == entry.calls_before and not entry.site.leaf  # As a compiled module is.
        if is_opaque:
            elements = _count_elements(list(module.parameters()))
        else:
            own = [weight for weight in module._parameters.values() if weight is not None]
            elements = _count_elements([weight for weight in own if shape[-1] in weight.shape])
        if elements:
            self._add(Kind.GUESS, entry, Product(2 * math.prod(shape[:-1]) * elements, 0, ""))


def _plain(values: Sequence[object]) -> list[Tensor]:
    """Returns the dense tensors that have a dimension. Asking a subclass for its shape could run the job's code."""
    tensors = [value.data if type(value) is PackedSequence else value for value in values]
    return [each for each in tensors if type(each) is Tensor and not each.is_nested and each.ndim]


def _autocast_dtype(device_type: str) -> str | None:
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return dtype_name(torch.get_autocast_dtype(device_type)) if is_on else None


def _is_linear(module: nn.Module, site: Site) -> bool:
    if isinstance(module, nn.Linear):
        return True
    has_weights = bool(module._parameters or module._buffers)
    return site.leaf and has_weights and not _LINEAR_ATTRIBUTES.isdisjoint(vars(module))


def _count_elements(weights: Sequence[Tensor | None]) -> int:
    return sum(weight.numel() for weight in weights if weight is not None and is_matrix(weight.shape))


def _convolution_flops(layer: _ConvNd, inputs: int, outputs: int) -> int:
    kernel = math.prod(layer.kernel_size)
    if layer.transposed:
        return 2 * inputs * kernel * (layer.out_channels // layer.groups)
    return 2 * outputs * kernel * (layer.in_channels // layer.groups)


def _rnn_flops(layer: nn.RNNBase, rows: int) -> tuple[int, int]:
    """Returns the FLOPs of forward, and the part of them that does not take the input itself."""
    weights = dict(zip(layer._flat_weights_names, layer._flat_weights))
    inner = [weight for name, weight in weights.items() if not name.startswith("weight_ih_l0")]
    return 2 * rows * _count_elements(layer._flat_weights), 2 * rows * _count_elements(inner)


def _multihead_flops(layer: nn.MultiheadAttention, query: Sequence[int], key: Sequence[int]) -> int:
    width = layer.embed_dim
    queries = math.prod(query[:-1])
    keys = math.prod(key[:-1])
    length = key[-2] if layer.batch_first else key[0]
    projections = 2 * queries * 2 * width * width + 2 * keys * (layer.kdim + layer.vdim) * width
    return int(projections + 4 * queries * length * width)
