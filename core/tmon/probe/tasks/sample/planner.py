"""Decides which modules to sample on each step, so that no step is stalled and the budget is kept."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from ...budget.accounts import Budget, steady_period

# A sample may slow its step by about this share, or as much as it would a step this long.
_STALL_SHARE = 0.06
_SHORTEST_STEP_S = 0.05
# The steps that are sampled shift by one this often, so that a job's own period cannot hide something for good.
_SHIFT_EVERY = 256
# The rules need five samples of a tensor. Once the credit has gone, no more than these come before their time.
_EARLY_SAMPLES = 7
_MAX_WAITING_STEPS = 16  # For an optimizer that did not step on a sample.


@dataclass
class Share:
    """The modules whose turn it is to be sampled on one step."""

    names: set[str] | None  # None for all, with any that are yet to be found.
    # What they may cost, by the estimates, or None for no limit. Modules beyond it are left for the next sample.
    allowance_s: float | None = None
    completes: bool = True  # With these, every module has had its turn.
    estimate_s: float = 0.0


class Planner:
    """Goes round the modules in the order in which they run. It needs no torch.

    `names` gives the modules, and `cost_of` an estimate for one. The gaps between samples begin short and
    double, so that what builds up over samples is judged soon.
    """

    def __init__(
        self, budget: Budget, names: Callable[[], list[str]], cost_of: Callable[[str], float]
    ) -> None:
        self.account = budget.open()
        self.stride = 8  # Steps between samples.
        self.reserved_s = 0.0  # Of each step's budget, for what is sampled out of turn.
        self._budget = budget
        self._names = names
        self._cost_of = cost_of
        self._queue: deque[str] = deque()
        self._samples = 0  # Since the start, or since the latest `restart`.
        self._per_round = 1  # Samples that it takes to go round all modules.
        self._errors: deque[float] = deque(maxlen=5)  # Measured costs over estimated ones.
        self._overdue = False
        self._owed: dict[Hashable, Share] = {}  # The latest share, by each optimizer that did not step on it.
        self._waited = 0  # Steps for which those have been owed.

    @property
    def refresh_steps(self) -> int:
        """The number of steps between two samples of one module."""
        return self.stride * self._per_round

    def restart(self) -> None:
        """Starts a new round, for a new viewer, or when what the viewers hold may no longer be true."""
        self._queue.clear()
        self._samples = 0

    def allowance_s(self) -> float:
        """Returns the estimated time that one sample may take, corrected by how far recent estimates were off.

        It is at least what hooking every module costs, since a smaller sample would not be worth that.
        """
        budget = self._budget
        stall_s = _STALL_SHARE * max(budget.quick_step_s, _SHORTEST_STEP_S) * max(1.0, budget.share * 25)
        error = statistics.median_low(self._errors) if self._errors else 1.0
        return max(stall_s - budget.module_hooks_s, budget.module_hooks_s) / min(max(error, 0.2), 4.0)

    def due_in(self, clock: int) -> int:
        """Returns the number of steps from this one until the next sample."""
        return 0 if self._overdue or self._owed else self._turn_in(clock)

    def _turn_in(self, clock: int) -> int:
        stride = self.stride
        if self._budget.has_credit or self._samples < _EARLY_SAMPLES:
            stride = min(stride, 1 << max(0, min(self._samples - 2, 30)))
        # A sample is due on each step on which the shifted clock reaches or passes a multiple of the stride.
        before = clock - 1 + (clock - 1) // _SHIFT_EVERY
        multiple = (before // stride + 1) * stride
        return multiple - multiple // (_SHIFT_EVERY + 1) - clock

    def share_for(self, clock: int, expected: Iterable[Hashable] = ()) -> Share | None:
        """Returns the modules to sample on this step, or None.

        `expected` are the optimizers that should step. If one of them did not on the last sample, that is repeated.
        """
        if not self._overdue and self._turn_in(clock):
            return self._owed_share(expected) if self._owed else None
        self._overdue = False
        fresh = not self._queue
        if fresh:
            self._queue.extend(self._names())
        total = len(self._queue)
        allowance_s = self.allowance_s()
        names: set[str] = set()
        estimate_s = 0.0
        while self._queue and (not names or estimate_s + self._cost_of(self._queue[0]) <= allowance_s):
            estimate_s += self._cost_of(self._queue[0])
            names.add(self._queue.popleft())
        if fresh:
            self._per_round = -(-total // max(1, len(names)))
        return Share(None if fresh and not self._queue else names, allowance_s, not self._queue, estimate_s)

    def _owed_share(self, expected: Iterable[Hashable]) -> Share | None:
        owed = [self._owed.pop(key) for key in expected if key in self._owed]
        self._waited += 1
        if self._waited >= _MAX_WAITING_STEPS:
            self._owed = {}
        return Share(owed[0].names, owed[0].allowance_s, completes=False) if owed else None

    def put_back(self, names: Iterable[str], overdue: bool = False) -> None:
        """Takes back modules that were due and were not measured. If `overdue`, the very next step takes them."""
        self._queue.extendleft(reversed(list(names)))
        self._overdue |= overdue

    def sampled(self, share: Share, absent: Iterable[Hashable]) -> None:
        """Counts a sample. `absent` are the optimizers that step now and then, and did not on this step."""
        self._samples += 1
        self._owed = dict.fromkeys(absent, share)
        self._waited = 0

    def measured(self, estimate_s: float, spent_s: float) -> None:
        """Sets the gap between samples from the cost of one whose results have been read."""
        budget = self._budget
        if estimate_s:
            self._errors.append(spent_s / estimate_s)
        cost_s = self.account.cost_s + budget.module_hooks_s
        if self._owed:
            cost_s *= 2
        self.stride = steady_period(
            self.stride, cost_s / max(budget.left_s - self.reserved_s, budget.left_s / 3)
        )
