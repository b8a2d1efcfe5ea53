"""The part of the feed that loses nothing: the latest record under each key, however late or slow the reader.

Records are appended. Once most have been replaced, those that stand are copied to a free place, and the
bounds are switched to it under a new generation. Each record has a number, so a reader skips what it has had.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

_RECORD = struct.Struct("<QI?I")  # Number, length, whether it is for later viewers too, checksum.
_BOUNDS = struct.Struct("<6Q")
_CHECKSUM = struct.Struct("<I")
_DATA = 64
_SLACK_BYTES = 1 << 18
POOL_BYTES = 8 << 20


class Record(NamedTuple):
    """An encoded event, with its place in the order of all that the feed carries."""

    number: int
    payload: bytes
    lasting: bool = False  # Viewers that come later get it too.

    def packed(self) -> bytes:
        head = _RECORD.pack(self.number, len(self.payload), self.lasting, zlib.crc32(self.payload))
        return head + self.payload


def unpacked(data: bytes, after: int = 0) -> Iterator[Record | None]:
    """The records with numbers above `after`. None stands for one that is damaged."""
    at = 0
    while at + _RECORD.size <= len(data):
        number, length, lasting, checksum = _RECORD.unpack_from(data, at)
        at += _RECORD.size + length
        if number > after or not number:
            payload = data[at - length : at]
            yield Record(number, payload, lasting) if number and zlib.crc32(payload) == checksum else None


class _JournalBounds(NamedTuple):
    """What the writer tells its readers."""

    generation: int = 0
    start: int = 0
    end: int = 0
    published: int = 0  # The feed is whole up to the record of this number, in the rings as here.
    floor: int = 0  # Records up to this one are of an earlier watcher.
    evicted: int = 0  # The newest record that a full pool has dropped.


class _JournalEntry(NamedTuple):
    """Where the latest record of one key is in the journal."""

    number: int
    offset: int
    length: int
    lasting: bool
    pool: str


class JournalWriter:
    """Takes the end of a file, from `offset` on. Readers see nothing until `commit`."""

    def __init__(self, fd: int, offset: int) -> None:
        self._fd = fd
        self._offset = offset
        self._bounds = _JournalBounds()
        self._entries: dict[Hashable, _JournalEntry] = {}  # In the order of their numbers.
        self._pools: dict[str, OrderedDict[Hashable, None]] = defaultdict(OrderedDict)
        self._bytes: Counter[str] = Counter()  # By pool.
        self._unwritten = bytearray()
        self._has_passing = False
        self._publish()

    def add(self, record: Record, key: Hashable, pool: str = "") -> None:
        """Adds a record, which replaces the one with the same key.

        A named pool drops its oldest records once it is full.
        """
        key = (self._bounds.floor, key)
        data = record.packed()
        self._remove(key)
        offset = self._bounds.end + len(self._unwritten)
        self._entries[key] = _JournalEntry(record.number, offset, len(data), record.lasting, pool)
        self._unwritten += data
        self._bytes[pool] += len(data)
        self._has_passing |= not record.lasting
        if pool:
            self._pools[pool][key] = None
            while self._bytes[pool] > POOL_BYTES:
                oldest = next(iter(self._pools[pool]))
                evicted = max(self._bounds.evicted, self._entries[oldest].number)
                self._bounds = self._bounds._replace(evicted=evicted)
                self._remove(oldest)

    def _remove(self, key: Hashable) -> None:
        entry = self._entries.pop(key, None)
        if entry is not None:
            self._bytes[entry.pool] -= entry.length
            self._pools[entry.pool].pop(key, None)

    def commit(self, published: int) -> None:
        self._write(self._unwritten, self._bounds.end)
        self._bounds = self._bounds._replace(end=self._bounds.end + len(self._unwritten), published=published)
        self._unwritten = bytearray()
        self._publish()
        if self._bounds.end - self._bounds.start > 2 * self._bytes.total() + _SLACK_BYTES:
            self._compact()

    def start_afresh(self) -> None:
        """What has been committed stays for the readers that are here. Later ones will not see it."""
        self._bounds = self._bounds._replace(floor=self._bounds.published)
        self._has_passing = True
        self._publish()

    def forget_passing(self) -> None:
        """Frees the records that a later reader would skip. Call it only when there is no reader."""
        if self._has_passing and not self._unwritten:
            self._has_passing = False
            for key, entry in list(self._entries.items()):
                if not entry.lasting or entry.number <= self._bounds.floor:
                    self._remove(key)
            self.commit(self._bounds.published)

    def _compact(self) -> None:
        """The old copy stays whole until the new one is, so that the job may be killed at any moment."""
        old = self._bounds
        data = memoryview(os.pread(self._fd, old.end - old.start, self._offset + _DATA + old.start))
        start = 0 if self._bytes.total() <= old.start else old.end
        copy = bytearray()
        for key, entry in self._entries.items():
            self._entries[key] = entry._replace(offset=start + len(copy))
            copy += data[entry.offset - old.start :][: entry.length]
        self._write(copy, start)
        self._bounds = old._replace(generation=old.generation + 1, start=start, end=start + len(copy))
        self._publish()
        os.ftruncate(self._fd, self._offset + _DATA + self._bounds.end)

    def _write(self, data: bytearray, at: int) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._fd, memoryview(data)[done:], self._offset + _DATA + at + done)

    def _publish(self) -> None:
        data = _BOUNDS.pack(*self._bounds)
        os.pwrite(self._fd, data + _CHECKSUM.pack(zlib.crc32(data)), self._offset)


class JournalReader:
    """Starts with the lasting records that stand, and goes on with all that are added.

    With `from_start` it starts with every record that the journal still has.
    """

    def __init__(self, fd: int, offset: int, from_start: bool = False) -> None:
        self._fd = fd
        self._offset = offset
        bounds = self._bounds() or self._bounds() or _JournalBounds()
        if from_start:
            bounds = bounds._replace(floor=0, published=0)
        self.published = bounds.floor  # All records up to this one have been read, or are not for us.
        self.missed_evicted = False
        self.damaged = False
        self._joined = bounds.published
        self._place = bounds.generation, bounds.start

    def read(self) -> list[Record]:
        bounds = self._bounds()
        if bounds is None or bounds.published == self.published:
            return []
        start = self._place[1] if self._place[0] == bounds.generation else bounds.start
        data = os.pread(self._fd, max(0, bounds.end - start), self._offset + _DATA + start)
        since = self._bounds()
        if since is None or since.generation != bounds.generation:  # It moved as we read. Next time, then.
            return []
        found = list(unpacked(data, self.published))
        self.damaged |= None in found
        self.missed_evicted |= bounds.evicted > self.published
        self.published = bounds.published
        self._place = (bounds.generation, bounds.end)
        return [record for record in filter(None, found) if record.lasting or record.number > self._joined]

    def _bounds(self) -> _JournalBounds | None:
        """The writer's current bounds, or None while they are half written."""
        data = os.pread(self._fd, _BOUNDS.size + _CHECKSUM.size, self._offset)
        if data[_BOUNDS.size :] != _CHECKSUM.pack(zlib.crc32(data[: _BOUNDS.size])):
            return None
        return _JournalBounds(*_BOUNDS.unpack_from(data))
