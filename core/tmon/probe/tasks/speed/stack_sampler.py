"""The task that samples the training thread's stack, to find the line and the kind of work behind each phase."""

from __future__ import annotations

import functools
import math
import random
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from ....events import SampledTime, StackFrame, StackSamples, Step
from ....events.speed import COMPILE, GC, PREFETCH
from ....stacks import work
from ...budget.accounts import CREDIT_EXPIRES_S
from ...hooks.calls import Calls, calls_of, frames_of
from ...steps.interruptions import Interruptions
from ...steps.phase_figures import BACKWARD, FORWARD, GENERATE, PHASE_NAMES, VALIDATION
from ...steps.phases import Phases
from ...steps.task import Context, Task

_SHORTEST_GAP_S = 0.01
_GAP_SHARE = 1 / 300  # Of the time watched so far.
_EARLY_GAP_S = 0.05  # While the first whole step is awaited.
_MAX_EARLY_LOOKS = 200
_SHORTEST_SENDING_GAP_S = 0.5
_LONGEST_SENDING_GAP_S = 60.0
_MAX_WAITING = 50_000
_MAX_LINES = 500  # For each phase and kind of work.


class _Sample(NamedTuple):
    """One look at the stack. A span's phase can be revised until its step ends, so it is looked up only then."""

    time: float
    seconds: float  # Since the sample before.
    phases: list[int]
    span: int
    work: work.Work


class StackSampler(Task):
    """Takes samples on the probe's thread, so it needs no step. They count once their step's row is made."""

    JOINS = False
    SENDS = (StackSamples,)

    def __init__(self, context: Context, phases: Phases, interruptions: Interruptions) -> None:
        super().__init__(context)
        self._phases = phases
        self._interruptions = interruptions
        self._jitter = random.Random(0)
        self._began: float | None = None  # When the first whole step was seen to be under way.
        self._early_looks = 0
        self._sampled_at = time.time()
        self._loop: frozenset[tuple[str, str]] = frozenset()  # The functions that the passes run inside.
        self._waiting: deque[_Sample] = deque(maxlen=_MAX_WAITING)
        self._seconds: dict[tuple[int, str], dict[work.Work, float]] = defaultdict(dict)
        self._steps = 0
        self._send_at = 0.0
        self._exiting = False

    def gap_s(self) -> float:
        """Returns the time until the next sample. It varies, so that samples do not keep time with the steps."""
        if self._began is None:
            is_expected = self.context.tracker.thread is not None and self._early_looks < _MAX_EARLY_LOOKS
            return _EARLY_GAP_S if is_expected else math.inf
        watched_s = time.time() - self._began
        # Later, the thread wakes only for its ticks, and takes a sample at each.
        if watched_s > CREDIT_EXPIRES_S:
            return math.inf
        return max(_SHORTEST_GAP_S, _GAP_SHARE * watched_s) * self._jitter.uniform(0.5, 1.5)

    def after_rest(self, due_at: float) -> None:
        thread = self.context.tracker.thread
        position = self._phases.position()
        now = time.time()
        seconds = max(0.0, now - self._sampled_at)
        self._sampled_at = now
        if thread is None:
            return
        if position is None:
            self._early_looks += 1
            return
        if self._began is None:
            self._began = now
            seconds = min(seconds, _EARLY_GAP_S / 2)
        phases, span = position
        found = self._work_of(thread, phases[span])
        # A collection holds the GIL, so a sample that falls due during one is taken just after it.
        if self._interruptions.compilations.is_under_way:
            found = found._replace(kind=COMPILE)
        elif self._interruptions.collections.filled(due_at, now):
            found = found._replace(kind=GC)
        self._waiting.append(_Sample(now, seconds, phases, span, found))

    def _work_of(self, thread: int, phase: int) -> work.Work:
        calls = calls_of(thread)
        if phase == BACKWARD or (phase == FORWARD and not self._loop):
            self._loop = _functions_in(calls)
        found = _work_in(calls, self._loop, phase in (GENERATE, VALIDATION))
        reader = self._phases.loaders.other_thread
        if found.is_blocked and reader not in (None, thread):
            line = work.loading_line(frames_of(calls_of(reader or 0)))
            if line is not None:
                return work.Work(PREFETCH, line)
        return found

    def on_rows(self, rows: Sequence[Step]) -> None:
        if not rows:
            return
        self._steps += len([row for row in rows if row.seconds is not None])
        while self._waiting and self._waiting[0].time <= rows[-1].time:
            sample = self._waiting.popleft()
            lines = self._seconds[sample.phases[sample.span], sample.work.kind]
            key = sample.work if len(lines) < _MAX_LINES or sample.work in lines else work.Work()
            lines[key] = lines.get(key, 0.0) + sample.seconds
        if self._exiting or self.context.requests.ending or time.time() >= self._send_at:
            self._send()

    def at_exit(self, error: BaseException | None) -> None:
        self._exiting = True
        self._send()

    def _send(self) -> None:
        if self._began is None or not self._seconds:
            return
        now = time.time()
        gap_s = max(_SHORTEST_SENDING_GAP_S, (now - self._began) / 10)
        self._send_at = now + min(gap_s, _LONGEST_SENDING_GAP_S)
        times = []
        for (phase, kind), lines in self._seconds.copy().items():
            if kind != work.PROBE:
                times.append(_summary(PHASE_NAMES[phase], kind, lines.copy()))
        publisher = self.context.publisher
        publisher.put(StackSamples(publisher.rank, self._steps, tuple(times)))


def _summary(phase: str, kind: str, lines: dict[work.Work, float]) -> SampledTime:
    by_line: dict[StackFrame | None, float] = defaultdict(float)
    for found, seconds in lines.items():
        by_line[found.line] += seconds
    line = max(by_line, key=lambda line: by_line[line] if line else 0.0)
    on_line = {found: seconds for found, seconds in lines.items() if found.line == line}
    inside = max(on_line, key=on_line.__getitem__).inside
    function = work.busiest_library_function(on_line)
    total_s = round(sum(by_line.values()), 4)
    return SampledTime(phase, kind, total_s, round(by_line[line], 4), line, inside, function)


@functools.lru_cache(maxsize=8)
def _functions_in(calls: Calls) -> frozenset[tuple[str, str]]:
    return frozenset((file, function) for file, _, function in calls)


@functools.lru_cache(maxsize=256)
def _work_in(calls: Calls, loop: frozenset[tuple[str, str]], outside_model: bool) -> work.Work:
    return work.work_in(frames_of(calls), loop, outside_model)
