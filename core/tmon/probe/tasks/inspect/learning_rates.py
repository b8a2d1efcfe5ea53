"""Gathers what the step rows do not show of each optimizer's learning rates: its scheduler, and its other groups."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from ....events import LearningRates, Scheduler, Subject
from ...hooks.frames import own_line
from ...job.updates import Update
from ...steps.pending import Number, batches_of, number_of, value_of
from ...steps.records import LoopStep
from ...steps.task import Context
from . import schedulers
from .inspection import Inspection, curve_name
from .rechecks import Rechecks

_UPDATES = 3  # A scheduler whose count rises in both gaps between three updates is stepped on every batch.
_MAX_OPTIMIZERS = 16


@dataclass(slots=True)
class _FoundScheduler:
    """A scheduler, and its count of calls at each update of this inspection."""

    scheduler: weakref.ref[Any]
    source: str | None
    is_a_stage: bool
    calls: list[int] = field(default_factory=list)


@dataclass(slots=True)
class _Optimizer:
    """What is known of one optimizer."""

    first_step: int
    source: str | None  # The line that calls its `step`.
    schedulers: list[_FoundScheduler] = field(default_factory=list)
    updates: int = 0  # In this inspection.


class LearningRateFacts(Inspection):
    """Reads each optimizer on three updates in a row. A learning rate that is a tensor is read late."""

    SUBJECT = Subject.LEARNING_RATES
    SENDS = (LearningRates,)

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._optimizers: dict[Hashable, _Optimizer] = {}

    def begin_inspection(self) -> None:
        for known in self._optimizers.values():
            known.updates = 0
            known.schedulers = [each for each in known.schedulers if each.scheduler() is not None]
            for found in known.schedulers:
                found.calls = []

    def end_inspected_step(self, step: LoopStep) -> None:
        updates = {update.key: update for turn in step.turns for update in turn.updates if update.optimizers}
        if step.number is not None:
            for update in updates.values():
                with self.account:
                    self._read(step, step.number, update)
        if any(0 < known.updates < _UPDATES for known in self._optimizers.values()):
            self.extend()

    def _read(self, step: LoopStep, number: int, update: Update) -> None:
        if update.key not in self._optimizers:
            if len(self._optimizers) >= _MAX_OPTIMIZERS:
                del self._optimizers[next(iter(self._optimizers))]
            self._optimizers[update.key] = _Optimizer(number, own_line())
        known = self._optimizers[update.key]
        known.updates += 1
        if known.updates == 1 and not known.schedulers:
            known.schedulers = [
                _FoundScheduler(
                    weakref.ref(scheduler), schedulers.line_that_steps(names), schedulers.STAGE in names
                )
                for scheduler, names in schedulers.schedulers_of(update.optimizers[0])
            ]
        for found in known.schedulers:
            scheduler = found.scheduler()
            if scheduler is not None and (calls := schedulers.calls_of(scheduler)) is not None:
                found.calls.append(calls)
        if known.updates == _UPDATES:
            self._describe(curve_name(step, update), number, known, update.groups)

    def _describe(self, name: str, number: int, known: _Optimizer, groups: list[Any]) -> None:
        stepped = [each for found in known.schedulers if (each := _stepped_on_every_batch(found, number))]
        # The fact has room for one scheduler. Of several that are chained, it gets one whose decay is known.
        decaying = [each for each in stepped if each.cosine_length or each.gamma]
        fact = LearningRates(
            self.rank,
            number,
            name,
            known.first_step,
            self.rechecks.attached_late,
            scheduler=next(iter(decaying or stepped), None),
            source=next((found.source for found in known.schedulers if found.source), known.source),
        )
        rates = [number_of(group.get("lr")) for group in groups]
        initial = [number_of(group.get("initial_lr")) for group in groups]
        send = functools.partial(self._send, fact, rates, initial)
        self.context.pending.add(None, batches_of([*rates, *initial]), send, self.account)

    def _send(self, fact: LearningRates, rates: list[Number], initial: list[Number]) -> None:
        values = [value_of(each) for each in rates]
        others = [value for value in values if value is not None and value != values[0]]
        initial_lr = max(filter(None, map(value_of, initial)), default=None)
        # One digit is kept, so that the fact is not sent again for each small change.
        other_lr = float(f"{max(others):.0e}") if others else None
        self.send(dataclasses.replace(fact, initial_lr=initial_lr, other_lr=other_lr))


def _stepped_on_every_batch(found: _FoundScheduler, number: int) -> Scheduler | None:
    scheduler = found.scheduler()
    calls_per_step = min((after - before for before, after in pairwise(found.calls)), default=0)
    if scheduler is None or calls_per_step <= 0:
        return None
    described = schedulers.describe(scheduler, calls_per_step, found.calls[-1] - calls_per_step * number)
    return dataclasses.replace(described, is_a_stage=found.is_a_stage)
