"""The task behind `tmon trace`: it decides when torch's profiler starts and stops, and answers the viewer."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from ....events import Done
from ....feed import request
from ...hooks.calls import running_threads
from ...hooks.guard import Hook, outside_dynamo
from ...hooks.pending_call import PendingCall
from ...job.timeline import Timeline
from ...kernels import capturing
from ...steps.job_device import JobDevice
from ...steps.records import LoopStep
from ...steps.task import Context, ModelCall, Passes, Task

if TYPE_CHECKING:
    from .session import Session

_KIND = "profiler"
_LONGEST_HANDOVER_S = 30.0


class Profiler(Task):
    """Runs one session at a time, on whole steps.

    The profiler belongs to the thread that started it, and only that thread can stop it. Any thread may give a
    session a reason to end, and the training thread ends it as soon as that is safe.
    """

    JOINS = False

    def __init__(self, context: Context, device: JobDevice) -> None:
        super().__init__(context)
        self._device = device
        self._session: Session | None = None
        self._begun: set[str] = set()  # The ids of the requests.
        self._files: dict[request.Task, str] = {}  # The traces that viewers have yet to take.
        self._trained_on: int | None = None  # The thread of the step before.
        self._just_ended = False
        self._job_ended = False
        self._pending_call = PendingCall(self._always_guarded(self._end_between_bytecodes))

    def _new_tasks(self) -> list[request.Task]:
        tasks = self.context.requests.orders.tasks
        return [task for task in tasks if task.kind == _KIND and task.id not in self._begun]

    def due_in(self, clock: int) -> int | None:
        return 0 if self._session is not None or self._new_tasks() else None

    def begin_step(self, step: LoopStep) -> None:
        for task in self._new_tasks() if self._may_begin(step) else ():
            self._begin(task, step)
        self._just_ended = False
        self._trained_on = threading.get_ident()
        self._watch_modules(step.attached(Passes))

    def _may_begin(self, step: LoopStep) -> bool:
        # The optimizer's range is still open. If it began in one session and ended in another, torch would write
        # to freed memory.
        if self._just_ended:
            return False
        # A thread that only runs one backward would end with the profiler on.
        is_settled = threading.get_ident() in (threading.main_thread().ident, self._trained_on)
        return is_settled and step.whole and not step.mixed and not capturing()

    def _begin(self, task: request.Task, step: LoopStep) -> None:
        from .kineto import Refusal
        from .session import Session

        self._begun.add(task.id)
        hand_over = self._always_guarded(self._hand_over)
        try:
            session = Session(self.context, task, self._device.like, self._end_if_due, hand_over)
        except Refusal as refusal:
            self._answer(task, None, str(refusal))
            return
        self._session = session
        session.start(step.clock)

    def _watch_modules(self, passes: Passes) -> None:
        if self._session is not None:
            passes.timeline = passes.timeline or Timeline()
            passes.watches.append(self._session.module_watch())

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        self._watch_modules(passes)

    def end_step(self, step: LoopStep) -> None:
        if self._session is not None and step.is_own:
            self._session.end_step()
        self._end_if_due()

    # ---- Ending ----

    def _end_if_due(self) -> None:
        session = self._session
        if session is None or not session.is_due_to_end or not session.can_stop_here():
            return
        self._session = None
        self._just_ended = True
        task = session.task
        wanted = self.context.requests.asks_for(task) and self.context.guard.live
        try:
            path = session.stop(saves=wanted)
        except OSError as error:
            self._answer(task, None, f"The job could not write its trace: {error.strerror}.")
            return
        if path is not None:
            self._files[task] = path
            self._answer(task, path, session.cut_short)

    def _answer(self, task: request.Task, path: str | None, error: str | None) -> None:
        self.context.publisher.put(Done(self.context.publisher.rank, task.id, path, error))

    def _always_guarded(self, work: Callable[[], None]) -> Hook:
        """Keeps faults from the job. Unlike a guarded hook, it also runs while the job compiles or the probe leaves."""

        def hook(*_: object) -> None:
            try:
                work()
            except Exception as error:
                self.context.guard.handle(error)

        return outside_dynamo(hook)

    def _end_between_bytecodes(self) -> None:
        if not self.context.guard.running:
            self._end_if_due()

    def _end_soon(self, session: Session) -> None:
        """Asks the training thread to end the session, even if it calls no hook. Any thread may call this."""
        if session.thread == threading.main_thread().ident:
            self._pending_call.schedule()

    def _hand_over(self) -> None:
        """Ends the session as the job starts a profiler of its own, since a process can have only one."""
        session = self._session
        if session is None:
            return
        session.cut_off("The job started a profiler of its own.", tears_down=False)
        self._end_if_due()
        if session.thread != threading.get_ident():
            self._end_soon(session)
            session.stopped.wait(_LONGEST_HANDOVER_S)

    def tend(self) -> None:
        asks_for = self.context.requests.asks_for
        self._remove_files([task for task in list(self._files) if not asks_for(task)])
        session = self._session
        if session is None:
            return
        if self._abandon_if_orphaned(session):
            return
        if not asks_for(session.task):
            session.cut_off("The viewer left.")
        session.limit_time()
        if session.is_due_to_end:
            self._end_soon(session)

    def _abandon_if_orphaned(self, session: Session) -> bool:
        """Abandons a session whose thread has ended, since no other can stop it. Returns whether it did."""
        if session.thread in running_threads():
            return False
        self._session = None
        session.abandon()
        self._answer(session.task, None, "The training thread ended during the trace.")
        return True

    def _remove_files(self, tasks: list[request.Task]) -> None:
        """Removes the traces of viewers that have left, in case they were killed before they took them."""
        for task in tasks:
            with contextlib.suppress(OSError, KeyError):
                os.unlink(self._files.pop(task))

    def at_exit(self, error: BaseException | None) -> None:
        self._job_ended = True
        if self._session is not None:
            self._session.cut_off("The job ended.", tears_down=False)
        self._end_if_due()

    def abandon(self) -> None:
        self._files.clear()
        if self._session is not None:
            self._session.abandon()
        self._session = None

    def stop(self) -> bool:
        if not self._job_ended:
            self._remove_files(list(self._files))
        session = self._session
        if session is None or self._abandon_if_orphaned(session):
            return True
        session.cut_off("The probe left the job.")
        self._end_if_due()
        if self._session is not None:
            self._end_soon(session)
        return self._session is None
