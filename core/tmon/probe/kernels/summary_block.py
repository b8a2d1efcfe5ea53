"""Lets the Triton summaries of separate tensors share their device memory and their second launch.

A summary takes two kernels. The first leaves a partial result for each of its programs, and the second merges those.
A merge is one small program, so by itself it keeps the GPU as long as reading several megabytes does.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...events.summary import WIDTH
from .driver import Kernel

PARTIAL_WIDTH = 11  # The values in one program's partial result, as triton_kernels.py writes it.

_MAX_ROWS = 32
# A block has room for this many partial results, unless its first tensor alone needs more.
_MIN_PARTIALS = 1 << 10
_MAX_PARTIALS = 1 << 15


class SummaryBlock:
    """Up to 32 summaries on one stream, which must be current for each method.

    `rows` holds them once `merge` has been launched. `keys` has the caller's name for each row that is in use.
    """

    __slots__ = ("_free_partials", "_merge", "_next_partial", "_partials", "_rows_address", "keys", "rows")

    def __init__(self, device: torch.device, programs: int) -> None:
        """`programs` is the number that the first tensor takes. The others are expected to be like it."""
        capacity = max(programs, _MIN_PARTIALS, min(_MAX_ROWS * programs, _MAX_PARTIALS))
        partials = torch.empty(capacity * PARTIAL_WIDTH, dtype=torch.float64, device=device)
        self.keys: list[int] = []
        self.rows = torch.empty(_MAX_ROWS * WIDTH, dtype=torch.float64, device=device)
        self._rows_address = self.rows.data_ptr()
        self._partials: torch.Tensor | None = partials
        self._next_partial = partials.data_ptr()
        self._free_partials = capacity
        self._merge: Kernel | None = None

    def has_room_for(self, programs: int) -> bool:
        return programs <= self._free_partials and len(self.keys) < _MAX_ROWS

    def add(self, key: int, kernels: Sequence[Kernel], programs: int, arguments: Sequence[int]) -> None:
        """Launches the kernel that reads a tensor. It notes in the tensor's row where its partial results are."""
        read, self._merge = kernels
        partials = self._next_partial
        self._free_partials -= programs
        self._next_partial += programs * PARTIAL_WIDTH * 8
        read(programs, 1, self._rows_address + len(self.keys) * WIDTH * 8, partials, *arguments)
        self.keys.append(key)

    def merge(self) -> None:
        """Launches the merge, at most once: it overwrites the notes, which a second would take for addresses."""
        merge = self._merge
        self._merge = None
        self._free_partials = 0
        if merge is not None and self.keys:
            merge(len(self.keys), 1, self._rows_address)
        self._partials = None  # The allocator hands them out again only to later work on this stream.
