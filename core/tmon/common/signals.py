"""Tells the exceptions of a job's signal handlers, which can strike at any line of ours, from our own."""

from __future__ import annotations

import functools
import signal
import traceback
from typing import Any


def raised_by_a_signal_handler(error: Exception) -> bool:
    """Returns whether the error is the job's own, and only happened to strike while our code was running."""
    codes = set()
    for number in signal.valid_signals():
        handler: Any = signal.getsignal(number)
        while isinstance(handler, functools.partial):
            handler = handler.func
        for function in (handler, getattr(type(handler), "__call__", None)):  # noqa: B004
            codes.add(getattr(function, "__code__", None))
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
