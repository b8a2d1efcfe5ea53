"""The observer that runs the checks, and tells the viewers how far each kind has got."""

from __future__ import annotations

from ...events import Check
from ..step.observer import Backward, Context, ModelCall, Observer, Passes
from ..step.records import LoopStep, Update
from .check import LoopCheck
from .cleared_gradients import ClearedGradients
from .eval_mode import EvalMode
from .loss_functions import LossFunctions
from .missing_gradients import MissingGradients
from .missing_updates import MissingUpdates
from .rank_batches import RankBatches
from .rate_schedule import RateSchedule
from .repeated_batches import RepeatedBatches
from .scaled_clipping import ScaledClipping
from .stale_gradients import StaleGradients
from .train_mode import TrainMode

CHECKS: tuple[type[LoopCheck], ...] = (
    StaleGradients,
    ClearedGradients,
    MissingUpdates,
    MissingGradients,
    EvalMode,
    TrainMode,
    ScaledClipping,
    RateSchedule,
    LossFunctions,
    RepeatedBatches,
    RankBatches,
)

# A kind is as far as the least advanced of its checks. One that finds nothing to look at is `idle`.
_STATES = ("pending", "blind", "done", "idle")
_COURSE_EVERY = 10


class Checklist(Observer):
    """A check that is resting costs nothing, since it is not called."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._checks = [check(context) for check in CHECKS]
        self._awake: list[LoopCheck] = []
        self._wakes_at = dict.fromkeys(self._checks, 0)  # Of those that are resting.
        self._steps = self._next_wake = 0
        self._said: dict[str, tuple[str, str]] = {}
        for check in self._checks:
            check.on_change = self._note_change

    def start(self) -> None:
        for check in self._checks:
            check.start()

    def _note_change(self) -> None:
        for check in self._awake:
            if check.rest_steps:
                self._wakes_at[check] = self._steps + check.rest_steps
        self._awake = [check for check in self._awake if not check.rest_steps]
        self._next_wake = min(self._wakes_at.values(), default=1 << 62)
        for kind in dict.fromkeys(check.KIND for check in self._checks):
            self._say(kind, [(check.state, check.remark) for check in self._checks if kind == check.KIND])

    def _say(self, kind: str, states: list[tuple[str, str]]) -> None:
        state = min((state for state, _ in states), key=_STATES.index)
        remark = " ".join(dict.fromkeys(remark for own, remark in states if own == state and remark))
        said = "blind" if state == "idle" else state, remark
        if self._said.get(kind) != said:
            self._said[kind] = said
            self.context.publisher.put(Check(self.context.publisher.rank, kind, *said))

    def begin_step(self, step: LoopStep) -> None:
        if self._steps >= self._next_wake:
            self._wake([check for check, at in self._wakes_at.items() if at <= self._steps], step)
        if self._steps % _COURSE_EVERY == 1 or not self._steps:
            self._say("course", self.context.judge.coverage())
        self._steps += 1
        for check in self._awake:
            check.steps_awake += 1
            check.begin_step(step)

    def _wake(self, checks: list[LoopCheck], step: LoopStep) -> None:
        """After a late attach, all but one wait for a whole step. That one looks for steps that never end."""
        for check in checks:
            if step.whole or isinstance(check, MissingUpdates):
                del self._wakes_at[check]
                check.rest_steps = check.steps_awake = 0
                check.account.begin()
                check.wake()
                self._awake = [*self._awake, check]
        self._note_change()

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        for check in self._awake:
            check.before_forward(step, call)

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        for check in self._awake:
            check.before_validation(passes, call)

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        for check in self._awake:
            check.before_backward(step, backward)

    def after_backward(self, step: LoopStep) -> None:
        for check in self._awake:
            check.after_backward(step)

    def before_unscaling(self, step: LoopStep, optimizer: object) -> None:
        for check in self._awake:
            check.before_unscaling(step, optimizer)

    def before_update(self, step: LoopStep, update: Update) -> None:
        for check in self._awake:
            check.before_update(step, update)

    def after_update(self, step: LoopStep, update: Update) -> None:
        for check in self._awake:
            check.after_update(step, update)

    def end_step(self, step: LoopStep) -> None:
        for check in self._awake:
            check.end_step(step)

    def stop(self) -> bool:
        for check in self._checks:
            check.stop()
        return True
