"""Finds gradients that are computed and dropped again and again, while their weights do not change."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.optim import Optimizer

from ....events import GradientsDropped, Outcome, Subject
from ...hooks.frames import own_line, own_lines
from ...hooks.weak import WeakTable
from ...job.checksums import Checksums
from ...job.loss_graph import leaves_of
from ...job.parameters import gradient_of, representatives_of
from ...job.scope import parameter_ids
from ...job.squares import Squares
from ...job.updates import IN_BACKWARD, Update
from ...steps.records import LoopStep
from ...steps.task import Backward, Context
from .inspection import Inspection
from .mode_layers import is_training
from .optimized import OptimizedParameters
from .rechecks import RECHECK_STEPS, Rechecks

# These count drops. A drop is a gradient that backward has made, and that is gone or zero before the next backward.
_FIRST_READING = 8  # All the weights are first read after this many.
_READ_EVERY = 25
_FOLLOWED_DROPS = 100
# These count backward calls.
_PATIENCE = 4  # An optimizer is followed once it has made no update for this many.
_SEARCH_EVERY = 32  # How often such optimizers are searched for.
_FOLLOW_AGAIN_AFTER = 256
_MAX_OPTIMIZERS = 8


@dataclass(slots=True)
class _History:
    """What is known of one optimizer. Times are counts of the backward calls that were inspected."""

    stepped_at: int | None = None
    longest_gap: int = 0
    not_before: int = 0
    # Since its weights last changed.
    drops: int = 0
    first_step: int | None = None
    weights: Sequence[int | None] | None = None  # Their checksums.
    sent: GradientsDropped | None = None


class _Reading(NamedTuple):
    """One parameter's checksum after a backward, and its gradient's size then and before the next backward."""

    weight: Checksums
    after_backward: Squares
    before_next_backward: Squares | None = None

    def ready(self) -> bool:
        return all(each is None or each.batch.ready() for each in self)


@dataclass(slots=True, eq=False)
class _IdleOptimizer:
    """The parameters of an optimizer that is not stepping, or all of them in a job that has none."""

    optimizer: weakref.ref[Optimizer] | None
    history: _History
    parameters: OptimizedParameters
    tracked: int  # The id of the parameter that is read on each backward.
    since: int  # A count of backward calls.
    read_at: int  # The count of drops at which all the weights are read next.
    drops: int = 0
    weight: int | None = None  # The checksum of the tracked parameter.
    latest: _Reading | None = None
    unread: deque[_Reading] = field(default_factory=deque)
    weights: Checksums | None = None  # Of all of them, until they have been read.


class MissingUpdates(Inspection):
    """Follows each optimizer that has stopped stepping, or has never stepped.

    Without an update a step may never end. So it counts backward calls and not steps, and it polls its readings
    itself, since the queue of pending results waits for the step's end.
    """

    JOINS = True  # A step with far more backward calls than expected starts an inspection.
    SUBJECT = Subject.DROPPED_GRADIENTS
    SENDS = (GradientsDropped,)
    MAX_STEPS = 1024

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._histories: WeakTable[Optimizer, _History] = WeakTable()
        self._without_optimizer = _History()
        self._idle: list[_IdleOptimizer] = []
        self._backwards = 0
        self._updated_at = 0
        self._search_at = 0
        self._has_searched = False
        self._caller: tuple[str, ...] = ()  # The call stack of a recent backward.
        self._training_callers: set[tuple[str, ...]] = set()  # Those that an update has followed.

    def begin_inspection(self) -> None:
        self._search_at = max(self._backwards + RECHECK_STEPS, _PATIENCE)
        self._has_searched = False

    def end_inspected_step(self, step: LoopStep) -> None:
        if self._idle or (step.turn.backwards and not self._has_searched):
            self.extend()

    def end_inspection(self) -> None:
        self._idle = []

    def after_update(self, step: LoopStep, update: Update) -> None:
        now = self._backwards
        self._updated_at = now
        if self._caller:
            self._training_callers.add(self._caller)
            self._caller = ()
        if update.key == IN_BACKWARD or not update.optimizers:  # A library makes the updates.
            self._idle = []
            self._has_searched = True
        for optimizer in update.optimizers[:_MAX_OPTIMIZERS]:
            history = self._history_of(optimizer)
            history.longest_gap = max(history.longest_gap, now - (history.stepped_at or now))
            history.stepped_at = now
            self._note_change(history)
        if self._idle:
            self._idle = [idle for idle in self._idle if idle.history.stepped_at != now]
            self.send_outcome(self.conclude())

    def _history_of(self, optimizer: Optimizer | None) -> _History:
        if optimizer is None:
            return self._without_optimizer
        return self._histories.get(optimizer) or self._histories.setdefault(optimizer, _History())

    def _note_change(self, history: _History) -> None:
        """The optimizer has stepped, or its weights have changed in some other way."""
        if history.sent is not None:
            self.send(GradientsDropped(self.rank, self.step_number, *history.sent.part))
        history.drops = 0
        history.first_step = None
        history.weights = None
        history.sent = None

    def after_backward(self, step: LoopStep) -> None:
        if not self.running:
            turn = step.turn
            if turn.evaluation < _PATIENCE and turn.backwards < _PATIENCE * turn.expected_backwards:
                return
            self.run_now()
        self._backwards += 1
        if self._backwards >= self._search_at:
            self._search_at = self._backwards + _SEARCH_EVERY
            self._has_searched = True
            self._caller = own_lines()
            with self.account:
                self._find_idle()
        for idle in self._idle:
            for parameter in idle.parameters.among([idle.tracked]):
                idle.latest = _Reading(self.checksums([parameter]), self.squares([parameter.grad]))

    def _find_idle(self) -> None:
        models = self.context.models
        now = self._backwards
        optimizers: list[Optimizer | None] = [*models.optimizers] or [None]
        if len(optimizers) > _MAX_OPTIMIZERS or self.context.trainers.engine is not None:
            return
        for optimizer in optimizers:
            history = self._history_of(optimizer)
            overdue = now - (history.stepped_at or 0) >= max(_PATIENCE, 4 * history.longest_gap)
            if not overdue or now < history.not_before or any(idle.history is history for idle in self._idle):
                continue
            parameters = OptimizedParameters(models, [] if optimizer is None else [optimizer])
            representatives = representatives_of(
                [each for each in parameters.all() if gradient_of(each) is not None]
            )
            if representatives:
                reference = None if optimizer is None else weakref.ref(optimizer)
                read_at = _FIRST_READING if history.weights is None else _READ_EVERY
                self._idle.append(
                    _IdleOptimizer(reference, history, parameters, id(representatives[-1]), now, read_at)
                )
                if history.first_step is None:
                    history.first_step = self.step_number

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        if not self._idle:
            return
        for idle in list(self._idle):
            if not self._follow(idle, backward):
                idle.history.not_before = self._backwards + _FOLLOW_AGAIN_AFTER
                self._idle.remove(idle)
        self.send_outcome(self.conclude())

    def _follow(self, idle: _IdleOptimizer, backward: Backward) -> bool:
        """Takes the readings that are due, and returns whether to go on."""
        tracked = idle.parameters.among([idle.tracked])
        if not tracked or (idle.optimizer is not None and idle.optimizer() is None):
            return False
        if idle.latest is not None:
            grad = tracked[0].grad
            idle.unread.append(
                idle.latest._replace(before_next_backward=None if grad is None else self.squares([grad]))
            )
            idle.latest = None
        if not self._count_drops(idle):
            self._note_change(idle.history)
            return False
        if idle.weights is None and idle.drops >= idle.read_at:
            idle.weights = self.checksums(idle.parameters.all())
        if idle.weights is not None and idle.weights.batch.ready():
            return self._compare_weights(idle, idle.weights.values(), backward)
        # Another optimizer trains, and this one's gradients only pile up, as a critic's do before its turn.
        waited = self._backwards - idle.since > _SEARCH_EVERY
        return bool(idle.drops) or not waited or self._updated_at <= idle.since

    def _count_drops(self, idle: _IdleOptimizer) -> bool:
        """Counts the drops in the readings that are ready.

        Returns False if the tracked parameter has changed, or cannot be read.
        """
        while idle.unread and idle.unread[0].ready():
            reading = idle.unread.popleft()
            weight = reading.weight.values()[0]
            if weight is None or idle.weight not in (None, weight):
                return False
            idle.weight = weight
            left = reading.before_next_backward
            is_gone = left is None or not left.values()[0]
            if reading.after_backward.values()[0] > 0 and is_gone:
                idle.drops += 1
                idle.history.drops += 1
        return True

    def _compare_weights(
        self, idle: _IdleOptimizer, weights: Sequence[int | None], backward: Backward
    ) -> bool:
        """Sends the fact if no weight has changed, and returns whether to go on."""
        history = idle.history
        idle.weights = None
        idle.read_at = (idle.drops // _READ_EVERY + 1) * _READ_EVERY
        if history.weights is None:
            history.weights = weights
            return True
        if history.weights != weights:
            self._note_change(history)
            return False
        with self.account:
            history.sent = self._describe(idle, len(weights), backward)
        self.send(history.sent)
        return idle.drops < _FOLLOWED_DROPS

    def _describe(self, idle: _IdleOptimizer, count: int, backward: Backward) -> GradientsDropped:
        models = self.context.models
        optimizer = None if idle.optimizer is None else idle.optimizer()
        weights = {*map(id, models.parameter_tensors()), *map(id, idle.parameters.all())}
        stepping = [other for other, known in self._histories.items() if (known.stepped_at or 0) > idle.since]
        return GradientsDropped(
            self.rank,
            self.step_number,
            optimizer="" if optimizer is None else type(optimizer).__name__,
            parameters=count,
            drops=idle.history.drops,
            first_step=idle.history.first_step or 0,
            of_inputs=any(id(leaf) not in weights for leaf in leaves_of(backward.losses)),
            has_stepped=idle.history.stepped_at is not None,
            had_stepped_before_attach=self.rechecks.attached_late and bool(optimizer and optimizer.state),
            others_step=self._updated_at >= idle.since,
            shared_with_others=any(idle.tracked in parameter_ids(other) for other in stepping),
            at_training_line=own_lines() in self._training_callers,
            in_train_mode=any(
                is_training(root) for model in models.all if (root := model.root()) is not None
            ),
            source=own_line(),
        )

    def conclude(self) -> Outcome:
        unfinished = any(idle.drops or self._updated_at < idle.since for idle in self._idle)
        return Outcome.UNFINISHED if unfinished else Outcome.COMPLETE
