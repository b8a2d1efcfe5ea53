"""A running job: the process that the user named, and the ranks below it."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Hashable

from ..attach import jobs
from ..attach import process as proc
from ..attach.connection import Connection
from ..attach.refusal import Refusal
from ..errors import TmonError
from ..events import Done, Ended, Event, Finding, Hello, Launch, Link, Note
from ..feed import codec
from ..feed.recording import Recorder
from ..request import Request
from ..wording import size
from .attribution import attributed
from .base import Source
from .outside_stacks import OutsideStacks

_LOOK_BELOW_AFTER_S = 0.3
_LOOK_BELOW_EVERY_S = 1.0
_RANKS_PATIENCE_S = 15.0
# A large sample comes in a burst, which would lap a reader that kept its usual pace.
_BURST_BYTES, _BURST_POLL_S = 100_000, 0.04
_HELD_BYTES = 16 << 20
_VANISHED = "vanished without running its exit handlers: killed by a signal, or for lack of memory"


class _Member:
    """One process of the job."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.hello: Hello | None = None
        self.rank = 0
        self.ended: Ended | None = None
        self.over = False
        self.done: dict[str, Done] = {}
        self.recorder: Recorder | None = None
        # What a recording would be made of, were the user to save one after the fact.
        self.findings: dict[Hashable, bytes] = {}
        self.recent: deque[bytes] = deque()
        self.recent_bytes = 0


class LiveJob(Source):
    def __init__(self, pid: int, request: Request) -> None:
        self.name = f"pid {pid}"
        self.pid = pid
        self.request = request  # May be replaced at any time, from any thread.
        self._root = jobs.examine(pid)
        self._launcher = jobs.is_launcher(self._root) or not proc.looks_like_python(self._root)
        self._members = {} if self._launcher else {pid: _Member(Connection(self._root))}
        self._look_below_at = time.monotonic() + (0 if self._launcher else _LOOK_BELOW_AFTER_S)
        self._link: Link | None = None
        self._look_below()
        self._last_hello = 0.0
        self._closed = False
        self._outside = OutsideStacks(pid)

    def pids(self) -> list[int]:
        return [self.pid, *(pid for pid in list(self._members) if pid != self.pid)]

    @property
    def waiting_for(self) -> str:
        return (self._link and self._link.waiting) or "its next step"

    @property
    def trainers(self) -> list[_Member]:
        return [member for member in list(self._members.values()) if member.hello is not None]

    @property
    def refusal(self) -> Refusal | None:
        """Set when no process of the job can be given a probe."""
        refusals = [member.connection.refusal for member in self._members.values()]
        return refusals[0] if refusals and all(refusals) else None

    @property
    def over(self) -> bool:
        """Nothing more will come: the job has ended, or we have left it."""
        trainers = self.trainers
        if trainers and all(member.ended and member.ended.detached for member in trainers):
            return not self.awaits_ranks
        return not proc.is_alive(self._root) and all(member.over for member in self._members.values())

    def results(self, key: str) -> list[tuple[int, Done | None]]:
        """For each process that trains, its pid and how it answered a request or a task, if it has."""
        members = sorted(self.trainers, key=lambda member: member.rank)
        return [(m.connection.process.pid, m.done.get(key) or m.done.get("*")) for m in members]

    @property
    def awaits_ranks(self) -> bool:
        """Whether the ranks that have spoken know of others, and some process here has yet to speak."""
        members = self._members.values()
        world = max((member.hello.world for member in members if member.hello), default=1)
        silent = [
            m
            for m in members
            if not (m.hello or m.over or m.connection.refusal or m.connection.process == self._root)
        ]
        expected = len(self.trainers) < world and (bool(silent) or self._look_below_at == 0)
        return expected and time.monotonic() < self._last_hello + _RANKS_PATIENCE_S

    def poll(self) -> list[Event]:
        if self._closed:
            return []
        self._look_below()
        if not self.caught_up:
            time.sleep(_BURST_POLL_S)
        self.caught_up = True
        events: list[Event] = []
        for member in list(self._members.values()):
            if not member.over:
                events += self._poll(member)
        link = self._describe_link()
        if self._link is None:
            events.insert(0, Launch(self.name, live=True))
        if link != self._link:
            self._link = link
            events.append(link)
        return events + self._outside.follow(events)

    def _look_below(self) -> None:
        root = self._members.get(self.pid)
        alone = root is not None and root.hello is not None and root.hello.world == 1
        if alone or time.monotonic() < self._look_below_at:
            return
        self._look_below_at = time.monotonic() + _LOOK_BELOW_EVERY_S * (5 if self.trainers else 1)
        if root is not None and root.hello is None and jobs.is_launcher(self._root):  # `tmon run` became one.
            self._members.pop(self.pid).connection.close()
        for process in jobs.descendants(self._root):
            parent = self._members.get(process.ppid()) if proc.is_alive(process) else None
            # What a rank starts is a helper of its own, unless it is a rank that starts the others.
            helper = (
                parent is not None and parent.connection.process != self._root and parent.hello is not None
            )
            if process.pid not in self._members and not helper:
                self._members[process.pid] = _Member(Connection(process))

    def _poll(self, member: _Member) -> list[Event]:
        connection = member.connection
        events: list[Event] = []
        lost = connection.end.ring.lost_bytes if connection.end else 0
        payloads = connection.poll(self.request)
        self.caught_up &= sum(map(len, payloads)) < _BURST_BYTES
        for payload in payloads:
            try:
                event = codec.decode(payload)
            except ValueError:
                events.append(
                    Note(self.name, "corrupt", "Some of the feed could not be read, and was left out.")
                )
                continue
            events += self._take(member, event, payload)
        if connection.end is not None and connection.end.ring.lost_bytes > lost:
            missed = size(connection.end.ring.lost_bytes)
            text = (
                f"The viewer fell behind, or the feed was damaged: {missed} of it was missed, but no finding."
            )
            events.append(Note(self.name, "gap", text))
        if connection.gone or (connection.deserted and member.ended is None):
            events += self._end(member)
        return events + self._flush(member)

    def _take(self, member: _Member, event: Event, payload: bytes) -> list[Event]:
        events: list[Event] = []
        if isinstance(event, Hello):
            if event == member.hello:
                return []
            others = {other.rank for other in self.trainers if other is not member and not other.over}
            member.rank = next(
                rank for rank in range(event.rank, event.rank + len(others) + 1) if rank not in others
            )
            member.hello, member.ended, self._last_hello = event, None, time.monotonic()
            self._look_below_at = 0 if event.world > 1 and len(self._members) == 1 else self._look_below_at
            events += self._start_recording(member, event)
        elif isinstance(event, Done):
            member.done[event.id] = event
        elif member.hello is None and not (isinstance(event, Note) and event.topic == "fault"):
            return []  # Meant for another viewer, before the probe had seen our request.
        elif isinstance(event, Ended):
            member.ended = event
        if member.recorder is not None:
            member.recorder.add(payload, event)
        self._hold(member, event, payload)
        lead = member.rank == min((other.rank for other in self.trainers), default=0)
        return [*events, *filter(None, [attributed(event, self.name, member.rank, lead)])]

    def _hold(self, member: _Member, event: Event, payload: bytes) -> None:
        if isinstance(event, Finding):
            member.findings[event.key] = payload
        elif not isinstance(event, Hello):
            member.recent.append(payload)
            member.recent_bytes += len(payload)
            while member.recent_bytes > _HELD_BYTES // len(self._members):
                member.recent_bytes -= len(member.recent.popleft())

    def _end(self, member: _Member) -> list[Event]:
        connection = member.connection
        member.over = True
        connection.close()
        how = proc.how_it_ended(connection.process) if connection.gone else "has lost its probe"
        if member.hello is None:
            is_job = connection.process == self._root and not self.trainers
            return [Ended(0, time.time(), how or "ended")] if is_job else []
        if member.ended is not None and (member.ended.how != "exited" or how is None):
            return []
        ended = Ended(member.rank, time.time(), how or _VANISHED, detached=not connection.gone)
        return self._take(member, ended, codec.encode(ended))

    def _start_recording(self, member: _Member, hello: Hello) -> list[Event]:
        try:
            member.recorder = Recorder(self.request.record, hello) if self.request.record else None
        except OSError as error:
            return [self._recording_stopped(error)]
        return []

    def _flush(self, member: _Member) -> list[Event]:
        try:
            if member.recorder is not None:
                member.recorder.flush()
        except OSError as error:
            member.recorder = None
            return [self._recording_stopped(error)]
        return []

    def _recording_stopped(self, error: OSError) -> Note:
        return Note(self.name, "recording", f"The recording stopped: {error.strerror}. The job goes on.")

    def _describe_link(self) -> Link:
        if self.refusal is not None:
            return Link(self.pid, "logs only", refusal=str(self.refusal))
        connections = [member.connection for member in self.trainers or self._members.values()]
        ends = [connection.end for connection in connections if connection.end is not None]
        if not ends and self._link is not None and self.trainers:
            return self._link
        level = "attaching" if not ends else "sleeping probe" if ends[0].sleeps else "injected"
        waiting = (
            "" if self.trainers else connections[-1].waiting_for if connections else "its ranks to start"
        )
        return Link(self.pid, level, waiting)

    def save(self, directory: str) -> None:
        """Writes what the viewer still holds as a recording."""
        if not self.trainers:
            raise TmonError("Nothing has come from the job yet, so there is nothing to save.")
        try:
            for member in self.trainers:
                assert member.hello is not None
                recorder = Recorder(directory, member.hello)
                for payload in (
                    codec.encode(member.hello),
                    *list(member.findings.values()),
                    *list(member.recent),
                ):
                    recorder.keep(payload)
                recorder.close()
        except OSError as error:
            raise TmonError(f"Cannot write {directory}: {error.strerror}.") from None

    def close(self) -> None:
        self._closed = True
        for member in self._members.values():
            member.connection.close()
            if member.recorder is not None:
                ended = Ended(member.rank, time.time(), "went on after the viewer left", detached=True)
                if member.ended is None:
                    member.recorder.add(codec.encode(ended), ended)
                with contextlib.suppress(OSError):
                    member.recorder.close()
                member.recorder = None
