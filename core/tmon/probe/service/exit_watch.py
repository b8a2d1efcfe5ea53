"""Finds out how the process is ending: by which exception or call of `sys.exit`, and at which line."""

from __future__ import annotations

import builtins
import operator
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

from ...common.masking import masked
from ...events import Ended, Ending, JobError, StackFrame
from . import last_word
from .exit_wrapper import ExitWrapper

_MAX_FRAMES = 60
_MAX_MESSAGE_LENGTH = 400
_OUT_OF_MEMORY = re.compile(r"out of memory|(can't|cannot) allocate memory|_ALLOC_FAILED|bad_alloc", re.I)
_QUOTED_FRAME = re.compile(r'^ *File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_QUOTED_ERROR = re.compile(r"^(?!Traceback|Original Traceback|Caught )[\w.]+: (.*)", re.MULTILINE)
# A launcher raises these when a rank has failed. That rank reports its own error.
_LAUNCHER_ERRORS = {"ChildFailedError", "SignalException", "ProcessRaisedException", "ProcessExitedException"}

_Calls = Iterable[tuple[FrameType, int]]


class ExitWatch:
    """Wraps `sys.exit`, `exit` and `os._exit` while the job is watched. They then do just what they did before.

    Hydra and torch's `spawn` catch an exception, print it and call `sys.exit`, so that call is the only
    moment at which it can be seen. If `count_steps` rises after such a call, the job has caught the SystemExit.

    It also wraps `threading.excepthook`, since an exception that ends another thread leaves the exit code 0.
    """

    def __init__(
        self,
        count_steps: Callable[[], int],
        on_exit: Callable[[], object],
        on_hard_exit: Callable[[], object],
        on_thread_error: Callable[[Exception], object],
    ) -> None:
        self._count_steps = count_steps
        self._on_exit = on_exit
        self._on_hard_exit = on_hard_exit
        self._on_thread_error = on_thread_error
        self._requested: tuple[int, Ended] | None = (
            None  # The count of steps at the latest `sys.exit`, and its ending.
        )
        self._wrappers: list[ExitWrapper] = []

    def start(self) -> None:
        self._requested = None
        self._wrappers = [
            ExitWrapper(sys, "exit", self._before_exit),
            ExitWrapper(os, "_exit", self._before_hard_exit),
            ExitWrapper(threading, "excepthook", self._before_thread_ends),
        ]
        for name in ("exit", "quit"):
            if callable(getattr(builtins, name, None)):
                self._wrappers.append(ExitWrapper(builtins, name, self._before_exit))
        last_word.arm()

    def stop(self) -> None:
        last_word.disarm()
        while self._wrappers:
            self._wrappers.pop().remove()

    def _before_hard_exit(self, status: int) -> None:
        code = operator.index(status)  # Any other argument makes the call fail, and the job goes on.
        try:
            self._on_hard_exit()
        finally:
            last_word.write_exit_code(code)

    def _before_exit(self, status: object = None) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        code = _exit_code(status)
        calls = list(traceback.walk_stack(sys._getframe(2)))
        handled = sys.exc_info()[1]
        earlier = self._pending_exit()
        if earlier is not None and earlier.code == code and _repeats_an_exit(calls[0][0], handled):
            return
        if isinstance(status, BaseException):
            handled = status
        if not code:
            error = None
        elif handled is not None and not isinstance(handled, SystemExit):
            error = described(handled)
        else:
            error = JobError("SystemExit", _brief(status) if isinstance(status, str) else "", _frames(calls))
        ended = Ended(0, time.time(), Ending.EXITED, code, _signal_being_handled(calls), error)
        self._requested = self._count_steps(), ended
        self._on_exit()

    def _before_thread_ends(self, failure: threading.ExceptHookArgs) -> None:
        if isinstance(failure.exc_value, Exception) and self._count_steps():
            self._on_thread_error(failure.exc_value)

    def _pending_exit(self) -> Ended | None:
        """Returns the ending that the latest `sys.exit` asked for, unless the job has trained on since."""
        if self._requested is None:
            return None
        steps, ended = self._requested
        return ended if steps == self._count_steps() else None

    def ending(self) -> Ended:
        """Returns how the job is ending, as an exit handler sees it. The caller fills in the rank."""
        # At a prompt, `last_value` is only the latest typo. Children of multiprocessing end in a `finally`.
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        error = sys.exc_info()[1] or (None if interactive else getattr(sys, "last_value", None))
        if error is None or isinstance(error, SystemExit):
            return self._pending_exit() or Ended(0, time.time(), Ending.EXITED)
        handled_signal = _signal_being_handled(traceback.walk_tb(error.__traceback__))
        return Ended(0, time.time(), Ending.RAISED, signal=handled_signal, error=described(error))


def is_own_failure(ended: Ended) -> bool:
    return ended.error is not None and ended.error.type not in _LAUNCHER_ERRORS


def _exit_code(status: object) -> int:
    """Returns the exit code that Python gives for this argument of `sys.exit`."""
    if status is None:
        return 0
    return status & 0xFF if isinstance(status, int) else 1


def _repeats_an_exit(caller: FrameType, handled: BaseException | None) -> bool:
    """Whether this call of `sys.exit` only passes on an earlier one, as multiprocessing's does."""
    return isinstance(handled, SystemExit) or "/multiprocessing/" in caller.f_code.co_filename


def _signal_being_handled(calls: _Calls) -> int | None:
    """Returns SIGTERM or SIGINT if its handler is among these calls."""
    codes = {frame.f_code for frame, _ in calls}
    for number in (signal.SIGTERM, signal.SIGINT):
        if getattr(signal.getsignal(number), "__code__", None) in codes:
            return int(number)
    return None


def _frames(calls: _Calls) -> tuple[StackFrame, ...]:
    frames = (StackFrame(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in calls)
    return tuple(frames)[:_MAX_FRAMES]


def _brief(text: str) -> str:
    return masked(text.strip().partition("\n")[0][: 10 * _MAX_MESSAGE_LENGTH])[:_MAX_MESSAGE_LENGTH]


def described(error: BaseException) -> JobError:
    """Describes an exception of the job's. If it ran out of memory, that includes what holds the memory."""
    try:
        text = str(error)
    except Exception:
        text = ""
    frames = _frames(reversed(list(traceback.walk_tb(error.__traceback__))))
    # A DataLoader raises its worker's exception anew, with the worker's traceback as its text.
    quoted = [StackFrame(file, int(line), name) for file, line, name in _QUOTED_FRAME.findall(text)]
    if quoted and (reasons := _QUOTED_ERROR.findall(text)):
        frames = (*quoted[::-1], *frames)[:_MAX_FRAMES]
        text = reasons[-1]
    kind = type(error).__name__
    if not (isinstance(error, MemoryError) or kind == "OutOfMemoryError" or _OUT_OF_MEMORY.search(text)):
        return JobError(kind, _brief(text), frames)
    from .holdings import holdings

    return JobError(kind, _brief(text), frames, out_of_memory=True, holdings=holdings(text))
