"""Opens and closes each step of the job, and holds what the hooks of one step share."""

from __future__ import annotations

import os
import shlex
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident
from time import perf_counter

import torch
from torch import Tensor

from ...events import Hello
from ...rules.job.judge import Judge
from ...rules.job.origin import Harm
from ...wording import listed
from ..job import ranks as replicas
from ..job.epochs import Loop
from ..job.models import Models
from ..job.objectives import Objectives, Term
from ..job.timeline import Timeline
from ..nonfinite.check import Checks, Scalars, Sentinel
from ..sampling.planner import Planner
from ..sampling.sampler import Sampler, SamplerContext
from ..sampling.schedule import HOOK_OVERHEAD_S, Schedule
from ..service.publisher import Publisher
from ..service.requests import Clients, Orders
from ..torch_api import internals
from ..torch_api.guard import Guard
from ..torch_api.internals import graph_task_id, quiet
from ..tracing.tasks import Tasks
from .counter import StepCounter
from .results import Finished, Results


@dataclass
class OpenStep:
    orders: Orders
    checks: Checks
    whole: bool  # We saw it begin.
    began: float = field(default_factory=perf_counter)
    sampler: Sampler | None = None
    # Forward.
    passes: int = 0  # Calls of a whole model since the last backward.
    waited_s: float = 0.0  # For other ranks.
    forward_s: float | None = None
    needs_local_gradient: bool = False
    terms: list[tuple[Term, Scalars | float]] = field(default_factory=list)
    # Backward.
    backwards: int = 0
    sampled_at: int = -1  # The number of backwards after which the parameters were sampled.
    witness: tuple[Tensor, int, int] | None = None  # A parameter, and its and its gradient's versions.
    unscaled: list[Tensor] = field(default_factory=list)
    scale: Scalars | None = None
    scale_tensor: Tensor | None = None
    # The update.
    updated: bool = False
    skipped: bool | Scalars = False
    lr: float | Scalars | None = None


class Steps:
    def __init__(
        self,
        publisher: Publisher,
        objectives: Objectives,
        guard: Guard,
        clients: Clients,
        loop: Loop,
        from_start: bool,
        wind_down: Callable[[], object],
    ) -> None:
        self.live = True
        self.introduced = False
        self.thread: int | None = None  # The one that trains.
        self.current: OpenStep | None = None
        self.timeline = Timeline()
        self.activity = "data"  # One of PHASES, or `validation`.
        self.closed_at = perf_counter()
        self.saved_tensor_hooks = False  # The job has been seen to set some.

        self.clients, self.loop, self.guard = clients, loop, guard
        self.models = Models()
        self.schedule = Schedule()
        self.counter = StepCounter(from_start)
        self.sentinel = Sentinel(self.models)
        self.tasks = Tasks(publisher, guard)
        self._judge = Judge()
        self._context = SamplerContext(guard, self._judge)
        self.planner = Planner(self.schedule, self._context)
        self.results = Results(publisher, objectives, self._judge, self.sentinel)

        self._publisher = publisher
        self._wind_down = wind_down
        self._replicas = replicas.Replicas(self.models.replicated)
        self._at_boundary = from_start
        self._poisoned = False
        self._clock: int | None = None  # The next step's number as all ranks agree on it.
        self._accounted_s, self._accounted_calls = 0.0, 0

    def ours(self, claims: bool = False) -> bool:
        """Whether this call belongs to the training that we follow. A backward or an update claims it."""
        if not self.live:
            self._wind_down()
            return False
        if graph_task_id() >= 0:  # A checkpoint's recomputation, or its inner backward.
            return False
        if self.thread != get_ident():
            stepping = self.current is not None and self.current.backwards
            if self.thread is not None and (not claims or stepping or self.tasks.tracing):
                return False
            self.thread, self.current, self.timeline = get_ident(), None, Timeline()
        return True

    @property
    def last_number(self) -> int:
        return max(0, (self.counter.number or 0) - 1)

    def on_new_optimizer(self) -> None:
        self._judge.start_afresh()

    def on_saved_tensor_hooks(self, *_: object) -> None:
        self.saved_tensor_hooks = self.timeline.may_hold_hooks = True

    def say_hello(self) -> None:
        """Late, since a process that never trains has nothing to say, and its rank is known only by now."""
        if not self.introduced:
            self._publisher.rank, world = replicas.rank_and_world()
            command = shlex.join(sys.orig_argv)[:1000]
            host, version = os.uname().nodename, str(torch.__version__)
            self._publisher.put(
                Hello(self._publisher.rank, world, os.getpid(), host, command, version, time.time())
            )
            self.introduced = True

    def introduce(self) -> None:
        """Also looks at the weights of each model that is new."""
        self.say_hello()
        while self.models.unchecked:
            with quiet():
                found = self.sentinel.baseline(self.models.unchecked.pop())
            if found is not None:
                self.results.report_at_first_step(*found)

    def open(self, sampled: bool = True) -> OpenStep:
        """The step under way, which begins now if there is none."""
        if self.current is not None:
            return self.current
        self.introduce()
        self.collect()
        number = self.counter.number
        orders = self.clients.orders(number)
        self.timeline = Timeline()
        step = self.current = OpenStep(orders, Checks(self.timeline), sampled and self._at_boundary)
        self.timeline.may_hold_hooks = not step.whole or self.saved_tensor_hooks
        step.needs_local_gradient = replicas.is_distributed()
        self._judge.ledger.ignores = orders.ignores
        self._judge.watches.set(orders.watchpoints)
        self.loop.on_step_begin(number)
        if sampled:
            self._react_to_faults()
            self.tasks.begin_step(orders, self.timeline, step.whole, self.models, self._poisoned)
            if self.tasks.diagnostics:
                step.sampler = self.planner.whole(orders, number, self.timeline)
                step.sampler.diagnostics = self.tasks.diagnostics
            else:
                step.sampler = self.planner.for_step(orders, number, self._clock, step.whole, self.timeline)
        return step

    def _react_to_faults(self) -> None:
        if self.sentinel.poisoned != self._poisoned:
            self._poisoned = self.sentinel.poisoned
            self.planner.refresh_all()
        if self.results.recurring or self._judge.scale.needs_hunt:
            self.tasks.hunt_for_a_while()
        if self.results.pinned:
            self.tasks.end_hunt()
        self.results.recurring = self.results.pinned = False

    def close(self, step: OpenStep) -> None:
        self.current, self.timeline, self._at_boundary, self.activity = None, Timeline(), True, "data"
        number = self.counter.close()
        self.loop.look_at_stack()
        finished = Finished(
            number,
            step.checks,
            whole=step.whole,
            partial=bool(step.orders.only),
            seconds=perf_counter() - self.closed_at if step.whole and number else None,
            forward_s=step.forward_s,
            epoch=self.loop.epoch,
            lr=step.lr,
            scale=step.scale,
            skipped=step.skipped,
            terms=step.terms,
        )
        self.results.add(finished)
        self._take_last_measurements(step, finished)
        self.tasks.end_step(number, self.loop.epoch, step.whole)
        finished.done = self.clients.count_step(step.orders) if step.whole else []
        hidden = bool(step.backwards) and not step.checks.timeline.numbers
        compiled = hidden and not self.models.compiled and internals.has_compiled()
        hidden &= step.whole or compiled  # We may merely have come after its forward pass.
        self._explain(compiled and step.whole)
        leaving = not self.clients.remain()
        self.collect(wait=leaving)
        self._account(step)
        if leaving:
            self.live = False
            self.tasks.stop(may_leave_mode=True)
        elif hidden:  # In compiled code, or with no modules at all, none will tell us that a step begins.
            self.open()

    def _take_last_measurements(self, step: OpenStep, finished: Finished) -> None:
        with quiet():
            self.sentinel.at_end(step.checks, self.tasks.hunter)
            shared = (finished.step, finished.step) if self.counter.counted else self._replicas.shared_clock()
            self._clock = None if shared is None else shared[0] + 1
            if shared is not None:
                finished.fingerprints = self._replicas.fingerprints(*shared, step.orders.every)
        if step.sampler is not None:
            step.sampler.on_buffers(self.models)
            step.sampler.measure_updates()
            step.sampler.seal()
            finished.part, finished.collection = step.sampler.part, step.sampler.release()
            finished.rates = self.models.learning_rates(step.sampler.updated)
        self._context.previous.advance()

    def abandon_step(self) -> None:
        step, self.current, self._at_boundary = self.current, None, False
        if step is not None and step.sampler is not None:
            step.sampler.release()

    def release(self) -> None:
        """Lets go of every tensor and module."""
        self.abandon_step()
        self._context.previous.clear()
        self.models.clear()

    def report_unheeded_loss(self) -> None:
        """The job tested a loss that was not finite, and then left out backward."""
        origin = self.tasks.hunter.take_tested() if self.tasks.hunter else None
        if origin is not None and not self.sentinel.poisoned:
            self.results.report(origin, Harm(loss=True), self.counter.number or 0)

    def collect(self, wait: bool = False) -> None:
        if self.results.waiting or wait:
            with quiet():
                self.schedule.add_device(*self.results.collect(wait))

    def _account(self, step: OpenStep) -> None:
        """The hook that is running now is not yet in the guard's total, so the clock is read here."""
        guard, now = self.guard, perf_counter()
        total_s = guard.spent_s + now - guard.began
        spent_s = total_s - self._accounted_s + (guard.calls - self._accounted_calls) * HOOK_OVERHEAD_S
        tracing_s = self.tasks.take_spent_s()
        if step.whole:
            self.schedule.record(
                now - self.closed_at, spent_s, tracing_s, step.sampler.part if step.sampler else None
            )
        self.closed_at, self._accounted_s, self._accounted_calls = now, total_s, guard.calls

    def _explain(self, all_hidden: bool) -> None:
        """Says what we cannot see, or had to infer."""
        note = self._publisher.note
        note("epoch", self.loop.note)
        if not self.counter.counted:
            note("steps", "Steps are counted from the attach, since the optimizer keeps no count.")
        if self.models.compiled or all_hidden:
            where = listed(self.models.compiled) or "the model"
            hidden = f"Modules and ops inside {where} are hidden by torch.compile."
            note("compiled", f"{hidden} Its parameters, gradients and buffers are watched.")
        if self.models.threaded:
            note(
                "threaded",
                "DataParallel runs its replicas in threads of its own, where their outputs are not seen.",
            )
