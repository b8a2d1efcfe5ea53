"""The rule lr_schedule. It judges the step rows, and the fact LearningRates adds what they do not show."""

from __future__ import annotations

import math
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from ...common.wording import number
from ...events import LearningRates, Scheduler
from ..base import DONE, Coverage, Rule, StepRow
from ..findings import SIGNS_OF_NO_PROGRESS
from ..log_table import LogTable
from .inspected import at

_ZERO = 1e-10  # A learning rate below this share of its peak counts as 0.
_ROUNDING = 1.01  # So that two decays by a tenth count as 1%.
_SHORT_PATIENCE = 20  # In steps, where there is other evidence.
_STEPS_TO_FIRST_FACT = 4  # Until then, the learning rate that a scheduler started from is unknown.
_REFRESH_EVERY = 16
_MAX_OPTIMIZERS = 64
_SKIPPED_AT_ONCE = 128  # Rows of a log.
_PER_EPOCH = "Is a scheduler that counts epochs stepped on every batch? Step it once an epoch."


class _Fault(NamedTuple):
    """What is wrong with a schedule. `seen` has `{at}` for the scheduler's line."""

    first_step: int
    seen: str
    effect: str
    fix: str


@dataclass(slots=True)
class _Curve:
    """One optimizer's learning rate, which is the highest of its groups'."""

    first_step: int
    first_epoch: int | None
    step: int | None = None
    latest: float = 0.0
    peak: float = 0.0
    rising: bool = False
    # Each is the step since which the learning rate has been at or below a level, without rising.
    low_since: int | None = None  # The setting `low`.
    collapsed_since: int | None = None  # The setting `collapsed`.
    zero_since: int | None = None
    low_epoch: int | None = None  # That of `low_since`.
    next_epoch_step: int | None = None  # When the epoch after that began.
    reported_at: int | None = None


class LrSchedule(Rule):
    """The learning rate collapses or turns round in the first epoch, or stays at 0."""

    name = "lr_schedule"
    # `low` is the share of the peak that is too low for the end of the first epoch, and `collapsed` the share that
    # is too low to train at. `patience` is in steps.
    settings = {"low": 0.01, "collapsed": 1e-4, "patience": 50}
    uses = (LearningRates,)
    kind = "loop"

    def __init__(self) -> None:
        self._curves: dict[str, _Curve] = {}  # By the optimizer's name, which is empty for the primary one.
        self._facts: dict[str, LearningRates] = {}
        self._joined_late: bool | None = None  # The first row is not the run's first step.
        self._log_decimals = 0  # The most that a log's learning rates have had.
        self._low = self.settings["low"] * _ROUNDING
        self._collapsed = self.settings["collapsed"] * _ROUNDING
        self._patience = self.settings["patience"]

    def on_fact(self, fact: LearningRates) -> None:
        known = self._facts.get(fact.optimizer)
        if known is not None and known.first_step != fact.first_step:  # A new optimizer has taken the name.
            self._curves.pop(fact.optimizer, None)
        self._facts[fact.optimizer] = fact
        if fact.attached_late:
            self._joined_late = True

    def on_step(self, step: StepRow) -> None:
        if self._joined_late is None:
            self._joined_late = step.step > 1
        if step.lr is not None:
            self._add("", step.lr if step.rank is not None else self._unrounded(step.lr), step)
        for other in step.others:
            if other.lr is not None:
                self._add(other.name, other.lr, step)

    on_amended_step = on_step

    def skip_rows(self, table: LogTable, start: int) -> int:
        """Skips the rows whose learning rate is well above low."""
        lrs = table.curve("lr")
        at = lrs.first_from(start)
        curve = self._curves.get("")
        if curve and curve.low_since is None and curve.reported_at is None and at % _SKIPPED_AT_ONCE == 1:
            while stretch := lrs.values[at : at + _SKIPPED_AT_ONCE]:
                peak = max(curve.peak, *stretch)
                if min(stretch) <= self._low * peak:
                    break
                if not self._shows_zero(peak):
                    for lr in set(stretch):
                        self._unrounded(lr)
                curve.peak = peak
                curve.latest = stretch[-1]
                curve.step = None
                at += len(stretch)
        return lrs.row_of(at)

    def _shows_zero(self, peak: float) -> bool:
        """Whether the log has so many decimals that a 0 in it is a learning rate that has collapsed."""
        return 0.5 * 10.0**-self._log_decimals <= self._collapsed * peak

    def _unrounded(self, lr: float) -> float:
        """Returns a logged learning rate, or NaN for a 0 that may be a usable one which the log has rounded."""
        if not lr:
            peak = self._curves[""].peak if "" in self._curves else 0.0
            return 0.0 if self._shows_zero(peak) else math.nan
        if math.isfinite(lr) and round(lr, self._log_decimals) != lr:
            self._log_decimals = -int(Decimal(repr(lr)).as_tuple().exponent)
        return lr

    def _add(self, name: str, lr: float, row: StepRow) -> None:
        curve = self._curves.get(name)
        if not math.isfinite(lr) or (curve is None and len(self._curves) >= _MAX_OPTIMIZERS):
            return
        if curve is None:
            curve = _Curve(row.step, row.epoch)
            self._curves[name] = curve
        elif curve.step == row.step:
            return
        fact = self._facts.get(name)
        if fact is not None and fact.other_lr is not None:
            lr = max(lr, fact.other_lr)
        curve.step = row.step
        curve.rising = lr > curve.latest > 0
        curve.latest = lr
        curve.peak = max(curve.peak, lr)
        # A scheduler's initial learning rate may be only a factor, so it is weaker evidence than the peak.
        highest = max(curve.peak, fact.initial_lr or 0.0) if fact else curve.peak
        scheduler = fact.scheduler if fact else None
        is_cosine = scheduler is not None and scheduler.cosine_length is not None
        is_healthy = lr > self._low * highest and curve.low_since is None and curve.reported_at is None
        if is_healthy and not is_cosine:
            return
        self._note_levels(curve, highest, row)
        fault = self._cosine_past_its_end(curve, fact, row) or self._fallen_too_far(
            curve, scheduler, highest, row
        )
        if fault is not None:
            self._report(name, curve, fault, row.step)
        elif curve.reported_at is not None and curve.low_since is None and not is_cosine:
            curve.reported_at = None
            self.clear(variant=name)

    def _note_levels(self, curve: _Curve, highest: float, row: StepRow) -> None:
        def since(known: int | None, limit: float) -> int | None:
            if curve.rising or curve.latest > limit:
                return None
            return row.step if known is None else known

        curve.zero_since = since(curve.zero_since, _ZERO * highest)
        curve.collapsed_since = since(curve.collapsed_since, self._collapsed * curve.peak)
        curve.low_since = since(curve.low_since, self._low * curve.peak)
        if curve.low_since in (None, row.step):
            curve.low_epoch = row.epoch
            curve.next_epoch_step = None
        elif curve.next_epoch_step is None and row.epoch != curve.low_epoch:
            curve.next_epoch_step = row.step

    def _cosine_past_its_end(self, curve: _Curve, fact: LearningRates | None, row: StepRow) -> _Fault | None:
        """Finds a cosine schedule whose length is in epochs, and which is stepped on every batch."""
        if fact is None or fact.scheduler is None or fact.scheduler.cosine_length is None:
            return None
        length = fact.scheduler.cosine_length
        # Only a learning rate that rises shows that the job has gone on stepping the scheduler since the fact.
        step = row.step if curve.rising else min(row.step, fact.step)
        in_first_epoch = row.epoch == curve.first_epoch and not self._joined_late
        calls = _calls_in_an_epoch(fact.scheduler, step, 0 if in_first_epoch else row.epoch)
        if calls <= 1.25 * length + 1:
            return None
        return _Fault(
            min(length, row.step),
            f"The cosine schedule{{at}} is stepped on every batch, and reached its end after {length:,} steps, "
            "within the first epoch.",
            "It has turned round, so the learning rate swings up and down and never settles.",
            "Step it once an epoch, or give it the run's length in steps.",
        )

    def _fallen_too_far(
        self, curve: _Curve, scheduler: Scheduler | None, highest: float, row: StepRow
    ) -> _Fault | None:
        step = row.step
        is_zero = curve.zero_since is not None and self._has_stayed_at_zero(curve, curve.zero_since, step)
        fell_early = curve.low_since is not None and self._fell_in_first_epoch(curve, step)
        decays_early = (
            scheduler is not None
            and (row.epoch or 0) >= 2
            and curve.latest <= self._low * highest
            and _decay_after(scheduler, _calls_in_an_epoch(scheduler, step, row.epoch)) <= self._low
        )
        if not (is_zero or fell_early or decays_early):
            return None
        fall = f"The learning rate{{at}} has fallen from {number(highest)} to {number(curve.latest)}"
        if is_zero and not curve.latest:
            return _Fault(
                curve.zero_since or 0,
                f"The learning rate{{at}} has been 0 from step {curve.zero_since:,} to {step:,},",
                "so the weights do not move.",
                "Has the schedule run out, or is its warm-up never stepped? Check its length in steps.",
            )
        if is_zero:
            return _Fault(curve.zero_since or 0, f"{fall},", "so the weights no longer move.", _PER_EPOCH)
        if fell_early:
            when = "within the first epoch" if row.epoch is not None else f"by step {step:,}"
            effect = "so the rest of the run hardly trains."
            return _Fault(curve.low_since or 0, f"{fall} {when},", effect, _PER_EPOCH)
        seen = f"{fall}, mostly within the first epoch,"
        return _Fault(curve.first_step, seen, "so the run hardly trains.", _PER_EPOCH)

    def _has_stayed_at_zero(self, curve: _Curve, since: int, step: int) -> bool:
        """Returns whether the learning rate has been 0 for long enough to report.

        A schedule may run out a little before the run ends, so a long run gets up to four times the patience.
        """
        if self._freezes_a_part(curve):
            return False
        was_zero_at_attach = self._patience < since <= curve.first_step + _STEPS_TO_FIRST_FACT
        if was_zero_at_attach:
            return step - since >= min(_SHORT_PATIENCE, self._patience)
        return step - since >= min(max(self._patience, since // 10), 4 * self._patience)

    def _fell_in_first_epoch(self, curve: _Curve, step: int) -> bool:
        """Returns whether the learning rate became low in the first epoch, and has stayed there.

        It must have stayed low into the next epoch, or have been collapsed for as many steps as it took to
        collapse.
        """
        if not curve.peak or curve.low_epoch != curve.first_epoch or (self._joined_late and curve.low_epoch):
            return False
        if curve.next_epoch_step is not None and step - curve.next_epoch_step >= _SHORT_PATIENCE:
            return True
        fell = curve.collapsed_since
        return fell is not None and curve.latest > 0 and step - fell >= max(self._patience, fell)

    def _freezes_a_part(self, curve: _Curve) -> bool:
        """Returns whether it has always been 0 while another optimizer trains, which freezes part of a model."""
        return not curve.peak and any(other.latest for other in self._curves.values())

    def _report(self, name: str, curve: _Curve, fault: _Fault, step: int) -> None:
        if curve.reported_at is not None and step < curve.reported_at + _REFRESH_EVERY:
            return
        curve.reported_at = step
        source = self._facts[name].source if name in self._facts else None
        self.report(
            fault.seen.format(at=at(source)),
            fault.effect,
            fault.fix,
            first=fault.first_step,
            variant=name,
            size=5,
            explains=SIGNS_OF_NO_PROGRESS,
            **({"source": source} if source else {}),
        )

    def coverage(self) -> Coverage:
        for curve in self._curves.values():
            if curve.zero_since is not None and curve.reported_at is None and not self._freezes_a_part(curve):
                return Coverage(
                    "pending", f"A learning rate is at 0, which takes {self._patience:g} steps to judge."
                )
        return DONE


def _calls_in_an_epoch(scheduler: Scheduler, step: int, epoch: int | None) -> float:
    """Returns a lower bound on the scheduler's calls in an epoch, since epochs may count from 0 or from 1."""
    return (scheduler.calls_at_step_0 + scheduler.calls_per_step * step) / ((epoch or 0) + 1)


def _decay_after(scheduler: Scheduler, calls: float) -> float:
    """Returns what so many calls multiply the learning rate by, for the schedulers that count epochs."""
    if scheduler.gamma is None:
        return 1.0
    if scheduler.decay_every:
        decays = int(calls // scheduler.decay_every)
    else:
        decays = len([milestone for milestone in scheduler.milestones if milestone <= calls])
    return min(scheduler.gamma, 1.0) ** decays
