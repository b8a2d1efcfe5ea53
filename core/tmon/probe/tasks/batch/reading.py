"""Reads some rows of one micro-batch on their device, and makes examples of them on the host."""

from __future__ import annotations

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....events.batches import Example, RowInput, Thumbnail
from ....events.summary import unpack
from ...job.models import Site
from ...job.references import TensorReference
from ...job.token_inputs import IGNORED, TokenInputs, TokenModel
from ...job.tokenizer import config_of
from ...kernels import Batch, readable
from .decoding import Decoder, pieces_of, targets_of, text_of
from .rewards import Rewards, reward_of
from .targets import Targets
from .thumbnails import thumbnails_of
from .tokens import TokenReading, TokenRow

PassInputs = list[tuple[Site, str, TensorReference]]

_MAX_INPUTS = 8
_MAX_THUMBNAILS = 64
_LAST_KEY = re.compile(r"\[([^\[\]]*)\]$")


@dataclass(slots=True)
class MicroBatch:
    """The first forward pass before one backward, and what is known of its loss. Its tensors are our own."""

    number: int
    inputs: PassInputs
    targets: Targets | None = None
    row_losses: Tensor | None = None  # Where there are no targets.
    rewards: Rewards | None = None

    @property
    def site(self) -> Site:
        return self.inputs[0][0]

    @property
    def rows(self) -> int:
        return next((each.shape[0] for _, _, each in self.inputs if each.shape), 0)


class ReadableInputs:
    """The inputs of a micro-batch that can still be read. They may be the job's, so they must not be kept."""

    def __init__(self, batch: MicroBatch, models: dict[Site, TokenModel | None], is_current: bool) -> None:
        """`is_current` says that the micro-batch is of the step under way.

        Otherwise only inputs that were copied are read, since the job may have overwritten the others.
        """
        named = {}
        for _, name, reference in batch.inputs:
            tensor = readable(reference.get()) if is_current or reference.is_copy else None
            key = _LAST_KEY.search(name)
            if tensor is not None and tensor.numel():
                named[key[1] if key else "0"] = tensor
        self.model = models.get(batch.site)
        self.tokens: TokenInputs | None = None
        self.rows = batch.rows
        if self.model is not None:
            places = [int(key) for key in named if key.isdigit() and int(key) < _MAX_INPUTS]
            args = tuple(named.get(str(place)) for place in range(max(places, default=-1) + 1))
            self.tokens = self.model.inputs(args, named)
        taken = set(map(id, self.tokens or ()))
        if self.tokens is not None and self.model is not None:
            if self.model.is_time_first:
                self.tokens = self.tokens.mapped(Tensor.t)
            self.rows = self.tokens.shape[0]
        self.others = {
            _input_name(key): tensor
            for key, tensor in list(named.items())[:_MAX_INPUTS]
            if id(tensor) not in taken and tensor.ndim and len(tensor) == self.rows
        }


def _input_name(key: str) -> str:
    return f"input[{key}]" if key.isdigit() else key


class RowsReading:
    """Reads the inputs and the losses of some rows. Make it and seal it inside `quiet`.

    It keeps none of the job's tensors, and never waits for a device.
    """

    def __init__(
        self, batch: MicroBatch, tensors: ReadableInputs, chosen: Tensor | slice | list[int]
    ) -> None:
        """`chosen` gives the rows to read. If it is a tensor, it must already be on the inputs' device."""
        self.micro_batch = batch
        self.rows = tensors.rows
        self.model = tensors.model if tensors.tokens else None
        self._chosen = chosen
        self._is_time_first = self.model is not None and self.model.is_time_first
        self._tokens: TokenReading | None = None
        if self.model is not None and tensors.tokens is not None:
            self._tokens = TokenReading(self.model, tensors.tokens.mapped(self._pick), max_tokens=1 << 62)
        self._batch = self._tokens.batch if self._tokens else Batch()
        self._slots: dict[str, int] = {}
        self._classes: int | None = None
        self._inputs: list[tuple[str, tuple[int, ...], list[int]]] = []
        self._thumbnails: dict[str, tuple[int, int, int]] = {}  # The slot, the pixels of each, and its width.
        if isinstance(chosen, Tensor):
            self._read("row", chosen)
        for name, tensor in tensors.others.items():
            self._read_input(name, self._pick(tensor).detach())

    def _pick(self, tensor: Tensor) -> Tensor:
        chosen = self._chosen
        if isinstance(chosen, list):  # To copy an index to a GPU would wait for it.
            return torch.stack([tensor[row] for row in chosen])
        return tensor[chosen] if isinstance(chosen, slice) else tensor.index_select(0, chosen)

    def _read(self, name: str, tensor: Tensor) -> None:
        self._slots[name] = self._batch.elements(tensor.contiguous(), 0, tensor.numel())

    def _read_input(self, name: str, rows: Tensor) -> None:
        if name == "labels" and rows.ndim == 1 and not rows.is_floating_point():
            self._read("label", rows)
            return
        slots = self._batch.summaries(
            rows.reshape(len(rows), -1).unbind() if rows.ndim == 1 else rows.unbind()
        )
        self._inputs.append((name, tuple(rows.shape[1:]), list(slots)))
        small = None if self._thumbnails else thumbnails_of(rows[:_MAX_THUMBNAILS])
        if small is not None:
            slot = self._batch.elements(small.contiguous(), 0, small.numel())
            self._thumbnails[name] = (slot, small[0].numel(), small.shape[2])

    def seal(self) -> Batch:
        """Adds what is known of the loss, and starts the copy to the host."""
        batch = self.micro_batch
        targets = batch.targets
        if targets is not None:
            self._classes = targets.classes
            if self._is_time_first:
                targets = targets.mapped(Tensor.t)
            targets = targets.mapped(self._pick)
        if targets is not None and (self._tokens is None or targets.ids.shape[1] == 1):
            if targets.ids.shape[1] == 1:
                self._read("label", targets.ids)
            losses = targets.row_losses()
            targets = None
        else:
            losses = None if batch.row_losses is None else self._pick(batch.row_losses)
        if losses is not None:
            self._read("loss", losses)
        if batch.rewards is not None:
            for name, values in (("reward", batch.rewards.rewards), ("advantage", batch.rewards.advantages)):
                if values is not None:
                    self._read(name, self._pick(values))
        if self._tokens is not None:
            self._tokens.seal(targets)
        self._batch.seal()
        return self._batch

    def examples(self, max_pieces: int) -> list[Example]:
        """Returns an example for each row. Call it on the training thread, once the batch is ready.

        Rows are also decoded token by token, until `max_pieces` tokens have been.
        """
        values = {name: self._batch.values(slot) for name, slot in self._slots.items()}
        token_rows = self._tokens.rows() if self._tokens else []
        if isinstance(self._chosen, slice):
            numbers = list(range(len(token_rows)) if token_rows else range(self.rows)[self._chosen])
        elif isinstance(self._chosen, list):
            numbers = self._chosen
        else:
            numbers = list(map(int, values["row"]))
        decoder = Decoder(self.model)
        pixels = {name: self._batch.values(slot) for name, (slot, _, _) in self._thumbnails.items()}
        class_names = self._class_names() if "label" in values else {}
        examples = []
        for at, number in enumerate(numbers):
            own = {name: column[at] for name, column in values.items() if at < len(column)}
            fields: dict[str, Any] = {name: own.get(name) for name in ("loss", "reward", "advantage")}
            if own.get("label") == IGNORED:
                fields["loss"] = None
            elif "label" in own:
                fields["label"] = str(class_names.get(int(own["label"]), int(own["label"])))
            if token_rows:
                fields |= self._token_fields(token_rows[at], decoder, with_pieces=max_pieces > 0)
                max_pieces -= len(token_rows[at].ids)
            rewards = self.micro_batch.rewards
            if rewards and rewards.completions and "advantage" in own and token_rows:
                text = fields["text"].trained_text or fields["text"].text
                fields["reward"] = reward_of(rewards.completions, own["advantage"], text)
            inputs = self._row_inputs(at, pixels)
            examples.append(Example(self.micro_batch.number, number, inputs=inputs, **fields))
        return examples

    def _class_names(self) -> dict[int, object]:
        model = self.micro_batch.site.model
        root = model.root() if model else None
        names = config_of(root).get("id2label") if root is not None else None
        # Transformers makes these up where the user gives none.
        return names if type(names) is dict and names.get(0) != "LABEL_0" else {}

    def _row_inputs(self, at: int, pixels: dict[str, Any]) -> tuple[RowInput, ...]:
        inputs = []
        for name, shape, slots in self._inputs:
            if at >= len(slots):
                continue
            thumbnail = None
            if name in pixels and at < _MAX_THUMBNAILS:
                _, size, width = self._thumbnails[name]
                own = pixels[name][at * size : (at + 1) * size]
                thumbnail = Thumbnail(width, b"".join([int(pixel).to_bytes(3, "big") for pixel in own]))
            summary = unpack(self._batch.values(slots[at]))
            figures = summary.min, summary.max, summary.mean, summary.std
            inputs.append(RowInput(name, shape, summary.non_finite, *figures, thumbnail))
        return tuple(inputs)

    def _token_fields(self, row: TokenRow, decoder: Decoder, with_pieces: bool) -> dict[str, Any]:
        model = self.model
        assert model is not None and self._tokens is not None
        targets, is_separate = targets_of(row, model, self._tokens.labels_are_shifted)
        are_tokens = self._classes is None or math.isclose(self._classes, model.vocabulary, rel_tol=0.1)
        text = text_of(row, targets, decoder, are_tokens)
        if with_pieces:
            pieces, kinds, losses = pieces_of(
                row, targets or [], is_separate, decoder, are_tokens, model.special.all
            )
            text = dataclasses.replace(text, pieces=pieces, kinds=kinds, losses=losses)
        tokens = sum(row.real) if row.ids else len(targets or ())
        fields: dict[str, Any] = {
            "text": text,
            "tokens": tokens,
            "padding": len(row.ids or row.labels or ()) - tokens,
            "trained_tokens": None if targets is None else len(targets),
        }
        known = [target.loss for target in targets or () if target.loss is not None]
        if known:
            fields["loss"] = sum(known) / len(known)
        return fields


def worst_rows(batch: MicroBatch, tensors: ReadableInputs, count: int) -> Tensor | None:
    """Returns the rows with the highest losses, or else with the largest inputs. None if there is no way to tell."""
    targets = batch.targets
    if targets is not None and tensors.model is not None and tensors.model.is_time_first:
        targets = targets.mapped(Tensor.t)
    scores = batch.row_losses if targets is None else targets.row_losses()
    sizes = [_largest_of_rows(each) for each in tensors.others.values() if each.is_floating_point()]
    given = [scores, *tensors.others.values(), *(tensors.tokens or ())]
    # A copy between devices would wait for them.
    if (scores is None and not sizes) or len({each.device for each in given if isinstance(each, Tensor)}) > 1:
        return None
    scores = (sizes[0] if scores is None else scores).nan_to_num(1e37, 1e37)
    # A NaN in one row's input spreads to all rows' losses through a batch norm.
    for size in sizes:
        scores = scores.masked_fill(~size.isfinite(), math.inf)
    return scores.topk(min(count, len(scores))).indices


def _largest_of_rows(tensor: Tensor) -> Tensor:
    rows = tensor.detach().unsqueeze(-1)
    dims = tuple(range(1, rows.ndim))
    return torch.maximum(rows.amax(dims), rows.amin(dims).neg()).float()
