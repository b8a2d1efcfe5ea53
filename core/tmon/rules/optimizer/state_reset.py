"""The rule state_reset."""

from __future__ import annotations

from ...events import LearningRates, OptimizerCount
from ..base import Rule, StepRow
from ..loop.inspected import at

_MIN_LAG = 5  # In steps, behind a trainer.
_MIN_LAG_WITH_SKIPS = 30  # A loss scaler skips updates until it has found its scale.
_FACTS_TO_JUDGE = 3  # By then, any other optimizer has shown itself.
_RECENT_STEPS = 16
_RESTORE = "If this is a resume, save and load the state_dict() of the {}."


class StateReset(Rule):
    """Adam's step count does not rise, or a resumed run has lost its optimizer's state or its schedule."""

    name = "state_reset"
    # How many updates must leave the count where it is, and how many steps must be lost for a reset to matter.
    settings = {"updates": 6, "steps": 20}
    uses = (OptimizerCount, LearningRates)
    judges_logs = False

    def __init__(self) -> None:
        self._counts: dict[str, OptimizerCount] = {}
        self._stuck: set[str] = set()
        self._reset_steps: dict[str, int] = {}  # Of the latest reset that has been reported.
        self._setups: set[tuple[str, int]] = set()  # The classes and sizes of the optimizers so far.
        self._lagging: list[OptimizerCount] = []  # The first facts in a row that are behind their trainer.
        self._has_others = False
        self._scales_loss = False

    def on_step(self, step: StepRow) -> None:
        if step.others:
            self._has_others = True
        if step.scale is not None:
            self._scales_loss = True

    on_amended_step = on_step

    def on_fact(self, fact: OptimizerCount | LearningRates) -> None:
        if isinstance(fact, LearningRates):
            self._judge_schedule(fact)
            return
        self._counts[fact.optimizer] = fact
        self._setups.add((fact.optimizer_class, fact.parameters))
        if fact.updates_without_rise >= self.settings["updates"]:
            self._report_stuck(fact)
        elif not fact.updates_without_rise:
            if fact.optimizer in self._stuck:
                self._stuck.remove(fact.optimizer)
                self.clear(variant=fact.optimizer)
            if not self._judge_trainer(fact):
                self._judge_reset(fact)

    def _report_stuck(self, fact: OptimizerCount) -> None:
        self._stuck.add(fact.optimizer)
        if fact.made_anew:
            effect = "A new optimizer makes each update, so its moments never build up."
            fix = "Create the optimizer once, before the loop."
        else:
            effect = "Its bias correction stays that of the first steps, so its updates have the wrong size."
            fix = "Look for code that overwrites or reloads the optimizer's state on each step."
        self.report(
            f"The step count of {_named(fact)} has stayed at {fact.count:,} for {fact.updates_without_rise:,} "
            "updates.",
            effect,
            fix,
            variant=fact.optimizer,
            source=fact.source,
            size=4,
            explains=("not_learning",),
        )

    def _judge_trainer(self, fact: OptimizerCount) -> bool:
        """Returns whether the count is far behind the trainer's step, and reports that if it lasts.

        A trainer with several optimizers may count the updates of them all, so such a job is left out.
        """
        lag = (fact.trainer_step or 0) - fact.count
        least = _MIN_LAG_WITH_SKIPS if self._scales_loss else _MIN_LAG
        if self._has_others or fact.optimizer or lag < max(least, fact.count):
            self._lagging = []
            return False
        if len(self._lagging) >= _FACTS_TO_JUDGE:
            return True
        self._lagging.append(fact)
        if len(self._lagging) == _FACTS_TO_JUDGE:
            first = self._lagging[0]
            self._reset_steps[""] = fact.reset_step or 0
            may_be_meant = fact.reset_in_place or len(self._setups) > 1
            self.report(
                f"The trainer was at step {first.trainer_step:,}, but {_named(fact)} had counted only "
                f"{first.count:,}.",
                "It has lost its moments, so the next updates are too large and noisy, and the loss may jump.",
                "If this is a resume, the checkpoint lacks the optimizer's state, or that was not loaded.",
                severity="info" if may_be_meant else "warning",
                first=first.step,
                source=fact.source,
                size=4,
            )
        return True

    def _judge_reset(self, fact: OptimizerCount) -> None:
        if fact.reset_step is None or self._reset_steps.get(fact.optimizer) == fact.reset_step:
            return
        self._reset_steps[fact.optimizer] = fact.reset_step
        # The earlier count may have been read many steps before the reset.
        lost_steps = max(fact.count_before_reset, 0 if fact.reset_in_place else fact.reset_step)
        if lost_steps >= self.settings["steps"]:
            self._inform(
                fact,
                f"By step {fact.reset_step:,}, the step count of {_named(fact)} had started again for the same "
                "weights.",
                "Its moments are lost, which is harmless if a new phase begins.",
                _RESTORE.format("optimizer and the scheduler"),
                fact.reset_step,
            )

    def _judge_schedule(self, rates: LearningRates) -> None:
        fact = self._counts.get(rates.optimizer)
        scheduler = rates.scheduler
        if fact is None or scheduler is None or scheduler.is_a_stage:
            return
        # Both facts must be of the same few steps, and of an optimizer that steps on each.
        if fact.optimizer or rates.step - fact.step > _RECENT_STEPS or fact.reset_step is not None:
            return
        scheduled = scheduler.calls_at_step_0 // scheduler.calls_per_step + fact.step
        least_difference = max(self.settings["steps"], _MIN_LAG)
        if self.finding() is not None or abs(fact.count - scheduled) < least_difference:
            return
        seen = (
            f"{_named(fact)} has counted {fact.count:,} steps, and its learning rate scheduler {scheduled:,}."
        )
        if fact.count > scheduled:
            effect = "The warm-up and the decay have started again, which is harmless if a new phase begins."
            self._inform(fact, seen, effect, _RESTORE.format("scheduler"), fact.step)
        elif scheduled > max(2 * fact.count, _MIN_LAG_WITH_SKIPS) and not self._lagging:
            effect = "The optimizer has started again without its moments."
            self._inform(fact, seen, effect, _RESTORE.format("optimizer"), fact.step)

    def _inform(self, fact: OptimizerCount, seen: str, effect: str, fix: str, first: int) -> None:
        """Reports information, unless that would replace a warning."""
        known = self.finding(variant=fact.optimizer)
        if known is None or known.severity == "info":
            self.report(
                seen, effect, fix, severity="info", variant=fact.optimizer, first=first, source=fact.source
            )


def _named(fact: OptimizerCount) -> str:
    return f"{fact.optimizer_class}{at(fact.source)}"
