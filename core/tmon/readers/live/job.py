"""A running job: the process that the user named, and the ranks below it."""

from __future__ import annotations

import dataclasses
import threading
import time

from ...attach import jobs
from ...attach import process as proc
from ...attach.connection import ViewerConnection
from ...attach.refusal import Refusal
from ...common.errors import TmonError
from ...events import Event, Hello, JobState, Launch, Link, LoadingLine, Stack
from ...feed.request import Request
from ...run.source import Source
from ..base.attribution import attributed
from ..base.launch_numbers import LaunchNumbers
from .job_process import JobProcess
from .loading_search import LoadingSearch
from .outside_stacks import OutsideStacks

_FIRST_SEARCH_AFTER_S = 0.3
_SEARCH_EVERY_S = 1.0
_RANKS_PATIENCE_S = 15.0
# A large sample comes in a burst, and would overwrite unread events if the reader kept its usual pace.
_BURST_BYTES = 100_000
_BURST_POLL_S = 0.04
_HELD_BYTES = 16 << 20


class LiveJob(Source):
    """Finds the job's processes, sorts them into launches and ranks, and polls each.

    Any thread may replace `request`, read `refusal` and `over`, and call `pids`, `save` and `close`.
    """

    def __init__(self, pid: int, request: Request) -> None:
        self.name = f"pid {pid}"
        self.pid = pid
        self.request = request
        self.refusal: Refusal | None = None  # Set when no process of the job can be given a probe.
        self._processes: dict[int, JobProcess] = {}
        self._pids: tuple[int, ...] = (pid,)
        self._numbers = LaunchNumbers()
        self._launch = Launch(self.name, live=True)  # That of the latest events.
        self._link: Link | None = None
        self._state = JobState(self.name)
        self._last_hello = 0.0
        self._outside = OutsideStacks(pid)
        self._loading_search = LoadingSearch()
        self._lock = threading.Lock()
        self._closed = False
        self._search_at = time.monotonic()
        self._find_root()
        self._find_processes()

    def _find_root(self) -> None:
        self._root = jobs.examine(self.pid)
        if proc.looks_like_python(self._root) and not jobs.is_launcher(self._root):
            self._processes[self.pid] = JobProcess(ViewerConnection(self._root))
            self._search_at += _FIRST_SEARCH_AFTER_S

    def _root_is_alive(self) -> bool:
        return proc.is_alive(self._root)

    def pids(self) -> tuple[int, ...]:
        return self._pids

    def poll(self) -> list[Event]:
        if not self.caught_up:
            time.sleep(_BURST_POLL_S)
        with self._lock:
            if self._closed or self.over:
                self.caught_up = True
                return []
            launch = self._launch
            root_alive = self._root_is_alive()
            self._find_processes()
            running = [process for process in self._processes.values() if not process.over]
            events = [event for process in running for event in self._poll(process)]
            events += self._switch_to_launch(self._numbers.latest) + self._changed_states(root_alive)
            if not self.over:
                events += map(self._record, self._outside.follow(events))
            pids = {each.rank: each.connection.pid for each in self._ranks if not each.over}
            loading_lines = self._loading_search.follow(events, pids, self.request.loader_wait_share)
            events += map(self._record, loading_lines)
            self.caught_up = self.over or all(process.bytes_read < _BURST_BYTES for process in running)
        return [launch, *events] if events else []

    @property
    def _ranks(self) -> list[JobProcess]:
        """The processes of the latest launch that have said hello."""
        return [p for p in self._processes.values() if p.hello and p.launch == self._numbers.latest]

    @property
    def _held_bytes(self) -> int:
        return _HELD_BYTES // max(1, len(self._processes))

    def _find_processes(self) -> None:
        """Connects to new processes below the root that may be ranks, if it is time to search again."""
        root = self._processes.get(self.pid)
        alone = root is not None and root.hello is not None and root.hello.world == 1
        if alone or time.monotonic() < self._search_at:
            return
        settled = any(not process.over for process in self._ranks)
        self._search_at = time.monotonic() + _SEARCH_EVERY_S * (5 if settled else 1)
        if root is not None and root.hello is None and jobs.is_launcher(self._root):
            self._processes.pop(self.pid).close()  # `tmon run` has become one.
        for process in jobs.descendants(self._root):
            parent = self._processes.get(process.ppid()) if proc.is_alive(process) else None
            # What a rank starts is a helper of its own, unless it is a rank that starts the others.
            helper = parent is not None and parent is not root and parent.hello is not None
            if process.pid not in self._processes and not helper:
                self._processes[process.pid] = JobProcess(ViewerConnection(process))
        self._note_pids()

    def _note_pids(self) -> None:
        others = [pid for pid, process in self._processes.items() if pid != self.pid and not process.over]
        self._pids = (self.pid, *others)

    def _poll(self, process: JobProcess) -> list[Event]:
        had_hello = process.hello is not None
        new_events = process.poll(dataclasses.replace(self.request, **self.wishes), self._held_bytes)
        if process.hello is not None and not had_hello:
            self._assign_launch_and_rank(process, process.hello)
        if process.over and process.hello is not None:  # Its launcher may start it again.
            self._search_at = min(self._search_at, time.monotonic() + _SEARCH_EVERY_S)
        elif process.over and process.ended and process.connection.pid == self.pid and not self._ranks:
            new_events.append(process.ended)  # The job has ended before it trained.
        if not new_events:
            return []
        events = self._switch_to_launch(process.launch if process.hello else self._numbers.latest)
        is_lowest_rank = process.rank <= min((other.rank for other in self._ranks), default=0)
        for event in new_events:
            events += attributed(event, self._launch, process.rank, is_lowest_rank)
        return events

    def _record(self, stack: Stack | LoadingLine) -> Event:
        """Records a stack that was read from outside, which no feed has carried."""
        for process in self._ranks:
            if process.rank == stack.rank:
                process.add_outside_fact(stack, self._held_bytes)
        return stack

    def _assign_launch_and_rank(self, process: JobProcess, hello: Hello) -> None:
        """Processes that run side by side and all claim rank 0 are shown as the ranks of one launch."""
        running = [other for other in self._ranks if other is not process and not other.over]
        beside = any(other.hello and other.hello.attempt == hello.attempt for other in running)
        process.launch = self._numbers.number(hello, beside_others=beside)
        taken = {other.rank for other in self._ranks if other is not process}
        process.rank = next(n for n in range(hello.rank, hello.rank + len(taken) + 1) if n not in taken)
        self._last_hello = time.monotonic()
        if len(self._ranks) < hello.world and not self._awaited_processes():
            self._search_at = 0

    def _switch_to_launch(self, number: int) -> list[Event]:
        """Returns the event that says which launch the next events are from, if that has changed."""
        if number == self._launch.number:
            return []
        self._launch = Launch(self.name, number, live=True)
        return [self._launch]

    def _awaited_processes(self) -> list[JobProcess]:
        """The processes below the root that may yet say hello."""
        below = (process for pid, process in self._processes.items() if pid != self.pid)
        return [p for p in below if not (p.hello or p.over or p.connection.refusal)]

    def _changed_states(self, root_alive: bool) -> list[Event]:
        """Updates `refusal` and `over`. Returns the Link and the JobState, if they have changed."""
        refusals = [process.connection.refusal for process in self._processes.values()]
        self.refusal = refusals[0] if refusals and all(refusals) else None
        ranks = sorted(self._ranks, key=lambda process: process.rank)
        world = max((process.hello.world for process in ranks if process.hello), default=1)
        awaits_ranks = (
            len(ranks) < world
            and (bool(self._awaited_processes()) or self._search_at == 0)
            and time.monotonic() < self._last_hello + _RANKS_PATIENCE_S
        )
        if ranks and all(process.ended and process.ended.detached for process in ranks):
            self.over = not awaits_ranks
        else:
            self.over = not root_alive and all(process.over for process in self._processes.values())
        before = self._link, self._state
        self._link = self._describe_link()
        self._state = JobState(self.name, tuple(p.rank_process for p in ranks), awaits_ranks, self.over)
        return [event for event in (self._link, self._state) if event not in before]

    def _describe_link(self) -> Link:
        if self.refusal is not None:
            return Link(self.pid, "logs only", refusal=str(self.refusal))
        ranks = self._ranks
        connections = [process.connection for process in ranks or self._processes.values()]
        ends = [connection.end for connection in connections if connection.end is not None]
        if not ends and self._link is not None and ranks:
            return Link(self.pid, self._link.level)
        level = "attaching"
        if ends:
            level = "sleeping probe" if ends[0].sleeps else "injected"
        if ranks:
            return Link(self.pid, level)
        return Link(self.pid, level, connections[-1].waiting_for if connections else "its ranks to start")

    def save(self, directory: str) -> None:
        """Writes what the viewer still holds as a recording."""
        with self._lock:
            recordings = [process.recording for process in self._processes.values() if process.recording]
            if not recordings:
                raise TmonError("Nothing has come from the job yet, so there is nothing to save.")
            try:
                for recording in recordings:
                    recording.save(directory)
            except OSError as error:
                raise TmonError(f"Cannot write {directory}: {error.strerror}.") from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.close()
