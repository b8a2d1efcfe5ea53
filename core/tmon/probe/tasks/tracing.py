"""Turns op tracing on and off: for traces, scripts and dumps, and for hunts.

Only a user starts these, so the modules that do the work are imported when one does.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from torch import Tensor

from ..hooks import internals
from ..job.timeline import Timeline
from ..job.updates import Update
from ..steps.records import LoopStep
from ..steps.task import Backward, Context, Figures, ModelCall, Passes, Task
from .faults import Faults

if TYPE_CHECKING:
    from .icefall.diagnostics import Diagnostics
    from .nan.hunt.fault_hunts import FaultHunts
    from .trace.listener import Listener
    from .trace.requested_work import RequestedWork
    from .trace.tracer import Tracer

# The status goes on saying that ops are traced for this long, so that a viewer sees a trace of one step.
_SHOWN_FOR_S = 1.5


class Tracing(Task):
    """Runs the tracer on the steps that need it.

    A trace begins at a step's first module. A hunt begins as the step before ends, to see the batch being made.
    """

    JOINS = False

    def __init__(self, context: Context, faults: Faults) -> None:
        super().__init__(context)
        self._faults = faults
        self._work: RequestedWork | None = None
        self._tracer: Tracer | None = None
        self._fault_hunts: FaultHunts | None = None
        self._listeners: list[Listener] = []  # Of the step under way.
        self._reason = ""
        self._traced_at = 0.0
        self._modules_hidden = False  # As under torch.compile, where no hook marks a step's first module.
        self._job_ended = False

    def diagnostics(self) -> list[Diagnostics]:
        return self._work.diagnostics() if self._work is not None else []

    def due_in(self, clock: int) -> int | None:
        orders = self.context.requests.orders
        mode_is_on = self._tracer is not None and self._tracer.mode.entered
        has_work = bool(orders.tasks) if self._work is None else self._work.has_work(orders)
        if orders.hunt or has_work or mode_is_on or self._faults.hunter is not None:
            return 0
        if not orders.hunt_on_fault:
            return None
        if self._fault_hunts is None:
            return None if self._faults.unexplained_step is None else 0
        return self._fault_hunts.due_in(clock)

    def begin_step(self, step: LoopStep) -> None:
        whole = step.whole and not step.mixed
        listeners = self._begin_work(whole)
        self._listeners = [each for _, each in listeners]
        self._reason = listeners[0][0] if listeners else ""
        self._begin_hunt(step, whole)
        if self._listeners or self._work:
            passes = step.attached(Passes)
            passes.timeline = passes.timeline or Timeline()
        if self._listeners and self._modules_hidden:
            self._trace(step, "forward")
        elif self._listeners and not listeners:
            self._trace(step, "data")

    def _begin_work(self, whole: bool) -> list[tuple[str, Listener]]:
        requests = self.context.requests
        if self._work is None and requests.orders.tasks:
            from .trace.requested_work import RequestedWork

            self._work = RequestedWork(self.context.publisher, requests)
        return [] if self._work is None else self._work.begin_step(requests.orders, whole)

    def _begin_hunt(self, step: LoopStep, whole: bool) -> None:
        context = self.context
        orders = context.requests.orders
        earlier = self._faults.hunter
        self._faults.hunter = None
        after_fault = self._plan_fault_hunt(step.clock)
        if not (orders.hunt or after_fault) or not whole or self._faults.poisoned:
            return
        from .nan.hunt.hunter import Hunter

        self._faults.hunter = Hunter(context.models, orders.directory, earlier)
        self._listeners.append(self._faults.hunter)
        self._reason = "hunt"
        if not orders.hunt:
            text = "A hunt followed the fault (--hunt-on-fault), which can change the last bits of results."
            context.publisher.note("hunt", text)

    def _plan_fault_hunt(self, clock: int) -> bool:
        """Returns whether this step is to be hunted because of an earlier fault."""
        if not self.context.requests.orders.hunt_on_fault:
            self._fault_hunts = None
            return False
        if self._fault_hunts is None:
            from .nan.hunt.fault_hunts import FaultHunts

            self._fault_hunts = FaultHunts(self._faults, self.context.budget)
        self._fault_hunts.plan(clock)
        return self._fault_hunts.running

    def _trace(self, step: LoopStep, phase: str) -> None:
        context = self.context
        if self._tracer is None:
            from .trace.tracer import Tracer

            self._tracer = Tracer(context.guard)
        refusal = self._tracer.refusal()
        context.publisher.note("tracing", refusal and f"Ops cannot be traced: {refusal}.")
        if refusal:
            self._give_up(refusal)
            return
        timeline = step.attached(Passes).timeline or Timeline()
        if self._tracer.begin(self._listeners, timeline, context.models):
            context.requests.tracing = self._reason
            self._tracer.begin_phase(phase)

    def _give_up(self, refusal: str) -> None:
        self._faults.hunter = None
        self._listeners = []
        if self._fault_hunts is not None:
            self._fault_hunts.cancel()
        if self._work is not None:
            self._work.end_those_that_trace(refusal)

    def _active(self) -> Tracer | None:
        return self._tracer if self._tracer is not None and self._tracer.active else None

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        """Pauses, since validation between two steps is no part of either."""
        step = self.context.tracker.step
        tracer = self._active()
        if tracer is not None and step is not None and not step.turns[0].passes:
            tracer.pause()

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        if tracer := self._active():
            tracer.begin_phase("forward")
        elif self._listeners and step.attached(Passes).seen == 1:
            self._trace(step, "forward")

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        if tracer := self._active():
            tracer.begin_phase("backward")
        elif self._listeners and step.turns[0].passes == 1:
            self._trace(step, "backward")

    def after_backward(self, step: LoopStep) -> None:
        if tracer := self._active():
            tracer.begin_phase("optimizer")

    def on_gradients(self, step: LoopStep, only: list[Tensor] | None) -> None:
        if only is not None and (tracer := self._active()):
            tracer.begin_update_in_backward()

    def after_update(self, step: LoopStep, update: Update) -> None:
        if tracer := self._active():
            tracer.note_update()

    def end_step(self, step: LoopStep) -> None:
        context = self.context
        self._note_hidden_modules(step)
        calls = []
        if self._tracer is not None:
            calls = self._tracer.end()
            spent_s = self._tracer.take_spent_s()
            context.budget.add_tracing(spent_s)
            hunts = self._fault_hunts
            if hunts is not None and hunts.running and not context.requests.orders.hunt:
                hunts.charge(spent_s)
        if self._faults.hunter is not None:
            # Polling this has the step's last ops judged, which releases their tensors.
            context.pending.add(None, [self._faults.hunter.judged()], lambda: None)
        if self._listeners:
            self._traced_at = time.monotonic()
            self._listeners = []
        if self._work is not None and step.is_own and step.number is not None:
            self._work.end_step(calls, step.number, step.attached(Figures).values.get("epoch"))

    def _note_hidden_modules(self, step: LoopStep) -> None:
        passes = step.attached(Passes)
        if passes.seen:
            self._modules_hidden = False
        elif not passes.missed and step.turns[0].backwards:
            self._modules_hidden = step.whole or not self.context.models.sites or internals.has_compiled()

    def tend(self) -> None:
        if not self._listeners and time.monotonic() > self._traced_at + _SHOWN_FOR_S:
            self.context.requests.tracing = ""

    def at_exit(self, error: BaseException | None) -> None:
        self._job_ended = True

    def stop(self) -> bool:
        """Stops tracing. Only the training thread can take the dispatch mode off, so another has to ask it to."""
        if self._work is not None:
            self._work.stop(self._job_ended)
        self._faults.hunter = None
        self._listeners = []
        self.context.requests.tracing = ""
        if self._tracer is None:
            return True
        self._tracer.end()
        self._tracer.mode.leave_soon()
        return not self._tracer.mode.entered

    def abandon(self) -> None:
        if self._work is not None:
            self._work.abandon()
        if self._tracer is not None:
            self._tracer.end()
