"""Asks a running Python to load the probe. It does so when its main thread next runs Python code."""

from __future__ import annotations

import contextlib
import errno
import json
import platform
import subprocess
import sys
import time
from pathlib import Path

import psutil

from . import process as proc
from .refusal import (
    INJECTOR_NAME,
    PROBE_FOLDER,
    RUN_HINT,
    Refusal,
    can_remote_exec,
    forbidden,
    foreseen_refusal,
)

_BOOTSTRAP = PROBE_FOLDER / "bootstrap.py"
_START_INJECTOR = "import sys; sys.path += sys.argv[2:-1]; from tmon.attach.injector import main; main()"
_USUAL_S = 0.1


class Injection:
    """One attempt. It goes on for as long as the main thread is in a system call that must not be disturbed."""

    def __init__(self, process: psutil.Process, wake: bool = False) -> None:
        """`wake` also interrupts a main thread that waits on a lock, as in Thread.join. Raises Refusal."""
        self._pid = process.pid
        self._injector: subprocess.Popen[bytes] | None = None
        refusal = foreseen_refusal(process)
        if refusal is not None:
            raise refusal
        if not _remote_exec(self._pid, wake):
            self._injector = subprocess.Popen(
                injector_command(self._pid, bootstrap_source(), wake),
                stdin=subprocess.PIPE,  # It gives up when this closes.
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._usually_done_at = time.monotonic() + _USUAL_S

    def finished(self) -> bool:
        """Returns whether the attempt is over. Raises Refusal if it has failed."""
        injector = self._injector
        if injector is None:
            return True
        with contextlib.suppress(subprocess.TimeoutExpired):
            injector.wait(max(self._usually_done_at - time.monotonic(), 0))
        if injector.returncode is None:
            return False
        self._injector = None
        answer = injector.communicate()[0]
        if injector.returncode == 0:
            return True
        number, reason = json.loads(answer or b'[0, "the injector died"]')
        if number in (errno.EPERM, errno.EACCES):
            raise forbidden(self._pid)
        raise Refusal(f"tmon could not inject into process {self._pid}: {reason}.", f"Try again. {RUN_HINT}")

    def close(self) -> None:
        injector = self._injector
        self._injector = None
        if injector is not None:
            injector.communicate()


def injector_command(pid: int, source: str, wake: bool) -> list[str]:
    """The command that makes the process run `source`. Its last word is an InjectorOrder. Raises Refusal."""
    from . import detour, symbols
    from .injector import InjectorOrder

    try:
        functions = symbols.addresses(pid, detour.FUNCTIONS)
    except LookupError as missing:
        cause = "it is linked statically, or its libraries have been replaced since it started"
        raise Refusal(f"tmon cannot find {missing} in process {pid}: {cause}.", RUN_HINT) from None
    places = symbols.padding(pid, len(detour.image(source)))
    runtime = symbols.code_of(pid, symbols.INTERPRETER, executable=True)
    runtime += symbols.code_of(pid, symbols.C_LIBRARY)
    order = InjectorOrder(pid, source, functions, places, runtime, wake)
    path = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
    return [sys.executable, "-I", "-S", "-c", _START_INJECTOR, INJECTOR_NAME, *path, json.dumps(order)]


def _remote_exec(pid: int, wake: bool) -> bool:
    """Injects with Python 3.14's `sys.remote_exec`. Returns False if ptrace must be used instead."""
    can_divert = platform.machine() == "x86_64" and not proc.has_shadow_stack(pid)
    if not can_remote_exec(pid) or (wake and can_divert):
        return False
    try:
        sys.remote_exec(pid, str(_BOOTSTRAP))  # type: ignore[attr-defined]
    except PermissionError:
        raise forbidden(pid) from None
    except RuntimeError as error:
        # Another build of Python is no obstacle to ptrace. But the job may have opted out.
        if "not enabled" in str(error) or not can_divert:
            raise Refusal(f"Process {pid} does not take remote calls: {error}.", RUN_HINT) from None
        return False
    return True


def bootstrap_source() -> str:
    """The Python source that an injection runs. It runs in the job's __main__, so it assigns nothing."""
    builtins = "__import__('builtins')"  # The job may have a global named `compile`, as nanoGPT does.
    run = (
        f"{builtins}.exec({builtins}.compile({_BOOTSTRAP.read_text()!a}, {str(_BOOTSTRAP)!a}, 'exec'), {{}})"
    )
    interrupt = "__import__('_thread').interrupt_main()"
    return f"try: {run}\nexcept KeyboardInterrupt: {interrupt}\nexcept BaseException: pass"
