"""The probe's life in the training loop: it hooks in, beats its heart, and leaves no trace when it goes."""

from __future__ import annotations

import contextlib
import numbers
import os
import time
import traceback
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from ...events import Done, Status
from ...wording import listed
from ..job.epochs import Loop
from ..job.objectives import Objectives, Term
from ..kernels import Skipped
from ..nonfinite.check import Scalars
from ..step.passes import Passes
from ..step.results import Finished
from ..step.steps import Steps
from ..step.updates import Updates
from ..torch_api import internals
from ..torch_api.guard import Guard
from ..torch_api.hooks import Hooks
from .publisher import Publisher
from .requests import Clients

_STATUS_EVERY_S = 1.0
_IDLE_S = 0.3


class Watcher:
    def __init__(
        self, publisher: Publisher, objectives: Objectives, clients: Clients, from_start: bool
    ) -> None:
        self.failed = False
        self._publisher = publisher
        self._objectives = objectives
        self._guard = Guard(self._on_fault)
        self._hooks = Hooks()
        self._loop = Loop(self._hooks, self._guard, from_start, self._keep_term)
        self.steps = Steps(
            publisher, objectives, self._guard, clients, self._loop, from_start, self.wind_down
        )
        self.log = self._guard(self._on_log)
        self._seen_calls, self._active_at, self._status_at = 0, time.monotonic(), 0.0
        objectives.forget_watched()

    @property
    def live(self) -> bool:
        return self.steps.live

    def start(self) -> None:
        guard, hooks, scaler = self._guard, self._hooks, torch.amp.GradScaler
        passes, updates = Passes(self.steps), Updates(self.steps)
        try:
            hooks.on_optimizers(guard(updates.before_update), guard(updates.after_update))
            hooks.around(
                torch.autograd, "backward", guard(updates.before_backward), guard(updates.after_backward)
            )
            hooks.around(scaler, "scale", None, guard(updates.after_scale))
            hooks.around(scaler, "step", guard(updates.before_scaler_step), guard(updates.after_scaler_step))
            if not internals.SHOWS_UNPACK_HOOKS:
                context = torch.autograd.graph.saved_tensors_hooks
                hooks.around(context, "__enter__", guard(self.steps.on_saved_tensor_hooks), None)
            self._loop.start()
            hooks.on_modules(guard(passes.enter), guard(passes.leave))
        except Exception as error:
            self._on_fault(error)
        if internals.missing:
            self._publisher.note("torch", f"This torch lacks {listed(internals.missing, 9)}.")

    def stop(self) -> None:
        """Makes every hook inert. They are removed as soon as that is safe."""
        self.steps.live = False

    def wind_down(self, idle_only: bool = False) -> bool:
        """True once nothing of ours is left in the job. Only the training thread can leave the mode."""
        if idle_only and self._hooks.installed and self._idle_s() < _IDLE_S:
            return False
        may_leave_mode = get_ident() == self.steps.thread and internals.graph_task_id() < 0
        if not self.steps.tasks.stop(may_leave_mode) or not self._hooks.remove():
            return False
        self.steps.release()
        return True

    def abandon(self) -> None:
        """In a forked child."""
        self.stop()
        self.steps.tasks.abandon()
        self._hooks.remove(forked=True)

    def finish(self) -> None:
        """At the job's exit, which may have come in the middle of a step, and because of it."""
        steps, step = self.steps, self.steps.current
        with contextlib.suppress(Exception):
            if self.live and step is not None:
                steps.report_unheeded_loss()
                if step.checks.losses:
                    step.whole = False
                    steps.close(step)
            steps.collect(wait=True)
            self.tend(last=True)
        self.stop()
        with contextlib.suppress(Exception):
            steps.tasks.stop(may_leave_mode=get_ident() == steps.thread, why="the job ended")

    def _on_fault(self, error: Exception) -> None:
        if isinstance(error, Skipped | torch.cuda.OutOfMemoryError):
            self._publisher.note(
                "skipped", "Some checks were left out, for lack of memory or during graph capture."
            )
            return
        self.stop()
        self.failed = True
        with contextlib.suppress(Exception):
            self.steps.say_hello()
        where = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{os.path.basename(where.filename)}:{where.lineno}"
        text = (
            f"The probe unhooked itself after a fault of its own ({place}: {error!r:.300}). The job goes on."
        )
        self._publisher.note("fault", text)
        self._publisher.put(Done(self._publisher.rank, "*", error=text))

    def tend(self, last: bool = False) -> None:
        """The agent's thread calls this, so it runs no torch op."""
        steps, now, idle_s = self.steps, time.monotonic(), self._idle_s()
        self._hooks.install_waiting()
        self._hooks.step_aside_for_the_compiler()
        if not steps.introduced or (now - self._status_at < _STATUS_EVERY_S and not last):
            return
        self._status_at = now
        for metric in (*self._loop.logged(), *self._objectives.take_changed()):
            self._publisher.put(metric)
        cost, check_cost = steps.schedule.costs()
        status = Status(
            rank=self._publisher.rank,
            time=time.time(),
            step=steps.counter.number,
            activity=steps.activity,
            idle_s=idle_s,
            cost=cost,
            check_cost=check_cost,
            budget=steps.schedule.budget,
            period=steps.schedule.refresh_steps,
            backend=", ".join(sorted(steps.results.backends)),
            tracing=steps.tasks.tracing,
        )
        self._publisher.put(status)

    def _idle_s(self) -> float:
        if self._guard.calls != self._seen_calls:
            self._seen_calls, self._active_at = self._guard.calls, time.monotonic()
        return time.monotonic() - self._active_at

    def _on_log(self, split: str, epoch: int | None, metrics: dict[str, object]) -> None:
        if epoch is not None:
            self._loop.give(epoch)
        elif self.steps.thread == get_ident():
            self._loop.look_at_stack()
        for name, value in metrics.items():
            self._keep_term(Term(split, name, self._loop.epoch if epoch is None else epoch), value)

    def _keep_term(self, term: Term, value: Any) -> None:
        """A tensor's value comes with its step's results, so that nobody waits for the device."""
        steps = self.steps
        training = steps.thread == get_ident()
        kept: Scalars | float
        if isinstance(value, numbers.Real):
            kept = float(value)
        elif isinstance(value, Tensor) and training:
            with internals.quiet():
                kept = Scalars([value])
        else:
            return
        if steps.current is not None and training:
            steps.current.terms.append((term, kept))
            steps.current.checks.terms += [(term.metric, kept)] if term.split == "train" else []
        elif isinstance(kept, Scalars):
            steps.results.add(Finished(steps.last_number, terms=[(term, kept)]))
            steps.collect()
        else:
            self._objectives.add(term, steps.last_number, kept)
