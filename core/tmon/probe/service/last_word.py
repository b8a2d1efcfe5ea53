"""Writes the process's "last word": a line in the feed and the recording with its exit code or fatal signal.

Python's exit handlers learn neither, and only a parent may ask for them afterwards. So last_word.c writes
the line. If that was not built, a viewer has only what the exit handlers report.

After a crash it adds the thread's stack. Only faulthandler can read that inside a signal handler, and its
`enable` is left to the job. So it is registered for a spare signal, which last_word.c raises.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import signal
from pathlib import Path

from ...events.endings import exit_status
from ...feed import codec
from ...feed.channel import memory_file
from ...feed.own_file import OwnFile
from ...feed.recording import line_of

# The files that last_word.c knows: two that it writes to, and the one from which it reads the stack.
FEED = 0
RECORDING = 1
_TRACEBACK = 2
_CODES = 256
_SIGNALS = 32
_SPARE_SIGNAL = signal.SIGRTMAX - 5


@functools.cache
def _library() -> ctypes.PyDLL | None:
    """Returns the C library, if it was built.

    Its calls keep the GIL, so that they cannot cross the job's own calls of `signal.signal`.
    """
    for path in sorted(Path(__file__).parent.glob("_last_word.*so")):
        with contextlib.suppress(OSError):
            return ctypes.PyDLL(str(path))
    return None


def _call(name: str, *arguments: object) -> int:
    library = _library()
    return 0 if library is None else int(getattr(library, name)(*arguments))


def arm() -> None:
    """Installs handlers for the fatal signals that the job does not handle itself."""
    _call("tmon_arm", faulthandler.is_enabled())
    if not _call("tmon_is_unhandled", _SPARE_SIGNAL):
        return
    # A sandbox may refuse the file or the signal's stack. A crash then has no line.
    with contextlib.suppress(OSError):
        fd = OwnFile(memory_file("tmon-traceback")).fd
        set_file(_TRACEBACK, fd)
        faulthandler.register(_SPARE_SIGNAL, fd, all_threads=False)
        _call("tmon_set_traceback_signal", _SPARE_SIGNAL)


def disarm() -> None:
    """Restores the handlers that `arm` replaced."""
    _call("tmon_disarm")
    if _call("tmon_has_traceback_signal"):
        faulthandler.unregister(_SPARE_SIGNAL)
    _call("tmon_set_traceback_signal", 0)
    _call("tmon_close_place", _TRACEBACK)


def prepare_lines(rank: int) -> None:
    """Prepares this rank's line for each exit code and signal, since a signal handler cannot encode one."""
    for outcome in range(_CODES + _SIGNALS):
        code = outcome if outcome < _CODES else _CODES - outcome
        _call("tmon_set_line", outcome, line_of(codec.encode(exit_status(rank, 0.0, code))))


def set_file(which: int, fd: int | None, offset: int | None = None) -> None:
    """Sets the descriptor of one of the files, or clears it if `fd` is None.

    With no offset the line is appended. It gets there even if the job closes the descriptor.
    """
    _call("tmon_set_place", which, -1 if fd is None else fd, ctypes.c_long(-1 if offset is None else offset))


def write_exit_code(code: int) -> None:
    """Writes the last word for `os._exit`, which runs no handler."""
    _call("tmon_say_exit", code & 0xFF)
