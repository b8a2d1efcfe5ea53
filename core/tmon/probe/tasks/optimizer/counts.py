"""Reads each optimizer's own count of its updates, which is the `step` in its state."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from ....events import OptimizerCount
from ...hooks.frames import own_line
from ...job.held import Held
from ...job.parameters import gradient_of
from ...job.scope import parameters_of
from ...job.updates import IN_BACKWARD, Update
from ...steps.pending import Number, batches_of, number_of, value_of
from ...steps.records import LoopStep
from ...steps.task import Context, Task
from ..inspect.inspection import curve_name

_FIRST_STEPS = 8
_MIN_PERIOD = 128
_MAX_EXTRA_STEPS = 128  # The most that the whole job gets for counts that do not rise and for new optimizers.
_UPDATES_TO_FOLLOW = 8  # Of a count that does not rise.
_UPDATES_OF_A_NEW_OPTIMIZER = 6
_MAX_OPTIMIZERS = 16
_OLDEST_STATES = 2


@dataclass(slots=True)
class _History:
    """What is known of the count of one parameter, which stands for its optimizer."""

    parameter: int  # Its id.
    held: Held | None  # Tells it from a later tensor with the same id.
    optimizer: weakref.ref[Optimizer]
    count: int | None = None
    fact: OptimizerCount | None = None

    def is_of(self, parameter: Tensor) -> bool:
        return id(parameter) == self.parameter and (self.held is None or self.held.get() is parameter)


class _Reading(NamedTuple):
    """The counts after one update. They may still be on a GPU."""

    fact: OptimizerCount  # Its name, step and counts are still to be filled in.
    counts: list[Number]  # That of the followed parameter comes first.
    found_inf: Number
    made_anew: bool


class OptimizerCounts(Task):
    """Reads the first few updates, also of each new optimizer, and then one in every 128 or more."""

    SENDS = (OptimizerCount,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._account = context.budget.open(periodic_share=0.02)
        self._histories: dict[Hashable, _History] = {}
        self._steps_wanted = _FIRST_STEPS
        self._extra_steps_left = _MAX_EXTRA_STEPS
        self._running = False

    def due_in(self, clock: int) -> int:
        return 0 if self._steps_wanted else -clock % max(_MIN_PERIOD, self._account.period)

    def begin_step(self, step: LoopStep) -> None:
        self._running = self.due_in(step.clock) == 0
        if self._running:
            self._steps_wanted = max(0, self._steps_wanted - 1)
            self._account.begin()

    def _want_steps(self, count: int) -> None:
        more = min(self._extra_steps_left, max(0, count - self._steps_wanted))
        self._extra_steps_left -= more
        self._steps_wanted += more

    def after_update(self, step: LoopStep, update: Update) -> None:
        optimizer = update.references[0]() if update.references else None
        if optimizer is None or update.skipped or update.key == IN_BACKWARD:
            return
        known = self._histories.get(update.key)
        if not self._running:
            if not self._extra_steps_left or (known is not None and known.optimizer() is optimizer):
                return
            self._extra_steps_left -= 1
            self._want_steps(_UPDATES_OF_A_NEW_OPTIMIZER - 1)
        with self._account:
            self._read(step, update, optimizer)

    def _read(self, step: LoopStep, update: Update, optimizer: Optimizer) -> None:
        parameters = parameters_of(optimizer)
        parameter = next((each for each in parameters if gradient_of(each) is not None), None)
        states = vars(optimizer).get("state")
        if parameter is None or not isinstance(states, dict):
            return
        history = self._history_of(update.key, optimizer, parameter)
        made_anew = history.optimizer() is not optimizer
        history.optimizer = weakref.ref(optimizer)
        count = _count_in(states.get(parameter))
        if count is None:
            return
        # The followed parameter may have been unfrozen late, so the oldest states are read too.
        counts = [count, *map(_count_in, islice(states.values(), _OLDEST_STATES))]
        fact = OptimizerCount(
            self.context.publisher.rank,
            step=0,
            optimizer="",
            optimizer_class=type(optimizer).__name__,
            parameters=len(parameters),
            count=0,
            trainer_step=self.context.trainers.number,
            source=own_line(),
        )
        reading = _Reading(fact, counts, number_of(update.found_inf), made_anew)
        send = functools.partial(self._send, step, update, history, reading)
        self.context.pending.add(step, batches_of([*counts, reading.found_inf]), send, self._account)

    def _history_of(self, key: Hashable, optimizer: Optimizer, parameter: Tensor) -> _History:
        """Returns an optimizer's history. A new one takes over that of an earlier one with the same parameter."""
        history = self._histories.pop(key, None)
        if history is None:
            earlier = next(
                (each for each in reversed(self._histories.values()) if each.is_of(parameter)), None
            )
            history = None if earlier is None else dataclasses.replace(earlier)
        if history is None or not history.is_of(parameter):
            held = next(
                (held for held, tensor in self.context.models.parameters() if tensor is parameter), None
            )
            history = _History(id(parameter), held, weakref.ref(optimizer))
        self._histories[key] = history
        if len(self._histories) > _MAX_OPTIMIZERS:
            del self._histories[next(iter(self._histories))]
        return history

    def _send(self, step: LoopStep, update: Update, history: _History, reading: _Reading) -> None:
        if value_of(reading.found_inf):  # A fused optimizer has skipped the update.
            return
        counts = [int(value_of(each) or 0) for each in reading.counts]
        number = step.number or 0
        # Under a trainer, a new optimizer becomes the primary one only after many steps.
        is_alone = step.is_own and len(step.turns) == len(step.turn.updates) == 1
        changes: dict[str, Any] = {
            "step": number,
            "optimizer": "" if is_alone else curve_name(step, update),
            "count": max(counts),
        }
        earlier = history.fact
        if earlier is not None and history.count is not None:
            changes["reset_step"] = earlier.reset_step
            changes["count_before_reset"] = earlier.count_before_reset
            changes["reset_in_place"] = earlier.reset_in_place
            if counts[0] <= history.count:
                changes["updates_without_rise"] = earlier.updates_without_rise + 1
                changes["made_anew"] = reading.made_anew
            if counts[0] < history.count:
                changes["reset_step"] = number
                changes["count_before_reset"] = history.count
                changes["reset_in_place"] = not reading.made_anew
        fact = dataclasses.replace(reading.fact, **changes)
        history.count = counts[0]
        history.fact = fact
        if 0 < fact.updates_without_rise < _UPDATES_TO_FOLLOW:
            self._want_steps(1)
        self.context.publisher.put(fact)


def _count_in(state: object) -> Number:
    count = state.get("step") if isinstance(state, dict) else None
    return None if isinstance(count, Tensor) and count.numel() != 1 else number_of(count)
