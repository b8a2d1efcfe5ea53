"""Has the exit code, or the fatal signal, written to the feed and the recording as the process ends.

Python's exit handlers learn neither, and only a parent may ask for them afterwards. So last_word.c writes
them. Without a build of it, a viewer has only what the exit handlers say.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from pathlib import Path

from ...events.endings import exit_status
from ...feed import codec
from ...feed.recording import line_of

FEED, RECORDING = 0, 1  # The places that it writes to.
_CODES, _SIGNALS = 256, 32


@functools.cache
def _library() -> ctypes.PyDLL | None:
    """The C library, if it was built.

    Its calls keep the GIL, so that they cannot cross the job's own calls of `signal.signal`.
    """
    for path in sorted(Path(__file__).parent.glob("_last_word.*so")):
        with contextlib.suppress(OSError):
            return ctypes.PyDLL(str(path))
    return None


def _call(name: str, *arguments: object) -> None:
    library = _library()
    if library is not None:
        getattr(library, name)(*arguments)


def arm() -> None:
    _call("tmon_arm")


def disarm() -> None:
    """Gives the signals back."""
    _call("tmon_disarm")


def speak_for(rank: int) -> None:
    """Prepares the line for each outcome."""
    for outcome in range(_CODES + _SIGNALS):
        code = outcome if outcome < _CODES else _CODES - outcome
        _call("tmon_set_line", outcome, line_of(codec.encode(exit_status(rank, 0.0, code))))


def write_to(place: int, fd: int | None, offset: int | None = None) -> None:
    """Sets where the last word goes. With no offset the line is appended. With no descriptor the place is given up."""
    _call("tmon_set_place", place, -1 if fd is None else fd, ctypes.c_long(-1 if offset is None else offset))


def say_exit(code: int) -> None:
    """Writes the last word for `os._exit`, which runs no handler."""
    _call("tmon_say_exit", code & 0xFF)
