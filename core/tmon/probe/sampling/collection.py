"""The measurements of one sampled step: asked for as tensors pass, and read once the device has done them."""

from __future__ import annotations

import math
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...events import Detail, Sample
from ...rules.measurement import Change, Measurement, Range, Tolerance
from ...summary import CHANNEL_STATS, WIDTH, Summary, pack, pool, unpack
from ..kernels import Batch

MOST_CALLS = 256
_SLICE = 512
_TENSORS_PER_EVENT = 1000

_dtype_names: dict[torch.dtype, str] = {}


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _dtype_names:
        _dtype_names[dtype] = str(dtype).removeprefix("torch.")
    return _dtype_names[dtype]


@dataclass(slots=True)
class Extras:
    """Slots of what only some rules, or the detail view, ask for."""

    channel_dim: int | None = None
    channels: list[int] = field(default_factory=list)
    limits: dict[str, float] | None = None
    whitening: int | None = None
    ranges: dict[Range, list[int]] = field(default_factory=dict)
    changes: dict[Tolerance, int] = field(default_factory=dict)
    missing: str = ""
    update: int | None = None
    detail: tuple[int, int, int] | None = None  # The histogram, the raw values, and their offset.


@dataclass(slots=True)
class Entry:
    """One name. A module that is called twice has two slots, and they are pooled."""

    kind: str
    type: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    remark: str
    slots: list[int]
    scale: int | None = None  # The slot of the loss scale that its summaries are to be divided by.
    parameter: int = 0  # The parameter's id.
    zeros: int = 0  # Those that a sparse tensor leaves out.
    extras: Extras | None = None

    def more(self) -> Extras:
        if self.extras is None:
            self.extras = Extras()
        return self.extras


class Collection:
    """The entries of one sample, over one batch of work."""

    def __init__(self, training: bool) -> None:
        self.training = training
        self.batch = Batch()
        self.entries: dict[str, Entry] = {}
        self.unread: dict[str, str] = {}  # Why, by each tensor's name.

    def add_detail(self, entry: Entry, tensor: Tensor, offset: int) -> None:
        offset = max(0, min(offset, tensor.numel() - 1))
        values = self.batch.elements(tensor, offset, min(_SLICE, tensor.numel() - offset))
        entry.more().detail = self.batch.histogram(tensor), values, offset

    def measurements(self) -> dict[str, Measurement]:
        batch, measurements = self.batch, {}
        firsts = array("d", batch.packed([entry.slots[0] for entry in self.entries.values()]))
        for i, (name, entry) in enumerate(self.entries.items()):
            summary, remark = unpack(firsts[i * WIDTH : (i + 1) * WIDTH]), entry.remark
            if len(entry.slots) > 1:
                summary = pool(batch.packed(entry.slots))
                calls = f"{'first ' if len(entry.slots) >= MOST_CALLS else ''}{len(entry.slots)} calls"
                remark = f"{remark}, {calls}" if remark else calls
            if entry.zeros:
                zeros = Summary(entry.zeros, 0, entry.zeros, 0, 0, 0, 0, 0.0, 0.0, 0.0, 0.0, 0.0)
                summary = pool(array("d", [*pack(summary), *pack(zeros)]).tobytes())
            if entry.scale is not None:
                scale = batch.values(entry.scale)[0]
                if not 0 < scale < math.inf:
                    continue
                summary = _unscaled(summary, scale)
            measurement = Measurement(
                name, entry.kind, entry.type, entry.shape, dtype_name(entry.dtype), summary, remark
            )
            if entry.extras is not None:
                self._read_extras(measurement, entry, entry.extras)
            measurements[name] = measurement
        return measurements

    def _read_extras(self, measurement: Measurement, entry: Entry, extras: Extras) -> None:
        values = self.batch.values
        measurement.channel_dim, measurement.limits, measurement.missing = (
            extras.channel_dim,
            extras.limits,
            extras.missing,
        )
        if extras.channels:
            weights = [values(slot)[0] for slot in entry.slots]
            measurement.channels = _pooled_channels([values(slot) for slot in extras.channels], weights)
        if extras.whitening is not None:
            measurement.whitening = values(extras.whitening)[0]
        measurement.in_range = {
            span: sum(values(slot)[0] for slot in at) for span, at in extras.ranges.items()
        }
        measurement.changes = {tolerance: Change(*values(slot)) for tolerance, slot in extras.changes.items()}
        if extras.update is not None:
            measurement.update_ratio = Change(*values(extras.update)).ratio

    def events(self, measurements: dict[str, Measurement], rank: int, step: int) -> Iterator[Sample | Detail]:
        everything = list(measurements.values())
        for start in range(0, len(everything), _TENSORS_PER_EVENT):
            chunk = everything[start : start + _TENSORS_PER_EVENT]
            rows = array("d")
            for measurement in chunk:
                summary = measurement.summary
                rows.extend(pack(summary) if summary.min is None else summary)  # type: ignore[arg-type]
            yield Sample(
                rank,
                step,
                time.time(),
                self.training,
                names=[measurement.name for measurement in chunk],
                types=[measurement.type for measurement in chunk],
                shapes=[measurement.shape for measurement in chunk],
                dtypes=[measurement.dtype for measurement in chunk],
                remarks=[measurement.remark for measurement in chunk],
                rows=rows.tobytes(),
            )
        for name, measurement in measurements.items():
            extras = self.entries[name].extras
            if extras is not None and extras.detail is not None:
                histogram, values, offset = extras.detail
                channels = {
                    stat: list(vector[:16384]) for stat, vector in (measurement.channels or {}).items()
                }
                counts = [int(count) for count in self.batch.values(histogram)]
                raw = list(self.batch.values(values))
                yield Detail(rank, step, name, counts, measurement.channel_dim, channels, offset, raw)


def _unscaled(summary: Summary, scale: float) -> Summary:
    return unpack([*summary[:7], *(value / scale for value in pack(summary)[7:])])


def _pooled_channels(calls: list[Sequence[float]], weights: list[float]) -> dict[str, Sequence[float]]:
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
