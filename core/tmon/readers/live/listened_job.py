"""The listener's view of a job. The probes hand their feeds over, so none is searched for or injected."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
from collections.abc import Hashable, Sequence

from ...attach.connection import HandedConnection
from ...events import Event, Finding, Hello
from ...feed import verdict
from ...feed.handover import handed_feeds
from ...feed.request import Request
from ...feed.retention import state_key
from .job import LiveJob
from .job_process import JobProcess


class _ListenedProcess(JobProcess):
    """A process whose probe already has the request, and writes the recording itself."""

    connection: HandedConnection

    def __init__(self, connection: HandedConnection, standing: Request) -> None:
        super().__init__(connection)
        self._standing = standing
        self._has_asked = False
        self._outside_facts: dict[Hashable, Event] = {}
        self._verdict_events: list[Event] = []

    def _to_send(self, request: Request) -> Request | None:
        """A request is sent only once the rules have added to it, since the probe must then read it on each tick."""
        self._has_asked = self._has_asked or request != self._standing
        return dataclasses.replace(request, listener=None) if self._has_asked else None

    def _start_recording(self, hello: Hello, request: Request) -> None:
        return None

    def _listeners_findings(self) -> list[Event]:
        return []

    def _keep(self, event: Event, payload: bytes, held_bytes: int) -> None:
        """What the probe says replaces what was read from outside."""
        if self._outside_facts:
            self._outside_facts.pop(state_key(event), None)

    def add_outside_fact(self, fact: Event, held_bytes: int) -> None:
        self._outside_facts[state_key(fact)] = fact

    def leave_verdict(self, findings: Sequence[Finding]) -> None:
        events = [*findings, *self._outside_facts.values()]
        if self.hello is None or events == self._verdict_events:
            return
        self._verdict_events = events
        stored = [dataclasses.replace(finding, stored=True) for finding in findings]
        data = verdict.packed([*stored, *self._outside_facts.values()])
        # The probe reports a disk that cannot be written to, and the facts matter more than this.
        with contextlib.suppress(OSError):
            if self.connection.end is not None:
                self.connection.end.leave_verdict(data)
            if self._standing.record is not None:
                verdict.save(self._standing.record, self.hello, data)


class ListenedJob(LiveJob):
    """It is over when the process that started the listener has ended, and so have all that handed over a feed."""

    def __init__(self, pid: int, pidfd: int | None, request: Request, server: socket.socket) -> None:
        self._pidfd = pidfd
        self._server = server
        self._listened: list[_ListenedProcess] = []
        super().__init__(pid, request)

    def _find_root(self) -> None:
        self._add(self.pid, self._pidfd)

    def _root_is_alive(self) -> bool:
        return False  # It is always among the processes, which must all be over.

    def _add(self, pid: int, pidfd: int | None = None) -> _ListenedProcess:
        process = _ListenedProcess(HandedConnection(pid, self._find_processes, pidfd), self.request)
        self._processes[pid] = process
        self._listened.append(process)
        return process

    def _find_processes(self) -> None:
        for pid, fd in handed_feeds(self._server):
            known = (each for each in self._listened if each.connection.pid == pid and not each.over)
            (next(known, None) or self._add(pid)).connection.take(fd)
        self._note_pids()

    def leave_verdict(self, findings: Sequence[Finding]) -> None:
        """Gives each process its own findings. Those of a whole launch go to its lowest rank."""
        with self._lock:
            ranks = sorted((each for each in self._listened if each.hello), key=lambda each: each.rank)
            lowest_ranks = {process.launch: process.rank for process in reversed(ranks)}
            by_process: dict[tuple[int, int | None], list[Finding]] = {}
            for finding in findings:
                rank = lowest_ranks.get(finding.launch) if finding.rank is None else finding.rank
                by_process.setdefault((finding.launch, rank), []).append(finding)
            for process in ranks:
                process.leave_verdict(by_process.get((process.launch, process.rank), []))

    def close(self) -> None:
        self._server.close()  # So that a process that comes later starts another listener.
        super().close()
