"""The rule slowdown."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ...common.wording import number, percent, short_time
from ...events import PHASES, ReinforcementLearning, Workload
from ..base import DONE, Coverage, Rule, StepRow
from .data_bound import SLOW_LOADING, phases_of
from .workloads import Usage, Workloads

_WARM_UP_STEPS = 10
_WINDOW_STEPS = 10
_WINDOW_S = 0.25
_MAX_WINDOW_STEPS = 40
# These four count windows.
_MIN_BASE = 2
_RECENT_BASE = 16
_MAX_HISTORY = 256
_LASTING_WINDOWS = 3
_LASTING_ON_A_BUSY_HOST_S = 30.0
_GROWN = 1.15  # The factor from which a step's work counts as larger.
# Other processes crowd the job if the cores are this busy, and their share has risen by so much.
_BUSY_SHARE = 0.75
_OTHERS_RISE = 0.2

_PHASE_NAMES = ("Waiting for data", "Forward", "Backward", "The optimizer", "The time outside the phases")
_ON_THE_DEVICE = "Look for a throttled or shared device, and for work that grows from step to step."
_HINTS = (
    "Look at the storage, and at the DataLoader's workers.",
    _ON_THE_DEVICE,
    "Look for a graph that grows from step to step, a slow rank, or a throttled or shared device.",
    _ON_THE_DEVICE,
    "Look at what the loop does between steps, such as logging, or work on a list that keeps growing.",
)


class Pace(NamedTuple):
    """The median step of a window of them."""

    first: int
    last: int
    lasted_s: float
    seconds: float
    input_size: float
    phases: Sequence[float]


class Slowdown(Rule):
    """Steps have become much slower than they were, and stay so.

    It compares medians, which validation, checkpoints and compilation do not move.
    """

    name = "slowdown"
    settings = {"factor": 1.5, "rise_s": 0.005, "lasting_s": 2.0}
    uses = (Workload,)
    kind = "speed"

    def __init__(self) -> None:
        self._workloads = Workloads()
        self._warm_up = _WARM_UP_STEPS
        self._steps: list[tuple[float, Sequence[float], int]] = []  # Of the window under way.
        self._first = 0
        self._lasted_s = 0.0
        self._early: list[Pace] = []  # All that were not slow, thinned as they grow.
        self._stride = 1  # One window in this many joins `_early`.
        self._windows = 1
        self._recent: deque[Pace] = deque(maxlen=_RECENT_BASE)
        self._base: Pace | None = None  # What the slow ones are slower than.
        self._slow: deque[Pace] = deque(maxlen=_RECENT_BASE)
        self._slow_since = 0
        self._slow_s = 0.0
        self._raised = False
        self._recovered = 0
        self._clears_at = (1 + self.settings["factor"]) / 2

    def coverage(self) -> Coverage:
        if self._windows > _MIN_BASE + _LASTING_WINDOWS:
            return DONE
        return Coverage("done", "A slowdown shows only against earlier steps, so it takes 60 or more.")

    def on_fact(self, fact: Workload) -> None:
        self._workloads.add(fact)

    def on_step(self, step: StepRow) -> None:
        phases = phases_of(step)
        if phases is None:
            return
        if self._warm_up:
            self._warm_up -= 1
            return
        if not self._steps:
            self._first = step.step
        seconds = sum(phases)
        self._steps.append((seconds, phases, step.input_size or 0))
        self._lasted_s += seconds
        count = len(self._steps)
        if count >= _WINDOW_STEPS and (self._lasted_s >= _WINDOW_S or count >= _MAX_WINDOW_STEPS):
            self._judge(self._end_window(step.step))

    def _end_window(self, last: int) -> Pace:
        steps = sorted(self._steps)
        self._steps = []
        self._lasted_s = 0.0
        seconds, phases, _ = steps[(len(steps) - 1) // 2]
        size = sum([step[2] for step in steps]) / len(steps)
        return Pace(self._first, last, seconds * len(steps), seconds, size, phases)

    def _is_slower(self, seconds: float, base: Pace, factor: float) -> bool:
        limit_s = max(factor * base.seconds, base.seconds + self.settings["rise_s"])
        return base.seconds > 0 and seconds >= limit_s

    def _judge(self, pace: Pace) -> None:
        self._windows += 1
        base = self._base or self._base_for(pace)
        if base is not None and self._is_slower(pace.seconds, base, self._clears_at):
            if self._base is None:
                self._base = base
                self._slow_since = pace.first
                self._slow_s = 0.0
            self._slow.append(pace)
            self._slow_s += pace.lasted_s
            self._recovered = 0
            self._report_if_lasting(base)
            return
        self._recovered += 1
        if self._raised and self._recovered < _LASTING_WINDOWS:
            return
        if self._raised:
            self.clear()
        self._forget_slowness()
        self._remember(pace)

    def _forget_slowness(self) -> None:
        """Makes a pace that came and went part of what is usual for this job."""
        for pace in self._slow:
            self._remember(pace)
        self._base = None
        self._raised = False
        self._slow.clear()

    def _remember(self, pace: Pace) -> None:
        self._recent.append(pace)
        if self._windows % self._stride == 0:
            self._early.append(pace)
        if len(self._early) > _MAX_HISTORY:
            self._early = self._early[::2]
            self._stride *= 2

    def _base_for(self, pace: Pace) -> Pace | None:
        """Returns an earlier, usual pace that this one is much slower than, if there is one.

        A gradual slowdown shows against the run's first half, and a sudden one against its latest windows.
        """
        if len(self._recent) < _MIN_BASE or pace.seconds < self.settings["rise_s"]:
            return None
        for history in (self._recent, self._early[: max(_MIN_BASE, len(self._early) // 2)]):
            ordered = sorted(history, key=lambda each: each.seconds)
            usual = ordered[(len(ordered) - 1) // 2]
            high = ordered[(len(ordered) - 1) * 4 // 5]
            is_unusual = pace.seconds > 1.1 * high.seconds
            if is_unusual and self._is_slower(pace.seconds, usual, self.settings["factor"]):
                return usual
        return None

    def _report_if_lasting(self, base: Pace) -> None:
        if len(self._slow) < _LASTING_WINDOWS or self._slow_s < self.settings["lasting_s"]:
            return
        latest = list(self._slow)[-_LASTING_WINDOWS:]
        if not all(self._is_slower(pace.seconds, base, self.settings["factor"]) for pace in latest):
            return
        median = sorted(latest, key=lambda pace: pace.seconds)[_LASTING_WINDOWS // 2]
        now = median._replace(input_size=statistics.fmean(pace.input_size for pace in latest))
        before = self._workloads.around(base.last, self._slow_since)
        after = self._workloads.since(latest[0].first, self._slow_since)
        is_sure = self._raised or self._slow_s >= _LASTING_ON_A_BUSY_HOST_S
        if before is None or after is None:
            if is_sure or before is None:  # Otherwise the facts on the slow steps are still to come.
                self._report(base, now)
            return
        if _viewers_ask_more(after.conditions, before.conditions):  # A viewer has slowed the job.
            return
        # Other processes can take a core from the job, or halve that core's speed, for a while.
        lost_to_others_s = max(0.0, after.queued_s - before.queued_s)
        lost_to_others_s += min(max(0.0, after.running_s - before.running_s), before.running_s)
        if is_sure or self._is_slower(now.seconds - lost_to_others_s, base, self._clears_at):
            self._report(base, now, self._more_work(before, after), _busy_host(before, after, now, base))

    def _more_work(self, before: Usage, after: Usage) -> str:
        """Returns a sentence if the steps are slower because they do more, and otherwise ""."""
        if self.latest(ReinforcementLearning) is not None and after.nodes > _GROWN * before.nodes > 0:
            return f"The episodes have grown too: a step has {number(after.nodes / before.nodes, 2)} times as many ops."
        trained = after.conditions.trained
        earlier = before.conditions.trained
        if trained > _GROWN * earlier > 0:
            return f"Layers have been unfrozen or added: {trained:,} parameters train, where {earlier:,} did."
        return ""

    def _report(self, base: Pace, now: Pace, more_work: str = "", busy_host: str = "") -> None:
        grown = max(range(len(_PHASE_NAMES)), key=lambda phase: now.phases[phase] - base.phases[phase])
        if now.input_size > _GROWN * base.input_size > 0:
            times = number(now.input_size / base.input_size, 2)
            more_work = f"The batches have grown too, to {times} times their size."
        self._raised = True
        self.report(
            f"Steps have slowed from {short_time(base.seconds)} to {short_time(now.seconds)} since step "
            f"{self._slow_since:,}.",
            f"{_PHASE_NAMES[grown]} has grown most, from {short_time(base.phases[grown])} to "
            f"{short_time(now.phases[grown])}.",
            more_work or busy_host or _HINTS[grown],
            severity="info" if more_work else "warning",
            first=self._slow_since,
            phase=(*PHASES, "other")[grown],
            worst=now.seconds,
            limit=self.settings["factor"] * base.seconds,
            point=now.seconds,
            size=min(now.seconds / base.seconds, 10) / 10,
            cause="" if grown else SLOW_LOADING,
        )
        if more_work:  # It is the job's new pace, which later steps are held to.
            self._early.clear()
            self._recent.clear()
            self._forget_slowness()


def _viewers_ask_more(now: Workload, then: Workload) -> bool:
    return (now.forced, now.budget) > (then.forced, then.budget)


def _busy_host(before: Usage, after: Usage, now: Pace, base: Pace) -> str:
    """Returns the sentences that blame the host, or nothing if it is no busier than it was."""
    advice = "Give the job cores of its own, or look in `top` for what else is running."
    if after.queued_s - before.queued_s > (now.seconds - base.seconds) / 4:
        return (
            f"The host is busy: the job waits {short_time(after.queued_s)} of each step for a core. {advice}"
        )
    # The training thread may have a core, and wait for threads that have none.
    others = after.conditions.others_share or 0.0
    earlier = before.conditions.others_share
    if (
        earlier is not None
        and (after.conditions.busy_share or 0.0) >= _BUSY_SHARE
        and others - earlier >= _OTHERS_RISE
    ):
        return f"The host is busy: other processes take {percent(others)} of the job's cores. {advice}"
    return ""
