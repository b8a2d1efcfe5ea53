"""Finds gradients that an update has used, and that the next backward adds to."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from dataclasses import dataclass, field

from ....events import GradientsReused, Outcome, Subject
from ...hooks.frames import own_line
from ...job.parameters import gradient_of, representatives_of
from ...job.squares import Squares
from ...job.updates import BY_HAND, IN_BACKWARD, Update
from ...steps.records import LoopStep
from ...steps.task import Backward, Context
from .inspection import Inspection
from .optimized import OptimizedParameters
from .rechecks import Rechecks

# How many updates of each optimizer are followed: usually, and once gradients have been seen to be reused.
_UPDATES = 2
_UPDATES_AFTER_REUSE = 8
_MAX_BACKWARDS = 64

_Version = tuple[int, int]  # A gradient's id, and its count of changes in place.


@dataclass(slots=True)
class _Interval:
    """One optimizer's gradients, from one of its updates to the next. Parameters are known by their ids."""

    parameters: OptimizedParameters
    used: dict[int, int]  # The version of each gradient at the update.
    untouched: set[int] | None = None  # Those that were still the same at the first backward.
    tracked: dict[int, _Version | None] = field(default_factory=dict)  # A few of those, with versions.
    written: set[int] = field(default_factory=set)  # The tracked ones that some backward has written.
    readings: list[Squares] = field(default_factory=list)  # Of the tracked ones, before each backward.
    source: str | None = None


@dataclass(slots=True)
class _Progress:
    """How far this inspection has got with one optimizer."""

    updates: int = 0
    wanted: int = _UPDATES


class StaleGradients(Inspection):
    """Follows each optimizer's gradients from one update to the next.

    A gradient that is gone, or whose version counter has moved, has been cleared. Clearing through `.data` leaves
    the counter as it is, so the values of a few of the remaining gradients are read.
    """

    SUBJECT = Subject.REUSED_GRADIENTS
    SENDS = (GradientsReused,)

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._intervals: dict[Hashable, _Interval] = {}
        self._progress: dict[Hashable, _Progress] = {}
        self._facts: dict[Hashable, GradientsReused] = {}

    def begin_inspection(self) -> None:
        self._progress = {}

    def after_update(self, step: LoopStep, update: Update) -> None:
        if update.optimizers:
            self._next_interval(step, update)

    def end_inspected_step(self, step: LoopStep) -> None:
        for update in step.turn.updates:
            if update.key == BY_HAND:
                self._next_interval(step, update)
        if any(each.updates < each.wanted for each in self._progress.values()):
            self.extend()

    def _next_interval(self, step: LoopStep, update: Update) -> None:
        progress = self._progress.setdefault(update.key, _Progress())
        ended = self._intervals.pop(update.key, None)
        if ended is not None and progress.updates < progress.wanted:
            progress.updates += 1
            count = functools.partial(self._count, update.key, update.name, step.clock, ended, progress)
            self.once_read(ended.readings, count)
        with self.account:
            parameters = OptimizedParameters(self.context.models, update.optimizers)
            used = {id(p): grad._version for p in parameters.all() if (grad := gradient_of(p)) is not None}
        self._intervals[update.key] = _Interval(parameters, used)

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        for interval in self._intervals.values():
            if interval.untouched is None:
                with self.account:
                    self._find_untouched(interval)
            if interval.tracked and len(interval.readings) < _MAX_BACKWARDS:
                grads = {id(each): each.grad for each in interval.parameters.among(interval.tracked)}
                interval.tracked = {key: _version_of(grads.get(key)) for key in interval.tracked}
                interval.readings.append(self.squares([grads.get(key) for key in interval.tracked]))

    def _find_untouched(self, interval: _Interval) -> None:
        untouched = [
            each
            for each in interval.parameters.among(interval.used)
            if getattr(each.grad, "_version", None) == interval.used[id(each)]
        ]
        interval.untouched = set(map(id, untouched))
        interval.tracked = dict.fromkeys(map(id, representatives_of(untouched)))
        interval.source = own_line() if untouched else None

    def after_backward(self, step: LoopStep) -> None:
        for interval in self._intervals.values():
            for parameter in interval.parameters.among(interval.tracked):
                if _version_of(parameter.grad) != interval.tracked[id(parameter)]:
                    interval.written.add(id(parameter))

    def _count(self, key: Hashable, name: str, number: int, interval: _Interval, progress: _Progress) -> None:
        fact = self._facts.get(key)
        if _was_added_to(interval):
            progress.wanted = _UPDATES_AFTER_REUSE
            if progress.updates < progress.wanted:
                self.extend()
            fact = fact or GradientsReused(self.rank, 0, name, first_step=number)
            fact = dataclasses.replace(
                fact,
                reused=fact.reused + 1,
                parameters=self._names_if_only_some(interval),
                has_step_call=key not in (BY_HAND, IN_BACKWARD),
                source=interval.source,
            )
        elif progress.updates == progress.wanted == _UPDATES:
            self._facts.pop(key, None)
            self.correct(GradientsReused(self.rank, number, name))
            return
        if fact is not None:
            self._facts[key] = dataclasses.replace(fact, step=number, updates=fact.updates + 1)
            self.send(self._facts[key])

    def _names_if_only_some(self, interval: _Interval) -> tuple[str, ...]:
        """Returns the names of the parameters whose gradients were not cleared, or nothing if that is all of them."""
        untouched = interval.untouched or set()
        if len(untouched) == len(interval.used):
            return ()
        return tuple(held.name for held, each in self.context.models.parameters() if id(each) in untouched)

    def end_inspection(self) -> None:
        self._intervals = {}

    def conclude(self) -> Outcome:
        return Outcome.COMPLETE if self.context.trainers.engine is None else Outcome.UNSEEN


def _version_of(grad: object) -> _Version | None:
    return None if grad is None else (id(grad), getattr(grad, "_version", 0))


def _was_added_to(interval: _Interval) -> bool:
    """Whether some backward wrote a gradient that was never zero or gone before a backward."""
    by_parameter = zip(*(reading.values() for reading in interval.readings))
    return any(
        key in interval.written and all(square not in (0, -1) for square in squares)
        for key, squares in zip(interval.tracked, by_parameter)
    )
