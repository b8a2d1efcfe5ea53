"""Why a probe cannot be put into a process, and the command that would get one there."""

from __future__ import annotations

import contextlib
import os
import platform
import shlex
import stat
import sys
from pathlib import Path

import psutil

from ..common.errors import TmonError
from ..common.wording import size
from ..feed.channel import LEAST_BYTES
from . import process as proc
from .headroom import file_size_limit, shortage

PROBE_FOLDER = Path(__file__).resolve().parents[1] / "probe" / "startup"
RUN_HINT = "Next time, start the job with `tmon run -- COMMAND`, which needs no rights."
INJECTOR_NAME = "tmon-injector"

_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
_CAP_SYS_PTRACE = 1 << 19
_OLDEST_PYTHON = (3, 10)
_NEWEST_PYTHON = (3, 14)


class Refusal(TmonError):
    """tmon may not or cannot attach to a process. It can still be watched from outside."""


def _sudo(pid: int) -> str:
    return f"Try: sudo {shlex.quote(sys.executable)} -m tmon attach {pid}"


def refusal_for_user(process: psutil.Process) -> Refusal:
    if os.geteuid() == 0:
        return forbidden(process.pid)
    if process.uids().real == os.geteuid():
        return Refusal(
            f"Process {process.pid} has changed its user or group, so tmon may not look into it.",
            _sudo(process.pid),
        )
    return Refusal(
        f"Process {process.pid} belongs to {process.username()}, so tmon may not attach to it.",
        _sudo(process.pid),
    )


def forbidden(pid: int) -> Refusal:
    return Refusal(
        f"The system does not permit ptrace on process {pid}, as is usual in a container.",
        f"Start the container with --cap-add=SYS_PTRACE. {RUN_HINT}",
    )


def foreseen_refusal(process: psutil.Process) -> Refusal | None:
    """Returns why injection would fail or do harm, as far as can be told without touching the process."""
    pid = process.pid
    try:
        version = proc.python_version(pid)
    except PermissionError:
        return refusal_for_user(process)
    if version is not None and not _OLDEST_PYTHON <= version <= _NEWEST_PYTHON:
        hint = RUN_HINT if version > _NEWEST_PYTHON else "The probe needs Python 3.10 or later."
        return Refusal(
            f"Process {pid} runs Python {version[0]}.{version[1]}; tmon injects into 3.10 to 3.14.", hint
        )
    if platform.machine() != "x86_64" and not can_remote_exec(pid):
        return Refusal(f"tmon injects only on x86-64, and this processor is {platform.machine()}.", RUN_HINT)
    if proc.has_shadow_stack(pid) and not can_remote_exec(pid):
        return Refusal(f"Process {pid} has a shadow stack, which injection would upset.", RUN_HINT)
    return (
        _refusal_for_yama(process)
        or _refusal_for_debugger(pid)
        or _refusal_for_files(process)
        or refusal_for_limits(process)
    )


def ptrace_refusal(process: psutil.Process) -> Refusal | None:
    """Returns why we may not read the process's memory, which takes the same right as ptrace, or None."""
    try:
        os.close(os.open(f"/proc/{process.pid}/mem", os.O_RDONLY))
    except PermissionError:
        ours = proc.has_torch(process.pid) is not None
        refusal = (
            (_refusal_for_yama(process) or forbidden(process.pid)) if ours else refusal_for_user(process)
        )
        return Refusal(refusal.message, refusal.hint.replace(" -m tmon attach ", " -m tmon stack "))
    except OSError:
        pass  # It has ended.
    return None


def refusal_for_limits(process: psutil.Process) -> Refusal | None:
    """Refuses a process whose limits leave no room for the probe. A sleeping one needs it too, once it is woken."""
    largest_file = file_size_limit(process.pid)
    if largest_file is not None and largest_file < LEAST_BYTES:
        return Refusal(
            f"Process {process.pid} may write files of only {size(largest_file)} (ulimit -f), "
            f"and the probe's shared memory is a file of {size(LEAST_BYTES)} or more.",
            f"Raise it with: prlimit --pid {process.pid} --fsize=unlimited",
        )
    short = shortage(process)
    if short is None:
        return None
    return Refusal(
        f"Process {process.pid} has only {size(max(short.left_bytes, 0))} of memory left under {short.limit}, "
        f"and the probe may need {size(short.needed_bytes)}: attaching could kill it.",
        "Raise that limit, or try again when the job uses less.",
    )


def can_remote_exec(pid: int) -> bool:
    return hasattr(sys, "remote_exec") and proc.python_version(pid) == sys.version_info[:2]


def _refusal_for_yama(process: psutil.Process) -> Refusal | None:
    scope = _YAMA.read_text().strip() if _YAMA.exists() else "0"
    capable = int(proc.status_field("self", "CapEff"), 16) & _CAP_SYS_PTRACE
    if scope == "0" or (capable and scope != "3"):
        return None
    cause = f"This host's ptrace_scope is {scope}, which keeps tmon out of process {process.pid}."
    if scope == "3":
        return Refusal(cause, RUN_HINT)
    return forbidden(process.pid) if os.geteuid() == 0 else Refusal(cause, f"{RUN_HINT} {_sudo(process.pid)}")


def _refusal_for_debugger(pid: int) -> Refusal | None:
    tracer = int(proc.status_field(pid, "TracerPid") or 0)
    with contextlib.suppress(psutil.Error):
        if tracer and INJECTOR_NAME not in psutil.Process(tracer).cmdline():
            name = psutil.Process(tracer).name()
            return Refusal(f"Process {pid} is being traced by {name} ({tracer}).", "Detach that first.")
    return None


def _refusal_for_files(process: psutil.Process) -> Refusal | None:
    """Refuses a process that cannot read tmon's files, from which it would load the probe."""
    entry = PROBE_FOLDER / "entry.py"
    pid = process.pid
    try:
        visible = Path(f"/proc/{pid}/root{entry}").read_bytes() == entry.read_bytes()
    except OSError:
        visible = False
    if not visible:
        return Refusal(
            f"Process {pid} is in a container, or another mount namespace, that does not hold tmon's files.",
            "Install and run tmon inside it.",
        )
    user = process.uids().effective
    if user in (0, os.geteuid()):
        return None
    for path in (entry, *entry.parents):
        found = path.stat()
        others = stat.S_IROTH if path == entry else stat.S_IXOTH
        if found.st_uid != user and found.st_gid != process.gids().effective and not found.st_mode & others:
            return Refusal(
                f"{process.username()}, who runs process {pid}, may not read tmon's files under {path}.",
                "Install tmon where that user can read it.",
            )
    return None
