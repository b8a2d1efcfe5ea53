"""The task that decides on which steps peak memory is measured, and publishes the highest."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from typing import TYPE_CHECKING

import torch
from torch import nn

from ....events import Done, PeakMemory
from ....feed import request
from ...budget.accounts import HOOK_S, NODE_HOOK_S
from ...hooks.internals import next_sequence_nr, quiet
from ...job.models import Site
from ...job.timeline import Timeline
from ...job.updates import Update
from ...kernels import capturing
from ...steps.job_device import JobDevice
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, ModelCall, ModuleWatch, Passes, Task

if TYPE_CHECKING:
    from .ledger import Entry
    from .measured_step import MeasuredStep

_KIND = "peak"
# Of the budget: for a recording's first measurement, for its later ones, and while a viewer shows the profile.
_FIRST_SHARE = 0.25
_SHARE = 0.02
_SHARE_IN_VIEW = 0.1
_FIRST_STEP = 5  # Of those watched. The first few are busy with other checks.
_MIN_GAP_STEPS = 64
_MODULE_S = 200 * HOOK_S  # To measure a module, with its weights and nodes.


class Peak(Task):
    """Measures when a viewer asks, and within the budget while a job is recorded. Otherwise it costs nothing."""

    JOINS = False
    SENDS = (PeakMemory,)

    def __init__(self, context: Context, device: JobDevice) -> None:
        super().__init__(context)
        self._device = device
        self._account = context.budget.open()
        self._served: Counter[str] = Counter()  # The steps that have been measured for each request.
        self._watched_from: int | None = None  # A clock.
        self._measured_at: int | None = None
        self._shown = False  # A step has been measured for the viewer that shows the profile.
        self._wanted = False  # The step under way is to be measured.
        self._first_nr = 0  # Autograd's sequence number as it began.
        self._measured: MeasuredStep | None = None
        self._left_over: list[Entry] = []  # The activations that outlived the latest measured step.
        self._highest: PeakMemory | None = None

    def _open_tasks(self) -> list[request.Task]:
        tasks = self.context.requests.orders.tasks
        return [task for task in tasks if task.kind == _KIND and self._served[task.id] < task.steps]

    def due_in(self, clock: int) -> int | None:
        orders = self.context.requests.orders
        in_view = orders.profile and not orders.profile_each_step
        self._shown = self._shown and in_view
        if self._open_tasks() or (in_view and not self._shown):
            return 0
        if orders.profile_each_step or not (in_view or orders.directory):
            return None
        if self._watched_from is None:
            self._watched_from = clock
        if self._measured_at is None:
            due_at = self._watched_from + max(_FIRST_STEP, self._steps_to_afford(_FIRST_SHARE))
        else:
            share = _SHARE_IN_VIEW if in_view else _SHARE
            due_at = self._measured_at + max(_MIN_GAP_STEPS, self._steps_to_afford(share))
        return max(0, due_at - clock)

    def _steps_to_afford(self, share: float) -> int:
        cost_s = self._account.cost_s or len(self.context.models.sites) * _MODULE_S
        return math.ceil(cost_s / (share * self.context.budget.shared_s))

    def begin_step(self, step: LoopStep) -> None:
        self.stop()
        self._wanted = step.whole and not step.mixed
        if self._wanted:
            self._account.begin()
            passes = step.attached(Passes)
            passes.timeline = passes.timeline or Timeline()
            passes.watches.append(ModuleWatch(None, self._on_output))
            self._first_nr = next_sequence_nr()

    def _measurement(self, step: LoopStep) -> MeasuredStep | None:
        """Returns the step's measurement. It begins at the first training pass, so that validation is left out."""
        if self._wanted and self._measured is None and not capturing():
            from .measured_step import MeasuredStep

            context = self.context
            self._device.look(None)
            like = self._device.like
            device = torch.device("cpu") if like is None else like.device
            timeline = step.attached(Passes).timeline or Timeline()
            self._measured = MeasuredStep(context.models, context.guard, timeline, device, self._first_nr)
            self._measured.ledger.carry_over(self._left_over)
        return self._measured

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        with self._account, quiet():
            self._measurement(step)

    def _on_output(self, site: Site, module: nn.Module, output: object) -> None:
        if self._measured is not None:
            with self._account:
                self._measured.on_output(site, module, output)

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        with self._account, quiet():
            if measured := self._measurement(step):
                measured.before_backward(backward.losses)

    def after_backward(self, step: LoopStep) -> None:
        if self._measured is not None:
            with self._account, quiet():
                self._measured.after_backward()

    def before_update(self, step: LoopStep, update: Update) -> None:
        if self._measured is not None:
            self._measured.before_update()

    def after_update(self, step: LoopStep, update: Update) -> None:
        if self._measured is not None:
            with self._account, quiet():
                self._measured.after_update()

    def end_step(self, step: LoopStep) -> None:
        measured = self._measured
        wanted = self._wanted
        self.stop()
        if not wanted:
            return
        self._measured_at = step.clock
        self._shown = True
        tasks = self._open_tasks()
        self._served.update(task.id for task in tasks)
        peak = None
        if measured is not None and measured.backwards:
            with self._account:
                peak = self._peak_of(measured)
                self._left_over = measured.ledger.activations()
        done = [task.id for task in tasks if self._served[task.id] == task.steps]
        self.context.pending.add(step, (), functools.partial(self._publish, step, peak, done))

    def _peak_of(self, measured: MeasuredStep) -> PeakMemory:
        ledger = measured.ledger
        unseen_s = measured.nodes * NODE_HOOK_S
        self.context.budget.add_unseen(unseen_s)
        self._account.charge(measured.nodes_s + unseen_s + self.context.budget.module_hooks_s)
        moment, parts = ledger.peak()
        allocator = ledger.moments[-1].allocator
        return PeakMemory(
            rank=self.context.publisher.rank,
            step=0,
            device=str(ledger.device),
            phase=moment.phase,
            module=moment.module,
            node=moment.node,
            parts=parts,
            allocator_peak_bytes=None if allocator is None else allocator.peak,
        )

    def _publish(self, step: LoopStep, peak: PeakMemory | None, done: list[str]) -> None:
        publisher = self.context.publisher
        if peak is not None and peak.nbytes > (self._highest.nbytes if self._highest else 0):
            self._highest = dataclasses.replace(peak, step=max(0, step.number or 0))
            publisher.put(self._highest)
        for task_id in done:
            publisher.put(Done(publisher.rank, task_id))

    def stop(self) -> bool:
        if self._measured is not None:
            self._measured.release()
        self._measured = None
        self._wanted = False
        return True
