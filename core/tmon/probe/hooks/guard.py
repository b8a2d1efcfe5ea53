"""Keeps the probe's faults from the job."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch import is_grad_enabled, set_grad_enabled
from torch.compiler import is_compiling

from ...common.signals import raised_by_a_signal_handler
from .internals import never_compiled, set_eval_frame

Hook = Callable[..., None]


class Guard:
    """Runs our code inside the job's calls: timed, hidden from torch.compile, and never raising."""

    def __init__(self, on_fault: Callable[[Exception], None], on_stopped: Callable[[], object]) -> None:
        """Once the guard is not `live`, each of its hooks calls `on_stopped` in place of its work."""
        self.live = True
        self.running = 0  # Hooks, on any thread.
        self.calls = 0
        self.ended_s = 0.0  # In the calls that have ended.
        self.began = 0.0  # When the latest call did.
        self._on_fault = on_fault
        self._on_stopped = on_stopped

    def __call__(self, work: Callable[..., object]) -> Hook:
        @never_compiled
        def hook(*args: Any) -> None:
            if is_compiling():
                return
            callback = set_eval_frame(None)
            self.began = began = perf_counter()
            with_grad = is_grad_enabled()
            try:
                self.running += 1
                if self.live:
                    work(*args)
                else:
                    self._on_stopped()
            except BaseException as error:
                set_grad_enabled(with_grad)  # A signal's exception can strike between any two lines of ours.
                if not isinstance(error, Exception):
                    raise
                self.handle(error)
            finally:
                self.running -= 1
                self.calls += 1
                self.ended_s += perf_counter() - began
                set_eval_frame(callback)

        return hook

    def spent_s(self) -> float:
        """The time in all hooks so far. It is asked from inside one, whose time up to now it includes."""
        return self.ended_s + perf_counter() - self.began

    def handle(self, error: Exception) -> None:
        if raised_by_a_signal_handler(error):
            raise error  # The job's own, which only happened to strike while we ran.
        self._on_fault(error)


def outside_dynamo(work: Callable[..., object]) -> Hook:
    """Returns a hook that runs `work` with Dynamo's evaluation of frames off, also during a compilation."""

    @never_compiled
    def hook(*args: Any) -> None:
        callback = set_eval_frame(None)
        try:
            work(*args)
        finally:
            set_eval_frame(callback)

    return hook
