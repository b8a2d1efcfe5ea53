"""Compiles Triton kernels on a background thread, which touches no device."""

from __future__ import annotations

import inspect
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from .fused import Kernel

T = TypeVar("T")


class Binary(NamedTuple):
    compiled: Any
    constants: tuple[object, ...]  # what its launcher wants after the run-time arguments

    def load(self) -> Kernel:
        """Puts the code on the current device. Its launches go to the current stream."""
        compiled, constants = self
        compiled[1, 1, 1]  # indexing loads it

        def launch(programs: int, parts: int, *arguments: int) -> None:
            compiled[programs, parts, 1](*arguments, *constants)

        return launch


def compile_kernel(name: str, constants: Mapping[str, object], capability: int) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from . import triton_kernels

    function = getattr(triton_kernels, name)
    signature = {argument: "i64" for argument in function.arg_names if argument not in constants}
    ordered = {argument: constants[argument] for argument in function.arg_names if argument in constants}
    # From Triton 3.3 on, constants are part of the signature and of each launch.
    passed = ordered if "constexprs" in inspect.signature(ASTSource).parameters else {}
    source = ASTSource(function, signature | dict.fromkeys(passed, "constexpr"), ordered)
    # A fused multiply-add would round the tolerance differently from the other back ends.
    options = {"num_warps": 4, "enable_fp_fusion": name != "compare"}
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    return Binary(compiled, tuple(passed.values()))


def build(name: str, constants: Mapping[str, object], capability: int) -> Binary:
    """Also has Triton build its launcher, for which it runs a C compiler, so that loading is quick."""
    from triton.runtime import driver

    binary = compile_kernel(name, constants, capability)
    driver.active.launcher_cls(binary.compiled.src, binary.compiled.metadata)
    return binary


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
