"""The dispatch mode that sees each op. It is on the training thread's stack only during a traced step."""

from __future__ import annotations

import bisect
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..job.models import Models
from ..job.timeline import Timeline
from ..kernels import capturing
from ..torch_api import frames, internals
from ..torch_api.guard import Guard
from ..torch_api.internals import current_node, never_compiled, next_sequence_nr, set_eval_frame
from .listener import Call, Listener, Operands, Several
from .schema import Schema, results, schema_of, tensors_of

# What torch spends on handing an op to Python and taking it back is seen by no clock of ours. It was
# measured to be about this many times our own first part of each op.
_UNSEEN_WORK = 2.5
_MOST_OPS = 300_000


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracer = tracer

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise compiled code runs eagerly from now on, or fails under fullgraph."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch's way of keeping Dynamo out imports it and costs more than the op. We have our own."""
        return False

    @never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        callback = set_eval_frame(None)
        try:
            return self.tracer.run(op, args, kwargs or {})
        finally:
            set_eval_frame(callback)


class Tracer:
    def __init__(self, guard: Guard) -> None:
        self.active = False
        self._guard = guard
        self._mode: Any = _Mode(self)
        self._entered = False
        self._listener: Listener = Several([])
        self._on_cuda = False
        self._timeline = Timeline()
        self._models = Models()
        self._phase = "forward"
        self._calls: list[Call] = []
        self._unclaimed = 0  # Where the ops begin that follow backward and that no update has followed.
        # Each forward op, and autograd's next sequence number once its node had been made.
        self._forward: list[Call] = []
        self._numbers: list[int] = []
        self._parameter_names: dict[int, str] | None = None
        self._spent_s = 0.0

    def begin(self, listeners: list[Listener], timeline: Timeline, models: Models) -> str:
        """Returns why not, if it cannot."""
        if internals.dispatch_stack_size is None:
            return "this torch lacks a private API that tracing needs"
        if internals.upsets_compiled_code():
            return "the job uses torch.compile, and this torch is too old to trace around it"
        if not self._entered:
            if internals.dispatch_stack_size():
                return "the job runs its steps inside a dispatch mode of its own"
            self._mode.__enter__()
            self._entered = True
        self._listener = listeners[0] if len(listeners) == 1 else Several(listeners)
        self._timeline, self._models, self._on_cuda = timeline, models, torch.cuda.is_initialized()
        self._phase, self._unclaimed, self._parameter_names = "forward", 0, None
        self._calls, self._forward, self._numbers = [], [], []
        self.active = True
        return ""

    def begin_phase(self, phase: str) -> None:
        if not internals.modes_are_called():
            # We entered inside one of torch's own scopes, which has since put back the state that it found.
            self._listener.interrupt("the step begins in a place where tracing cannot")
        if phase == "forward" and self._phase == "optimizer":  # No update came: that was the next batch.
            for call in self._calls[self._unclaimed :]:
                call.phase = "data" if call.phase == "optimizer" else call.phase
        self._phase, self._unclaimed = phase, len(self._calls)

    def note_update(self) -> None:
        self._unclaimed = len(self._calls)

    def end(self) -> list[Call]:
        calls = self._calls
        self.stop(may_leave_mode=True)
        return calls

    def stop(self, may_leave_mode: bool) -> bool:
        self.active = False
        self._calls, self._forward, self._numbers, self._listener = [], [], [], Several([])
        if self._entered and may_leave_mode and internals.dispatch_stack_size is not None:
            size = internals.dispatch_stack_size()
            if size and internals.dispatch_stack_at(size - 1) is self._mode:  # Not from under the job's own.
                self._mode.__exit__(None, None, None)
                self._entered = False
        return not self._entered

    def take_spent_s(self) -> float:
        spent_s, self._spent_s = self._spent_s, 0.0
        return spent_s

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        began = perf_counter()
        call = None
        try:
            if len(self._calls) == _MOST_OPS:
                self.active = False
                self._listener.interrupt(f"the step has more than {_MOST_OPS:,} ops")
            schema = schema_of(op) if self.active else None
            if schema is not None and not (self._on_cuda and capturing()):
                if kwargs or schema.takes_lists:
                    inputs = tensors_of((*args, *kwargs.values()))
                else:
                    inputs = [value for value in args if isinstance(value, Tensor)]
                operands = Operands(args, kwargs, inputs)
                listener, placed = self._listener, self._place(schema, inputs)
                self._spent_s += (perf_counter() - began) * _UNSEEN_WORK
                kept = listener.before(placed, operands)
                call = placed
        except Exception as error:
            self._fail(error)
        paused = perf_counter()
        returned = op(*args, **kwargs)
        if call is not None:
            began += perf_counter() - paused
            try:
                listener.after(call, operands, results(call.schema, args, kwargs, returned), kept)
            except Exception as error:
                self._fail(error)
            self._spent_s += perf_counter() - began
        return returned

    def _fail(self, error: Exception) -> None:
        self._guard.handle(error)
        self.active = False
        self._listener.interrupt(repr(error))

    def _place(self, schema: Schema, inputs: list[Tensor]) -> Call:
        node = current_node()
        index = len(self._calls)
        if node is not None:
            at = bisect.bisect_right(self._numbers, node._sequence_nr())
            if at < len(self._forward):
                origin = self._forward[at]
                call = Call(index, schema, "backward", origin.module, origin.source, origin)
            else:
                call = Call(index, schema, "backward", self._owner([getattr(node, "variable", None)]), None)
        elif self._phase == "optimizer":
            call = Call(index, schema, "optimizer", self._owner(inputs), frames.users_line())
        else:
            site = self._timeline.current
            call = Call(index, schema, self._phase, site.name if site else None, frames.users_line())
            if schema.short != "detach":  # Autograd's own, as it saves a result.
                # An op that changes a view gets its node only after it has run.
                late = bool(schema.writes and inputs and inputs[0]._is_view() and inputs[0].requires_grad)
                self._forward.append(call)
                self._numbers.append(next_sequence_nr() + late)
        self._calls.append(call)
        return call

    def _owner(self, tensors: list[Any]) -> str | None:
        """The module of a parameter, or of its gradient or its optimizer's state."""
        if self._parameter_names is None:
            names = self._parameter_names = {}
            for held, parameter in self._models.parameters():
                states = [optimizer.state.get(parameter) for optimizer in self._models.optimizers]
                related = [value for state in states if isinstance(state, dict) for value in state.values()]
                names.update(dict.fromkeys(map(id, (parameter, *related)), held.site.name))
        return self._parameter_names.get(id(tensors[0])) if tensors else None
