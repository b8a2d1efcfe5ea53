"""Tells apart the losses of optimizers that each have a backward of their own, and then step together."""

from __future__ import annotations

import functools
import math
import weakref
from dataclasses import dataclass, field
from itertools import chain

from torch.optim import Optimizer

from ...job.held import OptimizerSlot, slots_of
from ...job.parameters import gradient_of, representatives_of
from ...job.scope import parameter_ids, parameters_of
from ...job.updates import Update
from ...steps.figures import OwnFigures, TurnFigures
from ...steps.losses import LossReadings
from ...steps.records import LoopStep, Turn
from ...steps.task import Backward, Context, Task
from .gradient_norm import GradientReadings

_MOST_OPTIMIZERS = 8

_Stamp = list[tuple[int, int]]  # Each of a few gradients' id, and its count of changes in place.


@dataclass(slots=True)
class _Intake:
    """What one optimizer's gradients have taken in on one turn."""

    stamp: _Stamp
    backwards: set[int] = field(default_factory=set)  # Counted from 0.
    changed: bool = False  # By the job, since the last of those. It has cleared them, or clipped them.


@dataclass(slots=True)
class Intakes:
    """Each optimizer's intake by its id, as `turn.source.find(Intakes)`. Only a job with several has them."""

    by_optimizer: dict[int, _Intake] = field(default_factory=dict)

    def own_of(self, update: Update, turn: Turn) -> _Intake | None:
        """None unless the optimizers divide the turn's backward calls among them, with none left over."""
        groups = {frozenset(each.backwards) for each in self.by_optimizer.values() if each.backwards}
        if len(groups) < 2 or turn.evaluation or sorted(chain(*groups)) != list(range(turn.backwards)):
            return None
        intake = self.by_optimizer.get(id(update.optimizers[0])) if update.optimizers else None
        return intake if intake and intake.backwards else None


class SeparateLosses(Task):
    """Watches a few gradients of each optimizer, to see which backward calls write them."""

    EVERY_STEP = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._representatives: weakref.WeakKeyDictionary[Optimizer, list[OptimizerSlot]] = (
            weakref.WeakKeyDictionary()
        )

    def _stamps(self) -> list[tuple[int, _Stamp]]:
        stamps = []
        for optimizer in self.context.models.optimizers:
            if optimizer not in self._representatives:
                trained = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
                chosen = set(map(id, representatives_of(trained)))
                slots = slots_of(optimizer, without=parameter_ids(optimizer) - chosen)
                self._representatives[optimizer] = list(slots)
            grads = [gradient_of(slot()) for slot in self._representatives[optimizer]]
            stamps.append((id(optimizer), [(id(grad), grad._version) for grad in grads if grad is not None]))
        return stamps

    def due_in(self, clock: int) -> None:
        return None

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        if not 1 < len(self.context.models.optimizers) <= _MOST_OPTIMIZERS:
            return
        intakes = step.turn.attached(Intakes).by_optimizer
        for key, stamp in self._stamps():
            intake = intakes.setdefault(key, _Intake(stamp))
            intake.changed = intake.changed or stamp != intake.stamp
            intake.stamp = stamp

    def after_backward(self, step: LoopStep) -> None:
        intakes = step.turn.find(Intakes)
        if intakes is None:
            return
        for key, stamp in self._stamps():
            intake = intakes.by_optimizer.get(key)
            if intake and stamp != intake.stamp:
                earlier = set() if intake.changed else intake.backwards
                intake.backwards = earlier | {step.turn.backwards - 1}
                intake.stamp = stamp
                intake.changed = False

    def end_step(self, step: LoopStep) -> None:
        for turn in step.turns:
            intakes = turn.source.find(Intakes)
            if intakes is None:
                continue
            for update in turn.updates:
                if intake := intakes.own_of(update, turn.source):
                    read = functools.partial(_read, turn.source, update.key, intake, update.parameter_ids)
                    self.context.pending.add(step, (), read)

    def stop(self) -> bool:
        self._representatives.clear()
        return True


def _read(turn: Turn, key: object, intake: _Intake, held: frozenset[int]) -> None:
    """Comes after the turn's losses and gradients have been read."""
    figures = turn.attached(TurnFigures)
    gradients = turn.attached(GradientReadings)
    squares = [
        s for each in gradients.squares for k, s in zip(each.keys, each.values()) if k in held and s != -1
    ]
    # Gradients that the job changed before the last backward were read too late.
    known = squares and not (intake.changed or gradients.shards) and figures.grad_norm is not None
    norm = math.sqrt(sum(squares)) / (figures.scale or 1.0) if known else None
    figures.own[key] = OwnFigures(turn.attached(LossReadings).loss(intake.backwards), norm)
