"""The hooks on backward, and on the loss scalers and the clipping around it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from ..hooks import internals
from ..hooks.hooks import Patch
from ..hooks.structure import tensors_in
from ..job.scalers import Scalers
from ..job.updates import BY_HAND, Update
from ..kernels import capturing
from ..kernels.marker import Copy
from .grad_loops import GradLoop
from .lifecycle import Lifecycle
from .log import IRREGULAR
from .losses import Clippings, LossReadings
from .module_calls import ModuleCalls
from .pending import LoggedScalar, number_of
from .records import LoopStep, Phase, SinceBackward, Turn
from .routine import Point
from .task import Backward, Passes, Task
from .update_calls import UpdateCalls

Args = tuple[Any, ...]
Keywords = dict[str, Any]

_FORWARD = Phase.FORWARD  # Looking up a member of an enum is slow in some versions of Python.
_TURNS_BY_VALUE = 2
_FREED = "The loss is unknown, since the job frees what it passes to backward, as Megatron's pipeline does."


class BackwardCalls:
    """Follows each call of backward, whether through `torch.autograd.backward` or straight on the engine."""

    def __init__(self, lifecycle: Lifecycle, modules: ModuleCalls, updates: UpdateCalls) -> None:
        self._lifecycle = lifecycle
        self._context = lifecycle.context
        self._modules = modules
        self._updates = updates
        self._scalers = Scalers(self._context.hooks, self._context.guard, updates)
        self._step: LoopStep | None = None  # While a backward of ours runs.
        self._through_engine = False
        self._grad_loop = GradLoop(self._context.models)
        self._wraps_inner_calls = True
        self._is_scaled = False  # The latest attended backward was of a scaled loss.
        self._engine: Patch | None = None
        # The wrappers below `torch.autograd.backward`, which logged steps do without.
        self._inner: list[Patch] = []
        # By a logged step's hook, for the attended one that follows it.
        self._described: Backward | None = None
        self._loss = 0.0  # Of the logged step's micro-batches so far.
        self._by_value = _TURNS_BY_VALUE  # For how many more turns the parameter watch looks at values.
        self._may_rescale = False  # The job may yet change this turn's gradients before it clips them.

    def start(self) -> None:
        hooks = self._context.hooks
        guard = self._context.guard
        failed = guard(self._failed)
        log = self._context.log
        before = log.hook(Point.BACKWARD, self._read_call, self._replay_call, self._before)
        arm = functools.partial(hooks.modules.set_first, self._modules.first)
        after = log.hook(Point.BACKWARD_DONE, arm, self._replay_return, self._after)
        hooks.around(torch.autograd, "backward", before, after, failed)
        self._engine = hooks.around_engine(guard(self._before_engine), guard(self._after_engine), failed)
        self._inner = [self._engine]
        if hasattr(torch.autograd, "_engine_run_backward"):
            inner = guard(self._before_inner), guard(self._after_inner), failed
            self._inner.append(hooks.around(torch.autograd, "_engine_run_backward", *inner))
        self._scalers.start()
        listener = self._context.trainers.listener
        listener.before_backward = self._before
        listener.after_backward = self._after
        listener.backward_failed = self._failed
        clipped = log.hook(
            Point.CLIPPING, self._read_norm, self._replay_norm, self._after_norm, inlined=False
        )
        clipping = torch.nn.utils.clip_grad
        hooks.around_unless_compiled(clipping, "_get_total_norm", None, clipped)
        if not internals.SHOWS_UNPACK_HOOKS:
            context = torch.autograd.graph.saved_tensors_hooks
            hooks.around(context, "__enter__", guard(self._context.models.on_saved_tensor_hooks), None)

    def wrap_inner_calls(self, wanted: bool) -> None:
        if wanted == self._wraps_inner_calls:
            return
        self._wraps_inner_calls = wanted
        for patch in self._inner:
            patch.switch(wanted)
        self._scalers.wrap_steps(wanted, wanted or self._is_scaled)

    # ---- On logged steps ----

    def _read_call(self, args: Args, keywords: Keywords) -> object:
        context = self._context
        log = context.log
        is_first = len(log.entries) == log.routine.first_backward
        if not (
            internals.forward_grad_enabled() and (is_first or self._lifecycle.parameter_watch.has_gradients())
        ):
            return IRREGULAR
        root = args[0]
        if (
            type(root) is not Tensor
            or (args[1] if len(args) > 1 else keywords.get("grad_tensors")) is not None
        ):
            return IRREGULAR
        divisor = scale = None
        if self._scalers.scales:
            if not self._is_scaled:
                return IRREGULAR
            self._described = described = self.describe(args, keywords)
            (root,) = described.losses
            divisor = log.value_of(described.divisor)
            scale = log.value_of(described.scale)
        loss = log.value_of(root)
        if loss is IRREGULAR or divisor is IRREGULAR or scale is IRREGULAR:
            return IRREGULAR
        if type(loss) is float and type(divisor) is not Copy:
            self._loss = (0.0 if is_first else self._loss) + loss / (divisor or 1)
            if not -inf < self._loss < context.requests.loss_limit:
                return IRREGULAR
        elif divisor is None:
            self._await_loss(LoggedScalar(loss), self._described or Backward([root], None, None), is_first)
        self._described = None
        if is_first:
            context.epochs.read(context.tracker.next_number or 0)
        if context.tracker.phase is not _FORWARD:  # Otherwise that hook has taken itself off.
            context.hooks.modules.set_first(None)
        tokens = self._lifecycle.tokens
        return loss, divisor, scale, None if tokens.model is None else tokens.read_targets(root)

    def _await_loss(self, loss: LoggedScalar, backward: Backward, is_first: bool) -> None:
        """Has the step attended from inside backward, while its graph is whole, if its loss turns out to be bad."""
        context = self._context
        backward.replayed = True
        backward.end_nr = internals.next_sequence_nr()
        if is_first:
            turn = Turn(expected_backwards=context.log.routine.points.count(Point.BACKWARD))
            self._stand_in = LoopStep(context.tracker.next_number or 0, True, [turn], turn)
            self._loss = 0.0

        def look() -> None:
            self._loss += loss.values()[0]
            if not -inf < self._loss < context.requests.loss_limit:
                context.log.attend()
                self._lifecycle.schedule.tell(Task.before_backward, context.tracker.open(), backward)

        self._lifecycle.schedule.tell(Task.await_loss, self._stand_in, loss, backward.losses, look)

    def _replay_call(self, value: tuple[Any, Any, Any, Any]) -> None:
        step = self._begin(SinceBackward.GRADS_ACCUMULATING)
        self._updates.note_loop(step)
        self._lifecycle.phases.begin_backward()
        step.turn.attached(LossReadings).add(LoggedScalar(value[0]), *value[1:3])
        self._lifecycle.tokens.replay_targets(step, value[3])

    def _replay_return(self, _: None) -> None:
        step = self._context.tracker.open()
        self._step = None
        self._context.tracker.backward_done()
        self._lifecycle.parameter_watch.assume_written()
        self._lifecycle.phases.after_backward(step)
        step.attached(Passes).began_nr = None
        self._modules.arm()

    def _read_norm(self, args: Args, keywords: Keywords, norm: object) -> object:
        if (args[1] if len(args) > 1 else keywords.get("norm_type", 2)) != 2:
            return IRREGULAR
        value = self._context.log.value_of(norm)
        if value is IRREGULAR or (
            type(value) is float and not value < self._context.requests.grad_norm_limit
        ):
            return IRREGULAR
        return (value,)

    def _replay_norm(self, value: tuple[Any]) -> None:
        step = self._context.tracker.open()
        self._lifecycle.phases.before_clipping(step, None)
        step.turn.attached(Clippings).norms.append(number_of(value[0]))

    # ---- On attended steps ----

    def _before_inner(self, args: Args, keywords: Keywords) -> None:
        """A warning from C++ names the innermost Python frame, which must be torch's and not the engine's wrapper."""
        assert self._engine is not None
        self._engine.undo()
        self._before_engine(args, keywords)

    def _after_inner(self, *_: object) -> None:
        assert self._engine is not None
        self._engine.apply()
        self._after_engine()

    def _before_engine(self, args: Args, keywords: Keywords) -> None:
        if self._step is not None:
            return
        accumulates = keywords.get("accumulate_grad", args[6:7] == (True,))
        if accumulates or self._stands_for_backward(args):
            self._before(args[:2] if accumulates else args[:1], keywords, accumulates)
            self._through_engine = self._step is not None
            if self._step is not None:
                self._step.irregular = True
        elif self._lifecycle.ours() and not (capturing() or internals.in_function_forward()):
            self._context.tracker.other_pass()  # It is a call of `torch.autograd.grad`.

    def _stands_for_backward(self, args: Args) -> bool:
        context = self._context
        if context.optimizers.any_has_stepped:
            self._grad_loop.rule_out()
        known = self._grad_loop.found
        if not self._lifecycle.ours() or capturing() or not self._grad_loop.stands_for_backward(args):
            return False
        if not known:  # The step that has changed the weight is over.
            context.tracker.open().mixed = True
            context.tracker.updated(Update(BY_HAND))
        return True

    def _after_engine(self, *_: object) -> None:
        if self._through_engine:
            self._after()

    def _before(self, args: Args, keywords: Keywords, accumulates: bool = True) -> None:
        lifecycle = self._lifecycle
        context = self._context
        described = self._described
        self._described = None
        # A tiled loss calls backward for each tile, inside the forward of its custom Function.
        if internals.in_function_forward() or not lifecycle.ours(claims=True) or capturing():
            return
        context.log.attend()
        if accumulates:
            self._grad_loop.rule_out()
        tracker = context.tracker
        context.optimizers.before_backward()
        tracker.has_optimizer = context.optimizers.any_in_sight
        step = self._begin(self._since_backward())
        lifecycle.parameter_watch.before_backward()
        if step.turn.backwards == 1:
            self._updates.look_at_loop(step)
        backward = described or self.describe(args, keywords)
        backward.end_nr = internals.next_sequence_nr()
        self._is_scaled = backward.scale is not None
        step.irregular |= len(backward.losses) != 1 or bool(backward.weights)
        self._may_rescale = backward.scale is None
        if lifecycle.schedule.is_quiet and not self._is_usual(step, backward):
            lifecycle.schedule.join(step)
        lifecycle.schedule.tell(Task.before_backward, step, backward)

    def _since_backward(self) -> SinceBackward:
        """Returns what the job has done with the gradients of this turn's last backward, if it has had one."""
        tracker = self._context.tracker
        if tracker.step is None or not tracker.step.turn.backwards or tracker.step.turn.updates:
            return SinceBackward.GRADS_ACCUMULATING
        if tracker.by_hand and not self._lifecycle.parameter_watch:
            return SinceBackward.GRADS_CLEARED
        return self._lifecycle.parameter_watch.since_backward()

    def _is_usual(self, step: LoopStep, backward: Backward) -> bool:
        turn = step.turn
        if turn.evaluation or turn.backwards > turn.expected_backwards or backward.divisor is not None:
            return False
        limit = self._context.requests.loss_limit / turn.expected_backwards
        return len(backward.losses) == 1 and self._is_below(backward.losses[0], limit)

    def _is_below(self, number: object, limit: float) -> bool:
        """Whether a tensor is known, without waiting for a GPU, to be finite and below the limit."""
        value = self._context.log.value_of(number) if type(number) is Tensor and number.is_cpu else None
        return type(value) is float and -inf < value < limit

    def _begin(self, since: SinceBackward) -> LoopStep:
        step = self._step = self._context.tracker.backward(since)
        self._modules.before_backward(step)
        return step

    def describe(self, args: Args, keywords: Keywords) -> Backward:
        """Finds the losses in the arguments of a call of backward."""
        roots = [tensor for _, tensor in tensors_in(args[0] if args else keywords.get("tensors"))]
        given = args[1] if len(args) > 1 else keywords.get("grad_tensors")
        gradients = () if given is None else given if isinstance(given, list | tuple) else (given,)
        losses, divisor, scale = self._scalers.losses(roots) or self._context.trainers.losses(
            roots, gradients
        )
        if roots and not losses and self._context.trainers.driver is None:
            self._context.publisher.note("loss", _FREED)
        # A vector is a loss for each example. Anything larger is a pipeline stage's activations.
        kept = [tensor for tensor in losses if tensor.numel() == 1 or tensor.dim() == 1]
        return Backward(kept, divisor, scale, _weights_of(kept, losses, gradients) if gradients else ())

    def _after(self, *_: object) -> None:
        if self._lifecycle.ours() and not (capturing() or internals.in_function_forward()):
            self._context.log.attend()
        lifecycle = self._lifecycle
        tracker = self._context.tracker
        step = self._step
        if step is None or not lifecycle.ours():
            return
        self._step = None
        self._through_engine = False
        turn = step.turn
        tracker.backward_done()
        self._context.optimizers.after_backward()
        if turn.evaluation:
            self._by_value = _TURNS_BY_VALUE
        elif turn.backwards == 1:
            self._by_value -= 1
        lifecycle.parameter_watch.after_backward(by_value=tracker.by_hand or self._by_value >= 0)
        lifecycle.schedule.tell(Task.after_backward, step)
        lifecycle.gradients_told = self._context.trainers.driver is not None
        if self._updates.end_in_backward():
            return
        foreseen = turn.backwards >= turn.expected_backwards or tracker.by_hand
        if foreseen and turn.counts and not lifecycle.gradients_told:
            lifecycle.tell_of_gradients(step)
        self._modules.arm()

    def _failed(self) -> None:
        if self._lifecycle.ours() and not capturing():
            self._context.log.attend()
        if self._step is not None and self._lifecycle.ours():
            self._step = None
            self._through_engine = False
            self._context.tracker.backward_done()
            self._modules.arm()

    def _after_norm(self, args: Args, keywords: Keywords, norm: object) -> None:
        if not self._lifecycle.ours() or capturing():
            return
        self._context.log.attend()
        step = self._context.tracker.step
        if step is None or not step.turn.backwards:
            return
        # As when a summed loss's gradients are divided by a count of tokens. Those are the ones to measure.
        if self._may_rescale and step.turn.counts and not self._lifecycle.parameter_watch.untouched():
            self._lifecycle.tell_of_gradients(step)
        self._may_rescale = False
        self._lifecycle.tell_of_gradients_before_change()
        if isinstance(norm, Tensor) and (args[1] if len(args) > 1 else keywords.get("norm_type", 2)) == 2:
            if not self._is_below(norm, self._context.requests.grad_norm_limit):
                self._lifecycle.schedule.join(step)
            step.turn.attached(Clippings).norms.append(number_of(norm))
            self._lifecycle.schedule.tell(Task.before_clipping, step, norm)


def _weights_of(kept: list[Tensor], roots: list[Tensor], gradients: Sequence[object]) -> list[Tensor | None]:
    """The gradient that backward was given for each of the roots that are kept."""
    by_root = dict(zip(map(id, roots), gradients))
    weights = [by_root.get(id(loss)) for loss in kept]
    return [w if isinstance(w, Tensor) and w.shape == loss.shape else None for w, loss in zip(weights, kept)]
