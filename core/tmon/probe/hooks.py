"""All that the probe installs in torch, and the guard that keeps our faults from the job."""

from __future__ import annotations

import functools
import signal
import sys
import traceback
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.compiler import is_compiling
from torch.nn.modules import module as nn_module

from . import internals
from .internals import never_compiled, set_eval_frame

Hook = Callable[..., None]

_OPTIMIZER_STEP = internals.optimizer_step_code()


class Guard:
    """Runs our code inside the job's calls: timed, hidden from torch.compile, and never raising."""

    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self.spent_s = 0.0
        self.began = 0.0  # When the latest call did.
        self.calls = 0
        self._on_fault = on_fault

    def __call__(self, work: Callable[..., object]) -> Hook:
        @never_compiled
        def hook(*args: Any) -> None:
            if is_compiling():
                return
            callback = set_eval_frame(None)
            self.began = began = perf_counter()
            try:
                work(*args)
            except Exception as error:
                self.handle(error)
            finally:
                self.spent_s += perf_counter() - began
                self.calls += 1
                set_eval_frame(callback)

        return hook

    def handle(self, error: Exception) -> None:
        if _raised_by_a_signal_handler(error):
            raise error  # The job's own, which only happened to strike while we ran.
        self._on_fault(error)


def _raised_by_a_signal_handler(error: Exception) -> bool:
    codes = set()
    for number in signal.valid_signals():
        handler: Any = signal.getsignal(number)
        while isinstance(handler, functools.partial):
            handler = handler.func
        for function in (handler, getattr(type(handler), "__call__", None)):  # noqa: B004
            codes.add(getattr(function, "__code__", None))
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


class Hooks:
    """Global hooks only: hooks on a module break `torch.save(model)` and live on in its copies."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._optimizer_handles: list[Any] = []
        self._waiting: tuple[Hook, Hook] | None = None

    @property
    def installed(self) -> bool:
        return bool(self._undo or self._optimizer_handles)

    def on_modules(self, enter: Hook, leave: Hook) -> None:
        self._hide_from_compile_warning(enter, leave)
        self._undo.append(nn_module.register_module_forward_hook(leave, always_call=True).remove)
        self._undo.append(nn_module.register_module_forward_pre_hook(enter).remove)

    def _hide_from_compile_warning(self, *ours: Hook) -> None:
        """Calling a compiled module warns of any global hook, and a job may make warnings errors."""
        if not hasattr(nn_module, "_has_any_global_hook"):
            return
        tables = [table for name, table in vars(nn_module).items() if name.endswith("ward_hooks")]
        tables += [table for name, table in vars(nn_module).items() if name.endswith("ward_pre_hooks")]

        @never_compiled
        def has_any_of_the_jobs() -> bool:
            if is_compiling():
                return False
            for table in tables:
                for hook in (*table.values(),):
                    if hook not in ours:
                        return True
            return False

        self._replace(nn_module, "_has_any_global_hook", has_any_of_the_jobs)

    def on_optimizers(self, before: Hook, after: Hook) -> None:
        self._waiting = before, after
        self.install_waiting()

    def install_waiting(self) -> None:
        """torch iterates over its optimizer hooks as it runs them, and raises if they change meanwhile."""
        waiting, module = self._waiting, internals.optimizer_module()
        if waiting is None:
            return
        if (
            module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks
        ) and _optimizer_running():
            return
        self._waiting = None
        self._optimizer_handles += [
            module.register_optimizer_step_pre_hook(waiting[0]),
            module.register_optimizer_step_post_hook(waiting[1]),
        ]

    def around(self, owner: object, name: str, before: Hook | None, after: Hook | None) -> None:
        """Each hook is given the call's positional and keyword arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)
        @never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if before is not None:
                before(args, kwargs)
            result = original(*args, **kwargs)
            if after is not None:
                after(args, kwargs)
            return result

        self._replace(owner, name, wrapper)

    def _replace(self, owner: object, name: str, ours: object) -> None:
        original = getattr(owner, name)

        def restore() -> None:
            if getattr(owner, name) is ours:  # Otherwise the job has wrapped ours, which stays, inert.
                setattr(owner, name, original)

        setattr(owner, name, ours)
        self._undo.append(restore)

    def remove(self, forked: bool = False) -> bool:
        """False if an optimizer is running: then nothing is removed, and the call must be made again."""
        self._waiting = None
        if self._optimizer_handles and not forked and _optimizer_running():
            return False
        undo = [*self._undo, *(handle.remove for handle in self._optimizer_handles)]
        self._undo, self._optimizer_handles = [], []
        for step in reversed(undo):
            step()
        return True


def optimizer_depth() -> int:
    """How many optimizer steps this thread is inside: a subclass or a wrapper makes it more than one."""
    depth = 0
    frame: Any = sys._getframe()
    while frame is not None:
        depth += frame.f_code is _OPTIMIZER_STEP
        frame = frame.f_back
    return depth


def _optimizer_running() -> bool:
    stacks = (traceback.walk_stack(frame) for frame in sys._current_frames().values())
    return any(frame.f_code is _OPTIMIZER_STEP for stack in stacks for frame, _ in stack)
