"""The tensors of an icefall diagnostics file."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from ..events.diagnostics import FileTensor, StatLine
from .stat_lines import stat_lines
from .tensor_set import Tensor, TensorSet

_AS_READ = frozenset(("min", "max", "mean", "std", "abs_mean", "rms", "non_finite"))


class Span(NamedTuple):
    """Consecutive lines about one tensor, as a range in a compressed page of the file."""

    page: bytes
    start: int
    end: int
    path: str
    first_line: int


class IndexEntry(NamedTuple):
    """One tensor of a file, and where its lines are."""

    order: str  # The key that its name sorts by.
    tensor: FileTensor
    spans: tuple[Span, ...]


def pack_page(text: str) -> bytes:
    """Compresses text to be kept, so that no screen waits on a file or reads one that has changed."""
    return zlib.compress(text.encode(), 1)


@lru_cache(maxsize=16)
def _unpack_page(page: bytes) -> str:
    return zlib.decompress(page).decode()


class DiagnosticsIndex:
    """The tensors of a diagnostics file and their lines. It never changes, so any thread may read it."""

    def __init__(self, entries: Mapping[str, IndexEntry]) -> None:
        self._entries = dict(entries)
        self._names: list[str] | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def names(self) -> list[str]:
        """The tensors' names, in natural order. The list is shared, and must not be changed."""
        if self._names is None:
            self._names = sorted(self._entries, key=lambda name: self._entries[name].order)
        return self._names

    def tensor(self, name: str) -> FileTensor:
        return self._entries[name].tensor

    def lines(self, name: str) -> list[StatLine]:
        """A tensor's lines, in the file's order. Of lines that repeat a dim and a statistic, the last."""
        lines = {}
        for span in self._entries[name].spans:
            for line in stat_lines(
                _unpack_page(span.page)[span.start : span.end], span.path, span.first_line
            ):
                lines[line.dim, line.stat] = line
        return list(lines.values())

    def line(self, name: str, stat: str, dim: int | None = None) -> StatLine | None:
        """One statistic of a tensor, along its channel dim unless told otherwise."""
        dim = self.tensor(name).channel_dim if dim is None else dim
        return next(
            (line for line in self.lines(name) if line.stat == stat and dim in (None, line.dim)), None
        )


class DiagnosticsTensors(TensorSet):
    """The tensors of one diagnostics file."""

    in_natural_order = True

    def __init__(self, index: DiagnosticsIndex) -> None:
        self._index = index

    def names(self) -> list[str]:
        return self._index.names()

    def get(self, name: str) -> Tensor | None:
        if name not in self._index:
            return None
        read = self._index.tensor(name)
        shape = tuple(int(size) if size.isdigit() else size for size in read.shape)
        fixed = [size for size in shape if isinstance(size, int)]
        elements = math.prod(fixed) if len(fixed) == len(shape) and ".param_" in name else None
        figures = read.min, read.max, read.mean, read.std, read.abs_mean, read.rms
        return Tensor(name, read.type or "", shape, "", elements, *figures, read.non_finite)

    def statistic(self, name: str, stat: str) -> float | None:
        if stat in _AS_READ and name in self._index:
            return getattr(self._index.tensor(name), stat)  # type: ignore[no-any-return]
        return super().statistic(name, stat)

    def lines(self, name: str) -> list[StatLine]:
        return self._index.lines(name) if name in self._index else []

    def channel_dim(self, name: str) -> tuple[int | None, bool]:
        read = self._index.tensor(name)
        return read.channel_dim, read.channel_dim_guessed
