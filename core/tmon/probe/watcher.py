"""Follows the job through its steps, and calls on the sampler, the sentinel and the tracer in turn."""

from __future__ import annotations

import contextlib
import numbers
import os
import shlex
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..events import Done, Hello, Status
from ..rules.judge import Judge
from ..rules.origin import Harm
from ..wording import listed
from . import internals, replicas
from .clients import Clients, Orders
from .counter import StepCounter
from .guard import Guard
from .hooks import Hooks, optimizer_depth
from .internals import graph_task_id, quiet
from .kernels import Skipped, capturing
from .loop import Loop
from .models import Models, Site
from .objectives import Objectives, Term
from .outlet import Outlet
from .planner import Planner
from .results import Finished, Results
from .sampler import Sampler, SamplerContext
from .schedule import HOOK_OVERHEAD_S, Schedule
from .sentinel import Checks, Scalars, Screen, Sentinel
from .structure import tensors_in
from .tasks import Tasks
from .timeline import Timeline

_STATUS_EVERY_S = 1.0
_IDLE_S = 0.3
# A job that calls its model again and again for this long, and never backward, is not training.
_FORWARD_ONLY_S = 5.0


@dataclass
class _Step:
    """The step under way."""

    orders: Orders
    checks: Checks
    whole: bool  # We saw it begin.
    began: float = field(default_factory=perf_counter)
    sampler: Sampler | None = None
    forward_s: float | None = None
    waited_s: float = 0.0  # For other ranks, before backward.
    passes: int = 0  # Calls of a whole model since the last backward.
    backwards: int = 0
    sampled_at: int = -1  # The number of backwards after which the parameters were sampled.
    updated: bool = False
    witness: tuple[Tensor, int, int] | None = None  # A parameter, and its and its gradient's versions.
    unscaled: list[Tensor] = field(default_factory=list)
    scale: Scalars | None = None
    scale_tensor: Tensor | None = None
    skipped: bool | Scalars = False
    lr: float | Scalars | None = None
    needs_local_gradient: bool = False
    terms: list[tuple[Term, Scalars | float]] = field(default_factory=list)


class Watcher:
    def __init__(
        self,
        outlet: Outlet,
        objectives: Objectives,
        finished: set[str],
        wanted: Callable[[], bool],
        from_start: bool,
    ) -> None:
        self.live = True
        self.failed = False
        self.why_stopped = "is no longer being watched"
        self.clients = Clients(finished)
        self.schedule = Schedule()
        self._outlet = outlet
        self._objectives = objectives
        self._wanted = wanted
        self._guard = Guard(self._on_fault)
        self._hooks = Hooks()
        self._models = Models()
        self._judge = Judge()
        self._counter = StepCounter(from_start)
        self._timeline = Timeline()
        self._context = SamplerContext(self._guard, self._judge)
        self._planner = Planner(self.schedule, self._context)
        self._sentinel = Sentinel(self._models)
        self._results = Results(outlet, objectives, self._judge, self._sentinel)
        self._replicas = replicas.Replicas(self._models.replicated)
        self._tasks = Tasks(outlet, self._guard)
        self._loop = Loop(self._hooks, self._guard, from_start, self._on_framework_log)
        self.log = self._guard(self._on_log)

        self._thread: int | None = None  # The one that trains.
        self._step: _Step | None = None
        self._sampler: Sampler | None = None  # Of the pass under way, be it training or validation.
        self._validating = False
        self._forward_only = False
        self._at_boundary = from_start
        self._activity = "data"
        self._in_closure = False
        self._scaler_waits: Optimizer | None = None
        self._backwards_per_update = 1
        self._clock: int | None = None
        self._closed = self._wrapper_entered = perf_counter()
        self._accounted_s, self._accounted_calls = 0.0, 0
        self._introduced = self._poisoned = False
        self._seen_calls, self._active_at, self._status_at = 0, time.monotonic(), 0.0
        self._notes: dict[str, str] = {}
        self._met: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        objectives.forget_watched()

    # ---- Life cycle ----

    def start(self) -> None:
        guard, hooks = self._guard, self._hooks
        try:
            hooks.on_optimizers(guard(self._before_update), guard(self._after_update))
            hooks.around(
                torch.autograd, "backward", guard(self._before_backward), guard(self._after_backward)
            )
            hooks.around(torch.amp.GradScaler, "scale", None, guard(self._on_scale))
            hooks.around(torch.amp.GradScaler, "step", guard(self._before_scaler), guard(self._after_scaler))
            hooks.on_modules(guard(self._enter), guard(self._leave))
        except Exception as error:
            self._on_fault(error)
        if internals.missing:
            self._note("torch", f"This torch lacks {listed(internals.missing, 9)}.")

    def stop(self) -> None:
        """Makes every hook inert. They are removed as soon as that is safe."""
        self.live = False

    def wind_down(self, idle_only: bool = False) -> bool:
        """True once nothing of ours is left in the job. Only the training thread can leave the dispatch mode."""
        if idle_only and self._hooks.installed and self._idle_s() < _IDLE_S:
            return False
        if not self._tasks.stop(may_leave_mode=get_ident() == self._thread and graph_task_id() < 0):
            return False
        if not self._hooks.remove():
            return False
        if self._step is not None and self._step.sampler is not None:
            self._step.sampler.release()
        self._step = self._sampler = self._scaler_waits = None
        self._context.previous.advance()
        self._context.previous.advance()
        self._models.clear()
        return True

    def abandon(self) -> None:
        """In a forked child."""
        self.live = False
        self._tasks.abandon()
        self._hooks.remove(forked=True)

    def finish(self) -> None:
        """At the job's exit, which may have come in the middle of a step, and because of it."""
        with contextlib.suppress(Exception):
            if self.live and self._step is not None and self._introduced:
                self._report_unheeded_loss(self._step)
                if self._step.backwards or self._step.checks.losses:
                    self._step.whole = False
                    self._close(self._step)
            with quiet():
                self._results.collect(wait=True)
            self._status_at = 0.0
            self.tend()
        self.live = False
        with contextlib.suppress(Exception):
            self._tasks.stop(may_leave_mode=True, why="the job ended")

    def _on_fault(self, error: Exception) -> None:
        if isinstance(error, Skipped | torch.cuda.OutOfMemoryError):
            return
        self.live, self.failed = False, True
        where = traceback.extract_tb(error.__traceback__)[-1]
        self.why_stopped = "is no longer being watched, after a fault in the probe"
        text = f"The probe unhooked itself after a fault of its own ({os.path.basename(where.filename)}:"
        text += f"{where.lineno}: {error!r:.300}). The job goes on."
        self._outlet.note("fault", text)
        self._outlet.put(Done(self._outlet.rank, "*", error=text))

    def tend(self) -> None:
        """The agent's thread calls this, so it runs no torch op."""
        self._hooks.install_waiting()
        self._hooks.step_aside_for_the_compiler()
        now = time.monotonic()
        idle_s = self._idle_s()
        if not self._introduced or now - self._status_at < _STATUS_EVERY_S:
            return
        self._status_at = now
        for metric in (*self._loop.logged(), *self._objectives.take_changed()):
            self._outlet.put(metric)
        cost, check_cost = self.schedule.costs()
        status = Status(
            rank=self._outlet.rank,
            time=time.time(),
            step=self._counter.number,
            activity="validation" if self._validating else self._activity,
            idle_s=idle_s,
            cost=cost,
            check_cost=check_cost,
            budget=self.schedule.budget,
            period=self.schedule.refresh_steps,
            backend=", ".join(sorted(self._results.backends)),
            tracing=self._tasks.tracing,
        )
        self._outlet.put(status)

    def _idle_s(self) -> float:
        if self._guard.calls != self._seen_calls:
            self._seen_calls, self._active_at = self._guard.calls, time.monotonic()
        return time.monotonic() - self._active_at

    def _note(self, topic: str, text: str) -> None:
        if self._notes.get(topic, "") != text:
            self._notes[topic] = text
            self._outlet.note(topic, text)

    def _ours(self, claims: bool = False) -> bool:
        """Whether this call belongs to the training that we follow. A backward or an update claims it."""
        if not self.live:
            self.wind_down()
            return False
        if graph_task_id() >= 0:  # A checkpoint's recomputation, or its inner backward.
            return False
        if self._thread != get_ident():
            stepping = self._step is not None and self._step.backwards
            if self._thread is not None and (not claims or stepping or self._tasks.tracing):
                return False
            self._thread, self._step, self._sampler = get_ident(), None, None
            self._timeline.clear()
        return True

    # ---- Forward ----

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._thread is None and self.live and not self._may_be_training(module):
            return
        if not self._ours():
            return
        timeline = self._timeline
        site = self._models.sites.get(id(module))
        if not timeline.stack:
            if internals.jit_tracing() or internals.transforms_active() or capturing():
                return
            site = site or self._models.discover(module, None)
            if not site.generated:
                self._begin_pass(site, module, args)
        else:
            site = site or self._models.discover(module, timeline.current)
            if timeline.stack[-1].wrapper and self._step is not None and not self._validating:
                self._step.waited_s += perf_counter() - self._wrapper_entered  # As DDP does, for its buffers.
        if site.wrapper:
            self._wrapper_entered = perf_counter()
        if not site.generated:
            self._timeline.enter(site)

    def _may_be_training(self, module: nn.Module) -> bool:
        """A loader's threads and processes call modules too, as transforms."""
        if replicas.is_data_worker():
            self.stop()
            return False
        return next(module.parameters(), None) is not None

    def _begin_pass(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._introduce()
        self._check_new_models()
        step = self._step
        self._validating = self._is_validation(site, module)
        if self._validating:
            self._loop.on_validation()
            self._sampler = self._planner.for_validation(
                self.clients.orders(self._counter.number), self._timeline
            )
            self._collect()
            return
        if step is not None and step.backwards and not step.updated and _passed_unseen(step):
            with quiet():
                self._sentinel.after_update(step.checks, None, None)
            self._close(step)
            step = None
        if not self.live:
            return
        step = step or self._open()
        if site.model is not None and site.model.root() is module and site.model.parameters:
            step.passes += 1
            if step.passes > 1:
                self._report_unheeded_loss(step)
            if step.passes > 3 and not step.backwards and perf_counter() - step.began > _FORWARD_ONLY_S:
                self._give_up_on(step)
                return
        self._activity, self._sampler = "forward", step.sampler
        inputs = [(site, tensor) for _, tensor in tensors_in(args) if not tensor.requires_grad]
        if len(step.checks.inputs) < 16:
            step.checks.inputs += [pair for pair in inputs if pair[1].is_floating_point()]
        self._tasks.begin_forward(site, [tensor for _, tensor in inputs])

    def _is_validation(self, site: Site, module: nn.Module) -> bool:
        model = site.model
        # Inside a custom Function, as under reentrant checkpointing, grad mode is off even in training.
        in_function = not internals.forward_grad_enabled() and not torch.is_inference_mode_enabled()
        with_grad = torch.is_grad_enabled() or in_function
        if self._forward_only or not with_grad:
            return self._forward_only or not module.training or self._step is None or self._step.passes == 0
        if model is not None and module.training:
            model.seen_training = True
        # Some jobs train a model in eval mode throughout.
        return not module.training and model is not None and model.seen_training and self._step is None

    def _leave(self, module: nn.Module, _: object, output: object) -> None:
        if self._thread != get_ident() or not self.live or graph_task_id() >= 0:
            return
        site = self._models.sites.get(id(module))
        if site is None or not self._timeline.leave(site):
            return
        if self._sampler is not None:
            self._sampler.on_output(site, module, output)
        if self._validating:
            if not self._timeline.stack:
                self._end_validation_pass()
        elif self._step is not None and self._step.needs_local_gradient:
            self._watch_local_gradient(self._step, output)

    def _end_validation_pass(self) -> None:
        sampler, self._sampler = self._sampler, None
        if self._step is None:
            self._timeline.clear()
        if sampler is not None:
            if self._counter.number is None or self._forward_only:
                sampler.on_parameters(self._models)
                sampler.on_buffers(self._models)
            sampler.seal()
            self._results.add(Finished(max(0, (self._counter.number or 0) - 1), collection=sampler.release()))
            self._collect()
            self._planner.validation_done()

    def _watch_local_gradient(self, step: _Step, output: object) -> None:
        """The ranks pool their gradients during backward, after which a NaN shows on all of them alike."""
        tensor = next((tensor for _, tensor in tensors_in(output) if tensor.grad_fn is not None), None)
        if tensor is not None and tensor.grad_fn is not None:
            step.needs_local_gradient = False
            checks = step.checks

            def screen(gradients: tuple[Tensor | None, ...]) -> None:
                with quiet():
                    checks.local.append(Screen(enumerate(gradients)))

            tensor.grad_fn.register_prehook(self._guard(screen))

    def _check_new_models(self) -> None:
        while self._models.unchecked:
            with quiet():
                found = self._sentinel.baseline(self._models.unchecked.pop())
            if found is not None:
                self._results.report_at_first_step(*found)

    def _report_unheeded_loss(self, step: _Step) -> None:
        """The job tested a loss that was not finite, and then left out backward."""
        hunter = self._tasks.hunter
        origin = hunter.take_tested() if hunter else None
        if origin is not None and not self._sentinel.poisoned:
            self._results.report(origin, Harm(loss=True), self._counter.number or 0)

    def _give_up_on(self, step: _Step) -> None:
        if step.sampler is not None:
            step.sampler.release()
        self._tasks.end_step(None, None, whole=False)
        self._step, self._sampler, self._forward_only, self._at_boundary = None, None, True, False

    # ---- Backward ----

    def _on_scale(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        scale = getattr(args[0], "_scale", None)
        if scale is not None and args[0].is_enabled() and self._ours(claims=True):
            step = self._step or self._open()
            step.unscaled += [tensor for _, tensor in tensors_in(args[1:] or kwargs)]
            step.scale_tensor = scale
            with quiet():
                step.scale = Scalars([scale])

    def _before_backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._ours(claims=True) or capturing():
            return
        self._forward_only = self._validating = False
        step = self._step or self._open()
        self._activity, self._timeline.stack = "backward", []
        if step.forward_s is None:
            step.forward_s = perf_counter() - self._closed - step.waited_s
        roots = [tensor for _, tensor in tensors_in(args[0] if args else kwargs.get("tensors"))]
        losses, step.unscaled = [t for t in step.unscaled or roots if t.numel() == 1], []
        if step.sampler is not None:
            step.sampler.set_scale(step.scale_tensor)
        self._tasks.begin_backward()
        with quiet():
            spare_s = self.schedule.budget * (self.schedule.step_s or 0.0) / 4
            self._sentinel.before_backward(step.checks, losses, self._tasks.hunter, spare_s)

    def _after_backward(self, *_: object) -> None:
        step = self._step
        if step is None or self._activity != "backward" or not self._ours():
            return
        self._activity = "optimizer"
        self._tasks.end_backward()
        step.backwards += 1
        step.passes = 0
        step.needs_local_gradient = bool(step.checks.local)
        if step.backwards >= self._backwards_per_update or self._in_closure:
            self._sample_parameters(step)
        with quiet():
            self._sentinel.after_backward(step.checks, self._tasks.hunter)
            step.witness = _witness(self._models)

    def _sample_parameters(self, step: _Step) -> None:
        step.sampled_at = step.backwards
        if step.sampler is not None:
            step.sampler.on_parameters(self._models)

    # ---- Update ----

    def _before_scaler(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._ours(claims=True):
            optimizer = self._scaler_waits = args[1] if len(args) > 1 else kwargs["optimizer"]
            self._meet(optimizer)

    def _after_scaler(self, *_: object) -> None:
        optimizer, self._scaler_waits = self._scaler_waits, None
        if optimizer is not None and self._ours():  # It never called the optimizer.
            self._end_update(optimizer, skipped=True)

    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.live or optimizer_depth() > 1 or not self._ours(claims=True) or capturing():
            return
        self._meet(optimizer)
        self._in_closure = any(map(callable, (*args[1:], *kwargs.values())))
        step = self._step
        if step is None or self._in_closure:
            return
        self._activity = "optimizer"
        if step.sampled_at != step.backwards and step.sampler is not None:
            # Sooner than we expected. GradScaler has unscaled the gradients, unless the optimizer is fused.
            step.sampler.set_scale(getattr(optimizer, "grad_scale", None))
            self._sample_parameters(step)

    def _meet(self, optimizer: Optimizer) -> None:
        optimizer = _innermost(optimizer)
        if optimizer not in self._met:
            self._met.add(optimizer)
            self._introduce()
            self._models.meet_optimizer(optimizer)
            if self._models.unchecked and self._step is not None:
                self._step.sampled_at = -1
            self._check_new_models()

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if not self.live:
            self._tasks.stop(may_leave_mode=get_ident() == self._thread)
        elif optimizer_depth() <= 1 and self._ours(claims=True) and not capturing():
            self._scaler_waits, self._in_closure = None, False
            found_inf = getattr(optimizer, "found_inf", None)
            with quiet():
                skipped = Scalars([found_inf]) if found_inf is not None else False
            self._end_update(optimizer, skipped)

    def _end_update(self, optimizer: Optimizer, skipped: bool | Scalars) -> None:
        optimizer = _innermost(optimizer)
        if optimizer not in self._met:
            self._met.add(optimizer)
            self._models.meet_optimizer(optimizer)
        step = self._step or self._open(whole=False)
        self._tasks.end_update()
        with quiet():
            if not step.updated:
                self._backwards_per_update = max(1, step.backwards) if step.whole else 1
                step.lr = _rate(optimizer.param_groups[0].get("lr")) if optimizer.param_groups else None
            step.updated, step.skipped = True, step.skipped or skipped
            if skipped is not True:
                self._sentinel.after_update(step.checks, optimizer, self._tasks.hunter)
            if step.sampler is not None:
                step.sampler.after_update(optimizer)
            ends = self._counter.updated(optimizer, skipped is True)
        if ends:
            self._close(step)

    # ---- Steps ----

    def _introduce(self) -> None:
        if not self._introduced:
            self._introduced = True
            self._outlet.rank, world = replicas.rank_and_world()
            command = shlex.join(sys.orig_argv)[:1000]
            host, version = os.uname().nodename, str(torch.__version__)
            self._outlet.put(
                Hello(self._outlet.rank, world, os.getpid(), host, command, version, time.time())
            )

    def _open(self, whole: bool = True) -> _Step:
        self._introduce()
        self._collect()
        number = self._counter.number
        orders = self.clients.orders(number)
        self._timeline = Timeline()
        step = self._step = _Step(orders, Checks(self._timeline), whole and self._at_boundary)
        step.needs_local_gradient = replicas.is_distributed()
        self._judge.ledger.ignores = orders.ignores
        self._judge.watches.set(orders.watchpoints)
        self._loop.step = number or 0
        self._loop.on_step_begin()
        if whole:
            if self._sentinel.poisoned != self._poisoned:
                self._poisoned = self._sentinel.poisoned
                self._planner.refresh_all()
            step.sampler = self._planner.for_step(orders, number, self._clock, step.whole, self._timeline)
            if self._results.recurring is not None or self._judge.scale.needs_hunt:
                self._tasks.hunt_for_a_while()
            if self._results.pinned:
                self._tasks.end_hunt()
            self._results.recurring, self._results.pinned = None, False
            self._tasks.begin_step(orders, self._timeline, step.whole, self._models)
            if self._tasks.diagnostics:
                step.sampler = self._planner.whole(orders, number, self._timeline)
                step.sampler.diagnostics = self._tasks.diagnostics
        return step

    def _close(self, step: _Step) -> None:
        self._step = self._sampler = None
        self._at_boundary, self._activity, self._validating = True, "data", False
        self._timeline = Timeline()
        number = self._counter.close()
        self._loop.look_at_stack()
        finished = Finished(
            number,
            step.checks,
            whole=step.whole,
            partial=bool(step.orders.only),
            forward_s=step.forward_s,
            epoch=self._loop.epoch,
            lr=step.lr,
            scale=step.scale,
            skipped=step.skipped,
            terms=step.terms,
        )
        self._results.add(finished)
        with quiet():
            self._sentinel.at_end(step.checks, self._tasks.hunter)
            shared = (number, number) if self._counter.counted else self._replicas.shared_clock()
            self._clock = None if shared is None else shared[0] + 1
            if shared is not None:
                finished.fingerprints = self._replicas.fingerprints(*shared, step.orders.every)
        if step.sampler is not None:
            step.sampler.on_buffers(self._models)
            step.sampler.measure_updates()
            step.sampler.seal()
            finished.part, finished.collection = step.sampler.part, step.sampler.release()
            finished.rates = _rates(self._models)
        self._context.previous.advance()
        self._tasks.end_step(number, self._loop.epoch, step.whole)
        finished.done = self.clients.count_step(step.orders) if step.whole else []
        finished.seconds = perf_counter() - self._closed if step.whole and number else None
        self._explain(step)
        leaving = self.clients.all_served or not self._wanted()
        self._collect(wait=leaving)
        self._account(step)
        if leaving:
            self.stop()
            self._tasks.stop(may_leave_mode=True)
        elif step.backwards and not step.checks.timeline.numbers and internals.has_compiled():
            self._open()  # Every module is hidden in compiled code, so none will tell us that a step begins.

    def _collect(self, wait: bool = False) -> None:
        with quiet():
            self.schedule.add_device(*self._results.collect(wait))

    def _account(self, step: _Step) -> None:
        """The hook that is running now is not yet in the guard's total, so the clock is read here."""
        guard, now = self._guard, perf_counter()
        total_s = guard.spent_s + now - guard.began
        spent_s = total_s - self._accounted_s + (guard.calls - self._accounted_calls) * HOOK_OVERHEAD_S
        tracing_s = self._tasks.take_spent_s()
        if step.whole:
            self.schedule.record(now - self._closed, spent_s, tracing_s, step.sampler and step.sampler.part)
        self._closed, self._accounted_s, self._accounted_calls = now, total_s, guard.calls

    def _explain(self, step: _Step) -> None:
        """Says what we cannot see, or had to infer."""
        self._note("epoch", self._loop.note)
        if not self._counter.counted:
            self._note("steps", "Steps are counted from the attach, since the optimizer keeps no count.")
        if self._models.compiled or (step.whole and step.backwards and not step.checks.timeline.numbers):
            where = listed(self._models.compiled) or "the model"
            hidden = f"Modules and ops inside {where} are hidden by torch.compile."
            if self._models.compiled or internals.has_compiled():
                self._note("compiled", f"{hidden} Its parameters, gradients and buffers are watched.")

    # ---- Logged values ----

    def _on_framework_log(self, split: str, metric: str, epoch: int, value: object, whole: bool) -> None:
        self._keep_term(Term(split, metric, epoch, whole), value)

    def _on_log(self, split: str, epoch: int | None, metrics: dict[str, object]) -> None:
        if epoch is not None:
            self._loop.give(epoch)
        elif self._thread == get_ident():
            self._loop.look_at_stack()
        for name, value in metrics.items():
            self._keep_term(Term(split, name, self._loop.epoch if epoch is None else epoch), value)

    def _keep_term(self, term: Term, value: Any) -> None:
        step, last = self._step, max(0, (self._counter.number or 0) - 1)
        if not isinstance(value, numbers.Real) and not (
            isinstance(value, Tensor) and self._thread == get_ident()
        ):
            return
        with quiet():
            kept = Scalars([value]) if isinstance(value, Tensor) else float(value)
        if step is not None and self._thread == get_ident():
            step.terms.append((term, kept))
            if term.split == "train":
                step.checks.terms.append((term.metric, kept))
        elif isinstance(kept, Scalars):
            self._results.add(Finished(last, terms=[(term, kept)]))
            self._collect()
        else:
            self._objectives.add(term, last, kept)


def _innermost(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning hand GradScaler a wrapper."""
    for name in ("optimizer", "_optimizer"):
        inner = vars(optimizer).get(name)
        if isinstance(inner, Optimizer):
            return _innermost(inner)
    return optimizer


def _rate(lr: object) -> float | Scalars | None:
    return float(lr) if isinstance(lr, int | float) else Scalars([lr])


def _rates(models: Models) -> dict[int, float]:
    """NaN stands for a rate that is on a device or is not given."""
    rates = {}
    for optimizer in models.optimizers:
        for group in optimizer.param_groups:
            lr = group.get("lr")
            known = isinstance(lr, int | float) or (isinstance(lr, Tensor) and lr.is_cpu)
            rates.update(dict.fromkeys(map(id, group["params"]), float(lr) if known else float("nan")))
    return rates


def _witness(models: Models) -> tuple[Tensor, int, int] | None:
    for _, parameter in models.parameters():
        if type(parameter) is nn.Parameter and parameter.grad is not None:
            return parameter, parameter._version, parameter.grad._version
    return None


def _passed_unseen(step: _Step) -> bool:
    """Whether the job has used or dropped its gradients without any optimizer that we can see."""
    if step.witness is None:
        return False
    parameter, version, grad_version = step.witness
    grad = parameter.grad
    return grad is None or (parameter._version, grad._version) != (version, grad_version)
