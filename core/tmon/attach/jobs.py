"""Finds the torch jobs on this host, and the ranks below a launcher."""

from __future__ import annotations

import contextlib
import os
import re
import time
from dataclasses import dataclass

import psutil

from ..common.errors import TmonError
from ..common.masking import masked_command
from ..common.wording import listed
from ..feed.channel import feed_path
from . import process as proc
from .refusal import foreseen_refusal, refusal_for_limits

# The start of a launcher's command. The `deepspeed` command starts a second launcher on each host.
_LAUNCHER = re.compile(
    r"(torchrun|torch\.distributed\.(run|launch)|deepspeed|ds|deepspeed\.launcher\.\w+"
    r"|accelerate-launch|accelerate\S* launch|accelerate\.commands\.launch)( |$)"
)
_PYTHON_OPTIONS_WITH_VALUES = ("-W", "-X")
_HELPER = re.compile("compile_worker|resource_tracker|torch_shm_manager")


@dataclass(frozen=True)
class Job:
    """A torch process on this host, as `tmon ps` lists it."""

    pid: int
    user: str
    command: str  # With its secrets masked.
    age_s: float
    memory_bytes: int
    role: str  # `launcher`, `rank 2`, or empty.
    attach: str  # `sleeping probe`, `injection` or `logs only`.
    reason: str


def examine(pid: int, may_be_stopped: bool = False) -> psutil.Process:
    """Returns the process of this pid. Raises TmonError, with a hint, if it is not a torch job."""
    see_ps = "`tmon ps` lists the torch jobs on this host."
    try:
        process = psutil.Process(pid)
        status = process.status()
        name = process.name()
        if status == psutil.STATUS_ZOMBIE:
            raise TmonError(f"Process {pid} has ended, and waits for its parent to collect it.", see_ps)
        if status == psutil.STATUS_STOPPED and not may_be_stopped:
            raise TmonError(
                f"Process {pid} is stopped, so it takes no steps.", f"Resume it first: kill -CONT {pid}"
            )
        group = int(proc.status_field(pid, "Tgid") or pid)
        if group != pid:
            raise TmonError(f"{pid} is a thread of process {group}.", f"Try {group} instead.")
        torch = proc.has_torch(pid)
        if torch or proc.started_by_tmon(process):
            return process
        below = [child.pid for child in descendants(process)]
        if not proc.looks_like_python(process):
            hint = f"Torch jobs run below it: try {listed(below)}." if below else see_ps
            raise TmonError(f"Process {pid} ({name}) is not Python.", hint)
        if torch is False:
            hint = f"Processes below it have: try {listed(below)}." if below else see_ps
            raise TmonError(f"Process {pid} is Python, but has not imported torch.", hint)
    except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError, ValueError, OverflowError):
        hint = f"For the file of that name, write ./{pid}." if os.path.exists(str(pid)) else see_ps
        raise TmonError(f"There is no process {pid}.", hint) from None
    return process


def is_launcher(process: psutil.Process) -> bool:
    """Returns whether the process only starts ranks, although it has imported torch."""
    with contextlib.suppress(psutil.Error):
        return process.name() == "pt_elastic" or is_launch_command(process.cmdline())
    return False


def is_launch_command(words: list[str]) -> bool:
    """Looks at the script or module that a command runs, past Python and Python's own options."""
    if words and "python" in os.path.basename(words[0]):
        words = words[1:]
    while words and words[0].startswith("-"):
        words = words[2:] if words[0] in _PYTHON_OPTIONS_WITH_VALUES else words[1:]
    return bool(words and _LAUNCHER.match(" ".join([os.path.basename(words[0]), *words[1:2]])))


def _is_helper(process: psutil.Process) -> bool:
    return process.name() == "pt_data_worker" or bool(_HELPER.search(" ".join(process.cmdline())))


def descendants(process: psutil.Process) -> list[psutil.Process]:
    """Returns the processes below this one that may be ranks."""
    found = []
    with contextlib.suppress(psutil.Error):
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if not _is_helper(child) and proc.has_torch(child.pid) and not is_launcher(child):
                    found.append(child)
    return found


def family(process: psutil.Process) -> list[psutil.Process]:
    """Returns the process, and those below it that may be ranks or their workers."""
    found = []
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                serves_torch = _HELPER.search(" ".join(each.cmdline()))
                if proc.has_torch(each.pid) is not False and not serves_torch and not is_launcher(each):
                    found.append(each)
    return found


def find_jobs() -> list[Job]:
    jobs = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and proc.is_alive(process):
                torch = proc.has_torch(process.pid)
                is_job = _looks_like_training(process) if torch is None else torch and not _is_helper(process)
                if is_job:
                    jobs.append(_describe(process))
    return jobs


def _looks_like_training(process: psutil.Process) -> bool:
    """Guesses from the command line, for another user's process, whose libraries we cannot see."""
    words = process.cmdline()
    python = bool(words) and "python" in os.path.basename(words[0])
    named = process.name().startswith("pt_") or re.search("train|torch|finetun", " ".join(words[1:]))
    return python and bool(named) and process.name() != "pt_data_worker"


def _describe(process: psutil.Process) -> Job:
    rank = proc.environment(process).get("RANK")
    role = "launcher" if is_launcher(process) else f"rank {rank}" if rank else ""
    attach = "injection"
    reason = ""
    with contextlib.suppress(PermissionError):
        if feed_path(process.pid) is not None:
            attach = "sleeping probe"
    refusal = foreseen_refusal(process) if attach == "injection" else refusal_for_limits(process)
    if refusal is not None:
        attach = "logs only"
        reason = str(refusal)
    if process.status() == psutil.STATUS_STOPPED:
        attach = "no"
        reason = f"It is stopped. Resume it: kill -CONT {process.pid}"
    age_s = time.time() - process.create_time()
    memory_bytes = process.memory_info().rss
    command = masked_command(process.cmdline())
    return Job(process.pid, process.username(), command, age_s, memory_bytes, role, attach, reason)
