"""The gradient norm of each turn: from one pass over the gradients, or from the job's own clipping."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

from torch import Tensor

from ....feed.watch_syntax import watched_fields
from ...frameworks.megatron import has_main_gradients
from ...hooks.internals import quiet
from ...job import ranks
from ...job.models import Models
from ...job.parameters import gradients_of, shards_of, trained_parameters
from ...job.squares import Squares, squares_cost_s
from ...job.updates import Update
from ...steps.figures import TurnFigures
from ...steps.losses import Clippings
from ...steps.pending import Number, batches_of, number_of, value_of
from ...steps.records import LoopStep, Turn
from ...steps.task import Context, Task

# The job's norm is in the gradients' dtype, which may have only 8 bits of precision.
_AGREEMENT = 0.01
# While the norm is exactly 0 it is measured on every step, since a rare gradient must not be missed.
_MAX_STEPS_AFTER_ZERO = 256
_UNFINISHED = "The gradient norm is unknown, since the job reduces or rescales `main_grad` after backward."


@dataclass(slots=True)
class GradientReadings:
    """What was read of one turn's gradients."""

    squares: list[Squares] = field(default_factory=list)  # Keyed by each parameter's id.
    absent: int = 0  # How many parameters had no gradient.
    shards: dict[int, float] = field(default_factory=dict)  # Of each gradient, if any is sharded.
    clippings: list[Number] = field(default_factory=list)  # The norms that the job's clipping found.
    trainers_norm: Number = None
    updated: set[int] = field(default_factory=set)  # The ids of the parameters whose gradients were used.
    # Of gradients that a library may yet reduce or divide: how often they had been changed in place.
    main_version: int | None = None
    unfinished: bool = False  # They were read before the library had finished them, so they give no norm.

    def read(self, parameters: list[Tensor], models: Models) -> None:
        with quiet():
            grads = gradients_of(parameters)
            self.squares.append(Squares(grads, list(map(id, parameters))))
        self.absent += list(map(id, grads)).count(id(None))
        world = ranks.rank_and_world()[1] if ranks.is_distributed() else 1
        if has_main_gradients(parameters):
            self.main_version = _version_of(grads)
            self.unfinished = world > 1  # A collective need not count as a change in place.
        if world > 1:
            flat = {id(parameter): held.site.shards for held, parameter in models.parameters()}
            counts = {id(p): flat.get(id(p)) or shards_of(grad, world) for p, grad in zip(parameters, grads)}
            self.shards |= counts if any(count != 1 for count in counts.values()) else {}

    def note_updates(self, updates: list[Update]) -> None:
        """An update by hand, or by an optimizer that holds copies of the weights, is taken to use all."""
        keys = set[int]().union(*(each.keys for each in self.squares))
        for update in updates:
            held = keys & update.parameter_ids
            self.updated |= held or keys
            # An optimizer that offloads the gradients to its copies has already freed them.
            self.unfinished |= bool(update.parameter_ids and not held and self.absent)

    def jobs_norm(self) -> float | None:
        return value_of(self.clippings[0] if len(self.clippings) == 1 else None)


class GradientNorm(Task):
    """Measures the gradient norm as often as the budget allows, in a pass that also serves the check for NaN.

    The job's own norm fills the steps between, once it has been seen to agree with ours: the job might clip
    only some parameters, or gradients that are still scaled.
    """

    EVERY_STEP = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.account = context.budget.open(every_step_share=0.45, periodic_share=0.15)
        self._version = -1
        self._agreed = context.agreed_clipping
        self._was_zero = False
        self._steps_after_zero = 0

    def due_in(self, clock: int) -> int | None:
        if self._is_forced(clock):
            return 0
        return min(
            [self.account.due_in(clock), *(-clock % every for every in self.context.requests.orders.every)]
        )

    def _is_forced(self, clock: int) -> bool:
        context = self.context
        orders = context.requests.orders
        watched = (
            bool(orders.watchpoints)
            and not self._agreed
            and "grad_norm" in watched_fields(orders.watchpoints)
        )
        follows_zero = self._was_zero and self._steps_after_zero < _MAX_STEPS_AFTER_ZERO
        return watched or follows_zero or orders.forces(clock) or context.requests.ending

    def begin_step(self, step: LoopStep) -> None:
        self.account.due(step.clock, forced=self._is_forced(step.clock))
        if self._was_zero:
            self._steps_after_zero += 1

    def before_backward(self, step: LoopStep, backward: object) -> None:
        """Drops what another task has read out of turn, since this backward changes the gradients."""
        readings = step.turn.find(GradientReadings)
        if readings is not None and step.turn.counts:
            readings.squares = []
            readings.absent = 0

    def on_gradients(self, step: LoopStep, only: list[Tensor] | None) -> None:
        if not self.account.running:
            return
        models = self.context.models
        readings = step.turn.attached(GradientReadings)
        if self._version != models.version:
            self._version = models.version
            self.account.estimate_s = squares_cost_s(trained_parameters(models))
        with self.account:
            if only is None:
                readings.squares = []
                readings.absent = 0
            readings.read(trained_parameters(models) if only is None else only, models)

    def _check_finished(self, turn: Turn) -> None:
        """Notes it if the library has changed its gradients since they were read."""
        readings = turn.find(GradientReadings)
        if readings is None or readings.main_version is None:
            return
        grads = gradients_of(trained_parameters(self.context.models))
        readings.unfinished |= _version_of(grads) != readings.main_version
        readings.main_version = None
        if readings.unfinished:
            self.context.publisher.note("gradient norm", _UNFINISHED)

    def before_update(self, step: LoopStep, update: Update) -> None:
        self._check_finished(step.turn)

    def before_clipping(self, step: LoopStep, norm: Tensor) -> None:
        self._check_finished(step.turn)
        step.turn.attached(GradientReadings).clippings = step.turn.attached(Clippings).norms

    def after_update(self, step: LoopStep, update: Update) -> None:
        if update.norm is not None:
            step.turn.attached(GradientReadings).trainers_norm = number_of(update.norm)

    def end_step(self, step: LoopStep) -> None:
        for turn in step.turns:
            clippings = turn.source.find(Clippings)
            if clippings is not None:  # They may have come while the step was still logged.
                turn.source.attached(GradientReadings).clippings = clippings.norms
            readings = turn.source.find(GradientReadings)
            if readings is None or not turn.updates:
                continue
            if not (readings.squares or readings.clippings or readings.trainers_norm is not None):
                continue
            if readings.squares:
                with self.account:
                    readings.note_updates(turn.updates)
            batches = [each.batch for each in readings.squares]
            batches += batches_of([*readings.clippings, readings.trainers_norm])
            account = self.account if readings.squares else None
            self.context.pending.add(step, batches, functools.partial(self._read, turn.source), account)

    def _read(self, turn: Turn) -> None:
        readings = turn.attached(GradientReadings)
        figures = turn.attached(TurnFigures)
        key = turn.updates[0].key if turn.updates else None
        jobs_norm = readings.jobs_norm()
        square = _sum_of_squares(readings)
        sharded = bool(readings.shards)
        norm = None if square is None or figures.scale == 0 else math.sqrt(square) / (figures.scale or 1.0)
        if norm is not None:
            self._was_zero = norm == 0 and not sharded and key not in self._agreed
        if norm is not None and jobs_norm is not None and 0 < norm < math.inf:
            self._agreed.pop(key, None)
            if math.isclose(norm, jobs_norm, rel_tol=_AGREEMENT):
                self._agreed[key] = sharded
        if key in self._agreed and jobs_norm is not None:
            norm = jobs_norm
            sharded = self._agreed[key]
        if readings.trainers_norm is not None:
            norm = value_of(readings.trainers_norm)
            sharded = False
            norm = math.nan if norm == -1 else norm  # An engine's mark for a norm that is not finite.
        if norm is not None and not figures.skipped:
            figures.grad_norm, figures.grad_square_share = (None, norm * norm) if sharded else (norm, None)


def _version_of(grads: list[Tensor | None]) -> int:
    return sum(grad._version for grad in grads if grad is not None)


def _sum_of_squares(readings: GradientReadings) -> float | None:
    """The squared norm.

    Of sharded gradients, this rank's share: what several ranks hold alike is divided among them.
    """
    if readings.unfinished:
        return None
    if len(readings.squares) == 1 and not readings.shards:  # As on most steps, and then it must be quick.
        keys = readings.squares[0].keys
        values = readings.squares[0].values()
        if len(keys) == len(readings.updated) > 0 and -1 not in values:
            return sum(values)
    pairs = [pair for each in readings.squares for pair in zip(each.keys, each.values())]
    read = [pair for pair in pairs if pair[1] != -1]
    used = [(key, square) for key, square in read if key in readings.updated]
    if len(pairs) - len(read) > readings.absent or not (used or readings.shards):  # Some could not be read.
        return None
    if not readings.shards:
        return sum(square for _, square in used)
    counts = [readings.shards.get(key, 1) for key, _ in used]
    if any(map(math.isnan, counts)):
        return None
    return sum(square * count for (_, square), count in zip(used, counts)) / ranks.rank_and_world()[1]
