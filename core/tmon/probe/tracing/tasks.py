"""Starts and ends the work that viewers ask for by the step: traces, scripts, dumps, diagnostics and hunts."""

from __future__ import annotations

import os
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from ...events import Done
from ...request import Task
from ..job.models import Models, Site
from ..job.timeline import Timeline
from ..service.publisher import Publisher
from ..service.requests import Orders
from ..torch_api.guard import Guard
from ..torch_api.internals import quiet

if TYPE_CHECKING:
    from ..icefall.diagnostics import Diagnostics
    from ..nonfinite.hunter import Hunter
    from .listener import Listener
    from .tracer import Tracer

# A hunt that tmon starts by itself ends after whichever of these comes first, and starts only so often.
_HUNT_STEPS, _HUNT_S, _MOST_HUNTS = 200, 60.0, 3
_LEFT = "the viewer left"


class _Running:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.steps = 0
        self.listener: Listener | None = None
        self.diagnostics: Diagnostics | None = None


class Tasks:
    def __init__(self, publisher: Publisher, guard: Guard) -> None:
        self.hunter: Hunter | None = None
        self.diagnostics: list[Diagnostics] = []
        self.tracing = ""  # Why ops are traced, for the screen.
        self._publisher = publisher
        self._guard = guard
        self._running: dict[str, _Running] = {}
        self._ended: set[str] = set()
        self._tracer: Tracer | None = None
        self._hunts = 0
        self._hunt_steps, self._hunt_until = 0, 0.0
        self._traced_at = 0.0
        self._cancelled = threading.Event()

    def hunt_for_a_while(self) -> None:
        if self._hunt_steps <= 0 and self._hunts < _MOST_HUNTS:
            self._hunts += 1
            self._publisher.note(
                "hunt", "After the fault tmon hunted by itself, which can move the last bits of results."
            )
            self._hunt_steps, self._hunt_until = _HUNT_STEPS, time.monotonic() + _HUNT_S

    def end_hunt(self) -> None:
        self._hunt_steps = 0

    def begin_step(
        self, orders: Orders, timeline: Timeline, whole: bool, models: Models, poisoned: bool
    ) -> None:
        """Once the weights are `poisoned`, a hunt has nothing more to find."""
        if not (orders.tasks or orders.hunt or self._running or self._hunt_steps or self.tracing):
            return
        asked = {task.id: task for task in orders.tasks}
        for key in self._running.keys() - asked.keys():
            self._end(self._running[key], _LEFT)
        for task in asked.values() if whole else ():
            if task.id not in self._running and task.id not in self._ended:
                self._begin(task, orders)
        self._hunt_steps = (
            self._hunt_steps - 1 if self._hunt_steps and time.monotonic() < self._hunt_until else 0
        )
        running = self._running.values()
        self.diagnostics = [each.diagnostics for each in running if each.diagnostics is not None]
        listeners = [each.listener for each in running if each.listener is not None]
        reasons = [each.task.kind for each in running if each.listener is not None]
        if whole and not poisoned and (orders.hunt or self._hunt_steps):
            from ..nonfinite.hunter import Hunter

            self.hunter = Hunter(models, orders.directory, self.hunter)
            listeners.append(self.hunter)
            reasons.insert(0, "hunt")
        else:
            self.hunter = None
        self._trace(listeners, reasons, timeline, models)

    def _trace(
        self, listeners: list[Listener], reasons: list[str], timeline: Timeline, models: Models
    ) -> None:
        if not listeners:
            self.tracing = self.tracing if time.monotonic() - self._traced_at < 1.5 else ""
            return
        from .tracer import Tracer

        self._tracer = self._tracer or Tracer(self._guard)
        refusal = self._tracer.begin(listeners, timeline, models)
        self._publisher.note("tracing", refusal and f"Ops cannot be traced: {refusal}.")
        if refusal:
            self.hunter, self._hunt_steps = None, 0
            for running in [each for each in self._running.values() if each.listener is not None]:
                self._end(running, refusal)
        else:
            self.tracing, self._traced_at = reasons[0], time.monotonic()

    def _begin(self, task: Task, orders: Orders) -> None:
        running = self._running[task.id] = _Running(task)
        try:
            if task.kind == "diagnostics":
                from ..icefall.diagnostics import Diagnostics

                running.diagnostics = Diagnostics()
            else:
                from .listeners import listener_for

                running.listener = listener_for(task, orders, self._publisher)
        except OSError as error:
            self._end(running, f"{error.filename or task.path}: {error.strerror}")

    def begin_forward(self, site: Site, inputs: Sequence[Tensor]) -> None:
        if self._tracer is not None and self._tracer.active:
            self._tracer.begin_phase("forward")
            if self.hunter is not None:
                with quiet():
                    self.hunter.on_inputs(site, inputs)

    def begin_backward(self) -> None:
        if self._tracer is not None and self._tracer.active:
            self._tracer.begin_phase("backward")
            if self.hunter is not None:
                self.hunter.take_tested()

    def end_backward(self) -> None:
        if self._tracer is not None and self._tracer.active:
            self._tracer.begin_phase("optimizer")

    def end_update(self) -> None:
        if self._tracer is not None and self._tracer.active:
            self._tracer.note_update()

    def end_step(self, step: int | None, epoch: int | None, whole: bool) -> None:
        calls = self._tracer.end() if self._tracer is not None else []
        if self.hunter is not None:
            self.hunter.release()
        for running in list(self._running.values()) if whole and step is not None else ():
            running.steps += 1
            problem = running.listener.end_step(calls, step or 0, epoch) if running.listener else None
            if problem or running.steps == running.task.steps:
                self._end(running, problem)

    def _end(self, running: _Running, problem: str | None) -> None:
        task = running.task
        if self._running.pop(task.id, None) is None:  # The agent's thread got here first.
            return
        self._ended.add(task.id)
        if running.diagnostics is not None and problem is None:
            # Not a daemon: a thread that is inside torch when the interpreter ends aborts the process.
            threading.Thread(
                target=self._write_diagnostics, args=(task, running.diagnostics), daemon=False
            ).start()
            return
        if problem in (_LEFT, "the job ended") and not task.steps and running.steps:
            problem = None  # It was to go on until now.
        path = running.listener.close(problem) if running.listener else None
        error = problem and f"The {_NOUNS[task.kind]} is incomplete: {problem}."
        if problem != _LEFT:  # Nobody is there to be told.
            self._publisher.put(Done(self._publisher.rank, task.id, path, error))

    def _write_diagnostics(self, task: Task, diagnostics: Diagnostics) -> None:
        """Eigenvalues take a while, and the job goes on meanwhile."""
        path = None
        try:
            with tempfile.NamedTemporaryFile(
                "w", prefix="tmon-", suffix=".out", delete=False, errors="replace"
            ) as file:
                path = file.name
                for line in diagnostics.lines():
                    if self._cancelled.is_set():
                        raise InterruptedError(_LEFT)
                    file.write(line.rstrip("\n") + "\n")
            self._publisher.put(Done(self._publisher.rank, task.id, path))
        except Exception as error:
            if path is not None:
                os.unlink(path)
            self._publisher.put(
                Done(self._publisher.rank, task.id, error=f"The diagnostics were not written: {error}.")
            )

    def take_spent_s(self) -> float:
        return self._tracer.take_spent_s() if self._tracer is not None else 0.0

    def stop(self, may_leave_mode: bool, why: str = _LEFT) -> bool:
        """False while the dispatch mode is still on the training thread's stack."""
        self._cancelled.set()
        left = self._tracer is None or self._tracer.stop(may_leave_mode)
        for running in list(self._running.values()):
            self._end(running, why)
        self.hunter, self.diagnostics, self.tracing = None, [], ""
        return left

    def abandon(self) -> None:
        self._running.clear()
        if self._tracer is not None:
            self._tracer.stop(may_leave_mode=True)


_NOUNS = {"trace": "trace", "reproduce": "script", "dump": "dump", "diagnostics": "diagnostics file"}
