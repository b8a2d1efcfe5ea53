"""Compiles Triton kernels in the background, without touching a device."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from . import triton_build
from .fused import Kernel

T = TypeVar("T")
Sources = Sequence[tuple[str, Mapping[str, object]]]  # names in triton_kernels.py, with constants

_TIMEOUT_S = 120


class Binary(NamedTuple):
    """A compiled kernel that is not yet on any device."""

    compiled: Any
    constants: Sequence[object]  # what its launcher wants after the run-time arguments

    def load(self) -> Kernel:
        """Puts the code on the current device. Its launches go to the current stream."""
        compiled, constants = self
        compiled[1, 1, 1]  # indexing loads it

        def launch(programs: int, parts: int, *arguments: int) -> None:
            compiled[programs, parts, 1](*arguments, *constants)

        return launch


def compile_kernels(kernels: Sources, capability: int) -> list[Binary]:
    """A child process goes first, and leaves them in Triton's cache.

    LLVM aborts the process on a GPU that it does not know, Triton prints its failures, and a compiler in
    this process would take the GIL from the job.
    """
    if not importlib.util.find_spec("triton"):
        raise ModuleNotFoundError(name="triton")
    if not sys.executable or getattr(sys, "frozen", False):
        raise RuntimeError("no Python to compile with")
    source = os.path.join(os.path.dirname(__file__), "triton_kernels.py")
    request = list(map(str, sys.path)), f"{__package__}.triton_kernels", source, kernels, capability
    child = subprocess.run(
        [sys.executable, "-S", triton_build.__file__, json.dumps(request)],  # -S: no sitecustomize
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_TIMEOUT_S,
        start_new_session=True,  # out of reach of the job's Ctrl-C
    )
    if child.returncode:
        raise RuntimeError(child.stderr.decode(errors="replace") or f"exit status {child.returncode}")

    from . import triton_kernels

    return [
        Binary(*triton_build.compile_kernel(getattr(triton_kernels, name), constants, capability))
        for name, constants in kernels
    ]


def build(kernels: Sources, capability: int) -> list[Binary]:
    """Compiles the kernels.

    It also has Triton build its launchers, for which it runs a C compiler, so that loading is quick.
    """
    binaries = compile_kernels(kernels, capability)
    # The C compiler would say so on the job's stderr.
    if not os.path.exists(os.path.join(sysconfig.get_path("include", "posix_prefix"), "Python.h")):
        raise RuntimeError("no Python.h")

    from triton.runtime import driver

    for binary in binaries:
        driver.active.launcher_cls(binary.compiled.src, binary.compiled.metadata)
    return binaries


class Background:
    """Runs jobs one at a time, on a thread that lives only while there are some."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._running = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._jobs.append((job, future))
            if not self._running:
                # Not a daemon: one that is stopped inside the compiler's C++ aborts the process at exit.
                threading.Thread(target=self._work, name="tmon-compile", daemon=False).start()
                self._running = True
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs or not threading.main_thread().is_alive():
                    self._running = False
                    return
                job, future = self._jobs.popleft()
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
