"""Shows each op of a traced step to the listeners, and runs it."""

from __future__ import annotations

import sys
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ....common.masking import masked
from ...budget.accounts import HOOK_S
from ...hooks import internals
from ...hooks.guard import Guard
from ...job.models import Models
from ...job.timeline import Timeline
from ...kernels import capturing
from .listener import Call, Listener, Operands, Several
from .mode import TracingMode
from .places import Places, in_inductor_call
from .schema import results, schema_of, tensors_of

# What torch spends on handing an op to Python and taking it back, which no clock of ours sees.
_UNSEEN_S = 7 * HOOK_S
# Until this has been imported no code of Inductor's can run, which saves looking at the stack for each op.
_INDUCTOR_RUNTIME = "torch._inductor.output_code"
_MAX_OPS = 300_000


class Tracer:
    """Shows each op of a step to its listeners, before and after it runs. Their faults never reach the job."""

    def __init__(self, guard: Guard) -> None:
        self.active = False
        self._guard = guard
        self.mode = TracingMode(self.run)
        self._listener: Listener = Several([])
        self._paused = False
        self._on_cuda = False
        self._places = Places(Timeline(), Models())
        self._spent_s = 0.0

    @staticmethod
    def refusal() -> str:
        """Returns why this job cannot be traced, if it cannot."""
        if internals.dispatch_stack_size is None:
            return "this torch lacks a private API that tracing needs"
        if internals.upsets_compiled_code():
            return "the job uses torch.compile, and this torch is too old to trace around it"
        return ""

    def begin(self, listeners: list[Listener], timeline: Timeline, models: Models) -> bool:
        """Starts to trace. Returns False if that cannot be done at this point of the step."""
        if not self.mode.enter():
            return False
        if not self._paused:
            self._listener = listeners[0] if len(listeners) == 1 else Several(listeners)
            self._listener.begin(timeline)
            self._places = Places(timeline, models)
        self._paused = False
        self._on_cuda = torch.cuda.is_initialized()
        self.active = True
        return True

    def begin_phase(self, phase: str) -> None:
        self.mode.enter()  # A block of the job's in which tracing began has turned the mode off as it ended.
        self._places.begin_phase(phase)

    def begin_update_in_backward(self) -> None:
        self._places.begin_update_in_backward()

    def note_update(self) -> None:
        self._places.note_update()

    def pause(self) -> None:
        """Stops tracing until the next `begin`, which goes on with the same step."""
        self.active = False
        self._paused = True
        self.mode.leave()

    def end(self) -> list[Call]:
        """Stops tracing, and returns the ops. A mode that cannot be taken off yet passes ops through."""
        calls = self._places.calls
        self.active = False
        self._paused = False
        self._listener = Several([])
        self._places = Places(Timeline(), Models())
        self.mode.leave()
        return calls

    def take_spent_s(self) -> float:
        spent_s = self._spent_s
        self._spent_s = 0.0
        return spent_s

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the job's op exactly once, with the listeners around it. Only its own exceptions come out."""
        began = perf_counter()
        call = None
        base = None
        try:
            schema = schema_of(op) if self.active else None
            if schema is not None and _INDUCTOR_RUNTIME in sys.modules and in_inductor_call():
                schema = None
            if schema is not None and not (self._on_cuda and capturing()):
                op = schema.run
                listener = self._listener
                if schema.one_view and not listener.needs_views and args:
                    self._places.add_view(schema)
                    base = args[0]
                else:
                    if kwargs or schema.takes_lists:
                        inputs = tensors_of((*args, *kwargs.values()))
                    else:
                        inputs = [value for value in args[: schema.tensors_end] if isinstance(value, Tensor)]
                    operands = Operands(args, kwargs, inputs)
                    placed = self._places.add(schema, inputs)
                    if placed.index < _MAX_OPS:
                        kept = listener.before(placed, operands)
                        call = placed
                    else:
                        self._give_up(f"the step has more than {_MAX_OPS:,} ops")
        except Exception as error:
            self._fail(error)
        op_began = perf_counter()
        returned = op(*args, **kwargs)
        host_s = perf_counter() - op_began
        try:
            if base is not None:
                listener.on_view(base, returned)
            elif call is not None:
                call.host_s = host_s
                listener.after(call, operands, results(call.schema, args, kwargs, returned), kept)
        except Exception as error:
            self._fail(error)
        self._spent_s += perf_counter() - began - host_s + _UNSEEN_S
        return returned

    def _fail(self, error: Exception) -> None:
        self._guard.handle(error)
        self._give_up(masked(repr(error)))

    def _give_up(self, why: str) -> None:
        self.active = False
        self._listener.interrupt(why)
