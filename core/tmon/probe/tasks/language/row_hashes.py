"""Hashes the rows of a batch on their device, whatever padding they have."""

from __future__ import annotations

import torch
from torch import Tensor

from ...hooks.structure import tensors_in
from ...job.token_inputs import TokenInputs, TokenModel
from ...kernels import Batch
from ...steps.task import ModelCall

MIN_TOKENS = 12  # Shorter rows are equal by chance.

_MAX_ROWS = 256
_FACTORS = (0x3C6EF372FE94F82B, 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
_HALF_BITS = 24  # Exact in float32, which is the widest dtype of some devices.


def is_only_tokens(call: ModelCall, shape: tuple[int, int]) -> bool:
    """Whether the tokens are the whole example. The same question may well be asked of two images."""
    tensors = (each for _, each in tensors_in((call.args, call.kwargs)) if each.is_floating_point())
    of_masks = (shape, (shape[1], shape[1]), (1, shape[1]))
    return all(
        not each.is_nested and (each.ndim < 2 or tuple(each.shape[-2:]) in of_masks) for each in tensors
    )


class RowHashes:
    """Hashes each row's real tokens. Make it inside `quiet`, and read `values` once `batch` is ready."""

    def __init__(self, model: TokenModel, inputs: TokenInputs) -> None:
        assert inputs.ids is not None
        ids = inputs.ids[:_MAX_ROWS].long()
        mask = None if inputs.mask is None else inputs.mask[:_MAX_ROWS].to(ids.device)
        real = _real_tokens(model, ids, mask)
        places = real.cumsum(1)
        mixed = ids * _FACTORS[0] + places * _FACTORS[1]
        mixed = (mixed ^ (mixed >> 29)) * _FACTORS[2]
        sums = ((mixed ^ (mixed >> 32)) * real).sum(1)
        # For each row: its length, and the two halves of its hash.
        figures = torch.stack([places[:, -1], sums, sums >> _HALF_BITS], 1) & ((1 << _HALF_BITS) - 1)
        self.batch = Batch()
        self._slot = self.batch.elements(figures, 0, figures.numel())
        self.batch.seal()

    def values(self) -> dict[int, int]:
        """Returns the hash of each row that is long enough, by its index."""
        figures = list(map(int, self.batch.values(self._slot)))
        rows = enumerate(zip(figures[0::3], figures[1::3], figures[2::3]))
        return {row: high << _HALF_BITS | low for row, (length, low, high) in rows if length >= MIN_TOKENS}


def _real_tokens(model: TokenModel, ids: Tensor, mask: Tensor | None) -> Tensor:
    real = model.unpadded(ids, mask)
    if real is None:  # Whatever a row ends with may be padding.
        return (ids != ids[:, -1:]).flip(1).cumsum(1).flip(1) > 0
    return real != 0
