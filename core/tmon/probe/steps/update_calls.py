"""The hooks on optimizers. However they are nested or driven, the tracker hears of one update at a time."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from ..frameworks.registry import PREPARING
from ..hooks import frames
from ..hooks.hooks import optimizer_depth
from ..hooks.internals import graph_task_id
from ..job.scope import innermost, parameters_of
from ..job.updates import IN_BACKWARD, Update
from ..kernels import capturing
from .lifecycle import Lifecycle
from .log import IRREGULAR
from .records import LoopStep, Phase
from .routine import Point
from .task import Figures, Task

Args = tuple[Any, ...]
Keywords = dict[str, Any]

_MAX_REHEARSALS = 3


class UpdateCalls:
    """Follows torch's optimizers, those that step inside backward, and engines."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._context = lifecycle.context
        self._update: Update | None = None  # The one under way.
        self._in_backward: Update | None = None
        self._in_engine = False
        self._scaler_waits = False  # It is in its `step`, and has not called the optimizer.
        self._looked: LoopStep | None = None
        self._idle_steps = 0  # Before training: steps without gradients that followed a forward pass.
        self._passes_seen = 0

    def start(self) -> None:
        log = self._context.log
        before = log.hook(Point.UPDATE, self._read_call, self._replay_call, self._before)
        after = log.hook(Point.UPDATED, self._read_return, self._replay_return, self._after)
        self._context.hooks.on_optimizers(before, after)
        listener = self._context.trainers.listener
        listener.on_gradients = self._on_finished_gradients
        listener.before_update = self._before_engine
        listener.after_update = self._after_engine
        listener.update_failed = self._engine_failed

    # ---- On logged steps ----

    def _read_call(self, optimizer: Optimizer, args: Args, keywords: Keywords) -> object:
        log = self._context.log
        if log.routine.optimizer() is not optimizer:
            return IRREGULAR
        lr = optimizer.param_groups[0].get("lr")
        if type(lr) is not float and (lr := log.value_of(lr)) is IRREGULAR:
            return IRREGULAR
        self._scaler_waits = False
        return lr, len(args) + len(keywords) > 1 and _has_closure(args, keywords)

    def _replay_call(self, value: tuple[Any, Any]) -> None:
        optimizer = self._context.log.routine.optimizer()
        if optimizer is not None:
            step = self._context.tracker.update(value[1])
            self._update = self._context.optimizers.update_of(optimizer)
            self._update.lr = value[0]
            self._lifecycle.phases.before_update(step, self._update)

    def _read_return(self, optimizer: Optimizer, *_: object) -> object:
        context = self._context
        if context.trainers.number not in (None, context.tracker.next_number):
            return IRREGULAR
        if "found_inf" not in optimizer.__dict__:
            return None
        found_inf = context.log.value_of(optimizer.__dict__["found_inf"])
        if found_inf is IRREGULAR or (type(found_inf) is float and found_inf):
            return IRREGULAR
        return (found_inf,)

    def _replay_return(self, value: tuple[Any] | None) -> None:
        """Ends a step whose own end was cut short, as by Ctrl-C."""
        update = self._update
        if update is not None:
            self._context.tracker.open().irregular = True  # Logging must not start during a replay.
            update.found_inf = value and value[0]
            self._end(update)

    def note_loop(self, step: LoopStep) -> None:
        """Takes the epoch that a logged step has read."""
        self._looked = step
        step.attached(Figures).values.setdefault("epoch", self._context.epochs.epoch)

    # ---- On attended steps ----

    def look_at_loop(self, step: LoopStep) -> None:
        """Reads the trainer's count and the epoch, while the training loop's frames are on the stack."""
        context = self._context
        self._looked = step
        stack = frames.callers()
        context.trainers.look(stack)
        step.attached(Figures).values.setdefault("epoch", context.epochs.look(stack, step.clock))

    def _begin(self, update: Update, closure: bool = False) -> None:
        self._context.log.attend()
        step = self._context.tracker.update(closure)
        if self._looked is not step:
            self.look_at_loop(step)
        self._update = update
        self._scaler_waits = False
        if update.skipped or not (closure or step.turn.backwards or step.turn.updates):
            self._lifecycle.schedule.join(step)
        if not closure:
            self._lifecycle.tell_of_gradients_before_change()
        self._lifecycle.schedule.tell(Task.before_update, step, update)

    def _end(self, update: Update) -> None:
        tracker = self._context.tracker
        self._update = None
        number = self._context.trainers.number
        update.note_parameters()
        update.number = update.number if number is None else number
        if tracker.step is not None:
            self._lifecycle.schedule.tell(Task.after_update, tracker.step, update)
            tracker.updated(update)

    # ---- torch's optimizers ----

    def _before(self, optimizer: Optimizer, args: Args, keywords: Keywords) -> None:
        if graph_task_id() >= 0:
            self._before_inside_backward(optimizer)
        elif (
            self._looked is None and _only_prepares(optimizer, args, keywords) and not self._keeps_stepping()
        ):
            return
        elif self._in_engine or not self._lifecycle.ours(claims=True) or capturing():
            self._scaler_waits = False
        elif optimizer_depth() > 1:
            self._context.log.attend()
            self._context.tracker.open().irregular = True
            if self._update is not None:
                self._context.optimizers.add_inner(self._update, optimizer)
        else:
            self._context.log.attend()
            update = self._context.optimizers.update_of(optimizer)
            self._update = None
            driver = self._context.trainers.driver
            if driver is None or not driver.drives(optimizer):
                self._begin(update, closure=_has_closure(args, keywords))

    def _keeps_stepping(self) -> bool:
        """Whether steps without gradients have followed several forward passes, as in a loop that lacks backward."""
        step = self._context.tracker.step
        passes = 0 if step is None else step.turn.passes
        if passes > self._passes_seen:
            self._idle_steps += 1
        self._passes_seen = passes
        return self._idle_steps > _MAX_REHEARSALS

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        if self._lifecycle.ours() and not capturing():
            self._context.log.attend()
        update = self._update
        if update is not None and not self._in_engine and self._lifecycle.ours() and optimizer_depth() <= 1:
            update.found_inf = getattr(optimizer, "found_inf", None)
            self._end(update)

    def _before_inside_backward(self, optimizer: Optimizer) -> None:
        """Notes an optimizer that steps inside backward.

        It may run on one of autograd's threads, while the training thread waits.
        """
        tracker = self._context.tracker
        if tracker.phase is not Phase.BACKWARD or capturing():
            return
        self._context.log.attend()
        if tracker.step is None:
            return
        if self._in_backward is None:
            self._in_backward = self._context.optimizers.update_of(optimizer, IN_BACKWARD)
            self._in_backward.references = []
        latest = self._in_backward.references[-1:]
        if not latest or latest[0]() is not optimizer:  # A subclass runs the hooks twice.
            self._in_backward.add(optimizer)
            self._context.models.optimizers.add(optimizer)
            self._lifecycle.tell_of_gradients(tracker.step, parameters_of(optimizer))

    def end_in_backward(self) -> bool:
        """Ends the turn if optimizers stepped inside the backward that has returned, and says whether they did."""
        update = self._in_backward
        self._in_backward = None
        if update is not None:
            self._lifecycle.gradients_told = True
            self._end(update)
        return update is not None

    # ---- Loss scalers ----

    def before_unscaling(self, optimizer: Optimizer) -> None:
        if not self._lifecycle.ours():
            return
        self._lifecycle.tell_of_gradients_before_change()
        if self._context.tracker.step is not None:
            self._lifecycle.schedule.tell(Task.before_unscaling, self._context.tracker.step, optimizer)

    def before_scaler_step(self) -> None:
        if self._lifecycle.ours(claims=True):
            self._scaler_waits = not self._in_engine

    def after_scaler_step(self, optimizer: Optimizer) -> None:
        if (
            self._scaler_waits
            and self._lifecycle.ours()
            and isinstance(optimizer, Optimizer)
            and not capturing()
        ):
            update = self._context.optimizers.update_of(innermost(optimizer))
            update.skipped = True
            self._begin(update)
            self._end(update)

    # ---- Libraries that finish the gradients or make the update themselves ----

    def _on_finished_gradients(self) -> None:
        step = self._context.tracker.step
        if step is not None and step.turn.backwards and not step.turn.updates and self._lifecycle.ours():
            self._lifecycle.tell_of_gradients(step)

    def _before_engine(self, key: int, lr: object) -> None:
        if self._lifecycle.ours(claims=True):
            self._begin(Update(key, "engine", lr=lr))
            self._in_engine = True

    def _after_engine(self, number: int, skipped: bool, norm: object) -> None:
        update = self._update
        self._in_engine = False
        if update is not None and self._lifecycle.ours():
            update.number = number
            update.skipped = skipped
            update.norm = norm
            self._end(update)

    def _engine_failed(self) -> None:
        self._update = None
        self._in_engine = False


def _has_closure(args: Args, keywords: Keywords) -> bool:
    return any(map(callable, (*args[1:], *keywords.values())))


def _only_prepares(optimizer: Optimizer, args: Args, keywords: Keywords) -> bool:
    """Returns whether a step before training only makes the optimizer's state, or quiets a scheduler's warning."""
    if any(frame.f_code.co_name in PREPARING for frame in frames.stack()):
        return True
    if _has_closure(args, keywords) or not type(optimizer).__module__.startswith("torch.optim."):
        return False
    return all(parameter.grad is None for parameter in parameters_of(optimizer))
