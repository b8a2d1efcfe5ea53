"""Reads a job's stacks from outside while its steps have stopped, wherever no probe can send them.

That is a job that was stuck before the attach, a rank whose C code holds the GIL, and DataLoader workers.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import psutil

from ...attach import process as proc
from ...attach.stacks import job_stacks, read_threads
from ...common.errors import TmonError
from ...events import Ended, Event, Hello, Launch, Link, Stack, Status, Steps
from ...stacks import activity, meaning, pauses

_SILENT_S = 3.0  # A probe sends a heartbeat once a second.
_SURVEY_SHARE = 0.05  # The share of the time that is spent on reading every process of the job.
_AWAKE_CPU_S = 0.001  # Between two looks. A wait that wakes now and then takes less.


@dataclass
class _ProbedRank:
    """What a rank's probe has said, and when by this host's clock."""

    hello: Hello
    heard_at: float
    stepped_at: float
    step: int | None = None
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=8))
    waits_for_workers: bool = False
    ended: bool = False

    def is_silent(self, now: float) -> bool:
        return not self.ended and now - self.heard_at > _SILENT_S


class OutsideStacks:
    """Follows a live job's events, and adds the Stack events that its probes cannot. Only one thread calls it.

    py-spy runs on another, so that a slow read never holds up the feed.
    """

    def __init__(self, pid: int) -> None:
        self._reader = _StackReader(pid)
        self._ranks: dict[int, _ProbedRank] = {}
        self._began = time.time()
        self._looked_at = 0.0
        self._refused = False
        self._launch = 1  # The latest.
        self._sender = 1  # The launch that the next events are from.
        self._watches: dict[int, pauses.PauseWatch] = {}  # These three are by pid.
        self._sent: dict[int, Stack] = {}
        self._cpu: dict[int, tuple[float, int]] = {}

    def follow(self, events: Iterable[Event]) -> list[Stack]:
        now = time.time()
        for event in events:
            self._note(event, now)
        if not self._needs_stacks(now):
            self._reader.forget()
            self._looked_at = 0.0
            return self._withdraw(self._sent.keys() | self._watches.keys(), now)
        stacks = self._reader.take()
        undecided = any(watch.undecided for watch in self._watches.values())
        interval_s = pauses.look_every_s() if undecided else pauses.onset_s()
        if stacks is None and now - self._looked_at >= interval_s:
            self._looked_at = now
            self._reader.start({rank.hello.pid for rank in self._ranks.values() if not rank.is_silent(now)})
        return [] if stacks is None else self._changes_in(stacks, now)

    def _note(self, event: Event, now: float) -> None:
        match event:
            case Launch():
                self._sender = event.number
                if event.number > self._launch:
                    self._launch = event.number
                    self._began = now
                    self._ranks = {}
                    self._watches = {}
                    self._sent = {}
            case _ if self._sender != self._launch:
                pass
            case Link():
                self._refused = bool(event.refusal)
            case Hello():
                self._ranks[event.rank] = _ProbedRank(event, now, now)
            case Status() | Steps() | Stack() | Ended() if event.rank in self._ranks:
                rank = self._ranks[event.rank]
                rank.heard_at = now
                rank.ended |= isinstance(event, Ended)
                if isinstance(event, Stack):
                    rank.waits_for_workers = meaning.waits_for_children(event.frames)
                    self._sent.pop(event.pid, None)  # The probe's stack has replaced ours.
                elif isinstance(event, Steps) and event.steps:
                    rank.stepped_at = now
                    rank.step = event.steps[-1].step
                    rank.seconds.extend(step.seconds for step in event.steps if step.seconds)

    def _needs_stacks(self, now: float) -> bool:
        running = [rank for rank in self._ranks.values() if not rank.ended]
        return self._has_unprobed(now) or any(r.is_silent(now) or r.waits_for_workers for r in running)

    def _has_unprobed(self, now: float) -> bool:
        """Whether steps have stopped, and some rank has never been heard from."""
        ranks = self._ranks.values()
        if ranks and (len(ranks) >= max(r.hello.world for r in ranks) or all(r.ended for r in ranks)):
            return False
        return now - self._last_step_at() >= pauses.look_every_s()

    def _last_step_at(self) -> float:
        return max([self._began, *(rank.stepped_at for rank in self._ranks.values())])

    def _changes_in(self, stacks: list[Stack], now: float) -> list[Stack]:
        """Returns the events for these stacks: those that are new, and withdrawals of those that are over."""
        by_pid = {rank.hello.pid: rank for rank in self._ranks.values()}
        news: list[Stack] = []
        followed: set[int] = set()
        waiting: set[int] = set()
        workers = []
        for stack in stacks:
            rank = by_pid.get(proc.own_pid(stack.pid))
            if rank is None and stack.worker:
                workers.append(stack)
                continue
            if rank is not None:
                threads = meaning.with_training_marked(stack.threads)
                stack = dataclasses.replace(stack, rank=rank.hello.rank, worker=False, threads=threads)
            if meaning.waits_for_children(stack.frames):
                waiting.add(stack.rank)
            if self._lacks_a_probe(stack, rank, now) and not meaning.awaits_its_user(stack.threads):
                followed.add(stack.pid)
                news += self._follow_pause(stack, rank)
        for stack in workers:
            if stack.rank in waiting:
                followed.add(stack.pid)
                sent = self._sent.get(stack.pid)
                if sent is None or sent.frames != stack.frames:
                    news.append(stack)
        self._sent.update((stack.pid, stack) for stack in news)
        return news + self._withdraw((self._sent.keys() | self._watches.keys()) - followed, now)

    def _lacks_a_probe(self, stack: Stack, rank: _ProbedRank | None, now: float) -> bool:
        if rank is not None:
            return rank.is_silent(now)
        return self._has_unprobed(now) and stack.rank not in self._ranks

    def _follow_pause(self, stack: Stack, rank: _ProbedRank | None) -> list[Stack]:
        if stack.pid not in self._watches:
            since = max(rank.stepped_at, rank.heard_at) if rank else self._last_step_at()
            step_s = statistics.median_low(rank.seconds) if rank and rank.seconds else None
            self._watches[stack.pid] = pauses.PauseWatch(
                stack.pid, since, rank.step if rank else None, step_s
            )
        # With no probe to count its steps, a healthy job can be caught on the same line again and again.
        progress = self._count_of_runs(stack.pid) if self._refused else None
        pause = self._watches[stack.pid].look(stack.time, stack.frames, progress)
        return [] if pause is None else [dataclasses.replace(stack, pause=pause)]

    def _count_of_runs(self, pid: int) -> int:
        """Returns a count that rises whenever the main thread has run since the previous call."""
        before, count = self._cpu.get(pid, (0.0, 0))
        cpu_s = activity.main_threads_cpu_s(pid)
        if cpu_s is None or cpu_s - before > _AWAKE_CPU_S:
            count += 1
        self._cpu[pid] = cpu_s or 0.0, count
        return count

    def _withdraw(self, pids: set[int], now: float) -> list[Stack]:
        """Returns empty Stacks, which withdraw those that were sent. A rank that has died keeps its last one."""
        sent = [self._sent.pop(pid) for pid in pids if pid in self._sent]
        for pid in pids:
            self._watches.pop(pid, None)
        return [Stack(s.rank, s.pid, now, worker=s.worker) for s in sent if s.worker or self._goes_on(s)]

    def _goes_on(self, stack: Stack) -> bool:
        rank = self._ranks.get(stack.rank)
        if rank is not None and rank.stepped_at > stack.time:
            return True
        with contextlib.suppress(psutil.Error):
            return proc.is_alive(psutil.Process(stack.pid)) and not (rank and rank.ended)
        return False


class _StackReader:
    """Reads in the background: the ranks that are asked for each time, and every process now and then."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._thread: threading.Thread | None = None
        self._wanted = False
        self._stacks: list[Stack] = []
        self._survey_at = -math.inf

    def start(self, answering: set[int]) -> None:
        """Starts a read, unless one is under way.

        `answering` has the processes whose probes send their own stacks, by their pids inside any container.
        """
        if self._thread is None:
            self._thread = threading.Thread(target=self._read, args=(answering,), name="stacks", daemon=True)
            self._wanted = True
            self._thread.start()

    def take(self) -> list[Stack] | None:
        """The stacks of the whole job, once a read has finished."""
        if self._thread is None or self._thread.is_alive():
            return None
        self._thread = None
        return self._stacks if self._wanted else None

    def forget(self) -> None:
        """The job has gone on, so what a read under way has seen is stale."""
        self._wanted = False
        self._survey_at = -math.inf

    def _read(self, answering: set[int]) -> None:
        began = time.monotonic()
        if began < self._survey_at:
            self._stacks = list(self._read_again(answering))
            return
        # A thread pool raises RuntimeError if the viewer is exiting.
        with contextlib.suppress(TmonError, psutil.Error, RuntimeError):
            self._stacks = job_stacks(self._pid)[0]
        rest_s = min((time.monotonic() - began) / _SURVEY_SHARE, pauses.PATIENCE_S / 2)
        self._survey_at = time.monotonic() + max(pauses.onset_s(), rest_s)

    def _read_again(self, answering: set[int]) -> Iterator[Stack]:
        for stack in self._stacks:
            if stack.worker or proc.own_pid(stack.pid) in answering:
                yield stack
                continue
            with contextlib.suppress(TmonError, psutil.Error):  # One failed read does not mean that it moved.
                threads = read_threads(psutil.Process(stack.pid))
                stack = dataclasses.replace(stack, time=time.time(), threads=threads)
            yield stack
