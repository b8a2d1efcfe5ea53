"""Reads from /proc how much of the host's memory the job and its DataLoader workers hold."""

from __future__ import annotations

import contextlib
import math
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic, thread_time

from ...common.memory_limits import read_figures, read_text

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_LOOK_EVERY_S = 0.15
# The shares of the time that may go to scans of the workers' pages, which take milliseconds each, and to the rest.
_SCAN_SHARE = 0.001
_LOOK_SHARE = 0.0002


def _sizes(statm: str | bytes) -> tuple[int, int]:
    """Returns the resident bytes, and those of them that are neither a file's nor shared memory."""
    words = statm.split()
    resident = int(words[1])
    return resident * _PAGE_BYTES, (resident - int(words[2])) * _PAGE_BYTES


class OwnMemory:
    """Reads this process's size. The file is kept open, since opening it would triple the cost."""

    def __init__(self) -> None:
        self._open: tuple[int, os.stat_result] | None = None
        with contextlib.suppress(OSError):
            descriptor = os.open("/proc/self/statm", os.O_RDONLY)
            self._open = descriptor, os.fstat(descriptor)

    def read(self) -> tuple[int, int] | None:
        try:
            return None if self._open is None else _sizes(os.pread(self._open[0], 128, 0))
        except (OSError, ValueError, IndexError):
            self.close()
            return None

    def close(self) -> None:
        opened = self._open
        self._open = None
        with contextlib.suppress(OSError):
            # A job that closes all its files may have given the number to another.
            if opened is not None and os.path.samestat(os.fstat(opened[0]), opened[1]):
                os.close(opened[0])


@dataclass
class _Worker:
    """A worker's pages that are shared with the job. Its anonymous memory less these is what it alone holds."""

    shared_bytes: int
    scanned_at: float = 0.0


class OtherMemory:
    """Reads what is too slow for each step. The probe's thread calls `tend`, and any may read the attributes.

    A forked worker shares most of its pages with the job, so only those that are its own are counted.
    """

    def __init__(self, pids: set[int]) -> None:
        self.workers_bytes = 0
        self.unlisted_bytes = 0  # Of this process: shared memory, as batches from workers are, and swap.
        self._pids = pids
        self._workers: dict[int, _Worker] = {}
        self._looked_at = -math.inf
        self._look_costs: deque[float] = deque([0.0], maxlen=3)
        self._scan_at = 0.0

    def _is_due(self, now: float) -> bool:
        """A worker that is not counted yet does not wait for the budget, since the sum is wrong without it."""
        since_s = now - self._looked_at
        if since_s < _LOOK_EVERY_S:
            return False
        # The least of the latest costs, so that one slow look does not put off the next.
        return since_s >= min(self._look_costs) / _LOOK_SHARE or not self._pids.issubset(self._workers)

    def tend(self) -> None:
        now = monotonic()
        began = thread_time()
        if not self._is_due(now):
            return
        status = read_figures("/proc/self/status")
        self.unlisted_bytes = status.get("RssShmem", 0) + status.get("VmSwap", 0)
        sizes = dict(self._anonymous_sizes())
        inherited = status.get("RssAnon", 0)
        self._workers = {pid: self._workers.get(pid) or _Worker(min(inherited, sizes[pid])) for pid in sizes}
        self._looked_at = now
        self._look_costs.append(thread_time() - began)
        if sizes and now >= self._scan_at:
            self._scan(min(sizes, key=lambda pid: self._workers[pid].scanned_at), now)
        self.workers_bytes = sum(
            max(0, sizes[pid] - each.shared_bytes) for pid, each in self._workers.items()
        )

    def _anonymous_sizes(self) -> Iterator[tuple[int, int]]:
        for pid in list(self._pids):
            statm = read_text(f"/proc/{pid}/statm")
            resident, anonymous = _sizes(statm) if statm else (0, 0)
            if resident:
                yield pid, anonymous
            else:
                self._pids.discard(pid)

    def _scan(self, pid: int, now: float) -> None:
        began = thread_time()
        worker = self._workers[pid]
        rollup = read_figures(f"/proc/{pid}/smaps_rollup")
        private = rollup.get("Private_Dirty")
        anonymous = rollup.get("Anonymous")
        worker.scanned_at = now
        if private is not None and anonymous is not None:
            # The workers of a loader are alike, so one stands in for those that have not had their turn.
            for each in self._workers.values():
                if each is worker or not each.scanned_at:
                    each.shared_bytes = max(0, anonymous - private)
        self._scan_at = now + (thread_time() - began) / _SCAN_SHARE
