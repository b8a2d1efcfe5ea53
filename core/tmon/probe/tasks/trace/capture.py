"""A copy of all that one op was given and all that it gave."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .listener import Call, Operands

# These reach beyond the elements of the tensor that they are given, into the rest of its storage.
_READS_STORAGE = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "_reshape_alias")


@dataclass(frozen=True)
class Copy:
    """A tensor's values on the CPU, and how it lay in memory. `values` is None for a kind we cannot copy."""

    values: Tensor | None
    shape: tuple[int, ...]
    stride: tuple[int, ...] | None
    device: str
    offset: int | None = None  # Given when `values` is the whole storage.


def copy_of(tensor: Tensor, whole_storage: bool = False) -> Copy:
    device = str(tensor.device)
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.is_nested or tensor.is_mkldnn:
        return Copy(None, (), None, device)
    shape = tuple(tensor.shape)
    if tensor.layout != torch.strided or tensor.is_quantized:
        return Copy(tensor.detach().to("cpu", copy=True), shape, None, device)
    values = tensor.detach()
    stride = tensor.stride()
    if values.numel() and not values.untyped_storage().nbytes():
        return Copy(None, (), None, device)
    if whole_storage:
        flat = values.as_strided((values.untyped_storage().nbytes() // values.element_size(),), (1,), 0)
        return Copy(flat.to("cpu", copy=True), shape, stride, device, int(tensor.storage_offset()))
    values = values[tuple(slice(None) if step else slice(1) for step in stride)]  # Broadcast dims count once.
    values = values.resolve_conj().resolve_neg().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return Copy(values.contiguous(), shape, stride, device)


class Capture:
    """The arguments of one op, with a Copy in place of each tensor, and then its results."""

    def __init__(self, call: Call, operands: Operands, ran: bool = False) -> None:
        """Copies the operands. Call it before the op runs, or pass `ran` with copies from before that."""
        self.call = call
        self._copies: dict[int, Copy] = {}
        self.args = [self._copy(value) for value in operands.args]
        self.kwargs = {name: self._copy(value) for name, value in operands.kwargs.items()}
        self.outputs: list[Copy] = []
        self.generator: tuple[str, Tensor] | None = None  # The device, and its generator's state.
        if call.schema.random and not ran:
            self.generator = _generator_state(operands)
        self._copies = {}

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self._copies:
                whole = self.call.schema.short in _READS_STORAGE
                self._copies[id(value)] = copy_of(value, whole)
            return self._copies[id(value)]
        if isinstance(value, torch.Generator):
            return None  # The script gives its state to the default one.
        return [self._copy(item) for item in value] if isinstance(value, list | tuple) else value

    def finish(self, outputs: list[Tensor]) -> None:
        self.outputs = [copy_of(output) for output in outputs]


def _generator_state(operands: Operands) -> tuple[str, Tensor] | None:
    """Returns the device and the state of the generator that a random op is about to use."""
    for value in (*operands.args, *operands.kwargs.values()):
        if isinstance(value, torch.Generator):
            return str(value.device), value.get_state()
    of_inputs = operands.inputs[0].device if operands.inputs else "cpu"
    device = torch.device(operands.kwargs.get("device") or of_inputs)
    if device.type == "cuda":
        return str(device), torch.cuda.get_rng_state(device)
    return ("cpu", torch.get_rng_state()) if device.type == "cpu" else None
