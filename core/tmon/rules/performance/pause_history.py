"""The pauses of a launch's ranks. They are compared, since a rank that waits while another saves is not stuck."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass

from ...events import Pause, Stack
from ...run.ranks import Rank
from ...stacks import meaning, pauses

_HEARTBEAT_LAG_S = 3.0
_MAX_PERIODS = 100
_ELSEWHERE_PATIENCE = 10  # As a multiple of the usual, for ranks that may be waiting for another host.


@dataclass(eq=False)
class Period:
    """A part of a pause in which a rank stayed at one place, or kept moving."""

    stack: Stack  # The last that was seen of it.
    pause: Pause
    start: float
    end: float = math.inf

    @property
    def may_wait_for_ranks(self) -> bool:
        frames = self.stack.frames
        waits = meaning.in_a_collective(frames) or (self.pause.on_gpu and not meaning.is_blocked(frames))
        return waits and not self.stack.stopped


class PauseHistory:
    """Finds the latest stall of one launch, from the stacks of its ranks.

    It keeps each rank's history and compares them by time, because a recording is read a rank at a time.
    """

    def __init__(self) -> None:
        self._periods: dict[int, deque[Period]] = defaultdict(lambda: deque(maxlen=_MAX_PERIODS))
        self.workers: dict[int, Stack] = {}

    @property
    def ranks(self) -> set[int]:
        return set(self._periods)

    def on_stack(self, stack: Stack) -> None:
        if stack.worker:
            self.workers[stack.pid] = stack
            self.workers = {pid: each for pid, each in self.workers.items() if each.threads}
            return
        periods = self._periods[stack.rank]
        pause = stack.pause
        last = periods[-1] if periods and periods[-1].end == math.inf else None
        latest = 0.0
        if periods:
            latest = last.stack.time if last else periods[-1].end
        if stack.time < latest:  # Sent again, for a viewer that came later.
            return
        if last is not None and pause is not None:
            moving = max(last.stack.still_s, stack.still_s) < pauses.onset_s()
            if moving or pause.still_since == last.pause.still_since:
                last.stack = stack
                last.pause = pause
                return
        if last is not None:
            last.end = stack.time if pause is None else max(pause.still_since, last.stack.time)
        if pause is not None:
            periods.append(Period(stack, pause, last.end if last else pause.since))

    def explains_the_pause(self, ranks: Mapping[int, Rank]) -> bool:
        """Returns whether `rank_stalled` has nothing to add: `stalled` warns, or a rank is busy with a chore.

        So too just after a pause has ended, since a rank's latest heartbeat may still be from inside it.
        """
        current = [
            periods[-1] for periods in self._periods.values() if periods and periods[-1].end == math.inf
        ]
        stall = self.latest_stall(ranks) if any(period.stack.stuck for period in current) else []
        stall_lasts = any(period in current for period in stall)
        if stall_lasts and not self.may_wait_for_another_host(stall, ranks):
            return True
        lately = max(rank.heard for rank in ranks.values()) - _HEARTBEAT_LAG_S
        if any(lately < period.end < math.inf for periods in self._periods.values() for period in periods):
            return True
        return any(period.pause.chore or period.stack.still_s < pauses.onset_s() for period in current)

    def may_wait_for_another_host(self, stall: list[Period], ranks: Mapping[int, Rank]) -> bool:
        """Returns whether the ranks may only be waiting for one that is not seen here, and validates or saves."""
        unseen = max(period.stack.world for period in stall) > len(ranks.keys() | self.ranks)
        is_brief = max(period.stack.still_s for period in stall) < _ELSEWHERE_PATIENCE * pauses.PATIENCE_S
        return unseen and is_brief and all(period.may_wait_for_ranks for period in stall)

    def latest_stall(self, ranks: Mapping[int, Rank]) -> list[Period]:
        """Returns the periods of the ranks that were last stuck while no rank was busy with anything else, if any."""
        forgotten = [periods[0].start for periods in self._periods.values() if len(periods) == _MAX_PERIODS]
        times = {
            period.stack.time
            for periods in self._periods.values()
            for period in periods
            if period.stack.stuck
        }
        for time in sorted(times, reverse=True):
            if time < max(forgotten, default=0.0):
                break
            if stuck := self._stall_at(time, ranks):
                return stuck
        return []

    def _stall_at(self, time: float, ranks: Mapping[int, Rank]) -> list[Period]:
        """Returns the period of each rank that was stuck at this time, or none if another rank was busy."""
        since = time - pauses.onset_s()  # Ranks that wait for a busy one go on a moment after it does.
        stall = []
        for number, periods in self._periods.items():
            ended = ranks[number].ended if number in ranks else None
            current = [period for period in periods if period.start <= time and period.end >= since]
            stuck = [period for period in current if period.stack.stuck]
            if stuck:
                stall.append(stuck[-1])
            elif current and (ended is None or ended.time >= since):
                return []
        return stall
