"""The latest summary of every tensor on every rank, and its history on the first few."""

from __future__ import annotations

import math
import struct
from array import array
from dataclasses import dataclass
from typing import NamedTuple

from ..events import Detail, Sample
from ..names import TOP_LEVEL, lineage, split_name
from ..series import Series
from ..summary import WIDTH, Summary, pool, unpack

_ROW = struct.Struct(f"{WIDTH}d")
_RANKS_WITH_HISTORY = 4
_HISTORY_POINTS = 96
_MOST_LAYOUTS = 512
_REMEMBERED = [Summary._fields.index(name) for name in ("nan", "pos_inf", "abs_mean")]


class _Chunk(NamedTuple):
    sample: Sample
    positions: dict[str, int]  # Shared by all samples of the same names, so that a rank costs little.


@dataclass(frozen=True)
class Tensor:
    name: str
    step: int
    time: float
    rank: int | None  # None when it is pooled over ranks.
    training: bool
    type: str
    shape: tuple[int, ...]
    dtype: str
    remark: str
    summary: Summary


class TensorStore:
    def __init__(self) -> None:
        self.details: dict[int, Detail] = {}  # By rank.
        self.sampled_steps = Series(1024)
        self.samples = 0  # Sampled steps of the first rank.
        self._ranks: dict[tuple[int, bool], dict[str, _Chunk]] = {}
        self._layouts: dict[tuple[str, ...], dict[str, int]] = {}
        self._names: dict[str, tuple[int, ...]] = {}  # And the key that each sorts by.
        self._paths: dict[str, int] = {}  # Every module and parameter, in the order in which they came.
        self._sorted: list[str] | None = None
        self._history: dict[int, dict[str, Series]] = {}

    def __bool__(self) -> bool:
        return bool(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def add(self, sample: Sample) -> None:
        names = tuple(sample.names)
        positions = self._layouts.get(names)
        if positions is None:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            positions = self._layouts[names] = {name: i for i, name in enumerate(names)}
            new = [name for name in names if name not in self._names]
            for name in new:
                self._names[name] = self._sort_key(name)
            self._sorted = None if new else self._sorted
        latest = self._ranks.setdefault((sample.rank, sample.training), {})
        latest.update(dict.fromkeys(names, _Chunk(sample, positions)))
        if sample.training and (sample.rank in self._history or len(self._history) < _RANKS_WITH_HISTORY):
            self._remember(sample)

    def _sort_key(self, name: str) -> tuple[int, ...]:
        """A tree in the order in which the model runs, with a module's own tensors before its children's."""
        owner, kind = split_name(name)
        paths = lineage(owner) if owner != TOP_LEVEL else []
        places = [self._paths.setdefault(path, len(self._paths)) for path in paths]
        if kind in ("param_value", "param_grad", "buffer"):
            places.insert(len(places) - 1, -1)
        return *places, -2, "grad" in kind, len(self._names)

    def _remember(self, sample: Sample) -> None:
        history = self._history.setdefault(sample.rank, {})
        if sample.rank == min(self._history):
            steps = self.sampled_steps
            self.samples += not steps or steps.steps[-1] != sample.step
            steps.add(sample.step, 0.0)
        values = array("d", sample.rows)
        columns = (values[i::WIDTH] for i in _REMEMBERED)
        for name, nan, pos_inf, abs_mean in zip(sample.names, *columns):
            series = history.get(name)
            if series is None:
                series = history[name] = Series(_HISTORY_POINTS)
            series.add(sample.step, math.nan if nan else math.inf if pos_inf else abs_mean)

    def names(self) -> list[str]:
        """In the order of the model. The same list for as long as they stay the same."""
        if self._sorted is None:
            self._sorted = sorted(self._names, key=self._names.__getitem__)
        return self._sorted

    def ranks(self) -> list[int]:
        return sorted({rank for rank, _ in self._ranks})

    def history(self, name: str, rank: int | None) -> Series | None:
        """Of the mean absolute value. NaN and Inf mark the steps on which the tensor held any."""
        return self._history.get(min(self._history, default=0) if rank is None else rank, {}).get(name)

    def get(self, name: str, rank: int | None, training: bool | None = None) -> Tensor | None:
        """Pooled over the ranks if `rank` is None. From training where there is any, unless told which."""
        if training is None:
            return self.get(name, rank, True) or self.get(name, rank, False)
        if rank is None:
            tables = [table for (_, kind), table in list(self._ranks.items()) if kind == training]
        else:
            tables = [self._ranks.get((rank, training), {})]
        chunks = [chunk for table in tables if (chunk := table.get(name)) is not None]
        if not chunks:
            return None
        size = _ROW.size
        rows = [sample.rows[(at := positions[name] * size) : at + size] for sample, positions in chunks]
        sample, at = chunks[0].sample, chunks[0].positions[name]
        remark = sample.remarks[at]
        if len(rows) == 1:
            summary = unpack(_ROW.unpack(rows[0]))
        elif "shard" in remark or len(set(rows)) > 1:
            summary, remark = (
                pool(b"".join(rows)),
                f"{len(rows)} {'shards' if 'shard' in remark else 'ranks'}",
            )
        else:
            summary, remark = unpack(_ROW.unpack(rows[0])), f"same on {len(rows)} ranks"
        return Tensor(
            name,
            min(chunk.sample.step for chunk in chunks),
            sample.time,
            sample.rank if len(rows) == 1 else None,
            training,
            sample.types[at],
            sample.shapes[at],
            sample.dtypes[at],
            remark,
            summary,
        )
