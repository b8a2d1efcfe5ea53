"""The modules that are sampled out of turn: those on a viewer's screen, and those that a rule suspects."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from time import perf_counter

from ....common.names import TOP_LEVEL, module_of
from ...budget.accounts import Budget
from ...steps.requests import Orders

_FRESH_S = 1.0
# Shares of the budget, at most.
_SCREEN_SHARE = 0.55
_SUSPECTS_SHARE = 0.15
_SUSPECTS_AT_ONCE = 3
_LOOKS_AT_A_SUSPECT = 8
_MIN_GAP_STEPS = 4


class Screens:
    """Samples the rows on screen about once a second, or as often as their share of the budget allows."""

    def __init__(self, budget: Budget) -> None:
        self.account = budget.open()
        self.reserved_s = 0.0  # Of each step's budget.
        self._budget = budget
        self._selected: object = None
        self._visible: tuple[str, ...] = ()
        self._sampled_at = 0.0

    def due_in(self, orders: Orders) -> int | None:
        """Returns about how many steps may pass before the screen needs a sample, or None if it shows no tensor."""
        budget = self._budget
        visible = orders.visible if orders.budgeted else ()
        if not (visible or orders.selected):
            self.reserved_s = 0.0
            return None
        cost_s = self.account.cost_s + budget.module_hooks_s
        affordable_s = cost_s / (_SCREEN_SHARE * budget.allowance_s) * budget.step_s
        gap_s = max(_FRESH_S - budget.step_s, affordable_s) - budget.step_s / 2
        self.reserved_s = cost_s * min(1.0, budget.step_s / max(gap_s, 1e-3))
        if orders.selected != self._selected:
            return 0
        if visible != self._visible:
            gap_s /= 4
        wait_s = self._sampled_at + gap_s - perf_counter()
        return max(0, math.ceil(wait_s / (budget.step_s or _FRESH_S)))

    def due(self, orders: Orders, step_is_sampled: bool) -> set[str]:
        """Returns the modules to sample for the screen on the step that begins."""
        selected = {_site_of(name) for name, _ in orders.selected}
        if self.due_in(orders) != 0:
            return selected if step_is_sampled else set()
        self._selected = orders.selected
        self._visible = orders.visible if orders.budgeted else ()
        self._sampled_at = perf_counter()
        return selected | set(map(_site_of, self._visible))


class Suspects:
    """Samples a few times, out of turn, the tensors that show a first sign of a fault.

    A rule needs several samples of a tensor. On a big model, waiting for its turn each time would take hours.
    """

    def __init__(self, budget: Budget) -> None:
        self.account = budget.open()
        self.reserved_s = 0.0
        self._budget = budget
        self._asked: tuple[str, ...] = ()
        self._looks_left: dict[str, int] = {}
        self._sampled_at: int | None = None

    def add(self, names: Iterable[str]) -> None:
        self._looks_left.update(dict.fromkeys(names, _LOOKS_AT_A_SUSPECT))

    def due_in(self, orders: Orders, clock: int) -> int | None:
        """Returns how many steps may pass before the next look, or None if there is no suspect."""
        if orders.suspects != self._asked:
            for name in set(self._asked) - set(orders.suspects):
                self._looks_left.pop(name, None)
            self.add(name for name in orders.suspects if name not in self._asked)
            self._asked = orders.suspects
        if not self._looks_left:
            self.reserved_s = 0.0
            self._sampled_at = None
            return None
        cost_s = self.account.cost_s + self._budget.module_hooks_s
        gap = max(_MIN_GAP_STEPS, math.ceil(cost_s / (_SUSPECTS_SHARE * self._budget.allowance_s)))
        self.reserved_s = cost_s / gap
        if self._sampled_at is None or self._sampled_at > clock:
            self._sampled_at = clock - 1
        return max(0, self._sampled_at + gap - clock)

    def due(self, orders: Orders, clock: int) -> set[str]:
        """Returns the modules to sample for suspects on the step that begins."""
        if self.due_in(orders, clock) != 0:
            return set()
        self._sampled_at = clock
        names = list(itertools.islice(self._looks_left, _SUSPECTS_AT_ONCE))
        for name in names:
            self._looks_left[name] -= 1
            if not self._looks_left[name]:
                del self._looks_left[name]
        return set(map(_site_of, names))


def _site_of(tensor: str) -> str:
    return module_of(tensor) or TOP_LEVEL
