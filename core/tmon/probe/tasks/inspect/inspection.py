"""The base class of the tasks that inspect a few steps in a row, send what they saw, and rest until a recheck."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ....events import Inspected, Outcome, RankFact, Subject
from ...hooks.internals import jit_tracing, quiet, transforms_active
from ...job.checksums import Checksums
from ...job.squares import Squares
from ...job.updates import Update
from ...kernels import capturing
from ...steps.records import LoopStep
from ...steps.task import Context, Task
from .rechecks import RECHECK_STEPS, Rechecks

_MAX_PARTS = 256
_STEPS_FOR_RESULTS = 2
_CALLS_S = 5e-6  # About what it costs to be told of one step.


class Inspection(Task):
    """Is due on the first steps after the start or an attach, and then on the steps of each recheck.

    Work that grows with the model is charged to `account`.
    """

    JOINS = False
    SUBJECT: Subject
    FIRST_STEPS = RECHECK_STEPS
    MAX_STEPS = 48  # `extend` never makes an inspection longer than this.

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context)
        self.rechecks = rechecks
        self.account = rechecks.account
        self.steps = 0  # The whole steps of this inspection, with the one under way.
        self.running = False  # Whether it inspects the step under way.
        self._wanted_steps = self.FIRST_STEPS  # The inspection ends when `steps` reaches this.
        self._last_inspected_clock: int | None = None
        self._awaits_results = False
        self._sent: dict[tuple[type, Hashable], RankFact] = {}

    # ---- For subclasses to override ----

    def begin_inspection(self) -> None:
        """The first inspection or a recheck begins."""

    def begin_inspected_step(self, step: LoopStep) -> None:
        """A step that it inspects begins."""

    def end_inspected_step(self, step: LoopStep) -> None:
        """A step that it inspects ends. It may call `extend`."""

    def end_inspection(self) -> None:
        """The last step has ended. A result that is read later may still add more steps."""

    def conclude(self) -> Outcome:
        """Returns how the inspection has ended, once all its results have been read. It may send facts."""
        return Outcome.COMPLETE

    # ---- When it runs ----

    def due_in(self, clock: int) -> int | None:
        if self._last_inspected_clock is None or self.steps < self._wanted_steps:
            return 0
        steps = self.rechecks.steps_until_next(self._last_inspected_clock, clock)
        # A result that is still on the device may extend the inspection, so the schedule must soon ask again.
        return min(steps, _STEPS_FOR_RESULTS) if self._awaits_results else steps

    def begin_step(self, step: LoopStep) -> None:
        self.running = self.due_in(step.clock) == 0
        if not self.running:
            return
        if self.steps >= self._wanted_steps:
            self.steps = 0
            self._wanted_steps = RECHECK_STEPS
            self.rechecks.begin(step.clock)
        if not self.steps:
            self.begin_inspection()
        self.account.charge(_CALLS_S)  # An account that is charged also pays for attending the step.
        if step.whole:
            self.steps += 1
        self.begin_inspected_step(step)

    def end_step(self, step: LoopStep) -> None:
        if not self.running:
            return
        self.end_inspected_step(step)
        self.running = False
        self._last_inspected_clock = step.clock
        if self.steps >= self._wanted_steps:
            self.end_inspection()
            self._awaits_results = True
            self.context.pending.add(None, (), self._conclude)

    def extend(self, steps: int = 1) -> None:
        """Makes the inspection go on for at least so many steps after this one, or resume if it has ended."""
        self._wanted_steps = min(max(self._wanted_steps, self.steps + steps), self.MAX_STEPS)

    def run_now(self) -> None:
        """Begins an inspection in the middle of a step. Only a task that `JOINS` is told of the rest of it."""
        self.running = True
        self.steps = 1
        self._wanted_steps = 1
        self.begin_inspection()

    def _conclude(self) -> None:
        self._awaits_results = False
        if self.steps >= self._wanted_steps:
            self.send_outcome(self.conclude())

    # ---- Facts ----

    @property
    def rank(self) -> int:
        return self.context.publisher.rank

    @property
    def step_number(self) -> int:
        """The number of the step under way, or of the next one."""
        return self.context.tracker.next_number or 0

    def send(self, fact: Any, repeats: bool = False) -> None:
        """Sends a fact. Unless it `repeats`, one is left out if only its step differs from the last of its `part`."""
        key = type(fact), fact.part
        content = dataclasses.replace(fact, step=0)
        if repeats or self._sent.get(key) != content:
            if len(self._sent) >= _MAX_PARTS:
                self._sent.clear()
            self._sent[key] = content
            self.context.publisher.put(fact)

    def correct(self, fact: RankFact) -> None:
        """Sends a fact only if it replaces an earlier one, as when a bug has gone. So a healthy job sends none."""
        if (type(fact), fact.part) in self._sent:
            self.send(fact)

    def send_outcome(self, outcome: Outcome) -> None:
        self.send(Inspected(self.rank, self.step_number, self.SUBJECT, outcome))

    # ---- Readings ----

    def squares(self, tensors: Sequence[object]) -> Squares:
        """Starts to read each tensor's sum of squares, which tells whether it is all zeros."""
        with self.account, quiet():
            return Squares(tensors)

    def checksums(self, tensors: Sequence[object]) -> Checksums:
        """Starts to read each tensor's checksum, which tells whether it has changed since an earlier reading."""
        with self.account, quiet():
            return Checksums(tensors, list(map(id, tensors)))

    def once_read(self, readings: Sequence[Squares | Checksums], then: Callable[[], None]) -> None:
        """Calls `then` when the results of the readings have reached the host."""
        self.context.pending.add(None, [each.batch for each in readings], then, self.account)


def runs_eagerly() -> bool:
    """False while torch traces, transforms or captures a module's call, which would take in our ops too."""
    return not (jit_tracing() or transforms_active() or capturing())


def curve_name(step: LoopStep, update: Update) -> str:
    """Returns an optimizer's name in the step rows. The name of the primary optimizer is empty."""
    return "" if update.key == step.primary else update.name
