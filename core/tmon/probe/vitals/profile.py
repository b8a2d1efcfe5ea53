"""The observer that profiles the modules, and splits the device's memory, on some steps."""

from __future__ import annotations

import functools
from time import monotonic

import torch
from torch import Tensor

from ...events import MemorySplit, Profile
from ..job.timeline import Timeline
from ..sampling.budget import HOOK_S
from ..step.observer import Backward, Context, ModuleWatch, Observer, Passes
from ..step.records import LoopStep
from ..torch_api import graphs
from ..torch_api.hooks import Patch
from ..torch_api.internals import quiet
from . import memory_split
from .job_device import JobDevice
from .module_tree import ModuleTree
from .profiled_step import ProfiledStep

# Of the budget: by default, and while a viewer shows the profile.
_SHARE, _SHARE_IN_VIEW = 0.05, 0.35
_WARM_UP_STEPS = 2
_MOST_TRIES = 4
_LONGEST_SILENCE_S = 900.0


class Profiling(Observer):
    """One early step is profiled whatever it costs, so that every recording has a profile."""

    def __init__(self, context: Context, device: JobDevice) -> None:
        super().__init__(context)
        self._device = device
        self._account = context.budget.open(thinned=_SHARE)
        self._tree = ModuleTree(context.models)
        self._profiled: ProfiledStep | None = None
        self._recomputation: list[Patch] = []
        self._steps = self._since_profile = 0
        self._tries = _MOST_TRIES  # Left, for a profile that is owed.
        self._in_view = self._timed = False
        self._gradient_bytes: int | None = None
        self._activation_bytes: int | None = None
        self._number = 0
        self._unpublished = False
        self._began = self._published_at = monotonic()

    def begin_step(self, step: LoopStep) -> None:
        context, account = self.context, self._account
        orders = context.requests.orders
        if orders.profile and (not self._in_view or (orders.profile_each_step and not self._timed)):
            self._tries = _MOST_TRIES
            self._tree.steps.clear()
        self._in_view, self._timed = orders.profile, orders.profile_each_step
        account.thinned = _SHARE_IN_VIEW if orders.profile else _SHARE
        self._steps += 1
        self._since_profile += 1
        if not (orders.ids and step.whole) or step.mixed or context.requests.tracing:
            return
        if self._steps <= _WARM_UP_STEPS and not orders.profile:
            return
        forced = orders.profile_each_step or self._tries > 0
        # The period is worked out only now and then, and may be from before the latest run's cost was known.
        rested = self._since_profile * account.thinned * context.budget.allowance_s >= account.cost_s / 2
        if (forced or (rested and account.cost_s)) and account.due(step.clock, forced):
            self._tries, self._since_profile = max(0, self._tries - 1), 0
            passes = step.attached(Passes)
            passes.timeline = passes.timeline or Timeline()
            profiled = ProfiledStep(context, passes.timeline, self._device.like, self._tree.holders)
            passes.watches.append(ModuleWatch(None, profiled.on_output, profiled.on_input))
            self._profiled = profiled

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        if self._profiled is None:
            return
        with self._account, quiet():
            self._tree.refresh()
            self._profiled.before_backward(backward.losses)
            if self._profiled.recomputes:
                self._follow_recomputation()

    def _follow_recomputation(self) -> None:
        hooks, guard = self.context.hooks, self.context.guard
        if not self._recomputation:
            calls = guard(self._before_recomputing), guard(self._after_recomputing)
            bounds = zip(graphs.recomputation_bounds(), calls)
            self._recomputation = [hooks.around(owner, name, call, None) for (owner, name), call in bounds]
        for patch in self._recomputation:
            patch.apply()

    def _before_recomputing(self, *_: object) -> None:
        if self._profiled is not None:
            self._profiled.before_recomputing()

    def _after_recomputing(self, *_: object) -> None:
        if self._profiled is not None:
            self._profiled.after_recomputing()

    def after_backward(self, step: LoopStep) -> None:
        if self._profiled is not None:
            with self._account:
                for patch in self._recomputation:
                    patch.undo()
                self._profiled.after_backward()

    def on_gradients(self, step: LoopStep, only: list[Tensor] | None) -> None:
        if self._profiled is not None and only is None:
            with self._account, quiet():
                self._gradient_bytes = memory_split.gradient_bytes(self.context.models, self._place)

    @property
    def _place(self) -> torch.device:
        return torch.device("cpu") if self._device.like is None else self._device.like.device

    def end_step(self, step: LoopStep) -> None:
        context, profiled, self._profiled = self.context, self._profiled, None
        if profiled is None:
            return
        profiled.release()
        unseen_s = len(profiled.clock) * HOOK_S
        context.budget.add_unseen(unseen_s)
        self._account.charge(profiled.hooks_s() + unseen_s + context.budget.module_hooks_s)
        spoilt = step.mixed or step.attached(Passes).missed or profiled.overflowed or context.requests.tracing
        same_device = profiled.like is self._device.like
        if step.whole and same_device and not spoilt:
            self._tries = 0
            context.pending.add(
                step, [profiled.clock], functools.partial(self._read, step, profiled), self._account
            )

    def _read(self, step: LoopStep, profiled: ProfiledStep) -> None:
        if step.continues:
            return
        figures, now = profiled.figures(), monotonic()
        self._tree.steps.append(figures)
        self._number, self._activation_bytes = max(0, step.number or 0), figures.activation_bytes
        self._unpublished = True
        # Ever more rarely, so that a long run's profiles do not fill its recording.
        silence_s = (
            1.0 if self._in_view else min(max(1.0, self._published_at - self._began), _LONGEST_SILENCE_S)
        )
        if self._timed or len(self._tree.steps) == 1 or now - self._published_at >= silence_s:
            self._publish()

    def _publish(self) -> None:
        publisher, self._unpublished, self._published_at = self.context.publisher, False, monotonic()
        publisher.put(Profile(publisher.rank, self._number, len(self._tree.steps), self._tree.rows()))
        self._publish_split()

    def _publish_split(self) -> None:
        models, publisher, place = self.context.models, self.context.publisher, self._place
        weights, state = memory_split.weight_bytes(models, place), memory_split.optimizer_bytes(models, place)
        if weights:
            split = weights, self._gradient_bytes, state, self._activation_bytes
            publisher.put(MemorySplit(publisher.rank, self._number, *split))

    def at_exit(self, error: BaseException | None) -> None:
        """A job that has run out of memory may have done so before its first profile."""
        if not self.context.models.all:  # The job has dropped them, so what was published says more.
            return
        with quiet():
            if self._unpublished:
                self._publish()
            elif error is not None and not self._tree.steps:
                self._gradient_bytes = memory_split.gradient_bytes(self.context.models, self._place)
                self._publish_split()

    def stop(self) -> bool:
        profiled, self._profiled = self._profiled, None
        if profiled is not None:
            profiled.release()
        return True
