"""The latest summary of every tensor of a job on every rank, and its history on the first few."""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ..common.names import HELD_KINDS, TOP_LEVEL, lineage, module_of, split_name
from ..events import Detail, ModelOutline, Sample, Unread
from ..events.summary import WIDTH, Summary, pool, unpack
from .series import Point, Series
from .tensor_set import Tensor, TensorSet

_ROW = struct.Struct(f"{WIDTH}d")
_RANKS_WITH_HISTORY = 4
_HISTORY_POINTS = 64
_MAX_LAYOUTS = 512
_MAX_RANKS_POOLED_FOR_IMPORTANCE = 16
_TRENDED = [Summary._fields.index(name) for name in ("nan", "pos_inf", "abs_mean")]


class _Chunk(NamedTuple):
    """The sample that holds a tensor's latest summary."""

    sample: Sample
    positions: dict[str, int]  # Shared by all samples of the same names, so that a rank costs little.

    def row_of(self, name: str) -> bytes:
        start = self.positions[name] * _ROW.size
        return self.sample.rows[start : start + _ROW.size]


class _SummaryHistory(Series):
    """A tensor's mean absolute value over time, with the whole packed summary of each point that is kept."""

    __slots__ = ("_rows",)

    def __init__(self) -> None:
        super().__init__(_HISTORY_POINTS)
        self._rows = bytearray()

    def add_row(self, step: int, value: float, row: bytes) -> None:
        self.add(step, value)
        self._rows += row

    def _truncate(self, count: int) -> None:
        super()._truncate(count)
        del self._rows[count * _ROW.size :]

    def _keep(self, places: list[int]) -> None:
        super()._keep(places)
        self._rows = bytearray().join(self._rows[i * _ROW.size : (i + 1) * _ROW.size] for i in places)

    def of(self, stat: str) -> list[Point]:
        if stat == "abs_mean":
            return self.points()
        values = (
            getattr(unpack(row), stat) if math.isfinite(value) else value
            for value, row in zip(self.values, _ROW.iter_unpack(self._rows))
        )
        return [(step, value) for step, value in zip(self.steps, values) if value is not None]


class TensorStore:
    """Takes a job's samples as they come. `of_rank` gives them to tables and screens."""

    def __init__(self) -> None:
        self.details: dict[int, Detail] = {}  # By rank.
        self.files: dict[str, TensorSet] = {}  # By run: diagnostics files, checkpoints and the like.
        self.sampled_steps = Series(1024)
        self.samples = 0  # Sampled steps of the first rank.
        self.passed_on: dict[str, str] = {}  # A wrapper's tensor, and the one that it repeats.
        self._ranks: dict[tuple[int, bool], dict[str, _Chunk]] = {}
        self._layouts: dict[tuple[str, ...], dict[str, int]] = {}
        self._names: dict[str, None] = {}  # In the order in which they came.
        self._modules: set[str] = set()  # Those that a tensor has come from, and those that hold them.
        self._outline: ModelOutline | None = None
        self._unread: dict[tuple[int, str], list[str]] = {}
        self._sorted: dict[bool, list[str]] = {}
        self._history: dict[int, dict[str, _SummaryHistory]] = {}

    def __bool__(self) -> bool:
        return bool(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def of_rank(self, rank: int | None) -> JobTensors:
        """Pooled over the ranks if `rank` is None."""
        return JobTensors(self, rank)

    def sets(self) -> list[TensorSet]:
        """Each rank's tensors, and then each file's."""
        ranks = self.ranks() or sorted({rank for (rank, _), names in self._unread.items() if names})
        return [*map(self.of_rank, ranks), *self.files.values()]

    def describe(self, event: ModelOutline | Unread) -> None:
        """Takes the order of the modules, or the tensors that cannot be read."""
        if isinstance(event, Unread):
            self._unread[event.rank, event.reason] = event.names
        elif self._outline is None or event.rank <= self._outline.rank:
            self._outline = event
        self._sorted = {}

    def add(self, sample: Sample) -> None:
        names = tuple(sample.names)
        positions = self._layouts.get(names)
        if positions is None:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            positions = {name: i for i, name in enumerate(names)}
            self._layouts[names] = positions
            for name, module_type in zip(names, sample.types):
                if name not in self._names:
                    self._add_name(name, module_type)
        latest = self._ranks.setdefault((sample.rank, sample.training), {})
        latest.update(dict.fromkeys(names, _Chunk(sample, positions)))
        if sample.training and (sample.rank in self._history or len(self._history) < _RANKS_WITH_HISTORY):
            self._remember(sample)

    def _add_name(self, name: str, module_type: str) -> None:
        self._names[name] = None
        self._sorted = {}
        module = module_of(name)
        if module not in self._modules:
            self._modules.update(lineage(module))
        if module_type == "Identity":
            self.passed_on[name] = name

    def _remember(self, sample: Sample) -> None:
        history = self._history.setdefault(sample.rank, {})
        rows = [sample.rows[at : at + _ROW.size] for at in range(0, len(sample.rows), _ROW.size)]
        if sample.rank == min(self._history):
            steps = self.sampled_steps
            if not steps or steps.steps[-1] != sample.step:
                self.samples += 1
            steps.add(sample.step, 0.0)
            self._find_passed_on(dict(zip(sample.names, rows)))
        values = array("d", sample.rows)
        columns = (values[i::WIDTH] for i in _TRENDED)
        for name, row, nan, pos_inf, abs_mean in zip(sample.names, rows, *columns):
            series = history.get(name)
            if series is None:
                series = _SummaryHistory()
                history[name] = series
            value = math.inf if pos_inf else abs_mean
            series.add_row(sample.step, math.nan if nan else value, row)

    def _find_passed_on(self, rows: dict[str, bytes]) -> None:
        """A module passes a tensor on if its summary is, bit for bit, that of a module inside it."""
        for outer in rows.keys() & self.passed_on.keys():
            if rows.get(self.passed_on[outer], rows[outer]) != rows[outer]:
                del self.passed_on[outer]
        alike: dict[bytes, list[str]] = {}
        for name, row in rows.items():
            alike.setdefault(row, []).append(name)
        for row, names in alike.items():
            if len(names) < 2:
                continue
            summary = unpack(_ROW.unpack(row))
            if not summary.std and summary.total != 1:
                continue  # Tensors of one value, such as zero gradients, are alike by chance.
            flowing = [
                name
                for name in names
                if split_name(name)[1].startswith(("output", "grad")) and self.passed_on.get(name) != name
            ]
            inside = {
                path: name
                for name in flowing
                if (own := module_of(name))
                for path in ("", *lineage(own)[:-1])
            }
            self.passed_on.update({n: inside[module_of(n)] for n in flowing if module_of(n) in inside})

    def names(self, with_unread: bool = False) -> list[str]:
        """The tensors' names, in the order in which the model runs. The same list for as long as they stay the same."""
        if with_unread not in self._sorted:
            names = {**self._names, **(self.unread(None) if with_unread else {})}
            self._sorted[with_unread] = _in_run_order(names, self._outline.modules if self._outline else ())
        return self._sorted[with_unread]

    def unread(self, rank: int | None) -> dict[str, str]:
        """The tensors that cannot be read on this rank, or on some rank, each with the reason."""
        return {
            n: reason for (of, reason), names in self._unread.items() if rank in (None, of) for n in names
        }

    def modules_seen(self) -> tuple[int, int] | None:
        """How many of the model's modules have been sampled, and how many it has, where the probe has said."""
        if self._outline is None:
            return None
        modules = set(self._outline.modules) - {"", TOP_LEVEL}
        return len(modules & self._modules), len(modules)

    def ranks(self) -> list[int]:
        return sorted({rank for rank, _ in self._ranks})

    def history(self, name: str, rank: int | None, stat: str = "abs_mean") -> list[Point]:
        """A statistic over the steps, of the lowest rank, unless told which.

        NaN and Inf mark the steps on which the tensor held any.
        """
        series = self._history.get(min(self._history, default=0) if rank is None else rank, {}).get(name)
        return [] if series is None else series.of(stat)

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
        rows = [chunk.row_of(name) for chunk in chunks]
        sample = chunks[0].sample
        at = chunks[0].positions[name]
        remark = sample.remarks[at]
        sharded = "shard" in remark
        if len(rows) > 1 and (sharded or len(set(rows)) > 1):
            summary = pool(b"".join(rows))
            remark = f"{len(rows)} {'shards' if sharded else 'ranks'}"
        else:
            summary = unpack(_ROW.unpack(rows[0]))
            remark = f"same on {len(rows)} ranks" if len(rows) > 1 else remark
        return Tensor(
            name,
            sample.types[at],
            sample.shapes[at],
            sample.dtypes[at],
            summary.total if sharded else math.prod(sample.shapes[at]),
            summary.min,
            summary.max,
            summary.mean,
            summary.std,
            summary.abs_mean,
            summary.rms,
            summary.spoilt,
            summary,
            min(chunk.sample.step for chunk in chunks),
            sample.time,
            sample.rank if len(rows) == 1 else None,
            training,
            remark,
        )


def _in_run_order(names: Collection[str], modules: Iterable[str]) -> list[str]:
    """A module's parameters, then the modules inside it, then its outputs. A leaf's outputs come first."""
    places: dict[str, tuple[int, ...]] = {"": ()}

    def place(path: str) -> tuple[int, ...]:
        if path not in places:
            places[path] = (*place(path.rpartition(".")[0]), len(places))
        return places[path]

    for module in modules:
        place(module)
    owners = {name: module_of(name) for name in names}
    parents = {
        path.rpartition(".")[0] for module in set(owners.values()) if module for path in lineage(module)
    }

    def key(name: str) -> tuple[float, ...]:
        (owner, kind) = split_name(name)
        module = owners[name]
        if kind in HELD_KINDS:
            return *place(module), -1, place(owner)[-1], kind == "param_grad"
        if kind.startswith("input"):
            return *place(module), -3
        return *place(module), math.inf if module in parents else -2, kind.startswith("grad")

    return sorted(names, key=key)


class JobTensors(TensorSet):
    """A job's tensors on one rank, or pooled over all."""

    def __init__(self, store: TensorStore, rank: int | None) -> None:
        self._store = store
        self._rank = rank
        self._unread = store.unread(rank)

    def names(self) -> list[str]:
        return self._store.names(with_unread=True)

    def get(self, name: str) -> Tensor | None:
        if name in self._unread:
            return Tensor(name, rank=self._rank, remark=f"unread: {self._unread[name]}")
        return self._store.get(name, self._rank)

    def history(self, name: str, stat: str = "abs_mean") -> list[Point]:
        return self._store.history(name, self._rank, stat)

    def validation(self, name: str) -> Tensor | None:
        store = self._store
        rank = self._rank
        return store.get(name, rank, training=False) if store.get(name, rank, training=True) else None

    def detail(self, name: str) -> Detail | None:
        details = self._store.details
        detail = details.get(min(details, default=0) if self._rank is None else self._rank)
        return detail if detail is not None and detail.name == name else None

    def unread(self) -> Mapping[str, str]:
        return self._unread

    def passed_on(self) -> Collection[str]:
        return self._store.passed_on

    def for_importance(self) -> TensorSet:
        """The tensors to work out importance from.

        With many ranks, the first stands for all: pooling every parameter would hold up a key.
        """
        ranks = self._store.ranks()
        crowded = self._rank is None and len(ranks) > _MAX_RANKS_POOLED_FOR_IMPORTANCE
        return self._store.of_rank(ranks[0]) if crowded else self
