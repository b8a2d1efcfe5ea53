"""The tensors of an icefall diagnostics file."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from ..formats.diagnostics import FileTensor, StatLine, stat_lines

__all__ = ["DiagnosticsIndex", "Entry", "FileTensor", "Span", "StatLine", "pack_page"]


class Span(NamedTuple):
    """Consecutive lines of one tensor."""

    page: bytes
    start: int
    end: int
    path: str
    first_line: int


class Entry(NamedTuple):
    order: str
    tensor: FileTensor
    spans: tuple[Span, ...]


def pack_page(text: str) -> bytes:
    """The text is kept, packed, so that no screen waits on a file or reads one that has changed."""
    return zlib.compress(text.encode(), 1)


@lru_cache(maxsize=16)
def _unpack_page(page: bytes) -> str:
    return zlib.decompress(page).decode()


class DiagnosticsIndex:
    """A snapshot that never changes, so any thread may read it."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = dict(entries)
        self._names: list[str] | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def names(self) -> list[str]:
        """In natural order."""
        if self._names is None:
            self._names = sorted(self._entries, key=lambda name: self._entries[name].order)
        return list(self._names)

    def tensor(self, name: str) -> FileTensor:
        return self._entries[name].tensor

    def lines(self, name: str) -> list[StatLine]:
        """In the file's order. Of lines that repeat a dim and a statistic, the last."""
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
