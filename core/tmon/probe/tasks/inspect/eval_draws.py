"""Finds dropout that stays active while its model is in eval mode."""

from __future__ import annotations

import dataclasses
import sys
from dataclasses import dataclass

import torch
from torch import nn

from ....events.randomness import EvalPasses
from ...hooks import internals
from ...hooks.structure import tensors_in
from ...hooks.weak import WeakTable
from ...steps.task import Context, ModelCall, ModuleWatch, Passes, Task
from .dropout_trace import DropoutTrace, RandomState
from .mode_layers import applies_dropout, is_training, runs_in_train_mode
from .pass_inputs import PassInput, input_of
from .rechecks import Rechecks

_TRACED_PASSES = 2
_MAX_MODULES = 16


@dataclass(slots=True)
class _ModuleHistory:
    """What is known of one module's passes in eval mode."""

    fact: EvalPasses
    is_settled: bool = False  # Its later passes need not be looked at.
    latest_step: int | None = None
    latest_input: PassInput | None = None


class EvalDraws(Task):
    """Compares the random state before and after a module's first pass in eval mode. It needs no training step.

    Sampling, as in a VAE, moves that state too. So if it has moved, the next passes are traced to find the
    functions that draw.
    """

    JOINS = False
    SENDS = (EvalPasses,)

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context)
        self._account = rechecks.account
        self._modules: WeakTable[nn.Module, _ModuleHistory] = WeakTable()
        self._modules_added = 0
        # Of the pass under way.
        self._current: _ModuleHistory | None = None
        self._state: RandomState | None = None
        self._trace: DropoutTrace | None = None

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        self.stop()
        known = self._modules.get(call.module) or self._add_module(call)
        if known is None or known.is_settled or runs_in_train_mode(call.module):
            return
        generator = _generator_of(call)
        if generator is None:
            self._settle(known, obstacle="device")
        elif self._repeats_a_batch(known, call):
            self._settle(known, repeats_a_batch=True)
        elif not known.fact.is_random or self._can_trace(known, call.module):
            self._current = known
            passes.watches.append(ModuleWatch(()))
            if known.fact.is_random:
                self._trace = DropoutTrace(generator, self.context.guard, passes)
            else:
                self._state = RandomState(generator)

    def _add_module(self, call: ModelCall) -> _ModuleHistory | None:
        model = call.site.model
        if self._modules_added >= _MAX_MODULES or model is None or not model.parameters:
            return None
        self._modules_added += 1
        fact = EvalPasses(self.context.publisher.rank, 0, call.site.name)
        return self._modules.setdefault(call.module, _ModuleHistory(fact))

    def _repeats_a_batch(self, known: _ModuleHistory, call: ModelCall) -> bool:
        """Notes the call's input, and returns whether the previous pass had the same, as in Monte Carlo dropout."""
        step = self.context.tracker.next_number
        earlier = known.latest_input if known.latest_step == step else None
        known.latest_step = step
        known.latest_input = given = input_of(call)
        return given is not None and earlier is not None and given.is_same(earlier)

    def _can_trace(self, known: _ModuleHistory, module: nn.Module) -> bool:
        """Returns whether the pass may be traced. If it may not, the fact is sent with the reason."""
        with self._account:
            modules = list(module.modules())
        if any(is_training(each) and applies_dropout(each) for each in modules):
            self._settle(known, has_dropout_in_train_mode=True)
        elif internals.has_compiled() or any(isinstance(each, torch.jit.ScriptModule) for each in modules):
            self._settle(known, obstacle="compiled")
        elif sys.getprofile() is not None or self.context.requests.tracing:
            self._send(known, obstacle="profiled")
            return False
        return not known.is_settled

    def after_validation(self, passes: Passes) -> None:
        known = self._current
        state = self._state
        trace = self._trace
        self.stop()
        if known is None:
            return
        if trace is not None:
            self._add_trace(known, trace)
        elif state is not None and state.has_moved():
            self._send(known, is_random=True)
        else:
            self._settle(known)

    def _add_trace(self, known: _ModuleHistory, trace: DropoutTrace) -> None:
        """Keeps only the draws that every traced pass has shown."""
        if trace.is_disturbed:
            self._settle(known, obstacle="threads", draws=())
            return
        draws = tuple(trace.draws.values())
        if known.fact.traced:
            earlier = {(each.function, each.source) for each in known.fact.draws}
            draws = tuple(each for each in draws if (each.function, each.source) in earlier)
        self._send(known, traced=known.fact.traced + 1, draws=draws, obstacle="")
        known.is_settled = not draws or known.fact.traced >= _TRACED_PASSES

    def _settle(self, known: _ModuleHistory, **changes: object) -> None:
        known.is_settled = True
        self._send(known, **changes)

    def _send(self, known: _ModuleHistory, **changes: object) -> None:
        fact = dataclasses.replace(known.fact, **changes)  # type: ignore[arg-type]
        if fact != known.fact or known.is_settled:
            known.fact = dataclasses.replace(fact, step=self.context.tracker.next_number or 0)
            self.context.publisher.put(known.fact)

    def stop(self) -> bool:
        if self._trace is not None:
            self._trace.stop()
        self._current = None
        self._state = None
        self._trace = None
        return True


def _generator_of(call: ModelCall) -> torch.Generator | None:
    """Returns the default generator of the device on which a call runs, or None for an unknown kind of device."""
    tensors = [each for _, each in tensors_in((call.args, call.kwargs))][:1]
    weight = next(call.module.parameters(), None)
    with internals.quiet():
        devices = [each.device for each in (weight, *tensors) if each is not None]
    for device in devices:
        if device.type == "cuda":
            return torch.cuda.default_generators[device.index]
    return torch.default_generator if all(device.type == "cpu" for device in devices) else None
