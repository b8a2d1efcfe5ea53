"""Puts the facts and the step rows of one rank into step order."""

from __future__ import annotations

from collections.abc import Callable

from ..events import Done, Ended, Event, RankFact, Sample, Status, Step, Steps
from ..run.ranks import restarts_count

_HEARTBEATS_TO_WAIT = 2
# While the job moves on, its rows are on their way. A recording's block has them after its heartbeat.
_HEARTBEATS_TO_WAIT_FOR_A_MOVING_JOB = 5


class StepOrder:
    """Holds a fact back until the rows of the steps before it have come.

    A probe sends rows in batches, so facts overtake them. What is passed on, and when, depends only on the order
    of the events, and not on how a reader batches them.
    """

    def __init__(self, on_fact: Callable[[Event], None], on_step: Callable[[Step, bool], None]) -> None:
        """`on_step` is also told whether the row amends an earlier one."""
        self._on_fact = on_fact
        self._on_step = on_step
        self._held: list[RankFact | Sample] = []
        self._latest: Step | None = None
        self._heartbeats = 0  # Since the last row, while facts were held.
        self._heartbeat_step: int | None = None

    def take(self, event: Event) -> None:
        if isinstance(event, Steps):
            for step in event.steps:
                self._take_step(step)
            if self._latest is not None:
                self.release(self._latest.step + 1)
        elif isinstance(event, RankFact | Sample):
            if self._latest is not None and event.step <= self._latest.step + 1:
                self._on_fact(event)
            else:
                self._held.append(event)
        else:
            if isinstance(event, Done | Ended) or (isinstance(event, Status) and self._has_waited(event)):
                self.release()  # The rows that they wait for are not coming.
            self._on_fact(event)

    def _has_waited(self, heartbeat: Status) -> bool:
        has_moved = heartbeat.step != self._heartbeat_step
        self._heartbeat_step = heartbeat.step
        if self._held:
            self._heartbeats += 1
        return self._heartbeats >= (
            _HEARTBEATS_TO_WAIT_FOR_A_MOVING_JOB if has_moved else _HEARTBEATS_TO_WAIT
        )

    def _take_step(self, step: Step) -> None:
        latest = self._latest
        self._heartbeats = 0
        if latest is not None and step.step <= latest.step:
            if not restarts_count(step, latest):
                self._on_step(step, True)
                return
            self.release()
        if self._held:
            self.release(step.step)
        self._latest = step
        self._on_step(step, False)

    def release(self, until: int | None = None) -> None:
        """Passes on the held facts up to a step, or all of them."""
        due = [fact for fact in self._held if until is None or fact.step <= until]
        if not due:
            return
        self._held = [fact for fact in self._held if until is not None and fact.step > until]
        self._heartbeats = 0
        for fact in sorted(due, key=lambda fact: fact.step):
            self._on_fact(fact)
