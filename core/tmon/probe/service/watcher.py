"""Hooks the probe into the training loop, sends its status every second, and removes it afterwards."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback

from ...common.masking import masked
from ...common.wording import listed
from ...events import FAULT, DeviceFailed, EpochsWithdrawn, JobError, Status, TaskFailed, ThreadFailed
from ...feed.request import Request
from ..budget.accounts import Budget
from ..frameworks.trainers import Trainers
from ..hooks import internals
from ..hooks.calls import running_threads
from ..hooks.guard import Guard
from ..hooks.hooks import Hooks
from ..job.epochs import Epochs
from ..job.models import Models
from ..job.objectives import Objectives
from ..job.optimizers import Optimizers
from ..kernels import is_device_fault
from ..steps.backward_calls import BackwardCalls
from ..steps.interruptions import Interruptions
from ..steps.lifecycle import Lifecycle
from ..steps.log import StepLog
from ..steps.logged_terms import LoggedTerms
from ..steps.losses import Losses
from ..steps.module_calls import ModuleCalls
from ..steps.pending import PendingResults
from ..steps.phases import Phases
from ..steps.records import LoopStep
from ..steps.requests import Requests
from ..steps.schedule import Schedule
from ..steps.step_memory import StepMemory
from ..steps.task import Context, Task
from ..steps.token_counts import TokenCounts
from ..steps.tracker import StepTracker
from ..steps.update_calls import UpdateCalls
from ..tasks.speed.stack_sampler import StackSampler
from .assembly import tasks_for
from .exit_watch import described
from .publisher import Publisher

_STATUS_EVERY_S = 0.95  # Just under a whole number of the thread's ticks.
_SETTLES_IN_S = 10.0
_IDLE_S = 0.3


class Watcher:
    """Builds the lifecycle and its tasks. The probe's thread reaches them only through this class."""

    def __init__(
        self, publisher: Publisher, objectives: Objectives, requests: Requests, from_start: bool
    ) -> None:
        self.failed = False
        self.requests = requests
        self._publisher = publisher
        guard = Guard(self._on_fault, self.wind_down)
        hooks = Hooks()
        models = Models()
        budget = Budget()
        optimizers = Optimizers(models)
        trainers = Trainers(hooks, guard, models)
        tracker = StepTracker(self, None if from_start else optimizers.resume)
        self._context = context = Context(
            tracker=tracker,
            log=StepLog(guard, tracker),
            requests=requests,
            models=models,
            optimizers=optimizers,
            trainers=trainers,
            epochs=Epochs(trainers, from_start, self._withdraw_epochs),
            objectives=objectives,
            budget=budget,
            pending=PendingResults(budget),
            publisher=publisher,
            hooks=hooks,
            guard=guard,
        )
        phases = Phases(context)
        memory = StepMemory(context, phases)
        interruptions = Interruptions(context)
        core = phases, memory, interruptions, Losses(context), LoggedTerms(context)
        tokens = TokenCounts(context)
        self._sampler = StackSampler(context, phases, interruptions)
        tasks = [tokens, *tasks_for(context, phases, memory), self._sampler]
        self._schedule = Schedule(core, tasks, self._note_skipped, self._on_task_failed)
        self._lifecycle = Lifecycle(context, self._schedule, phases, memory, tokens, interruptions)
        self._modules = ModuleCalls(self._lifecycle)
        self._updates = UpdateCalls(self._lifecycle)
        self._backward = BackwardCalls(self._lifecycle, self._modules, self._updates)
        context.pending.absorbs = self._schedule.absorbs
        tracker.starts_logging_after = self._starts_logging
        tracker.is_running = lambda thread: thread in running_threads()
        self.log = guard(lambda *arguments: self._schedule.tell(Task.on_log, *arguments))
        self._seen_calls = 0
        self._active_at = time.monotonic()
        self._status_at = 0.0
        self._settles_at = 0.0
        objectives.forget_watched()

    @property
    def live(self) -> bool:
        return self._context.guard.live

    def start(self) -> None:
        context = self._context
        try:
            context.hooks.start()
            context.epochs.start(context.hooks, context.guard)
            self._schedule.tell(Task.start)
            for calls in (self._updates, self._backward, self._modules):
                calls.start()
        except Exception as error:
            self._on_fault(error)
        if internals.missing:
            self._publisher.note("torch", f"This torch lacks {listed(internals.missing, 9)}.")

    def begin_step(self, step: LoopStep) -> None:
        if self.live:
            self._lifecycle.begin_step(step)
            self._modules.begin_step(step)
            self._backward.wrap_inner_calls(True)

    def end_step(self, step: LoopStep) -> None:
        if self.live:
            self._lifecycle.end_step(step)

    def _starts_logging(self, step: LoopStep) -> bool:
        if not self._lifecycle.logged.start_after(step):
            return False
        self._modules.before_logging()
        self._backward.wrap_inner_calls(False)
        return True

    def offer(self, requests: tuple[Request, ...]) -> None:
        """Hands in the requests. If they have changed, the tasks are asked again after the step under way."""
        if self.requests.offer(requests):
            self._lifecycle.logged.attend_next()
            self._settles_at = time.monotonic() + _SETTLES_IN_S

    def is_settled(self) -> bool:
        """Whether only routine watching has been asked for of late, so that the probe's thread may tick slowly."""
        orders = self.requests.orders
        is_routine = not (orders.tasks or self.requests.tracing)
        is_early = self._context.budget.has_credit or time.monotonic() < self._settles_at
        return self.live and is_routine and not is_early

    def add_background(self, seconds: float) -> None:
        self._context.budget.add_background(seconds)

    def stop(self) -> None:
        """Makes every hook inert. They are removed as soon as that is safe."""
        self._context.guard.live = False

    def wind_down(self, idle_only: bool = False) -> bool:
        """Removes the hooks, and returns True once nothing of ours is left in the job.

        With `idle_only`, no hook may be running.
        """
        context = self._context
        if idle_only and (context.guard.running or (context.hooks.installed and self._idle_s() < _IDLE_S)):
            return False
        if not self._schedule.stop() or not context.hooks.remove():
            return False
        context.pending.clear()
        context.log.entries = []
        context.tracker.step = None
        self._lifecycle.parameter_watch.clear()
        context.models.clear()
        return True

    def abandon(self) -> None:
        """Removes the hooks in a forked child."""
        self.stop()
        self._schedule.tell(Task.abandon)
        self._context.hooks.remove(forked=True)

    def may_finish(self) -> bool:
        """Whether the caller is the training thread, and is not inside a hook, as a signal's handler can be."""
        return self.live and not self._context.guard.running and self._lifecycle.ours()

    def before_exit(self) -> None:
        if self.may_finish():
            self._context.guard(self._attend_fully)()
            self._context.guard(self._schedule.tell)(Task.before_exit)

    def on_thread_error(self, error: Exception) -> None:
        """Reports an exception that is ending the calling thread, if that is the training thread."""
        if self.live and self._context.tracker.thread == threading.get_ident():
            self._context.guard(self._report_lost_thread)(described(error))

    def _report_lost_thread(self, error: JobError) -> None:
        step = self._context.tracker.next_number or 0
        self._publisher.put(ThreadFailed(self._publisher.rank, step, error))
        self._lifecycle.collect(wait=True)

    def finish(self) -> None:
        """Ends the last step at the job's exit, which may have come in the middle of a step, and because of it."""
        with contextlib.suppress(Exception):
            if self.live:
                self._context.guard(self._finish_step)()
            self._lifecycle.collect(wait=True)
            self._lifecycle.rows.flush(wait=True)
            self._send_status(time.monotonic())
        self.stop()
        with contextlib.suppress(Exception):
            self._schedule.stop()

    def _attend_fully(self) -> None:
        self._context.log.attend()
        if self._context.tracker.step is not None:
            self._schedule.join(self._context.tracker.step)

    def _finish_step(self) -> None:
        self._attend_fully()
        self._schedule.tell(Task.at_exit, getattr(sys, "last_value", None))
        self._context.tracker.finish()

    def _withdraw_epochs(self) -> None:
        def withdraw() -> None:
            self._lifecycle.rows.flush(wait=True)
            self._context.objectives.forget_epochs()
            self._publisher.put(EpochsWithdrawn(self._publisher.rank))

        self._context.pending.add(None, (), withdraw)

    def _note_skipped(self) -> None:
        self._publisher.note(
            "skipped", "Some checks were left out, because memory ran out or a CUDA graph was being captured."
        )

    def _on_task_failed(self, task: Task, error: Exception) -> None:
        kinds = tuple(kind.__name__ for kind in task.SENDS)
        self._publisher.put(
            TaskFailed(self._publisher.rank, type(task).__name__, _where_raised(error), kinds)
        )

    def _on_fault(self, error: Exception) -> None:
        if self._schedule.absorbs(error):
            return
        self.stop()
        with contextlib.suppress(Exception):
            self._lifecycle.say_hello()
        if is_device_fault(error):  # It is sticky, so the job meets it too, at its next call.
            reason = masked(str(error)).strip().partition("\n")[0][:200]
            step = self._context.tracker.next_number or 0
            self._publisher.put(DeviceFailed(self._publisher.rank, step, reason))
            return
        self.failed = True
        text = (
            f"The probe unhooked itself after a fault of its own ({_where_raised(error)}). The job goes on."
        )
        self._publisher.note(FAULT, text)

    def tend(self) -> None:
        """Does the periodic work. The probe's thread calls it, so it must run no torch op."""
        now = time.monotonic()
        self._idle_s()  # It notes whether a hook has run since the last tick.
        self._context.hooks.tend()
        self._modules.tend()
        self._schedule.tell(Task.tend)
        status_is_due = now - self._status_at >= _STATUS_EVERY_S
        # Sending costs about half a millisecond however few the rows, so after the starting credit they are batched.
        if status_is_due or self._publisher.backlog or self._context.budget.has_credit:
            self.send_rows()
        if status_is_due:
            self._send_status(now)

    def longest_rest_s(self) -> float:
        """Returns how long the probe's thread may rest before the next sample of the stack."""
        return self._sampler.gap_s()

    def after_rest(self, due_at: float) -> None:
        self._schedule.tell(Task.after_rest, due_at)

    def send_rows(self) -> None:
        try:
            self._lifecycle.rows.flush()
        except Exception as error:
            self._on_fault(error)

    def _send_status(self, now: float) -> None:
        if not self._lifecycle.introduced:
            return
        context = self._context
        self._status_at = now
        self._lifecycle.publish_metrics()
        orders = context.requests.orders
        costs = context.budget.figures
        periods = [*orders.every, *([context.budget.sample_period] if orders.budgeted else [])]
        status = Status(
            rank=self._publisher.rank,
            time=time.time(),
            step=context.tracker.next_number,
            activity=context.tracker.phase.value,
            idle_s=self._idle_s(),
            cost=costs.cost,
            check_cost=costs.fixed_cost,
            budget=orders.budget,
            period=min(periods, default=1),
            backend=context.budget.backends,
            tracing=context.requests.tracing,
            allowance=costs.allowance,
            check_period=context.budget.check_period,
            total_steps=context.trainers.last_number,
            compiling=context.hooks.compilations.is_under_way,
        )
        self._publisher.put(status)

    def _idle_s(self) -> float:
        """Returns how long ago a hook was last seen to have run."""
        calls = self._context.guard.calls
        if calls != self._seen_calls:
            self._seen_calls = calls
            self._active_at = time.monotonic()
        return time.monotonic() - self._active_at


def _where_raised(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{os.path.basename(frame.filename)}:{frame.lineno}: {masked(repr(error)):.300}"
