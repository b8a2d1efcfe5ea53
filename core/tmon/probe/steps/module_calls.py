"""The hooks on modules. They tell training from validation, and hand calls to the tasks that watch them.

A hook on each of a thousand modules would take the whole budget. So on a big model every module is hooked
only while some task asks for it. Otherwise one hook sees the first call of a pass, and removes itself.
"""

from __future__ import annotations

from collections.abc import Collection
from threading import get_ident
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from ..hooks import frames, internals
from ..hooks.guard import Hook
from ..hooks.hooks import Patch
from ..hooks.internals import never_compiled, next_sequence_nr
from ..job import ranks
from ..job.models import Site
from ..job.references import TensorReference, restored, weakly, weakly_by_name
from ..job.scope import is_listable
from ..job.timeline import Timeline
from ..kernels import capturing
from .batches import input_sizes
from .hook_cost import HookCost
from .lifecycle import Lifecycle
from .log import IRREGULAR
from .model_inputs import inputs_of
from .records import LoopStep, Phase, SinceBackward
from .routine import Point
from .task import ModelCall, Passes, Task

# A job that calls its model again and again for this long, and never backward, is not training.
_FORWARD_ONLY_S = 5.0
_LOOK_AT_VALIDATION_S = 1.0
_MAX_REGULAR_MODULES = 64
_FEW_MODULES = 64  # Hooks on so few cost too little to be taken off for a validation.
_MAX_KEPT_PASSES = 64
_MAX_COPIED_INPUTS = 8
_UNKNOWN = None, False, False
_NO_MODULE = nn.Module()
_MODULE_CALL = internals.module_call_code()


class ModuleCalls:
    """Owns the module hooks, and the timeline of the pass under way."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._context = context = lifecycle.context
        self._account = context.budget.open(every_step_share=0.25, periodic_share=0.02)
        self._cost = HookCost()
        self._timeline = self._no_timeline = Timeline()  # The latter stays empty.
        self._passes = Passes()  # Those that the hooks are serving: a step's, or a validation pass.
        self._latest_passes = Passes()  # Of the latest attended step.
        self._usual_calls = 0  # Outermost ones, on the step before that.
        self._validating = False
        self._watched: Collection[str] | None = ()  # The names that some watch has; None for all.
        self._inputs_watched = False
        self._unsure = True  # The hooks may have come on in the middle of a pass.
        self._stays_hooked = False  # Through validation, since the last step that needed us was missed.
        self._forward_only = False
        self._first_pass_at = self._looked_at = 0.0
        # By id, the modules that have begun a training pass: each one's site, mode, and whether it took keywords.
        self._regular: dict[int, tuple[Site, bool, bool]] = {}
        self.first = context.log.hook(
            Point.FORWARD, self._read_call, self._replay_call, self._on_first_call, inlined=False
        )
        self._enter, self._leave = self._quick_hooks(
            context.guard(self._on_enter), context.guard(self._on_leave)
        )
        self._on_train: Patch | None = None
        lifecycle.phases.watch_next_pass = self._watch_next_pass

    def start(self) -> None:
        self._context.hooks.modules.set(self._enter, self._leave)

    # ---- Which hooks are on ----

    @property
    def _always_hooked(self) -> bool:
        return self._account.period == 1

    def begin_step(self, step: LoopStep) -> None:
        self._usual_calls = self._latest_passes.seen
        passes = self._latest_passes = step.attached(Passes)
        wanted = self._account.due(step.clock) or passes.watches or not self._context.models.run_order
        if wanted and not self._context.log.late:
            passes.timeline = passes.timeline or Timeline()
            passes.timeline.may_hold_hooks |= not step.whole or self._context.models.saves_through_hooks
        self._unsure = not step.whole and self._unsure
        self._serve(passes, validating=False)
        self.arm()

    def arm(self) -> None:
        """Puts on the hooks that the next forward pass needs."""
        every_module = self._passes.timeline is not None
        self._context.hooks.modules.set(*((self._enter, self._leave) if every_module else (self.first, None)))

    def before_logging(self) -> None:
        self._serve(Passes(), validating=False)
        self.arm()

    def before_backward(self, step: LoopStep) -> None:
        passes = step.attached(Passes)
        self._forward_only = self._unsure = False
        self._serve(passes, validating=False)
        self._timeline.stack.clear()
        if not self._always_hooked:
            self._context.hooks.modules.set(None, None)
        if passes.timeline is None or passes.missed:
            return
        self._stays_hooked &= passes.validated
        calls = passes.timeline.end_pass()
        seconds = self._cost.end_pass(calls)
        self._charge(seconds, own=not passes.watches)
        if step.turn.whole and calls:
            self._account.estimate_s = seconds
            self._context.models.remember(passes.timeline)

    def _charge(self, seconds: float, own: bool) -> None:
        self._context.budget.add_unseen(seconds)
        self._context.budget.module_hooks_s = 0.0 if self._always_hooked else seconds
        if own or self._always_hooked:
            self._account.charge(seconds)
        else:
            self._account.spent_s += seconds  # The watchers plan for it.

    def tend(self) -> None:
        """During a long validation, takes a look now and then."""
        validating = self._context.tracker.phase is Phase.VALIDATION
        now = perf_counter()
        if validating and self._context.hooks.modules.off and now > self._looked_at + _LOOK_AT_VALIDATION_S:
            self._looked_at = now
            self._unsure = True
            self._context.hooks.modules.set(self.first, None)

    def _serve(self, passes: Passes, validating: bool) -> None:
        """Has the hooks report to these passes from now on."""
        self._passes = passes
        self._validating = validating
        self._timeline = passes.timeline or self._no_timeline
        watches = passes.watches
        self._inputs_watched = bool(watches) and any(watch.on_input for watch in watches)
        if not watches:
            self._watched = ()
        elif len(watches) == 1:
            self._watched = watches[0].names
        elif any(watch.names is None for watch in watches):
            self._watched = None
        else:
            self._watched = {name for watch in watches for name in watch.names or ()}

    # ---- The hooks ----

    def _quick_hooks(self, slow_enter: Hook, slow_leave: Hook) -> tuple[Hook, Hook]:
        """Makes the hooks on every module.

        For an inner one that nobody watches they only mark the timeline, and call nothing that can fail.
        """
        sites = self._context.models.sites
        tracker = self._context.tracker

        @never_compiled
        def enter(module: nn.Module, args: tuple[Any, ...]) -> None:
            if is_compiling():
                return
            timeline = self._timeline
            site = sites.get(id(module))
            if (
                timeline.stack
                and site
                and site.plain
                and not (self._inputs_watched and (self._watched is None or site.name in self._watched))
                and tracker.thread == get_ident()
            ):
                timeline.stack.append(site)
                timeline.numbers.append(next_sequence_nr())
                timeline.sites.append(site)
            else:
                slow_enter(module, args)

        @never_compiled
        def leave(module: nn.Module, args: object, output: object) -> None:
            if is_compiling():
                return
            timeline = self._timeline
            site = sites.get(id(module))
            watched = self._watched
            stack = timeline.stack
            unwatched = site is not None and watched is not None and site.name not in watched
            if unwatched and len(stack) > 1 and stack[-1] is site and tracker.thread == get_ident():
                del stack[-1]
                timeline.numbers.append(next_sequence_nr())
                timeline.sites.append(stack[-1])
            else:
                slow_leave(module, output)

        return enter, leave

    def _read_call(self, module: nn.Module, args: tuple[Any, ...]) -> object:
        """Reads the first call of a pass on a logged step."""
        site, training, takes_keywords = self._regular.get(id(module)) or _UNKNOWN
        context = self._context
        if (
            site is None
            or context.models.sites.get(id(module)) is not site
            or module.training is not training
        ):
            return IRREGULAR
        if not torch.is_grad_enabled() or internals.jit_tracing() or internals.transforms_active():
            return IRREGULAR
        if internals.function_modes_on():
            return IRREGULAR
        keywords = _keywords_of_call() if takes_keywords else None
        sizes = input_sizes(args, keywords)
        token_model = context.token_models.known.get(site)
        counts = None, None
        if token_model is not None:
            counts = self._lifecycle.tokens.read_inputs(token_model, args, keywords or {})
        inputs = context.latest_inputs[site] = [weakly(args), weakly_by_name(keywords) if keywords else None]
        context.log.held.append((site, next_sequence_nr(), inputs))
        context.hooks.modules.set_first(None)
        return counts + sizes

    def _replay_call(self, value: tuple[Any, ...]) -> None:
        site, began_nr, (args, keywords) = self._context.log.held.pop(0)
        step = self._context.tracker.forward()
        self._lifecycle.tokens.replay_inputs(step, site, *value[:2])
        passes = step.attached(Passes)
        passes.seen += 1
        passes.began_nr = began_nr
        with internals.quiet():
            _keep_inputs(passes, ModelCall(site, _NO_MODULE, restored(args), restored(keywords) or {}))
        self._lifecycle.phases.begin_forward(value[2:])
        self._context.hooks.modules.set(None, None)

    def _on_first_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        site = self._outermost(module) if self._lifecycle.ours() else None
        if site is None or site.model is None or not site.model.parameters:  # It is probably a transform.
            return
        if self._begin_pass(site, module, args):
            self._enter_module(site, module, args)

    def _on_enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        context = self._context
        stack = self._timeline.stack
        if (
            context.tracker.thread is None and not self._may_be_training(module)
        ) or not self._lifecycle.ours():
            return
        if stack:
            site: Site | None = context.models.sites.get(id(module)) or context.models.discover(
                module, stack[-1]
            )
        else:
            site = self._outermost(module)
        if site is not None and not site.ignored and (stack or self._begin_pass(site, module, args)):
            self._enter_module(site, module, args)

    def _enter_module(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._timeline.enter(site)
        if not self._inputs_watched or internals.jit_tracing():  # Even reading a shape would enter the trace.
            return
        for watch in self._passes.watches:
            if watch.on_input is not None and (watch.names is None or site.name in watch.names):
                watch.on_input(site, module, args)

    def _on_leave(self, module: nn.Module, output: object) -> None:
        site = self._context.models.sites.get(id(module))
        if site is None or self._context.tracker.thread != get_ident() or not self._timeline.leave(site):
            return
        is_watched = internals.graph_task_id() < 0 and not internals.jit_tracing()
        for watch in self._passes.watches if is_watched else ():
            if watch.on_output is not None and (watch.names is None or site.name in watch.names):
                watch.on_output(site, module, output)
        if self._validating and not self._timeline.stack:
            self._end_validation()

    def _may_be_training(self, module: nn.Module) -> bool:
        """A loader's threads and processes call modules too, as transforms."""
        if ranks.is_data_worker():
            self._context.guard.live = False
        return (
            self._context.guard.live and is_listable(module) and next(module.parameters(), None) is not None
        )

    def _outermost(self, module: nn.Module) -> Site | None:
        """The site of a call that starts a pass, or None for any other call."""
        if internals.jit_tracing() or internals.transforms_active() or capturing():
            return None
        if not hasattr(module, "training"):  # A frozen TorchScript module, which can only be a transform.
            return None
        models = self._context.models
        site = models.sites.get(id(module)) or models.discover(module, None)
        self._lifecycle.say_hello()
        if self._unsure and frames.count_of(_MODULE_CALL) > 1:
            return None
        self._unsure = False
        return None if site.ignored else site

    # ---- Passes ----

    def _begin_pass(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> bool:
        """Returns whether every module of this pass is to be hooked."""
        self._context.log.attend()
        tracker = self._context.tracker
        parameter_watch = self._lifecycle.parameter_watch
        call = ModelCall(site, module, args, _keywords_of_call())
        waits = tracker.by_hand and tracker.step is not None and tracker.step.turn.backwards
        since = parameter_watch.since_backward() if waits else SinceBackward.GRADS_ACCUMULATING
        if self._is_validation(site, module):
            tracker.validation(since)
            hooked = self._begin_validation(call)
        else:
            hooked = self._begin_forward(tracker.forward(since), call)
        self._context.hooks.modules.set(*((self._enter, self._leave) if hooked else (None, None)))
        return hooked and self._passes.timeline is not None

    def _begin_forward(self, step: LoopStep, call: ModelCall) -> bool:
        passes = step.attached(Passes)
        if self._passes is not passes:
            self._serve(passes, validating=False)
        passes.missed = False
        passes.seen += 1
        if passes.seen > self._usual_calls:  # The job may have skipped a batch whose loss was bad.
            self._lifecycle.schedule.join(step)
        if passes.began_nr is None:
            passes.began_nr = next_sequence_nr()
            self._cost.begin_pass()
        if passes.seen == 1:
            self._first_pass_at = perf_counter()
        idle = passes.seen > 3 and not step.turn.backwards and not self._context.models.optimizers
        if idle and perf_counter() - self._first_pass_at > _FORWARD_ONLY_S:
            self._forward_only = True
            self._context.tracker.abandon()
            self._context.tracker.validation()
            return self._begin_validation(call)
        if len(self._regular) > _MAX_REGULAR_MODULES:
            self._regular.clear()
            self._context.latest_inputs.clear()
        if torch.is_grad_enabled():
            self._regular[id(call.module)] = call.site, call.module.training, bool(call.kwargs)
            with internals.quiet():
                self._context.latest_inputs[call.site] = [weakly(call.args), weakly_by_name(call.kwargs)]
        with internals.quiet():
            _keep_inputs(passes, call)
        self._lifecycle.schedule.tell(Task.before_forward, step, call)
        return passes.timeline is not None

    def _begin_validation(self, call: ModelCall) -> bool:
        step = self._context.tracker.step
        passes = Passes()
        self._context.epochs.on_validation()
        self._lifecycle.schedule.tell(Task.before_validation, passes, call)
        self._lifecycle.collect()
        training = step.attached(Passes) if step else Passes()
        training.validated = True
        self._looked_at = perf_counter()
        needed = training.timeline is not None and (self._stays_hooked or training.seen > 0)
        if (
            passes.watches
            or needed
            or (self._always_hooked and len(self._context.models.sites) < _FEW_MODULES)
        ):
            passes.timeline = Timeline()
        elif not training.seen:
            training.missed = True
            self._stays_hooked |= training.timeline is not None
            self._wake_on_train()
        self._serve(passes, validating=True)
        return passes.timeline is not None

    def _end_validation(self) -> None:
        passes = self._passes
        if passes.timeline is not None:
            self._context.budget.add_unseen(passes.timeline.end_pass() * self._cost.call_s)
        if passes.watches:
            self._lifecycle.schedule.tell(Task.after_validation, passes)
            self._lifecycle.collect()

    def _wake_on_train(self) -> None:
        """Validation usually ends with `model.train()`, so that one call of it is wrapped."""
        if self._on_train is None:
            self._on_train = self._context.hooks.around(
                nn.Module, "train", self._context.guard(self._wake), None
            )
        self._on_train.apply()

    def _wake(self, *_: object) -> None:
        if self._on_train is not None and self._context.tracker.thread == get_ident():
            self._on_train.undo()
            self._watch_next_pass()

    def _watch_next_pass(self) -> None:
        if self._context.hooks.modules.off:
            self._unsure = True
            self._context.hooks.modules.set(self.first, None)

    def _is_validation(self, site: Site, module: nn.Module) -> bool:
        model = site.model
        step = self._context.tracker.step
        training = module.training
        begun = step is not None and step.turn.passes > 0
        # Inside a custom Function, as under reentrant checkpointing, grad mode is off even in training.
        in_function = internals.in_function_forward()
        if self._forward_only or not (torch.is_grad_enabled() or in_function):
            forwarding = begun and self._context.tracker.phase is Phase.FORWARD
            return self._forward_only or not training or not forwarding
        if model is not None and training:
            model.seen_training = True
        # Some jobs train a model in eval mode throughout.
        return not training and model is not None and model.seen_training and not begun


def _keep_inputs(passes: Passes, call: ModelCall) -> None:
    if len(passes.inputs) < _MAX_KEPT_PASSES:
        dense = [(name, each) for name, each in inputs_of(call) if TensorReference.accepts(each)]
        copies = len(dense) <= _MAX_COPIED_INPUTS
        passes.inputs.append([(call.site, name, TensorReference(each, copies)) for name, each in dense])


def _keywords_of_call() -> dict[str, Any]:
    """The keyword arguments of the module's call. torch gives a global hook only the positional arguments.

    The others are variables of its caller.
    """
    keywords = frames.variables(next(frames.stack())).get("kwargs")
    return keywords if type(keywords) is dict else {}
