"""Reads facts about one process from /proc."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

import psutil

from ..common.errors import TmonError
from ..feed.request import ENVIRONMENT_VARIABLE

_VERSION = re.compile(r"(?:python|cpython-)(\d)\.?(\d+)")


class Mapping(NamedTuple):
    """A part of a file that a process has in its memory."""

    start: int
    end: int
    offset: int
    path: str
    executable: bool


def mappings(pid: int) -> list[Mapping]:
    """The process's mapped files. Raises PermissionError for another user's process."""
    found = []
    for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines():
        span, rights, offset, _, _, *path = line.split(maxsplit=5)
        if path and path[0].startswith("/"):
            start, end = span.split("-")
            found.append(Mapping(int(start, 16), int(end, 16), int(offset, 16), path[0], "x" in rights))
    return found


def has_torch(pid: int) -> bool | None:
    """Whether the process has loaded torch. None for a process that we may not look into."""
    try:
        return b"libtorch_python" in Path(f"/proc/{pid}/maps").read_bytes()
    except PermissionError:
        return None
    except OSError:
        return False


def python_version(pid: int) -> tuple[int, int] | None:
    names = (os.path.basename(mapping.path) for mapping in mappings(pid))
    match = next(filter(None, map(_VERSION.search, names)), None)
    return (int(match[1]), int(match[2])) if match else None


def looks_like_python(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        return python_version(process.pid) is not None or "python" in os.path.basename(process.exe())
    return any("python" in os.path.basename(word) for word in (process.name(), *process.cmdline()[:1]))


def environment(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except psutil.Error:
        return {}


def started_by_tmon(process: psutil.Process) -> bool:
    """Whether `tmon run` started the process. That is true even before it has become the job."""
    words = [os.path.basename(word) for word in process.cmdline()[:4]]
    starting = "tmon" in words and words[words.index("tmon") + 1 :][:1] == ["run"]
    return starting or ENVIRONMENT_VARIABLE in environment(process)


def status_field(pid: int | str, name: str) -> str:
    match = re.search(
        rf"^{name}:\s*(.*)", Path(f"/proc/{pid}/status").read_text(errors="replace"), re.MULTILINE
    )
    return match[1] if match else ""


def own_pid(pid: int) -> int:
    """The pid that the process knows itself by, which differs inside a container."""
    with contextlib.suppress(OSError, IndexError):
        return int(status_field(pid, "NSpid").split()[-1])
    return pid


def has_shadow_stack(pid: int) -> bool:
    return "shstk" in status_field(pid, "x86_Thread_features")


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def take_file(pid: int, path: str, remove: bool) -> bytes:
    """Reads what the probe wrote. Only a plain file of the job's own user will do, since we may be root."""
    try:
        owner = os.stat(f"/proc/{pid}").st_uid
        os.stat(f"/proc/{pid}/root")
        reachable = f"/proc/{pid}/root{path}"
    except OSError:  # It has ended.
        owner = os.geteuid()
        reachable = path
    try:
        with open(os.open(reachable, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            found = os.fstat(file.fileno())
            if not stat.S_ISREG(found.st_mode) or found.st_uid != owner:
                raise PermissionError(0, "it is not the job's own file")
            data = file.read()
        if remove and os.path.basename(path).startswith("tmon-"):
            os.unlink(reachable)
    except OSError as error:
        raise TmonError(
            f"Cannot read {path}, which the probe wrote: {error.strerror}.", "Try again."
        ) from None
    return data
