"""How much more memory a process can take, under the host's total and the limits of its control groups."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROC = Path("/proc")


class Room(NamedTuple):
    """The memory that is left under one limit. Cache that the kernel can drop counts as free."""

    cgroup: Path | None  # The folder of the control group, or None for the host's total.
    left_bytes: int


def rooms(pid: int, with_swap: bool, proc: Path = PROC) -> Iterator[Room]:
    """Yields what is left under each limit that applies to a process. A limit that cannot be read is left out."""
    host = read_figures(proc / "meminfo")
    free_swap = host.get("SwapFree", 0) if with_swap else 0
    for folder in _cgroup_folders(pid, proc):
        is_version_2 = (folder / "memory.max").exists()
        left = (
            _left_in_version_2(folder, free_swap) if is_version_2 else _left_in_version_1(folder, free_swap)
        )
        if left is not None:
            yield Room(folder, left)
    if "MemAvailable" in host:
        yield Room(None, host["MemAvailable"] + free_swap)


def available_bytes(pid: int, proc: Path = PROC) -> int | None:
    """Returns what a process can still take, without swapping, on its host or in its container or Slurm job."""
    return min((max(0, room.left_bytes) for room in rooms(pid, False, proc)), default=None)


def read_text(path: str | Path) -> str:
    """Returns the text of one of the kernel's files, or an empty string if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="surrogateescape")
    except OSError:
        return ""


def read_figures(path: str | Path) -> dict[str, int]:
    """Returns the bytes that each line such as `RssShmem: 12 kB` or `active_file 4096` gives, by its name."""
    lines = re.findall(r"^(\w+):?[ \t]+(\d+)( kB)?", read_text(path), re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in lines}


def _cgroup_folders(pid: int, proc: Path) -> Iterator[Path]:
    """Yields the folders of the process's memory cgroup and of those above it, as far as they are mounted."""
    paths = {}  # Of the process's group, by the type of the file system that has it.
    for line in read_text(proc / f"{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = path
        elif "memory" in controllers.split(","):
            paths["cgroup"] = path
    for line in read_text(proc / "self/mountinfo").splitlines():
        if " - cgroup" not in line:
            continue
        words = line.split()
        file_system = words[words.index("-") + 1]
        has_memory = file_system == "cgroup2" or "memory" in words[-1].split(",")
        if file_system in paths and has_memory:
            root = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), words[3])
            with contextlib.suppress(ValueError):  # The group lies outside what is mounted there.
                inside = PurePosixPath(paths[file_system]).relative_to(root)
                yield from (Path(words[4], each) for each in (inside, *inside.parents))


def _number(path: Path) -> int | None:
    text = read_text(path).strip()
    return int(text) if text.isdecimal() else None


def _left(folder: Path, limit_name: str, usage_name: str) -> int | None:
    limit = _number(folder / f"memory.{limit_name}")
    used = _number(folder / f"memory.{usage_name}")
    return None if limit is None or used is None else limit - used


def _left_in_version_2(folder: Path, free_swap: int) -> int | None:
    # Above memory.high a job is not killed, but it is slowed to a crawl.
    lefts = [left for limit in ("max", "high") if (left := _left(folder, limit, "current")) is not None]
    if not lefts:
        return None
    stat = read_figures(folder / "memory.stat")
    swap = _left(folder, "swap.max", "swap.current")
    cache = sum(stat.get(name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
    return min(lefts) + cache + (free_swap if swap is None else min(swap, free_swap))


def _left_in_version_1(folder: Path, free_swap: int) -> int | None:
    left = _left(folder, "limit_in_bytes", "usage_in_bytes")
    if left is None:
        return None
    if _number(folder / "memory.swappiness") != 0:
        left += free_swap
    stat = read_figures(folder / "memory.stat")
    with_swap = _left(folder, "memsw.limit_in_bytes", "memsw.usage_in_bytes")
    cache = stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
    return cache + (left if with_swap is None else min(left, with_swap))
