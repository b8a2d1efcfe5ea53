"""Keeps all of the probe's work within the budget: measures what each part costs, and sets how often it runs."""

from __future__ import annotations

import math
import statistics
import timeit
from collections import deque
from time import monotonic, perf_counter
from typing import NamedTuple

from ...feed.request import DEFAULT_BUDGET_PCT
from .overhead import Overhead

# With the default budget, the probe may spend this much more at first, so that first steps are checked in full.
CREDIT_S = 1.0
CREDIT_EXPIRES_S = 10.0
_CREDIT_STEPS = 1000  # It is spread over this many steps, or over those that come before it expires.
# We plan to spend this much of the budget, since our work also slows the job by spoiling its caches.
_PLANNED = 0.6
# The most that the accounts which run on every step may take together.
_EVERY_STEP = 0.45
# Tasks run on every step only if attending a step takes at most this much of the budget.
_ATTENDING = 0.25
# The accounts' shares assume that this much of the budget is left by the costs that every step has. Where less is,
# they shrink in proportion, but to no less than the second of these.
_USUAL_SPARE = 0.75
_MIN_SCALE = 0.25
# Sampling keeps this share of the budget, whatever else takes.
_MIN_LEFT = 0.12
# A step as long as this many holds a pause, as between a notebook's cells. Its idle time would hide our cost.
_PAUSE_STEPS = 4
_IRREGULAR_STEPS = 32
_TRACING_UNSEEN = 0.3  # What op tracing costs the job beyond its own time, as a share of that time.


def _call_s() -> float:
    """The time of an empty Python call here, as a yardstick."""
    return min(timeit.repeat(lambda: None, number=200, repeat=5)) / 200


_CALL_S = _call_s()
# What no clock of ours sees: torch's call of one hook.
HOOK_S = 30 * _CALL_S
# The same, with what the job loses since the hook has pushed its code out of the caches.
WHOLE_HOOK_S = 270 * _CALL_S
MODULE_HOOKS_S = 110 * _CALL_S  # Its calls of the two quick hooks on one module.
NODE_HOOK_S = 80 * _CALL_S  # What autograd takes besides, to call a hook on a node and to free it.


class Account:
    """One kind of work that can be done less often. `with account:` charges it for the time inside.

    It runs on every step if that takes at most `every_step_share` of the budget, and otherwise so seldom that it
    takes `periodic_share`. Periods are powers of two, so that ranks whose costs differ a little still work on the
    same steps.
    """

    __slots__ = (
        "_began",
        "_costs",
        "estimate_s",
        "every_step_share",
        "offset",
        "period",
        "periodic_share",
        "running",
        "spent_s",
    )

    def __init__(self, every_step_share: float, periodic_share: float) -> None:
        self.every_step_share = every_step_share
        self.periodic_share = periodic_share
        self.period = 1
        self.running = False  # The latest answer of `due`.
        self.estimate_s: float | None = None  # Of one run, from the size of the work.
        self.spent_s = 0.0  # On the step under way.
        self._costs: deque[float] = deque(maxlen=6)
        self.offset = 0  # Keeps accounts of one period on different steps, where all steps are attended.
        self._began = 0.0

    def due(self, clock: int, forced: bool = False) -> bool:
        """Asked once for each step. True begins a run, to which all charges go until the next."""
        self.running = forced or self.due_in(clock) == 0
        if self.running:
            self.begin()
        return self.running

    def due_in(self, clock: int) -> int:
        """Returns the number of steps from this one until the next run."""
        return -(clock + self.offset) % self.period

    def begin(self) -> None:
        self._costs.append(0.0)

    def charge(self, seconds: float) -> None:
        self.spent_s += seconds
        if self._costs:
            self._costs[-1] += seconds

    def __enter__(self) -> None:
        self._began = perf_counter()

    def __exit__(self, *_: object) -> None:
        self.charge(perf_counter() - self._began)

    @property
    def latest_s(self) -> float:
        return self._costs[-1] if self._costs else 0.0

    @property
    def cost_s(self) -> float:
        """The usual cost of one run. The latest is left out, since it may not have been charged in full yet."""
        costs = [cost for cost in list(self._costs)[:-1] if cost] or [cost for cost in self._costs if cost]
        return statistics.median_low(costs) if costs else self.estimate_s or 0.0


class CostFigures(NamedTuple):
    """The probe's costs, as shares of the job's own time. Any thread may read them."""

    cost: float | None = None  # All of our work.
    fixed_cost: float | None = None  # The part of that which is spent on every step.
    allowance: float | None = None


class Budget:
    """Shares the budget out among accounts, in the order in which they were opened. Sampling gets the rest."""

    def __init__(self) -> None:
        self.share = DEFAULT_BUDGET_PCT / 100
        self.step_s = 0.0  # The job's own time.
        self.module_hooks_s = 0.0  # What it adds to a pass to hook every module, unless they always are.
        self.attends_all = True  # Attending a step is cheap enough for tasks to run on every one.
        self.sample_period = 1  # In steps, for the status.
        self.check_period = 1
        self.backends = ""  # Those that made the latest sample.
        self.figures = CostFigures()
        self._accounts: list[Account] = []
        self._overhead = Overhead()
        self._steps: deque[float] = deque(maxlen=15)
        self._attending: deque[float] = deque(maxlen=15)  # What attended steps cost besides their tasks.
        self._logging_s = 0.0  # What a logged step costs.
        self._logged_step_s: float | None = None  # The usual time of those just before the attended step.
        self._count = 0
        self._attended_in_a_row = 0
        self._unseen_s = self._waited_s = self._tracing_s = 0.0
        self._background_s = self._background_counted_s = 0.0
        self.has_credit = True
        self._credit_spent_s = 0.0
        self._credit_expires_at = math.inf
        self._scale = 1.0
        self.left_s = self.allowance_s * _MIN_LEFT  # For sampling, on each step.

    @property
    def _credit_s(self) -> float:
        return CREDIT_S * min(1.0, 100 * self.share / DEFAULT_BUDGET_PCT) if self.has_credit else 0.0

    @property
    def _logs_steps(self) -> bool:
        """Whether a step with no task is only logged. In an irregular loop it is attended all the same."""
        return not self.attends_all and self._attended_in_a_row < _IRREGULAR_STEPS

    @property
    def allowance_s(self) -> float:
        """The seconds that the probe may take on each step."""
        share_of_credit = min(1.0, max(1 / _CREDIT_STEPS, self.step_s / CREDIT_EXPIRES_S))
        return max(self.share * self.step_s + self._credit_s * share_of_credit, 1e-9)

    @property
    def shared_s(self) -> float:
        """The seconds for each step of which work that can be done less often takes its share."""
        return self._scale * self.allowance_s

    @property
    def longest_step_s(self) -> float:
        """What a logged step takes beyond this is a pause, and not the job's work."""
        return _PAUSE_STEPS * self.step_s or math.inf

    @property
    def quick_step_s(self) -> float:
        """The shortest recent step. A job's first may take many times as long as the rest, so alone it says nothing."""
        return min(self._steps) if len(self._steps) > 1 else 0.0

    def open(self, every_step_share: float = 0.0, periodic_share: float = 0.0) -> Account:
        """Opens an account. With no shares, the account only measures, and its owner decides when it runs."""
        self._accounts.append(Account(every_step_share, periodic_share))
        return self._accounts[-1]

    def add_unseen(self, seconds: float) -> None:
        """A cost that no clock in our hooks sees: the device's time, or torch's in calling the hooks."""
        self._unseen_s += seconds

    def add_wait(self, seconds: float) -> None:
        """Time in our hooks that cost nothing, since the device was busy with the job's work meanwhile."""
        self._waited_s += seconds

    def add_tracing(self, seconds: float) -> None:
        """Op tracing shows in the cost, and takes nothing from the accounts."""
        self._tracing_s += seconds

    def add_background(self, seconds: float) -> None:
        """Adds the time of the probe's own thread, which alone may call this."""
        self._background_s += seconds

    def skip(self) -> None:
        """Drops the costs of the step that has ended, as for one that we did not see whole."""
        for account in self._accounts:
            account.spent_s = 0.0
        self._background_counted_s = self._background_s
        self._unseen_s = self._waited_s = self._tracing_s = 0.0

    def record(
        self, wall_s: float, hooks_s: float, counts: bool, idle_s: float = 0.0, calls: int = 0
    ) -> None:
        """Takes in the costs of an attended step. One that does not `count` had costs that come only once.

        `idle_s` is how long the training thread neither ran nor waited for data, and `calls` counts our hooks.
        """
        ours_s = hooks_s - self._waited_s + self._unseen_s
        tracing_s = self._tracing_s
        background_s = self._background_s - self._background_counted_s
        tasks_s = sum([account.spent_s for account in self._accounts])
        attending_s = max(0.0, ours_s - tasks_s)
        follows_logged_steps = self._logged_step_s is not None
        self._attended_in_a_row = 1 if follows_logged_steps else self._attended_in_a_row + 1
        if tasks_s and self._logs_steps:
            self._charge_for_attending()
        self.skip()
        job_s = max(wall_s - ours_s - tracing_s, wall_s / 20)
        self._steps.append(job_s)
        if self.step_s and job_s > _PAUSE_STEPS * self.step_s:
            busy = max(job_s - idle_s, self.step_s) / job_s
            job_s *= busy
            background_s *= busy
        if counts:
            self._attending.append(attending_s)
            guessed_s = calls * (WHOLE_HOOK_S - HOOK_S) + _TRACING_UNSEEN * tracing_s
            self._overhead.add_attended(job_s, ours_s + tracing_s, guessed_s, background_s)
            # On a busy host, our clock also runs while other processes do.
            self._spend_credit(ours_s * (1 - idle_s / wall_s) - self.share * job_s)
        if counts and self._logged_step_s is not None:
            self._overhead.compare(wall_s - self._logged_step_s, ours_s + tracing_s - self._logging_s)
        self._logged_step_s = None
        self._count += 1
        if self._count <= 8 or self._count % 16 == 0 or job_s > 0.25 or follows_logged_steps:
            self.replan()

    def record_logged(
        self, steps: int, wall_s: float, hooks_s: float, typical_s: float, paused_s: float = 0.0
    ) -> None:
        """Takes in the costs of a run of logged steps, the last few of which each took about `typical_s`.

        `paused_s` is the sum of the time by which steps were longer than `longest_step_s`.
        """
        ours_s = hooks_s - self._waited_s + self._unseen_s
        background_s = self._background_s - self._background_counted_s
        self.skip()
        job_s = max(wall_s - ours_s, wall_s / 20)
        self._logging_s = ours_s / steps
        self._logged_step_s = typical_s
        self._steps.append(max(typical_s - self._logging_s, typical_s / 20))
        busy = max(job_s - paused_s, min(job_s, self.longest_step_s)) / job_s
        self._overhead.add_logged(steps, busy * job_s, ours_s, busy * background_s)
        self._spend_credit(0.0)

    def _charge_for_attending(self) -> None:
        """Divides the cost of attending a step among the accounts that ran on it."""
        ran = [account for account in self._accounts if account.spent_s]
        attending_s = statistics.median_low(self._attending or [0.0]) - self._logging_s
        for account in ran:
            account.charge(max(0.0, attending_s) / len(ran))

    def _spend_credit(self, seconds: float) -> None:
        if not self.has_credit:
            return
        self._credit_spent_s += max(0.0, seconds)
        self._credit_expires_at = min(self._credit_expires_at, monotonic() + CREDIT_EXPIRES_S)
        if self._credit_spent_s >= self._credit_s or monotonic() >= self._credit_expires_at:
            self.has_credit = False
            self._overhead.forget()
            self.replan()

    def replan(self) -> None:
        """Sets each account's period from what its runs have cost."""
        self.step_s = statistics.median_low(self._steps) if self._steps else 0.0
        allowance_s = self.allowance_s
        attending_s = statistics.median_low(self._attending) if self._attending else 0.0
        has_ample_credit = self._credit_s >= CREDIT_S
        attends_all = has_ample_credit or attending_s <= _ATTENDING * allowance_s
        if self.attends_all and not attends_all:
            self._attended_in_a_row = 0
        self.attends_all = attends_all
        fixed_s = self._logging_s if self._logs_steps else attending_s
        every_step_s = 0.0
        planned_s = fixed_s + self._overhead.background_s
        spare = 1.0 if self.has_credit else 1 - planned_s / allowance_s
        self._scale = min(max(spare / _USUAL_SPARE, _MIN_SCALE), 1.0)
        for index, account in enumerate(self._accounts):
            if not account.periodic_share:
                continue
            cost_s = account.cost_s
            # A busy machine must not make work that is plainly small run less often.
            judged_s = min(cost_s, 2 * account.estimate_s) if account.estimate_s else cost_s
            room_s = min(account.every_step_share * allowance_s, _EVERY_STEP * allowance_s - every_step_s)
            if self.attends_all and judged_s <= room_s:
                account.period = 1
                every_step_s += judged_s
            else:
                # Tasks that share their steps pay for attending them together, and so each at least a part.
                least_s = 0.0 if self.attends_all else attending_s / 2
                affordable = max(cost_s, least_s) / (account.periodic_share * _PLANNED * self.shared_s)
                account.period = steady_period(account.period, affordable)
            account.offset = index if self.attends_all else 0
            planned_s += cost_s / account.period
        self.left_s = max(_PLANNED * allowance_s - planned_s, _MIN_LEFT * self.shared_s)
        cost = self._overhead.share()
        if cost is not None and self.step_s:
            self.figures = CostFigures(cost, fixed_s / self.step_s, allowance_s / self.step_s)

    def forget_costs(self) -> None:
        """Starts the cost on screen again, when the orders have changed."""
        self._overhead.forget()


def steady_period(period: int, least: float) -> int:
    """A power of two of at least `least`. It stays `period` within a band, so that noise does not change it."""
    return period if period / 2.5 < least <= period else power_of_two(least)


def power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(math.log2(min(max(least, 1), 1e9))))
