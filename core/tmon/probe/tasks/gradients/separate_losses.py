"""Tells apart the losses of optimizers that each have a backward of their own, and then step together."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from itertools import chain

from torch.optim import Optimizer

from ...hooks.weak import WeakTable
from ...job.held import OptimizerSlot, slots_of
from ...job.parameters import gradient_of, representatives_of
from ...job.scope import parameter_ids, parameters_of
from ...job.updates import Update
from ...steps.figures import OwnFigures, TurnFigures
from ...steps.losses import LossReadings
from ...steps.records import LoopStep, Turn
from ...steps.task import Backward, Context, Task
from .gradient_norm import GradientReadings

_MAX_OPTIMIZERS = 8

_Versions = list[tuple[int, int]]  # Each of a few gradients' id, and its count of changes in place.


@dataclass(slots=True)
class _Sources:
    """The backward calls of one turn that have written one optimizer's gradients."""

    versions: _Versions
    backwards: set[int] = field(default_factory=set)  # Counted from 0.
    changed: bool = False  # By the job, since the last of those. It has cleared them, or clipped them.


@dataclass(slots=True)
class GradientSources:
    """Each optimizer's sources by its id, as `turn.source.find(GradientSources)`. Only a job with several has them."""

    by_optimizer: dict[int, _Sources] = field(default_factory=dict)

    def own_of(self, update: Update, turn: Turn) -> _Sources | None:
        """None unless the optimizers divide the turn's backward calls among them, with none left over."""
        groups = {frozenset(each.backwards) for each in self.by_optimizer.values() if each.backwards}
        if len(groups) < 2 or turn.evaluation or sorted(chain(*groups)) != list(range(turn.backwards)):
            return None
        sources = self.by_optimizer.get(id(update.optimizers[0])) if update.optimizers else None
        return sources if sources and sources.backwards else None


class SeparateLosses(Task):
    """Watches a few gradients of each optimizer, to see which backward calls write them."""

    EVERY_STEP = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._representatives: WeakTable[Optimizer, list[OptimizerSlot]] = WeakTable()

    def _gradient_versions(self) -> list[tuple[int, _Versions]]:
        found = []
        for optimizer in self.context.models.optimizers:
            if optimizer not in self._representatives:
                trained = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
                chosen = set(map(id, representatives_of(trained)))
                slots = slots_of(optimizer, without=parameter_ids(optimizer) - chosen)
                self._representatives[optimizer] = list(slots)
            grads = [gradient_of(slot()) for slot in self._representatives.get(optimizer) or ()]
            found.append((id(optimizer), [(id(grad), grad._version) for grad in grads if grad is not None]))
        return found

    def due_in(self, clock: int) -> None:
        return None

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        if not 1 < len(self.context.models.optimizers) <= _MAX_OPTIMIZERS:
            return
        all_sources = step.turn.attached(GradientSources).by_optimizer
        for key, versions in self._gradient_versions():
            sources = all_sources.setdefault(key, _Sources(versions))
            sources.changed = sources.changed or versions != sources.versions
            sources.versions = versions

    def after_backward(self, step: LoopStep) -> None:
        all_sources = step.turn.find(GradientSources)
        if all_sources is None:
            return
        for key, versions in self._gradient_versions():
            sources = all_sources.by_optimizer.get(key)
            if sources and versions != sources.versions:
                earlier = set() if sources.changed else sources.backwards
                sources.backwards = earlier | {step.turn.backwards - 1}
                sources.versions = versions
                sources.changed = False

    def end_step(self, step: LoopStep) -> None:
        for turn in step.turns:
            all_sources = turn.source.find(GradientSources)
            if all_sources is None:
                continue
            for update in turn.updates:
                if sources := all_sources.own_of(update, turn.source):
                    read = functools.partial(_read, turn.source, update.key, sources, update.parameter_ids)
                    self.context.pending.add(step, (), read)

    def stop(self) -> bool:
        self._representatives = WeakTable()
        return True


def _read(turn: Turn, key: object, sources: _Sources, held: frozenset[int]) -> None:
    """Comes after the turn's losses and gradients have been read."""
    figures = turn.attached(TurnFigures)
    gradients = turn.attached(GradientReadings)
    pairs = (pair for each in gradients.squares for pair in zip(each.keys, each.values()))
    squares = [square for parameter, square in pairs if parameter in held and square != -1]
    # Gradients that the job changed before the last backward were read too late.
    known = squares and not (sources.changed or gradients.shards) and figures.grad_norm is not None
    norm = math.sqrt(sum(squares)) / (figures.scale or 1.0) if known else None
    figures.own[key] = OwnFigures(turn.attached(LossReadings).loss(sources.backwards), norm)
