"""Joins the tracker to the schedule: begins and ends each step for them, and keeps its accounts."""

from __future__ import annotations

import threading
from threading import get_ident
from time import perf_counter, thread_time

from torch import Tensor

from ...events import Done
from ..budget.accounts import HOOK_S, WHOLE_HOOK_S
from ..hooks.internals import graph_task_id
from ..kernels import load_waiting_kernels
from .interruptions import Interruptions
from .logged_steps import LoggedSteps
from .parameter_watch import ParameterWatch
from .phases import Phases
from .records import LoopStep
from .requests import Orders
from .routine import Entry
from .rows import Rows
from .schedule import Schedule
from .step_memory import StepMemory
from .task import Context, Figures, Passes, Task
from .token_counts import TokenCounts


class Lifecycle:
    """What the hooks on modules, backward and optimizers share."""

    def __init__(
        self,
        context: Context,
        schedule: Schedule,
        phases: Phases,
        memory: StepMemory,
        tokens: TokenCounts,
        interruptions: Interruptions,
    ) -> None:
        self.context = context
        self.schedule = schedule
        self.phases = phases
        self.memory = memory
        self.tokens = tokens
        self.parameter_watch = ParameterWatch(context.models)
        self.introduced = False
        self.gradients_told = True  # Tasks have been told of the gradients of the latest backward.
        self.logged = LoggedSteps(self)
        self.rows = Rows(context, schedule, interruptions, self.logged.attend_next)
        self._orders = Orders()
        self._ended_at = perf_counter()
        self._ran_s = 0.0
        self._hooks_s = 0.0
        self._calls = 0
        self._models_version = -1
        self._validated = False
        self._events = 0
        self._metrics_lock = threading.Lock()

    def ours(self, claims: bool = False) -> bool:
        """Whether this call belongs to the training that we follow. A backward or an update claims it."""
        if graph_task_id() >= 0:  # A checkpoint's recomputation, or its inner backward.
            return False
        context = self.context
        claims = claims and not context.requests.tracing
        if claims and context.log.entries and context.tracker.thread != get_ident():
            context.log.attend()  # The tracker must know how far the training thread has got.
        return context.tracker.follows(get_ident(), claims)

    def say_hello(self) -> None:
        """Introduces the process. That waits until it trains, since only then is its rank known."""
        if not self.introduced:
            self.context.publisher.introduce()
            self.introduced = True

    def tell_of_gradients(self, step: LoopStep, only: list[Tensor] | None = None) -> None:
        self.gradients_told = True
        self.schedule.tell(Task.on_gradients, step, only)

    def tell_of_gradients_before_change(self) -> None:
        """Tells of the gradients just before they are changed, if the turn had fewer micro-batches than expected."""
        step = self.context.tracker.step
        if (
            not self.gradients_told
            and step is not None
            and step.turn.counts
            and self.parameter_watch.untouched()
        ):
            self.tell_of_gradients(step)
        self.gradients_told = True

    def begin_step(self, step: LoopStep) -> None:
        context = self.context
        self.say_hello()
        context.trainers.install()
        self.refresh_orders(step.clock)
        self.schedule.begin(step.clock, context.log.late)
        self.schedule.tell(Task.begin_step, step)

    def refresh_orders(self, clock: int) -> None:
        context = self.context
        orders = context.requests.refresh(clock)
        if orders is not self._orders or context.requests.ending:
            self.schedule.ask_again()
        if orders is not self._orders:
            if not orders.costs_as(self._orders):
                context.budget.forget_costs()
            self._orders = orders
            context.budget.share = orders.budget

    def end_step(self, step: LoopStep) -> None:
        context = self.context
        context.log.late = False
        if context.models.version != self._models_version or not step.is_own:
            self.schedule.join(step)
        self.schedule.tell(Task.end_step, step)
        done = context.requests.count_steps(1) if step.is_own and not step.mixed else []
        context.pending.add(step, (), lambda: self._conclude(step, done))
        leaving = not context.requests.remain()
        self.collect(wait=leaving)
        load_waiting_kernels()
        self._account(step)
        self._note_surprises(step)
        if leaving:
            context.guard.live = False
            self.schedule.stop()

    def _note_surprises(self, step: LoopStep) -> None:
        """Tasks may want the steps after a validation that does not come on every step, or after a fact."""
        validated = step.attached(Passes).validated
        events = self.context.publisher.events_put
        if (validated and not self._validated) or events != self._events or self.context.pending.waiting:
            self.schedule.unsettle()
        self._validated = validated
        self._events = events

    def _conclude(self, step: LoopStep, done: list[str]) -> None:
        context = self.context
        self.rows.publish(step)
        if done:
            self.rows.flush(wait=True)
            self.publish_metrics()
            for request in done:
                context.publisher.put(Done(context.publisher.rank, request))

    def collect(self, wait: bool = False) -> None:
        self.context.pending.collect(wait)

    def publish_metrics(self) -> None:
        """Publishes the metrics that have changed. Any thread may call it."""
        context = self.context
        with self._metrics_lock:
            for metric in (*context.trainers.take_metrics(), *context.objectives.take_changed()):
                context.publisher.put(metric)

    def account_logged(self, steps: int, end: Entry, typical_s: float, paused_s: float) -> None:
        """Charges the budget for the logged steps that ended at this mark."""
        context = self.context
        ended_at, hooks_s = end[:2]
        context.budget.add_unseen((context.guard.calls - self._calls) * WHOLE_HOOK_S)
        context.budget.record_logged(
            steps, ended_at - self._ended_at, hooks_s - self._hooks_s, typical_s, paused_s
        )
        self._ended_at = ended_at
        self._ran_s = thread_time() - (perf_counter() - ended_at)
        self._hooks_s = hooks_s
        self._calls = context.guard.calls

    def _account(self, step: LoopStep) -> None:
        context = self.context
        now = perf_counter()
        ran_s = thread_time()
        hooks_s = context.guard.spent_s()
        calls = context.guard.calls
        context.budget.add_unseen((calls - self._calls) * HOOK_S)
        discovered = context.models.version != self._models_version
        self._models_version = context.models.version
        if step.whole:
            wall_s = now - self._ended_at
            loading_s = step.attached(Figures).values.get("data_s", 0.0)
            idle_s = max(0.0, wall_s - (ran_s - self._ran_s) - loading_s)
            context.budget.record(
                wall_s, hooks_s - self._hooks_s, not discovered, idle_s, calls - self._calls
            )
        else:
            context.budget.skip()
        self._ended_at = now
        self._ran_s = ran_s
        self._hooks_s = hooks_s
        self._calls = calls
