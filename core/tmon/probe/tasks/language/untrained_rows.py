"""Finds the rows at the end of a frozen embedding that are still as they were initialised."""

from __future__ import annotations

import math
import statistics

import torch
from torch import Tensor, nn

from ...job.models import Models
from ...kernels import Batch, readable

_LAST_ROWS = 512  # Tokens are added at the end, before any rows that only round the size up.
_SAMPLE_ROWS = 256
_MIN_FEATURES = 8  # In fewer dimensions, some rows lie near the mean by chance.
# Resizing gives a new row the mean of the old ones. No trained row is this near to it, or to 0.
_SHARE_OF_USUAL_DISTANCE = 0.15
_USUAL_DEVIATIONS = (0.02, 1.0)  # With which Transformers and torch draw new rows.
_STANDARD_ERRORS = 3.5
_MAX_RANDOM_SHARE = 0.02  # If more of the old rows look random, that says nothing of a new one.


def frozen_weight_of(embedding: nn.Module, models: Models) -> Tensor | None:
    """Returns an embedding's weight, unless some parameter with a row or a column for each token is trained."""
    size = vars(embedding)["num_embeddings"]
    weight = readable(dict.get(embedding._parameters, "weight"))
    if weight is None or weight.requires_grad or weight.ndim != 2 or len(weight) != size:
        return None
    if not weight.is_floating_point() or weight.itemsize < 2 or weight.shape[1] < _MIN_FEATURES:
        return None
    trained = (each for each in models.parameter_tensors() if each.requires_grad and each.ndim == 2)
    return None if any(size in each.shape for each in trained) else weight


class UntrainedRows:
    """Compares the last rows of an embedding with a sample of all its rows, and lists those that look untrained.

    Make it inside `quiet`, and call `read` once `batch` is ready. That fills in `tokens`.
    """

    def __init__(self, weight: Tensor, padding_row: int | None) -> None:
        self.batch = Batch()
        self._size, self._features = weight.shape
        self._noise = _STANDARD_ERRORS / math.sqrt(self._features)  # The largest cosine that chance gives.
        self._padding_row = padding_row  # It starts as zeros, and is meant to stay so.
        self.tokens: frozenset[int] = frozenset()
        sample = weight[:: max(1, self._size // _SAMPLE_ROWS)].float()
        mean = sample.mean(0)
        self._slots = [self._read(rows, mean) for rows in (sample, weight[-_LAST_ROWS:].float())]
        self.batch.seal()

    def _read(self, rows: Tensor, mean: Tensor) -> int:
        """Starts to read each row's norm, its distance from the mean row, and its cosine with that."""
        norms = rows.norm(dim=1)
        cosines = (rows * mean).sum(1) / (norms * mean.norm())
        figures = torch.stack([norms, (rows - mean).norm(dim=1), cosines], 1)
        return self.batch.elements(figures, 0, figures.numel())

    def read(self) -> None:
        sample, last = (self._rows(slot) for slot in self._slots)
        near = _SHARE_OF_USUAL_DISTANCE * statistics.median(distance for _, distance, _ in sample)
        old_rows = sample[: len(sample) * 3 // 4]
        random_rows = [norm for norm, _, cosine in old_rows if self._looks_random(norm, cosine)]
        is_trained = len(random_rows) <= _MAX_RANDOM_SHARE * len(old_rows) and self._share_a_direction(sample)
        self.tokens = frozenset(
            token
            for token, (norm, distance, cosine) in enumerate(last, self._size - len(last))
            if token != self._padding_row
            and (min(norm, distance) < near or (is_trained and self._looks_random(norm, cosine)))
        )

    def _rows(self, slot: int) -> list[tuple[float, float, float]]:
        values = self.batch.values(slot)
        return list(zip(values[0::3], values[1::3], values[2::3]))

    def _share_a_direction(self, sample: list[tuple[float, float, float]]) -> bool:
        """Whether the rows share a direction, as trained ones do."""
        return statistics.median(cosine for _, _, cosine in sample) > self._noise

    def _looks_random(self, norm: float, cosine: float) -> bool:
        """Whether a row has the length of a random one, and none of the direction that trained rows share."""
        deviation = norm / math.sqrt(self._features)
        has_length = any(
            abs(deviation / usual - 1) < self._noise / math.sqrt(2) for usual in _USUAL_DEVIATIONS
        )
        return has_length and abs(cosine) < self._noise
