"""The work that viewers ask for by the step: traces, scripts, dumps and diagnostics."""

from __future__ import annotations

import atexit
import functools
import os
import tempfile
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ....common.threads import HiddenThread
from ....events import Done
from ....feed.request import Task
from ...steps.requests import Orders, Requests
from ...steps.task import Publisher

if TYPE_CHECKING:
    from ..icefall.diagnostics import Diagnostics
    from .listener import Call, Listener

LEFT = "the viewer left"
_JOB_ENDED = "the job ended"
_LONGEST_WRITE_S = 600.0
_NOUNS = {"trace": "trace", "reproduce": "script", "dump": "dump", "diagnostics": "diagnostics file"}


@dataclass
class _Running:
    """A task that has begun, and whatever does its work."""

    task: Task
    steps: int = 0
    listener: Listener | None = None
    diagnostics: Diagnostics | None = None


class RequestedWork:
    """The traces, dumps and diagnostics that viewers have asked for.

    Each runs on whole steps, and ends with a Done event. The object is true while any is running.
    """

    def __init__(self, publisher: Publisher, requests: Requests) -> None:
        self._publisher = publisher
        self._requests = requests
        self._running: dict[str, _Running] = {}
        self._ended: set[str] = set()
        self._cancelled = threading.Event()

    def __bool__(self) -> bool:
        return bool(self._running)

    def diagnostics(self) -> list[Diagnostics]:
        return [each.diagnostics for each in self._running.values() if each.diagnostics is not None]

    def has_work(self, orders: Orders) -> bool:
        return bool(self._running) or not self._ended.issuperset(_ours_in(orders))

    def begin_step(self, orders: Orders, whole: bool) -> list[tuple[str, Listener]]:
        """Returns what must be told of the step's ops, each with its task's kind."""
        asked = _ours_in(orders)
        for key in self._running.keys() - asked.keys():
            self._end(self._running[key], LEFT)
        for task in asked.values() if whole else ():
            if task.id not in self._running and task.id not in self._ended:
                self._begin(task, orders)
        return [
            (each.task.kind, each.listener) for each in self._running.values() if each.listener is not None
        ]

    def _begin(self, task: Task, orders: Orders) -> None:
        running = self._running[task.id] = _Running(task)
        try:
            if task.kind == "diagnostics":
                from ..icefall.diagnostics import Diagnostics

                running.diagnostics = Diagnostics(functools.partial(self._requests.asks_for, task))
            else:
                from .listeners import listener_for

                running.listener = listener_for(task, orders, self._publisher)
        except OSError as error:
            self._end(running, f"{error.filename or task.path}: {error.strerror}")

    def end_step(self, calls: list[Call], step: int, epoch: int | None) -> None:
        for running in list(self._running.values()):
            running.steps += 1
            problem = running.listener.end_step(calls, step, epoch) if running.listener else None
            if problem or running.steps == running.task.steps:
                self._end(running, problem)

    def end_those_that_trace(self, problem: str) -> None:
        for running in [each for each in self._running.values() if each.listener is not None]:
            self._end(running, problem)

    def _end(self, running: _Running, problem: str | None) -> None:
        task = running.task
        if self._running.pop(task.id, None) is None:  # The probe's thread has ended it already.
            return
        self._ended.add(task.id)
        if running.diagnostics is not None and problem is None:
            writer = HiddenThread(functools.partial(self._write_diagnostics, task, running.diagnostics))
            atexit.register(_wait_for_writer, writer, os.getpid())
            return
        if problem in (LEFT, _JOB_ENDED) and not task.steps and running.steps:
            problem = None  # It was to go on until now.
        path = running.listener.close(problem) if running.listener else None
        error = problem and f"The {_NOUNS[task.kind]} is incomplete: {problem}."
        if problem != LEFT:  # Nobody is there to be told.
            self._publisher.put(Done(self._publisher.rank, task.id, path, error))

    def _write_diagnostics(self, task: Task, diagnostics: Diagnostics) -> None:
        """Writes the file on a thread of its own, since eigenvalues take a while."""
        path = None
        try:
            with tempfile.NamedTemporaryFile(
                "w", prefix="tmon-", suffix=".out", delete=False, errors="replace"
            ) as file:
                path = file.name
                for line in diagnostics.lines():
                    if self._cancelled.is_set():
                        raise InterruptedError(LEFT)
                    file.write(line.rstrip("\n") + "\n")
            self._publisher.put(Done(self._publisher.rank, task.id, path))
        except Exception as error:
            if path is not None:
                os.unlink(path)
            self._publisher.put(
                Done(self._publisher.rank, task.id, error=f"The diagnostics were not written: {error}.")
            )

    def stop(self, job_ended: bool) -> None:
        self._cancelled.set()
        for running in list(self._running.values()):
            self._end(running, _JOB_ENDED if job_ended else LEFT)

    def abandon(self) -> None:
        self._running.clear()


def _ours_in(orders: Orders) -> dict[str, Task]:
    """Returns the tasks that are served here, by id."""
    return {task.id: task for task in orders.tasks if task.kind in _NOUNS}


def _wait_for_writer(writer: HiddenThread, pid: int) -> None:
    """Joins the writer at exit, since a thread that is still inside torch would abort the process."""
    if os.getpid() == pid:  # A forked child does not have the thread.
        writer.join(_LONGEST_WRITE_S)
