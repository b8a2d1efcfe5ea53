"""torch's global hooks on modules, which slow every call and so are put on and taken off as steps need them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling
from torch.nn.modules import module as nn_module
from torch.utils.hooks import RemovableHandle

from . import internals
from .guard import Hook
from .internals import never_compiled


class ModuleHooks:
    """One hook before each module's forward and one after it, written straight into torch's tables."""

    def __init__(self) -> None:
        self._key = RemovableHandle(nn_module._global_forward_hooks).id
        self._enter: Hook | None = None
        self._leave: Hook | None = None
        self._suspended = self._closed = self._hidden = False

    @property
    def off(self) -> bool:
        return self._enter is None

    def set(self, enter: Hook | None, leave: Hook | None) -> None:
        """Changes the hooks.

        Never call it from inside `leave`: while an exception passes, torch iterates over the table.
        """
        if enter is not self._enter or leave is not self._leave:
            self._enter = enter
            self._leave = leave
            self._write()

    def set_first(self, enter: Hook | None, *_: object) -> None:
        """Does what `set(enter, None)` does, more quickly, where there is no hook after modules."""
        self._enter = enter
        if enter is None or self._hidden:
            nn_module._global_forward_pre_hooks.pop(self._key, None)
        else:
            nn_module._global_forward_pre_hooks[self._key] = enter

    def suspend(self) -> None:
        self._suspended = True
        self._write()

    def resume(self) -> None:
        self._suspended = False
        self._write()

    def close(self) -> None:
        self._closed = True
        self._write()

    def _write(self) -> None:
        self._hidden = hidden = self._suspended or self._closed or internals.upsets_compiled_code()
        tables: tuple[tuple[dict[int, Any], object], ...] = (
            (nn_module._global_forward_hooks_always_called, True if self._leave else None),
            (nn_module._global_forward_hooks, self._leave),
            (nn_module._global_forward_pre_hooks, self._enter),
        )
        for table, value in tables:
            if hidden or value is None:
                table.pop(self._key, None)
            else:
                table[self._key] = value

    def has_any_of_the_jobs(self) -> Callable[[], bool]:
        """A stand-in for torch's test for global hooks, which overlooks ours."""
        names = [name for name in vars(nn_module) if name.endswith(("ward_hooks", "ward_pre_hooks"))]
        tables = [getattr(nn_module, name) for name in names]
        ours = self._key

        @never_compiled
        def has_any() -> bool:
            if is_compiling():
                return False
            for table in tables:  # noqa: SIM110 (Dynamo would take up a generator's frame)
                if len(table) > (1 if ours in table else 0):
                    return True
            return False

        return has_any
