"""Checks what no optimizer updates: buffers, frozen weights and averages, and all weights as they first were."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TYPE_CHECKING

from torch import Tensor

from ....events.numerics import Cause, NonFinite, Origin
from ...budget.accounts import Account
from ...hooks.internals import quiet
from ...hooks.weak import WeakSet
from ...job.models import Held, Model
from ...job.parameters import trained_parameters, values_of
from ...job.squares import Squares, squares_cost_s
from ...kernels import all_finite, readable, summarize
from ...steps.figures import TurnFigures
from ...steps.pending import PATIENCE_S
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, ModelCall, Passes, Task
from ..faults import MAX_NAMES, Faults, weight_harm
from .evidence import Evidence

if TYPE_CHECKING:
    from .hunt.hunter import Trail


class UntrainedCheck(Task):
    """Reads each model once as it is found, and its buffers and frozen weights as often as the budget allows.

    What is not finite from the start is taken for a mask, unless it is a NaN or a weight at +Inf.
    """

    SENDS = (NonFinite,)

    def __init__(self, context: Context, faults: Faults) -> None:
        super().__init__(context)
        self._faults = faults
        self._buffers = context.budget.open(every_step_share=0.1, periodic_share=0.03)
        self._frozen = context.budget.open(every_step_share=0.05, periodic_share=0.02)
        self._first_read: WeakSet[Model] = WeakSet()
        self._version = -1
        self._float_buffers: list[Held] = []
        self._untrained: list[Held] = []
        self._reported: set[str] = set()
        self._checked_at = {self._buffers: -1, self._frozen: -1}

    def due_in(self, clock: int) -> int | None:
        if self._version != self.context.models.version:
            return 0
        orders = self.context.requests.orders
        return min((orders.due_in(clock, account) for account, held in self._groups() if held), default=None)

    def _groups(self) -> tuple[tuple[Account, list[Held]], ...]:
        return (self._buffers, self._float_buffers), (self._frozen, self._untrained)

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        self._read_new_models(step)

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        self._read_new_models(None)

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        self._read_new_models(step)

    def _read_new_models(self, step: LoopStep | None) -> None:
        models = self.context.models
        if self._version == models.version:
            return
        self._version = models.version
        self._float_buffers = [held for held in models.buffers() if _is_float(held.get())]
        self._untrained = [held for held, p in models.parameters() if not p.requires_grad and _is_float(p)]
        for account, held in self._groups():
            account.estimate_s = squares_cost_s(self._tensors(held)) if held else 0.0
        for model in (model for model in models.all if model not in self._first_read):
            self._first_read.add(model)
            held = [each for each in (*model.parameters, *model.buffers) if _is_float(each.get())]
            with quiet():
                squares = self._squares(held)
                # Once for each model. Later, a mask could not be told from what the first step did.
                if squares.batch.wait(PATIENCE_S) and squares.bad():
                    self._judge_first_values(step, model, [held[at] for at in squares.bad()])

    def _tensors(self, held: list[Held]) -> list[Tensor]:
        return [tensor for each in held if (tensor := each.get()) is not None]

    def _squares(self, held: list[Held]) -> Squares:
        present = {at: tensor for at, each in enumerate(held) if (tensor := each.get()) is not None}
        return Squares(values_of(list(present.values()), self.context.models), list(present))

    def _judge_first_values(self, step: LoopStep | None, model: Model, bad: list[Held]) -> None:
        parameters = []
        buffers = []
        faults = self._faults
        for held, value in zip(bad, values_of(self._tensors(bad), self.context.models)):
            summary = None if (tensor := readable(value)) is None else summarize(tensor)
            if summary is not None and summary.spoilt and held in model.parameters:
                parameters.append(held)
                continue
            faults.masks.add(held.name)
            if summary is not None and summary.nan and held.key.startswith("running_"):
                buffers.append(f"{held.name}.buffer")
        self._reported.update(held.name for held in parameters)
        if faults.poisoned or not (parameters or buffers):
            return
        faults.harmed = {id(held.get()) for held in parameters}
        name = f"{parameters[0].name}.param_value" if parameters else buffers[0]
        module = parameters[0].site.name if parameters else None
        origin = Origin(Cause.BEFORE_WATCHING, None, module=module, tensor=name, names=(name,))
        harm = weight_harm(parameters, buffers=tuple(buffers[:MAX_NAMES]))

        def report() -> None:
            number = self.context.tracker.next_number if step is None else step.number
            faults.report(origin, harm, max(0, number or 0))

        self.context.pending.add(step, (), report)

    def end_step(self, step: LoopStep) -> None:
        self._read_new_models(step)
        requests = self.context.requests
        forced = requests.ending or requests.orders.forces(step.clock)
        for account, held in self._groups():
            if held and step.turn.updates and account.due(step.clock, forced):
                self._read(step, account, held)

    def at_exit(self, error: BaseException | None) -> None:
        """Checks the last steps, if they were left out."""
        self.context.pending.collect(wait=True)
        last = (self.context.tracker.next_number or 0) - 1
        for account, held in self._groups():
            if held and self._checked_at[account] < last:
                self._read(None, account, held)

    def _read(self, step: LoopStep | None, account: Account, everything: list[Held]) -> None:
        hunter = self._faults.hunter if account is self._buffers else None
        trail = None
        with account, quiet():
            held = [each for each in everything if each.name not in self._faults.masks]
            squares = self._squares(held)
            if hunter is not None and (not squares.batch.ready() or squares.bad()):
                trail = hunter.trail([each.get() for each in held], range(len(held)))
        conclude = functools.partial(self._conclude, step, account, held, squares, trail)
        self.context.pending.add(step, [squares.batch], conclude, account)

    def _conclude(
        self, step: LoopStep | None, account: Account, held: list[Held], squares: Squares, trail: Trail | None
    ) -> None:
        number = max(0, (self.context.tracker.next_number or 0) - 1 if step is None else step.number or 0)
        since = self._checked_at[account] + 1 or self._faults.first_step or 0
        self._checked_at[account] = number
        newly_bad = [held[at] for at in squares.bad() if held[at].name not in self._reported]
        self._reported.update(each.name for each in newly_bad)
        newly_bad = [each for each in newly_bad if not _is_mask(each)]
        if not newly_bad or self._faults.poisoned:
            return
        names = tuple(each.name for each in newly_bad)
        if account is self._frozen:
            origin = Origin(Cause.NO_OPTIMIZER, None, tensor=f"{names[0]}.param_value", names=names)
            harm = weight_harm(newly_bad)
        else:
            hunted = trail.origin(map(held.index, newly_bad)) if trail is not None else None
            origin = hunted or Origin(Cause.BUFFER, "forward", module=newly_bad[0].site.name)
            origin = dataclasses.replace(origin, tensor=f"{names[0]}.buffer")
            loss = None if step is None else step.turns[0].source.attached(TurnFigures).loss
            harm = weight_harm(
                [] if self._trained_weights_are_finite(step) else None,
                loss=None if loss is None else not math.isfinite(loss),
                buffers=tuple(f"{name}.buffer" for name in names[:MAX_NAMES]),
            )
        if origin.hunted:
            self._faults.hunt_succeeded = True
        self._faults.report(origin, harm, number, since=min(since, number))

    def _trained_weights_are_finite(self, step: LoopStep | None) -> bool:
        """Reads them now, unless that step has. If they are not, the check of the weights has its own fact to send."""
        evidence = None if step is None else step.turn.find(Evidence)
        readings = [] if evidence is None else evidence.weights
        if readings and all(each.batch.ready() and each.read() for each in readings):
            return not any(each.bad() for each in readings)
        models = self.context.models
        parameters = trained_parameters(models)
        squares = Squares(values_of(parameters, models), range(len(parameters)))
        return squares.batch.wait(PATIENCE_S) and bool(squares.read()) and not squares.bad()

    def stop(self) -> bool:
        self._float_buffers = []
        self._untrained = []
        return True


def _is_float(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point()


def _is_mask(held: Held) -> bool:
    """Whether a tensor that was read as bad holds only -Inf. One that is finite by now is no mask."""
    tensor = readable(held.get())
    return tensor is not None and not (summarize(tensor).spoilt or all_finite(tensor))
