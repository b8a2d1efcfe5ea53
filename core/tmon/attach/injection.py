"""Asks a running Python to load the probe. It does so when its main thread next runs Python code."""

from __future__ import annotations

import errno
import json
import platform
import subprocess
import sys
from pathlib import Path

import psutil

from .refusal import PROBE_FOLDER, RUN_HINT, Refusal, can_remote_exec, forbidden, foreseen_refusal

_BOOTSTRAP = PROBE_FOLDER / "bootstrap.py"
_PTRACE_CALL = Path(__file__).with_name("ptrace_call.py")
_ATTEMPTS = 4


def inject(process: psutil.Process, wake: bool = False) -> None:
    """`wake` also interrupts a main thread that waits on a lock, as in Thread.join. Raises Refusal."""
    refusal = foreseen_refusal(process)
    if refusal is not None:
        raise refusal
    x86 = platform.machine() == "x86_64"
    if can_remote_exec(process.pid) and not (wake and x86):
        try:
            sys.remote_exec(process.pid, str(_BOOTSTRAP))  # type: ignore[attr-defined]
            return
        except PermissionError:
            raise forbidden(process.pid) from None
        except RuntimeError as error:
            # Another build of Python is no obstacle to ptrace. But the job may have opted out.
            if "not enabled" in str(error) or not x86:
                raise Refusal(
                    f"Process {process.pid} does not take remote calls: {error}.", RUN_HINT
                ) from None
    _call_by_ptrace(process.pid, wake)


def _call_by_ptrace(pid: int, wake: bool) -> None:
    from .symbols import addresses

    try:
        found = addresses(pid)
    except LookupError as missing:
        cause = "it is linked statically, or its libraries have been replaced since it started"
        raise Refusal(f"tmon cannot find {missing} in process {pid}: {cause}.", RUN_HINT) from None
    # This runs in the job's __main__, so it assigns nothing.
    run = f"exec(compile({_BOOTSTRAP.read_text()!a}, {str(_BOOTSTRAP)!a}, 'exec'), {{}})"
    interrupt = "__import__('_thread').interrupt_main()"
    code = f"try: {run}\nexcept KeyboardInterrupt: {interrupt}\nexcept BaseException: pass"
    order = json.dumps({"pid": pid, "addresses": found, "code": code, "wake": wake})
    for _ in range(_ATTEMPTS):  # Another tmon may be holding the process for a millisecond.
        # Not subprocess.run, which kills its child on Ctrl-C.
        child = subprocess.Popen(
            [sys.executable, "-I", "-S", str(_PTRACE_CALL), order],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        answer = child.communicate()[0]
        if child.returncode == 0:
            return
        number, reason = json.loads(answer or b'[0, "the injector was killed"]')
        if number not in (errno.EPERM, errno.EACCES):
            raise Refusal(f"tmon could not inject into process {pid}: {reason}.", f"Try again. {RUN_HINT}")
    raise forbidden(pid)
