"""Threads of the probe's own, which the job cannot notice."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
from collections.abc import Callable

# A fault is delivered to the thread that caused it, and the job's report of a crash needs its handler to run.
_FAULTS = {_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGFPE, _signal.SIGILL, _signal.SIGABRT}
THREAD_FILE = "/tmon/common/threads.py"  # That of the outermost frame of such a thread.


class HiddenThread:
    """Runs a function on a new thread that takes no signal, and that the `threading` module does not list.

    A job may join every thread that `threading` lists, or block a signal in all of its own threads to delay it.
    The function must not call `threading.current_thread`, which would add the thread to that list.
    """

    idents: set[int] = set()  # Of all such threads that are running.

    def __init__(self, function: Callable[[], object]) -> None:
        self._running = _thread.allocate_lock()
        self._running.acquire()
        starting = _thread.allocate_lock()
        starting.acquire()
        self.ident = _thread.start_new_thread(self._run, (function, starting))
        starting.acquire()

    def _run(self, function: Callable[[], object], starting: _thread.LockType) -> None:
        try:
            _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals() - _FAULTS)
        finally:
            starting.release()
        self.idents.add(_thread.get_ident())
        with contextlib.suppress(Exception):  # Python would print it in the job's log.
            function()
        self.idents.discard(_thread.get_ident())
        self._running.release()

    def join(self, timeout_s: float) -> None:
        if self._running.acquire(timeout=timeout_s):
            self._running.release()
