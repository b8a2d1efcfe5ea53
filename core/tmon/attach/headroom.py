"""Whether a process's limits leave room for the probe. One that is short of memory would be killed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from ..common.memory_limits import read_figures, read_text, rooms
from . import process as proc

_PROC = Path("/proc")
# Over twice what a model of 1,000 modules was measured to need, since a job's own use moves too.
_FIRST_TIME_BYTES = 64_000_000
_AGAIN_BYTES = 24_000_000  # Where the probe's code is loaded already.
# The probe's two threads reserve these and hardly use them, so only `ulimit` counts them.
_STACKS_BYTES = 16 << 20
_MALLOC_ARENAS_BYTES = 128 << 20


class Shortage(NamedTuple):
    """A limit that leaves too little."""

    limit: str  # In words.
    left_bytes: int
    needed_bytes: int


def shortage(process: psutil.Process) -> Shortage | None:
    """The tightest limit that the probe would not fit under. What cannot be read is taken to be no limit."""
    loaded = any("/probe/kernels/_summary" in mapping.path for mapping in proc.mappings(process.pid))
    needed = _AGAIN_BYTES if loaded else _FIRST_TIME_BYTES
    ranks = proc.environment(process).get("LOCAL_WORLD_SIZE", "")
    shared = needed * (int(ranks) if ranks.isdecimal() else 1)  # Each of the host's ranks gets a probe.
    limits = [Shortage(limit, left, needed + more) for limit, left, more in _under_rlimits(process.pid)]
    for room in rooms(process.pid, with_swap=True, proc=_PROC):
        name = "this host's total" if room.cgroup is None else f"the limit of its cgroup ({room.cgroup})"
        limits.append(Shortage(name, room.left_bytes, shared))
    short = [limit for limit in limits if limit.left_bytes < limit.needed_bytes]
    return min(short, key=lambda limit: limit.left_bytes, default=None)


def file_size_limit(pid: int) -> int | None:
    """The largest file that the process may write, in bytes. This also limits the feed, which is a file in memory."""
    return _rlimit(read_text(_PROC / f"{pid}/limits"), "file size")


def _rlimit(limits: str, name: str) -> int | None:
    """One soft limit, from the text of /proc/PID/limits. None if it is unlimited."""
    limit = re.search(rf"^Max {name}\s+(\d+)", limits, re.MULTILINE)
    return int(limit[1]) if limit else None


def _under_rlimits(pid: int) -> Iterator[tuple[str, int, int]]:
    """Each limit, what is left under it, and what it counts besides memory that is in use."""
    limits = read_text(_PROC / f"{pid}/limits")
    status = read_figures(_PROC / f"{pid}/status")
    for name, flag, used, reserved in (
        ("address space", "-v", "VmSize", _STACKS_BYTES + _MALLOC_ARENAS_BYTES),
        ("data size", "-d", "VmData", _STACKS_BYTES),
    ):
        limit = _rlimit(limits, name)
        if limit is not None and used in status:
            yield f"its limit on {name} (ulimit {flag})", limit - status[used], reserved
