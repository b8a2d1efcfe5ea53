"""All that the probe installs in torch, and how it is taken out again."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling
from torch.nn.modules import module as nn_module

from . import internals
from .guard import Hook
from .internals import never_compiled

_OPTIMIZER_STEP = internals.optimizer_step_code()


class Hooks:
    """Global hooks only: hooks on a module break `torch.save(model)` and live on in its copies."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._optimizer_handles: list[Any] = []
        self._module_hooks: tuple[Hook, Hook] | None = None
        self._module_handles: list[Any] = []
        self._waiting: tuple[Hook, Hook] | None = None

    @property
    def installed(self) -> bool:
        return bool(self._undo or self._optimizer_handles)

    def on_modules(self, enter: Hook, leave: Hook) -> None:
        self._hide_from_compile_warning(enter, leave)
        self._module_hooks = enter, leave
        self._show_module_hooks()
        self.step_aside_for_the_compiler()

    def _show_module_hooks(self, *_: object) -> None:
        if self._module_hooks and not self._module_handles and not internals.upsets_compiled_code():
            enter, leave = self._module_hooks
            self._module_handles = [
                nn_module.register_module_forward_hook(leave, always_call=True),
                nn_module.register_module_forward_pre_hook(enter),
            ]

    def _hide_module_hooks(self, *_: object) -> None:
        while self._module_handles:
            self._module_handles.pop().remove()

    def step_aside_for_the_compiler(self) -> None:
        """Code that is compiled with our hooks in sight would be compiled again when we leave."""
        callbacks = internals.compile_callbacks()
        if (
            callbacks is not None
            and self._module_hooks
            and self._show_module_hooks not in callbacks.end_callbacks
        ):
            callbacks.register_end_callback(self._show_module_hooks)
            callbacks.register_start_callback(self._hide_module_hooks)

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
        """False if an optimizer or the compiler is running: then the call must be made again."""
        self._waiting = None
        with internals.between_compilations() as free:
            if not forked and (not free or (self._optimizer_handles and _optimizer_running())):
                return False
            undo = [*self._undo, *(handle.remove for handle in self._optimizer_handles)]
            self._undo, self._optimizer_handles, self._module_hooks = [], [], None
            self._hide_module_hooks()
            for step in reversed(undo):
                step()
            callbacks = internals.compile_callbacks()
            if callbacks is not None:
                with contextlib.suppress(ValueError):
                    callbacks.remove_start_callback(self._hide_module_hooks)
                    callbacks.remove_end_callback(self._show_module_hooks)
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
