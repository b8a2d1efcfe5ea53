"""What /proc shows of a process's work, which can go on while its stack stays the same."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from pathlib import Path
from typing import NamedTuple

_GPU_DEVICE = re.compile(r" /dev/(nvidia|kfd|dxg)")


class Work(NamedTuple):
    """Running totals of a process's I/O and page faults. What cannot be read is 0."""

    bytes_moved: int  # Read or written, by any thread.
    bytes_written: int  # By the main thread.
    page_faults: int  # Of the main thread.

    def went_on_since(self, earlier: Work, seconds: float) -> bool:
        """Whether real work was done meanwhile.

        The margins are above what a logger, or a wait that wakes now and then, does in a second.
        """
        margins = (max(seconds, 1.0) * margin for margin in (1 << 20, 4096, 256))
        return any(now - then > margin for now, then, margin in zip(self, earlier, margins))


def work(pid: int) -> Work:
    main = f"{pid}/task/{pid}"
    moved = re.findall(r"[rw]char: (\d+)", _read(f"{pid}/io"))
    written = re.findall(r"wchar: (\d+)", _read(f"{main}/io"))
    faults = _stat(main)[7:10:2]  # Minor and major.
    return Work(sum(map(int, moved)), sum(map(int, written)), sum(map(int, faults)))


def cpu_s(pid: int) -> float:
    """A process's CPU time, with that of the children that it has collected."""
    return sum(map(int, _stat(str(pid))[11:15])) / os.sysconf("SC_CLK_TCK")


def main_threads_cpu_s(pid: int) -> float | None:
    """The main thread's CPU time, to the nanosecond, on a kernel that tells."""
    words = _read(f"{pid}/task/{pid}/schedstat").split()
    nanoseconds = int(words[0]) if words else 0
    return nanoseconds / 1e9 if nanoseconds else None


def main_thread_waits_on_a_lock(pid: int) -> bool:
    """This also sees a lock in C code, which a Python stack does not show."""
    return "futex" in _read(f"{pid}/wchan")


def childrens_cpu_s(pid: int) -> float:
    lists = glob.glob(f"{pid}/task/*/children", root_dir="/proc")
    children = [int(word) for path in lists for word in _read(path).split()]
    return sum(cpu_s(child) + childrens_cpu_s(child) for child in children)


def uses_a_gpu(pid: int) -> bool:
    return bool(_GPU_DEVICE.search(_read(f"{pid}/maps")))


def _stat(task: str) -> list[str]:
    """Returns the fields of a task's `stat` file that follow its name, which may hold spaces."""
    return _read(f"{task}/stat").rpartition(")")[2].split()


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path("/proc", path).read_text(errors="replace")
    return ""
