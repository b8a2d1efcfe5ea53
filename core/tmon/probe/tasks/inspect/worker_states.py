"""Has each forked worker of a DataLoader note the states of its random generators, after its first two batches.

A worker inherits the probe's objects, but none of its threads or hooks. It writes its note to memory that it
shares with its parent, and then removes the wrapper around the fetcher, so that later batches cost nothing.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from ....common.signals import raised_by_a_signal_handler
from ...hooks import frames
from ...hooks.internals import quiet
from ...hooks.patches import Patch, wrapper_of
from .held_generators import HeldGenerator, generators_in, global_generators, state_of

_SLOTS = 32
_SLOT_BYTES = 4096
_HEADER = struct.Struct("II")  # The length of the note, and its checksum.
_MAX_INDICES = 64


class WorkerNote(NamedTuple):
    """What one worker has seen."""

    dataset: int  # Its id, which a fork leaves as it was.
    workers: int
    worker: int
    base_seed: int  # The same for all workers of one pass.
    examples: int  # A hash of the indices of its two batches.
    # The generators that moved between the two batches. Each has its path, a hash of both states, and its line.
    generators: list[tuple[str, int, str | None]]


class WorkerNotes:
    """Memory that the workers share with their parent. A note that is torn or overwritten is lost, never misread."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)
        self._checksums = [0] * _SLOTS  # Of the notes that have been read.

    def write(self, note: WorkerNote) -> None:
        text = json.dumps(note).encode()
        record = _HEADER.pack(len(text), zlib.crc32(text)) + text
        if len(record) <= _SLOT_BYTES:
            start = os.getpid() % _SLOTS * _SLOT_BYTES
            self._memory[start : start + len(record)] = record

    def read_new(self) -> list[WorkerNote]:
        notes = []
        for slot in range(_SLOTS):
            length, checksum = _HEADER.unpack_from(self._memory, slot * _SLOT_BYTES)
            if checksum != self._checksums[slot]:
                start = slot * _SLOT_BYTES + _HEADER.size
                text = self._memory[start : start + min(length, _SLOT_BYTES)]
                if zlib.crc32(text) == checksum:
                    self._checksums[slot] = checksum
                    notes.append(WorkerNote(*json.loads(text)))
        return notes


class FirstFetches:
    """Wraps a worker's first two fetches. Make it in the forked child.

    It follows only a map-style dataset, since the workers of a stream may share a shuffle on purpose.
    """

    def __init__(self, send: Callable[[WorkerNote], None]) -> None:
        self._send = send
        self._pid = os.getpid()
        self._generators: list[HeldGenerator] = []
        self._states: list[int] = []
        self._indices: list[object] = []
        wrapper = wrapper_of(_MapDatasetFetcher.fetch, None, self._after_fetch, None)
        self._patch = Patch(_MapDatasetFetcher, "fetch", wrapper)
        self._patch.apply()

    def _after_fetch(self, args: tuple[Any, ...], *_: object) -> None:
        self._patch.undo()
        try:
            with quiet():
                self._note(*args)
        except Exception as error:  # A fault of ours costs only the note.
            if raised_by_a_signal_handler(error):
                raise

    def _note(self, fetcher: Any, indices: Any) -> None:
        worker = get_worker_info()
        if worker is None or worker.dataset is not fetcher.dataset or os.getpid() != self._pid:
            return
        listed = indices[:_MAX_INDICES] if type(indices) is list else [indices]
        with contextlib.suppress(TypeError, ValueError):
            self._indices += map(int, listed)
        if not self._generators:
            found = generators_in({"dataset": fetcher.dataset, "collate_fn": fetcher.collate_fn})
            self._generators = [*found, *_globals_with_init_line()]
            self._states = [state_of(each.generator) for each in self._generators]
            self._patch.apply()
            return
        moved = []
        for held, before in zip(self._generators, self._states):
            after = state_of(held.generator)
            if after != before:
                moved.append((held.path, hash((before, after)), held.source))
        examples = hash(tuple(self._indices))
        base_seed = worker.seed - worker.id
        self._send(WorkerNote(id(worker.dataset), worker.num_workers, worker.id, base_seed, examples, moved))
        self._generators = []


def _globals_with_init_line() -> list[HeldGenerator]:
    """Returns the global generators, each with the line of the job's `worker_init_fn`.

    torch seeds them differently in each worker, so only that function can make them equal.
    """
    loop = next((each for each in frames.stack() if each.f_code.co_name == "_worker_loop"), None)
    source = None if loop is None else frames.definition_of(frames.variables(loop).get("init_fn"))
    return [each._replace(source=source) for each in global_generators()]
