"""Brings the tokens of one forward pass to the host, row by row, without waiting for a device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...job.token_inputs import IGNORED, TokenInputs, TokenModel
from ...kernels import Batch
from .targets import Targets

_TYPES: dict[str, type] = {"losses": float, "mask": bool}  # Of the tables that hold no integers.


@dataclass(slots=True)
class TokenRow:
    """One row of a batch. The lists have an item for each input position, except where a comment says otherwise."""

    ids: list[int]  # Empty for an encoder-decoder that is given sound or images.
    real: list[int]  # 0 for padding, by the mask or else by the padding token.
    mask: list[int] | None  # As the model is given it.
    positions: list[int] | None
    labels: list[int] | None  # As the model is given them. An encoder-decoder's have their own length.
    decoder_ids: list[int] | None
    # What the output at each position is compared with, or IGNORED. None if the graph does not show it.
    targets: list[int] | None
    losses: list[float] | None  # One for each of `targets`.
    targets_apart: bool  # They have a length of their own: a decoder's tokens, or one class for the row.


class TokenReading:
    """Reads the first rows of a pass's ids, masks and labels. It keeps none of the job's tensors.

    Make it inside `quiet`, and call `rows` once `batch` is ready.
    """

    def __init__(self, model: TokenModel, inputs: TokenInputs, max_tokens: int) -> None:
        """Whole rows are read until they hold `max_tokens`."""
        self.model = model
        self.shape = inputs.shape
        self.count = min(self.shape[0], max(1, max_tokens // self.shape[1]))  # Of the rows that are read.
        self.labels_are_shifted = inputs.labels_are_shifted
        self.has_other_mask = inputs.has_other_mask
        self.is_weighted = False  # The targets are those whose loss got a gradient.
        self.batch = Batch()
        self._slots: dict[str, tuple[int, int]] = {}  # Each with the width of its rows.
        self._start: int | None = None
        for name in ("ids", "mask", "labels", "positions", "decoder_ids"):
            self._read(name, getattr(inputs, name))
        if inputs.ids is not None and inputs.mask is None:
            self._read("real", model.unpadded(inputs.ids, None))

    def _read(self, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and len(tensor) == self.shape[0]:
            part = tensor[: self.count].contiguous()
            self._slots[name] = (self.batch.elements(part, 0, part.numel()), part.shape[1])

    def seal(self, targets: Targets | None) -> Batch:
        """Adds the targets, and starts the copy to the host. Call it inside `quiet`, after backward."""
        if targets is not None and not (targets.is_weighted and targets.counted is None):
            counted = targets.counted
            self.is_weighted = targets.is_weighted
            self._start = None if self.model.is_encoder_decoder else targets.start
            self._read("targets", targets.ids if counted is None else targets.ids.where(counted, IGNORED))
            self._read("losses", targets.losses)
        self.batch.seal()
        return self.batch

    def rows(self) -> list[TokenRow]:
        tables = {name: self._table(name) for name in self._slots}
        if self._is_time_first(tables):
            self.model.is_time_first = True
            tables = {name: list(map(list, zip(*table))) for name, table in tables.items()}
        count = len(next(iter(tables.values())))
        return [self._row({name: table[index] for name, table in tables.items()}) for index in range(count)]

    def _table(self, name: str) -> list[list[Any]]:
        slot, width = self._slots[name]
        values = self.batch.values(slot)
        numbers = list(map(_TYPES.get(name, int), values))
        return [numbers[start : start + width] for start in range(0, len(numbers), width)]

    def _is_time_first(self, tables: dict[str, list[list[int]]]) -> bool:
        """Whether each row of targets is the next row of ids, as for an LSTM that takes (length, batch)."""
        ids = tables.get("ids", [])
        return len(ids) > 2 and ids[0] != ids[1] and tables.get("targets", [])[:-1] == ids[1:]

    def _row(self, own: dict[str, list[Any]]) -> TokenRow:
        ids = own.get("ids", [])
        targets = own.get("targets")
        losses = own.get("losses")
        if targets is not None and self._start is not None:
            after = len(ids) - self._start - len(targets)
            targets = [IGNORED] * self._start + targets + [IGNORED] * after
            if losses:
                losses = [0.0] * self._start + losses + [0.0] * after
        return TokenRow(
            ids=ids,
            real=own.get("mask") or own.get("real") or [1] * len(ids),
            mask=own.get("mask"),
            positions=own.get("positions"),
            labels=own.get("labels"),
            decoder_ids=own.get("decoder_ids"),
            targets=targets,
            losses=losses,
            targets_apart=self._start is None,
        )
