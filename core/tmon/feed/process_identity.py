"""Tells a process from any other that has, or later gets, the same pid: on this host, in a container or elsewhere."""

from __future__ import annotations

import os
import zlib
from pathlib import Path


def own_identity() -> str:
    """What tells this process from a later one with its pid. Empty where /proc does not tell."""
    try:
        return f"{_pid_space()}-{_status('self')[1]}"
    except OSError:
        return ""


def is_running(pid: int, identity: str) -> bool | None:
    """Whether that very process still runs. None if that cannot be told from here."""
    space, _, started = identity.partition("-")
    try:
        if space != _pid_space():
            return None
    except OSError:
        return None
    try:
        state, now_started = _status(str(pid))
    except OSError:
        return None if _exists(pid) else False
    return now_started == started and state not in "ZX"


def _pid_space() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return f"{zlib.crc32(boot + os.readlink(b'/proc/self/ns/pid')):08x}"


def _status(pid: str) -> tuple[str, str]:
    """A process's state, and the tick on which it started."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]


def _exists(pid: int) -> bool:
    """/proc may hide other users' processes."""
    try:
        os.getpgid(pid)
    except (ProcessLookupError, OverflowError):
        return False
    except OSError:
        pass
    return True
