"""The measurements of one sampled step: asked for as tensors pass, and read once the device has done them."""

from __future__ import annotations

import functools
import itertools
import math
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import torch
from torch import Tensor

from ....events import Change, Detail, RangeCount, Sample, TensorExtras
from ....events.measurements import DEFAULT_TOLERANCE
from ....events.summary import CHANNEL_STATS, WIDTH, Summary, pack, pool
from ...kernels import Batch

MOST_CALLS = 256  # Of one module in one sample.
_RAW_VALUES = 512  # For a tensor's view.
_TENSORS_PER_EVENT = 1000
_FIRST_STATISTIC = Summary._fields.index("min")  # The fields before it are counts.
_MAX_SHOWN_CHANNELS = 16384
_ZERO = 1e-30  # A channel with a smaller mean absolute value counts as all zeros.
_SLOT = attrgetter("slot")
_SCALE = attrgetter("scale")
# Equal shapes share a tuple, so that a sample makes no new objects for the garbage collector to count.
_shared_tuple = functools.lru_cache(maxsize=1024)(tuple)
DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if type(dtype) is torch.dtype
}


@dataclass(slots=True)
class Extras:
    """The slots, in the batch, of what is measured of a tensor besides its summary."""

    channel_dim: int | None = None
    channels: list[int] = field(default_factory=list)
    finds_zero_channels: bool = False
    sent_stats: tuple[str, ...] = ()  # The statistics of the channels that are sent whole.
    limits: dict[str, float] | None = None
    whitening: int | None = None
    unsaturated: list[int] = field(default_factory=list)
    ends_model: bool | None = None
    ranges: dict[tuple[float, float], list[int]] = field(default_factory=dict)
    changes: dict[tuple[float, float], int] = field(default_factory=dict)
    missing: str | None = None
    update: int | None = None
    detail: tuple[int, int, int] | None = None  # The histogram, the raw values, and their offset.


@dataclass(slots=True, init=False)
class Entry:
    """What a sample holds under one tensor's name. A module that is called twice has two slots, which are pooled."""

    kind: str
    type: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    remark: str
    slot: int
    later_slots: tuple[int, ...]
    scale: int | None  # The slot of the loss scale that its summaries are to be divided by.
    parameter: int  # The parameter's id, or 0.
    zeros: int  # Those that a sparse tensor leaves out.
    extras: Extras | None

    @property
    def calls(self) -> int:
        return 1 + len(self.later_slots)

    @property
    def slots(self) -> tuple[int, ...]:
        return self.slot, *self.later_slots

    @property
    def last_slot(self) -> int:
        return self.later_slots[-1] if self.later_slots else self.slot

    def ensure_extras(self) -> Extras:
        if self.extras is None:
            self.extras = Extras()
        return self.extras


class Collection:
    """The entries of one sample, over one batch of work.

    It takes them from `spare`, and `recycle` puts them back. Thousands of new objects on each step would make
    Python's garbage collector go through all of the job's, which takes a fifth of a second.
    """

    def __init__(self, training: bool, spare: list[Entry]) -> None:
        self.training = training
        self._spare = spare
        self.batch = Batch()
        self.entries: dict[str, Entry] = {}
        self.unread: dict[str, str] = {}  # Why, by each tensor's name.
        self._rows = array("d")  # The entries' summaries, packed.

    def add(self, name: str, kind: str, type_name: str, tensor: Tensor, remark: str, slot: int) -> Entry:
        entry = self._spare.pop() if self._spare else Entry()
        entry.kind = kind
        entry.type = type_name
        entry.remark = remark
        entry.shape = _shared_tuple(tensor.shape)
        entry.dtype = tensor.dtype
        entry.slot = slot
        entry.later_slots = ()
        entry.scale = None
        entry.extras = None
        entry.parameter = 0
        entry.zeros = 0
        self.entries[name] = entry
        return entry

    def recycle(self) -> None:
        self._spare += self.entries.values()
        self.entries = {}

    def add_detail(self, entry: Entry, tensor: Tensor, offset: int) -> None:
        offset = max(0, min(offset, tensor.numel() - 1))
        values = self.batch.elements(tensor, offset, min(_RAW_VALUES, tensor.numel() - offset))
        entry.ensure_extras().detail = self.batch.histogram(tensor), values, offset

    def read(self) -> None:
        """Reads the results once the batch is ready.

        It drops the gradients of a step whose loss scale is not finite.
        """
        batch = self.batch
        scales = {slot: batch.values(slot)[0] for slot in set(map(_SCALE, self.entries.values())) - {None}}
        if not all(0 < scale < math.inf for scale in scales.values()):
            self.entries = {
                name: entry
                for name, entry in self.entries.items()
                if 0 < scales.get(entry.scale, 1) < math.inf
            }
        rows = array("d", batch.packed(map(_SLOT, self.entries.values())))
        self._rows = rows
        for at, entry in zip(itertools.count(0, WIDTH), self.entries.values()):
            if entry.later_slots:
                rows[at : at + WIDTH] = array("d", pack(pool(batch.packed(entry.slots))))
                calls = f"{'first ' if entry.calls >= MOST_CALLS else ''}{entry.calls} calls"
                entry.remark = f"{entry.remark}, {calls}" if entry.remark else calls
            if entry.zeros:
                rows[at : at + WIDTH] = _with_zeros(rows[at : at + WIDTH], entry.zeros)
            if entry.scale is not None:
                for statistic in range(at + _FIRST_STATISTIC, at + WIDTH):
                    rows[statistic] /= scales[entry.scale]

    def extras(self) -> dict[str, TensorExtras]:
        """Returns what was measured besides the summaries, after `read`."""
        return {
            name: self._read_extras(entry, entry.extras)
            for name, entry in self.entries.items()
            if entry.extras is not None
        }

    def _read_extras(self, entry: Entry, slots: Extras) -> TensorExtras:
        values = self.batch.values
        extras = TensorExtras(limits=slots.limits, ends_model=slots.ends_model, missing=slots.missing)
        if slots.finds_zero_channels or slots.sent_stats:
            channels = self._channels(entry, slots)
            extras.channel_dim = slots.channel_dim
            extras.channel_count = len(channels["abs"])
            extras.zero_channels = _zero_channels(channels["abs"]) if slots.finds_zero_channels else None
            extras.channels = {
                stat: array("f", channels[stat]).tobytes() for stat in slots.sent_stats
            } or None
        if slots.whitening is not None:
            extras.whitening = values(slots.whitening)[0]
        if slots.unsaturated:
            extras.unsaturated = self._total(slots.unsaturated)
        if slots.ranges:
            extras.ranges = [RangeCount(*span, self._total(at)) for span, at in slots.ranges.items()]
        if slots.changes:
            extras.changes = [Change(*tolerance, *values(slot)) for tolerance, slot in slots.changes.items()]
        if slots.update is not None:
            extras.update_ratio = Change(*DEFAULT_TOLERANCE, *values(slots.update)).ratio
        return extras

    def _total(self, slots: list[int]) -> float:
        return sum(self.batch.values(slot)[0] for slot in slots)

    def _channels(self, entry: Entry, slots: Extras) -> dict[str, Sequence[float]]:
        weights = [self.batch.values(slot)[0] for slot in entry.slots]
        return _pooled_channels([self.batch.values(slot) for slot in slots.channels], weights)

    def samples(self, rank: int, step: int) -> Iterator[Sample]:
        """Yields the summaries, after `read`. A parameter and its gradient are in the same event."""
        names = list(self.entries)
        entries = list(self.entries.values())
        start = 0
        while start < len(names):
            end = start + _TENSORS_PER_EVENT
            if end < len(entries) and entries[end].kind == "param_grad":
                end += 1
            chunk = entries[start:end]
            yield Sample(
                rank,
                step,
                time.time(),
                self.training,
                names=names[start:end],
                types=[entry.type for entry in chunk],
                shapes=[entry.shape for entry in chunk],
                dtypes=[DTYPE_NAMES[entry.dtype] for entry in chunk],
                remarks=[entry.remark for entry in chunk],
                rows=self._rows[start * WIDTH : end * WIDTH].tobytes(),
            )
            start = end

    def details(self, names: Iterable[str], rank: int, step: int) -> Iterator[Detail]:
        """Yields the closer looks at those of these tensors whose views are open."""
        for name in names:
            entry = self.entries[name]
            if entry.extras is None or entry.extras.detail is None:
                continue
            histogram, values, offset = entry.extras.detail
            channels = self._channels(entry, entry.extras) if entry.extras.channels else {}
            shown = {stat: list(vector[:_MAX_SHOWN_CHANNELS]) for stat, vector in channels.items()}
            counts = [int(count) for count in self.batch.values(histogram)]
            raw = list(self.batch.values(values))
            yield Detail(rank, step, name, counts, entry.extras.channel_dim, shown, offset, raw)


def _with_zeros(row: array[float], count: int) -> array[float]:
    """Returns a packed summary with this many zeros added."""
    zeros = array("d", pack(Summary(count, 0, count, 0, 0, 0, 0, 0.0, 0.0, 0.0, 0.0, 0.0)))
    return array("d", pack(pool((row + zeros).tobytes())))


def _zero_channels(abs_means: Sequence[float]) -> bytes:
    """Returns a bit for each channel, which is set if it is all zeros, or no bytes if none is."""
    if min(abs_means) >= _ZERO:
        return b""
    bits = "".join(["1" if mean < _ZERO else "0" for mean in reversed(abs_means)])
    return int(bits, 2).to_bytes(-(-len(bits) // 8), "little")


def _pooled_channels(calls: list[Sequence[float]], weights: list[float]) -> dict[str, Sequence[float]]:
    """Pools each channel's statistics over a module's calls, of which those with other channel counts are left out."""
    size = len(calls[0]) // len(CHANNEL_STATS)
    alike = [(call, weight) for call, weight in zip(calls, weights) if len(call) == len(calls[0])]
    shares = [weight / sum(weight for _, weight in alike) for _, weight in alike]
    pooled: dict[str, Sequence[float]] = {}
    for i, stat in enumerate(CHANNEL_STATS):
        vectors = [call[i * size : (i + 1) * size] for call, _ in alike]
        if len(vectors) == 1:
            pooled[stat] = vectors[0]
        elif stat in ("min", "max"):
            pooled[stat] = list(map(min if stat == "min" else max, zip(*vectors)))
        elif stat == "rms":
            roots = [math.sqrt(share) for share in shares]
            pooled[stat] = [math.hypot(*(v * r for v, r in zip(column, roots))) for column in zip(*vectors)]
        else:
            pooled[stat] = [sum(v * share for v, share in zip(column, shares)) for column in zip(*vectors)]
    return pooled
