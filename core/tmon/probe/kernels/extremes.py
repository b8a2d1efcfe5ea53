"""The minima and maxima of a stream of tensors, at one launch each and one copy for many."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import portable
from .batch import Batch
from .forks import parked_at_fork
from .transfer import has_streams, made_current, refuse_capture

# More tensors than this share a launch, which gives their kinds of non-finite value but not their range.
_MAX_READ_ALONE = 8

# The kinds of non-finite value in a tensor, as bits. A NaN hides any Inf beside it.
NAN = 1
POS_INF = 2
NEG_INF = 4


@dataclass(slots=True)
class Range:
    """What one tensor held. `kinds` is None until the device has answered."""

    kinds: int | None = None
    ends: tuple[float, float] | None = None


def kinds_between(low: float, high: float) -> int:
    """The kinds of non-finite value in a tensor, from its minimum and maximum. Both are NaN if any element is."""
    if math.isnan(low) or math.isnan(high):
        return NAN
    kinds = POS_INF if high == math.inf else 0
    return kinds | NEG_INF if low == -math.inf else kinds


class Extremes:
    """Reads tensors now, in stream order, and fills in their Ranges once `ready`. It is for one thread at a time."""

    def __init__(self) -> None:
        parked_at_fork(self)
        self._batch = Batch()
        # By device, stream and dtype: the stream, the partial extremes, and each Range with its count of those.
        self._unsent: dict[object, tuple[Any, list[Tensor], list[tuple[Range, int]]]] = {}
        self._sent: list[tuple[int, list[tuple[Range, int]]]] = []
        self._shared: list[tuple[int, list[Range]]] = []

    def read(self, tensors: Sequence[Tensor]) -> list[Range]:
        """Queues the reading of each tensor's range.

        They must have come from `readable`, not be empty, and need no gradient.
        """
        ranges = [Range() for _ in tensors]
        if len(tensors) > _MAX_READ_ALONE:
            self._shared.append((self._batch.squares(tensors), ranges))
            return ranges
        device = stream = None
        for t, its_range in zip(tensors, ranges):
            if t.device != device:
                device = t.device
                stream = torch.cuda.current_stream(device) if has_streams(device) else None
            key = device, stream and stream.cuda_stream, t.dtype
            _, parts, owners = self._unsent.get(key) or self._unsent.setdefault(key, (stream, [], []))
            ends = portable.extremes(t)
            parts += ends
            owners.append((its_range, len(ends)))
        return ranges

    def seal(self) -> None:
        refuse_capture()
        for stream, parts, owners in self._unsent.values():
            with (
                made_current(parts[0].device),
                torch.cuda.stream(stream) if stream else contextlib.nullcontext(),
            ):
                self._sent.append((self._batch.elements(torch.stack(parts), 0, len(parts)), owners))
        self._unsent = {}
        self._batch.seal()

    def ready(self) -> bool:
        """Whether the results have come. Call it once it is sealed. It never waits."""
        if not self._batch.ready():
            return False
        for slot, owners in self._sent:
            values = self._batch.values(slot)
            at = 0
            for its_range, count in owners:
                ends = values[at : at + count]
                at += count
                its_range.ends = (
                    (math.nan, math.nan) if any(map(math.isnan, ends)) else (min(ends), max(ends))
                )
                its_range.kinds = kinds_between(*its_range.ends)
        for slot, ranges in self._shared:
            for its_range, square in zip(ranges, self._batch.values(slot)):
                its_range.kinds = kinds_between(0.0, square)
        self._sent = []
        self._shared = []
        return True

    def wait(self, timeout_s: float) -> bool:
        return self._batch.wait(timeout_s) and self.ready()
