"""Merges what `tmon run` and each viewer ask for into the orders for one step."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import attrgetter

from ...common.names import glob_pattern, lineage
from ...feed.request import DEFAULT_BUDGET_PCT, Ignore, Request, Task, Watchpoint
from ..budget.accounts import Account

_ID = attrgetter("id")
_COSTLY_FIELDS = attrgetter("budget", "budgeted", "every", "hunt", "tasks")


@dataclass(frozen=True)
class Orders:
    """All that is asked for on one step."""

    ids: tuple[str, ...] = ()  # Empty while every request waits for its --from-step.
    budget: float = DEFAULT_BUDGET_PCT / 100
    budgeted: bool = False
    every: tuple[int, ...] = ()
    hunt: bool = False
    hunt_on_fault: bool = False
    skips_to_hunt: int = Request.skips_to_hunt
    jump_to_describe: float = Request.jump_to_describe
    only: tuple[re.Pattern[str], ...] = ()
    watchpoints: tuple[Watchpoint, ...] = ()
    ignores: tuple[Ignore, ...] = ()
    tasks: tuple[Task, ...] = ()
    selected: tuple[tuple[str, int], ...] = ()
    visible: tuple[str, ...] = ()
    suspects: tuple[str, ...] = ()
    loader_wait_share: float = Request.loader_wait_share
    survey_bytes: int = Request.survey_bytes
    profile: bool = False
    profile_each_step: bool = False  # For a few steps, whatever that costs.
    batch: bool = False
    batch_each_step: bool = False
    keep_batches: bool = False
    directory: str | None = None  # Where a hunt keeps its scripts.

    def forces(self, clock: int) -> bool:
        """Whether this step is to be checked in full, whatever that costs."""
        return self.hunt or (bool(self.every) and any(clock % every == 0 for every in self.every))

    def due_in(self, clock: int, account: Account) -> int:
        """Returns the number of steps until this account's work is due, by its period or by force."""
        if self.hunt:
            return 0
        return min([account.due_in(clock), *(-clock % every for every in self.every)])

    def costs_as(self, other: Orders) -> bool:
        """Whether the two ask for the same amount of work."""
        return bool(_COSTLY_FIELDS(self) == _COSTLY_FIELDS(other))

    def covers(self, module: str | None) -> bool:
        """Whether `--only` takes in a module: a glob matches it, or one that holds it."""
        if not self.only:
            return True
        paths = lineage(module or "")
        return any(pattern.match(path) for pattern in self.only for path in paths)


class Requests:
    """The requests in force. The probe's thread offers them, and the training thread reads them."""

    def __init__(self, finished: set[str], leased: Callable[[], bool]) -> None:
        self._finished = finished
        self._leased = leased
        self._requests: tuple[Request, ...] = ()
        self._offered: tuple[Request, ...] = ()
        # A loss or a gradient norm above these has its step attended.
        self.loss_limit = math.inf
        self.grad_norm_limit = math.inf
        self._active: list[Request] = []
        self.orders = Orders()
        self.tracing = ""  # Why ops are being traced; empty when they are not.
        self.ending = False  # The step under way is the last of some request's.
        self._watched: dict[str, int] = {}

    def offer(self, requests: tuple[Request, ...]) -> bool:
        """Returns whether they differ from those before. The probe's thread calls it.

        The rules move their limits all the time. Those apply at once, and do not count as a difference.
        """
        if requests == self._offered:
            return False
        self._offered = requests
        self.loss_limit = _lowest(each.loss_limit for each in requests)
        self.grad_norm_limit = _lowest(each.grad_norm_limit for each in requests)
        before = self._requests
        self._requests = tuple(replace(each, loss_limit=None, grad_norm_limit=None) for each in requests)
        return self._requests != before

    def remain(self) -> bool:
        """Asked on every attended step, so that a dead viewer's hooks go at once."""
        return not self._finished.issuperset(map(_ID, self._requests)) and self._leased()

    def asks_for(self, task: Task) -> bool:
        """Whether its viewer is still there. Any thread may ask, at any time."""
        return any(task in request.tasks for request in self._requests) and self._leased()

    def refresh(self, step: int) -> Orders:
        """Returns the orders for the step that begins: the same object for as long as nothing changes."""
        active = [r for r in self._requests if r.id not in self._finished and r.from_step <= step]
        if active != self._active:
            self.orders = _merge(active)
            self._active = active
        self.ending = False
        for request in active:
            self.ending |= request.steps == self._watched.get(request.id, 0) + 1
        return self.orders

    def steps_until_due(self, clock: int) -> int | None:
        """Returns the number of steps before a request's first or last one, which must be attended."""
        waits = []
        for request in self._requests:
            if request.id in self._finished:
                continue
            if request.from_step > clock:
                waits.append(request.from_step - clock)
            elif request.steps:
                waits.append(max(0, request.steps - self._watched.get(request.id, 0) - 1))
        return min(waits, default=None)

    def count_steps(self, steps: int) -> list[str]:
        """Counts whole steps, and returns the requests that they complete."""
        done = []
        for request in self._requests:
            if request.steps and request.id in self.orders.ids and request.id not in self._finished:
                self._watched[request.id] = self._watched.get(request.id, 0) + steps
                if self._watched[request.id] >= request.steps:
                    self._finished.add(request.id)
                    done.append(request.id)
        return done


def _lowest(limits: Iterable[float | None]) -> float:
    return min((limit for limit in limits if limit is not None), default=math.inf)


def _merge(requests: list[Request]) -> Orders:
    if not requests:
        return Orders()
    globs = [glob for r in requests for glob in r.only] if all(r.only for r in requests) else []
    return Orders(
        ids=tuple(r.id for r in requests),
        budget=max(r.budget_pct for r in requests) / 100,
        budgeted=any(not r.every for r in requests),
        every=tuple(r.every for r in requests if r.every),
        hunt=any(r.hunt for r in requests),
        hunt_on_fault=any(r.hunt_on_fault for r in requests),
        skips_to_hunt=min(r.skips_to_hunt for r in requests),
        jump_to_describe=min(r.jump_to_describe for r in requests),
        only=tuple(map(glob_pattern, globs)),
        watchpoints=tuple(point for r in requests for point in r.watchpoints),
        ignores=tuple(ignore for r in requests for ignore in r.ignores),
        tasks=tuple(task for r in requests for task in r.tasks),
        selected=tuple((r.selected, r.offset) for r in requests if r.selected),
        visible=tuple(name for r in requests for name in r.visible),
        suspects=tuple(name for r in requests for name in r.suspects),
        loader_wait_share=min(r.loader_wait_share for r in requests),
        survey_bytes=min(r.survey_bytes for r in requests),
        profile=any(r.profile for r in requests),
        profile_each_step=any(r.profile and r.steps for r in requests),
        batch=any(r.batch for r in requests),
        batch_each_step=any(r.batch and r.steps for r in requests),
        keep_batches=any(r.keep_batches and r.record for r in requests),
        directory=next((r.record for r in requests if r.record), None),
    )
