"""Reads the stacks of a job's processes from outside: with py-spy, or else by asking a sleeping probe."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import psutil

from ..common.errors import TmonError
from ..common.threads import THREAD_FILE
from ..events import Stack, StackAnswer, StackFrame, ThreadStack
from ..feed import codec
from ..feed.channel import ViewerEnd
from ..feed.request import Request
from ..stacks.meaning import with_training_marked, without_our_wrappers
from . import jobs, roles
from . import process as proc
from .refusal import ptrace_refusal

Threads = tuple[ThreadStack, ...]

# The "files" of frames that Python 3.12 and later put between calls, in some processes and not in others.
_SHIMS = ("<shim>", "__init__")
_TRIES = 5
_PY_SPY_S = 20.0
_PROBE_S = 5.0
_AT_ONCE = 8


def job_stacks(pid: int) -> tuple[list[Stack], list[TmonError]]:
    """The stacks of the job's ranks and their workers, and why any could not be read. Raises if none could."""
    processes = jobs.family(jobs.examine(pid, may_be_stopped=True))
    read: dict[psutil.Process, Threads] = {}
    failures = []
    with ThreadPoolExecutor(_AT_ONCE) as pool:  # So that the ranks are seen at much the same moment.
        for process, future in [(process, pool.submit(read_threads, process)) for process in processes]:
            try:
                read[process] = future.result()
            except TmonError as error:
                read[process] = ()
                if proc.is_alive(process):
                    failures.append(error)
    stacks = [stack for stack in roles.as_stacks(read) if stack.threads]
    if not stacks:
        raise next(iter(failures), TmonError(f"Process {pid} has no rank running.", "Try again."))
    return stacks, failures


def read_threads(process: psutil.Process) -> Threads:
    """The stacks of a process's threads, the main one first. Raises TmonError."""
    try:
        return _by_py_spy(process)
    except TmonError as failure:
        with contextlib.suppress(OSError):
            if (end := ViewerEnd.connect(process.pid)) is not None:
                with contextlib.closing(end):
                    return _by_the_probe(process.pid, end, failure)
        raise


@cache
def py_spy() -> str | None:
    """Returns the path of py-spy. It prefers the one installed with tmon, which need not be on the PATH."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("py-spy") or ():
            if file.name == "py-spy" and (found := shutil.which(str(file.locate()))):
                return found
    return shutil.which("py-spy")


def _by_py_spy(process: psutil.Process) -> Threads:
    pid = process.pid
    program = py_spy()
    if program is None:
        raise TmonError("py-spy, which reads stacks, is not installed.", "Try: pip install py-spy")
    # It only reads memory. Stopping the job, as it would otherwise, makes some system calls fail.
    command = [program, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)]
    for _ in range(_TRIES):  # A stack that changes under it cannot be read.
        try:
            result = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PY_SPY_S, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise TmonError(f"py-spy could not read process {pid}: {error}.", "Try again.") from None
        if result.returncode == 0:
            return _parsed(result.stdout, pid)
        if (refusal := ptrace_refusal(process)) is not None:
            raise refusal
    reason = result.stderr.decode(errors="replace").strip().partition("\n")[0].removeprefix("Error: ")
    raise TmonError(f"py-spy could not read process {pid}: {reason.rstrip('.')}.", "Try again.")


def _parsed(dump: bytes, pid: int) -> Threads:
    threads = json.loads(dump)[::-1]  # It lists the newest first.
    threads.sort(key=lambda each: each["os_thread_id"] != pid and each["thread_name"] != "MainThread")
    found = [
        ThreadStack(
            each["thread_name"] or str(each["thread_id"]),
            without_our_wrappers(
                StackFrame(frame["filename"], frame["line"], frame["name"])
                for frame in each["frames"]
                if frame["filename"] not in _SHIMS
            ),
        )
        for each in threads
        if not (each["frames"] and each["frames"][-1]["filename"].endswith(THREAD_FILE))
    ]
    return with_training_marked(found)


def _by_the_probe(pid: int, end: ViewerEnd, failure: TmonError) -> Threads:
    request = Request(stack=True)
    deadline = time.monotonic() + _PROBE_S
    end.send(request)
    while time.monotonic() < deadline:
        for payload in end.read():
            with contextlib.suppress(ValueError):
                event = codec.decode(payload)
                if isinstance(event, StackAnswer) and event.id == request.id:
                    return event.threads
        time.sleep(0.01)
    raise TmonError(
        f"The probe in process {pid} does not answer: it is stopped, or C code holds the GIL. {failure.message}",
        failure.hint,
    )
