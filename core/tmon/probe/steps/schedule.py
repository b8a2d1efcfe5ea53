"""Decides which tasks run on a step, tells them of its points, and switches off one that fails."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...common.signals import raised_by_a_signal_handler
from ..kernels import Skipped, is_device_fault
from .records import LoopStep
from .task import Task

_POINTS = [name for name, member in vars(Task).items() if callable(member) and not name.startswith("_")]
# A task is told of these whether or not it runs on the step.
_ALWAYS_TOLD = frozenset(
    """on_listed start before_validation after_validation on_row on_rows on_log await_loss before_exit at_exit
    add_figures tend after_rest abandon stop""".split()
)
_TASKS_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "tasks")
# Asking every task takes as long as attending the step. So in a loop that cannot be logged, their answers stand for
# a while, except in the steps just after one has run or something has happened.
_ASK_EVERY_STEPS = 16
_SETTLING_STEPS = 3

Methods = dict[str, list[Callable[..., object]]]


class Schedule:
    """Calls only the methods that each running task overrides, in the order of the list.

    The `core` measures what every step's row has, and its faults are not caught here.
    """

    def __init__(
        self,
        core: Sequence[Task],
        tasks: Sequence[Task],
        on_skipped: Callable[[], None],
        on_failed: Callable[[Task, Exception], None],
    ) -> None:
        self._core = list(core)
        self._tasks = list(tasks)
        self._on_skipped = on_skipped
        self._on_failed = on_failed
        self._failed: list[Task] = []
        self._running = tuple(tasks)
        self._tables: dict[tuple[Task, ...], Methods] = {}
        self._methods = self._table()
        self._asked_at = -_ASK_EVERY_STEPS  # A clock.
        self._due: list[Task] = []  # On that step.
        self._due_at: int | None = None  # The clock of the next step on which any is.
        self._unsettled = _SETTLING_STEPS
        self.is_quiet = False
        self.tell(Task.on_listed, self)

    def unsettle(self) -> None:
        """Something has happened that may change when tasks are due, so they are asked before the next steps."""
        self._unsettled = _SETTLING_STEPS

    def steps_until_due(self, clock: int) -> int | None:
        """Returns how many steps may pass from this one on, or None if no task needs a step."""
        recent = 0 <= clock - self._asked_at < _ASK_EVERY_STEPS
        is_due = self._due_at is not None and clock >= self._due_at
        if clock != self._asked_at and (self._unsettled or is_due or not recent):
            self._ask(clock)
        return None if self._due_at is None else max(0, self._due_at - clock)

    def ask_again(self) -> None:
        """Forgets the latest answers, as when the requests have changed."""
        self._asked_at = -_ASK_EVERY_STEPS

    def _ask(self, clock: int) -> None:
        waits = {task: self._call(task.due_in, clock) for task in list(self._tasks)}
        self._asked_at = clock
        self._due = [task for task, wait in waits.items() if wait is not None and wait <= 0]
        self._due_at = min([clock + wait for wait in waits.values() if wait is not None], default=None)
        self._unsettled = _SETTLING_STEPS if self._due else max(0, self._unsettled - 1)

    def begin(self, clock: int, late: bool) -> None:
        """Chooses the tasks of an attended step. None can start on one that is attended `late`, in its course.

        On a step of a loop that cannot be logged, with no task due, those that join wait for a call of `join`.
        """
        due = self._due if not late and self.steps_until_due(clock) == 0 else []
        if late:
            self.unsettle()
        self.is_quiet = not (due or self._unsettled)
        running = [
            task
            for task in self._tasks
            if task.EVERY_STEP or (task.JOINS and not self.is_quiet) or task in due
        ]
        self._running = tuple(running)
        self._methods = self._table()

    def join(self, step: LoopStep) -> None:
        """Something on a quiet step needs a closer look, so the tasks that join are told of the rest of it."""
        if not self.is_quiet:
            return
        self.is_quiet = False
        self.unsettle()
        joining = [task for task in self._tasks if task.JOINS and task not in self._running]
        self._running = tuple([task for task in self._tasks if task.JOINS or task in self._running])
        self._methods = self._table()
        for task in joining:
            self._call(task.begin_step, step)

    def tell(self, point: Callable[..., object], *arguments: Any) -> None:
        """`point` is a method of Task."""
        for method in self._methods[point.__name__]:
            try:
                method(*arguments)
            except Exception as error:
                if not self.absorbs(error, getattr(method, "__self__", None)):
                    raise

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            if not self.absorbs(error, getattr(method, "__self__", None)):
                raise
        return None

    def absorbs(self, error: Exception, task: object = None) -> bool:
        """Deals with an exception that need not stop the probe, and returns whether it was one.

        Lack of memory costs one measurement. Any other fault in a task switches that task off.
        """
        if isinstance(error, Skipped | torch.cuda.OutOfMemoryError):
            self._on_skipped()
            return True
        if raised_by_a_signal_handler(error) or is_device_fault(error) or task in self._core:
            return False
        guilty = [task] if isinstance(task, Task) else self._tasks_in(error)
        for each in guilty:
            self._switch_off(each, error)
        return bool(guilty)

    def _tasks_in(self, error: Exception) -> list[Task]:
        """Finds the tasks behind a hook or a late result: those of its file, or else those of its folder."""
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
        file = next((file for file in files if file.startswith(_TASKS_FOLDER + os.sep)), None)
        if file is None:
            return []
        homes = {
            task: sys.modules[type(task).__module__].__file__ or "" for task in (*self._tasks, *self._failed)
        }
        folder = os.path.join(_TASKS_FOLDER, os.path.relpath(file, _TASKS_FOLDER).split(os.sep)[0])
        in_file = [task for task, home in homes.items() if home in files]
        return in_file or [task for task, home in homes.items() if home.startswith(folder)]

    def _switch_off(self, task: Task, error: Exception) -> None:
        if task not in self._tasks:
            return
        self._tasks.remove(task)
        self._failed.append(task)
        self._running = tuple(each for each in self._running if each is not task)
        self._tables.clear()
        self._methods = self._table()
        self._on_failed(task, error)
        self._call(task.stop)

    def _table(self) -> Methods:
        table = self._tables.get(self._running)
        if table is None:
            table = self._tables[self._running] = {point: self._methods_of(point) for point in _POINTS}
        return table

    def _methods_of(self, point: str) -> list[Callable[..., object]]:
        told = (*self._core, *(self._tasks if point in _ALWAYS_TOLD else self._running))
        default = getattr(Task, point)
        return [getattr(each, point) for each in told if getattr(type(each), point) is not default]

    def stop(self) -> bool:
        """Returns whether every task has stopped."""
        stopped = [self._call(each.stop) for each in (*self._core, *self._tasks, *self._failed)]
        return False not in stopped
