"""Reads the feed of one process of a running job."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections import deque
from collections.abc import Iterator

from ...attach.connection import Connection
from ...common.wording import size
from ...events import ALL_FACTS, FAULT, Done, Ended, Ending, Event, FactsMissing, Hello, Note, RankProcess
from ...events.endings import exit_status
from ...feed import codec
from ...feed.lanes import FeedReader
from ...feed.recording import payload_of
from ...feed.request import Request
from ...feed.verdict import VerdictReader
from .viewer_recording import ViewerRecording

MISSED_STEPS = "missed steps"  # The topic of a note.

_MAX_EVENTS_BEFORE_HELLO = 1000
_RELEASE_WAIT_S = 1.0


class JobProcess:
    """Decodes its feed, keeps what is meant for this viewer, and says how it ended."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.hello: Hello | None = None
        self.rank = 0  # Its own, unless another process of the job claims that too.
        self.launch = 1
        self.ended: Ended | None = None
        self.over = False  # Nothing more will be read from it.
        self.bytes_read = 0  # By the latest poll.
        self.recording: ViewerRecording | None = None
        self._verdict = VerdictReader()
        self._asked: set[str] = set()
        self._answers: dict[str, Done] = {}
        self._fault = ""
        self._served_at: float | None = None
        self._before_hello: deque[tuple[Event, bytes]] = deque(maxlen=_MAX_EVENTS_BEFORE_HELLO)
        self._losses: dict[str, str] = {}

    @property
    def rank_process(self) -> RankProcess:
        return RankProcess(self.connection.pid, self.rank, tuple(self._answers.values()), self._fault)

    def poll(self, request: Request, held_bytes: int) -> list[Event]:
        """Returns the process's new events: until its hello, only notes.

        `held_bytes` bounds what is kept for saving.
        """
        self._asked.update((request.id, *(task.id for task in request.tasks)))
        events: list[Event] = []
        for event, payload in self._read(request):
            if isinstance(event, Hello) and self.hello is None:
                self.hello = event
                self.recording = self._start_recording(event, request)
                for early in self._before_hello:
                    self._keep(*early, held_bytes)
                events += [event, *(early for early, _ in self._before_hello if not isinstance(early, Note))]
                self._before_hello.clear()
            elif self.hello is not None:
                self._keep(event, payload, held_bytes)
                events.append(event)
            else:
                self._before_hello.append((event, payload))
                if isinstance(event, Note):
                    events.append(event)
        if self.recording is not None:
            events += self.recording.flush()
        if self.over:
            self.close()
        return events

    def add_outside_fact(self, fact: Event, held_bytes: int) -> None:
        """Records what was read from outside the process, which no feed has carried."""
        self._keep(*_encoded(fact), held_bytes)

    def _start_recording(self, hello: Hello, request: Request) -> ViewerRecording | None:
        return ViewerRecording(hello, request)

    def _keep(self, event: Event, payload: bytes, held_bytes: int) -> None:
        if self.recording is not None:
            self.recording.add(event, payload, held_bytes)

    def _to_send(self, request: Request) -> Request | None:
        return request

    def _listeners_findings(self) -> list[Event]:
        """A listener has seen the job from its start, so its findings stand in for this viewer's."""
        if self.hello is None or self.connection.end is None:
            return []
        with contextlib.suppress(ValueError):
            if changes := self._verdict.changes(self.connection.end.verdict()):
                return [*changes, FactsMissing(self.hello.rank, (ALL_FACTS,))]
        return []

    def _read(self, request: Request) -> Iterator[tuple[Event, bytes]]:
        connection = self.connection
        payloads = connection.poll(self._to_send(request))
        self.bytes_read = sum(map(len, payloads))
        for payload in payloads:
            try:
                event = codec.decode(payload)
            except ValueError:
                yield _encoded(Note("", "corrupt", "Some of the feed could not be read, and was left out."))
                continue
            if self._is_for_us(event, request):
                yield event, payload
            if self.over:
                return
        yield from map(_encoded, self._listeners_findings())
        for topic, text in _losses(connection.end.feed) if connection.end else ():
            if self._losses.get(topic) != text:
                self._losses[topic] = text
                yield _encoded(Note("", topic, text))
        ended = self._inferred_ending(request)
        if ended is not None:
            self.ended = ended.after(self.ended)
            self.over = True
            yield _encoded(ended)

    def _is_for_us(self, event: Event, request: Request) -> bool:
        match event:
            case Done() if event.id not in self._asked:
                return False
            case Done():
                self._answers[event.id] = event
            case Note() if event.topic == FAULT:
                self._fault = event.text
            case Ended() if event.cause is Ending.RELEASED and request.id not in event.released:
                return False  # We came as another viewer left. The probe will start anew for us.
            case Ended():
                self.ended = event
                self.over = event.detached
        return True

    def _inferred_ending(self, request: Request) -> Ended | None:
        """Returns an ending that the probe could not send, as when the process was killed."""
        rank = self.hello.rank if self.hello else 0
        now = time.time()
        if self.connection.gone:
            code = self.connection.exit_status.code()
            word = self._last_word(rank, now)
            return word if code is None or word.signal == -code else exit_status(rank, now, code)
        if self.ended is not None:
            return None
        if self.connection.closed_by_probe:
            return Ended(rank, now, Ending.PROBE_LOST)
        if self._answers.keys() >= {request.id, *(task.id for task in request.tasks)}:
            self._served_at = self._served_at or time.monotonic()
            if time.monotonic() > self._served_at + _RELEASE_WAIT_S:  # The probe goes on, for someone else.
                return Ended(rank, now, Ending.RELEASED)
        return None

    def _last_word(self, rank: int, now: float) -> Ended:
        """Returns the ending that the probe's C library wrote to the feed as the process died."""
        end = self.connection.end
        with contextlib.suppress(ValueError):
            word = codec.decode(payload_of(end.last_word() if end else b""))
            if isinstance(word, Ended):
                return dataclasses.replace(word, rank=rank, time=now)
        # Only a probe that was watching would have had a last word.
        return Ended(rank, now, Ending.VANISHED if self.hello else Ending.EXITED)

    def close(self) -> None:
        self.over = True
        self.connection.close()
        if self.recording is not None:
            self.recording.close()


def _encoded(event: Event) -> tuple[Event, bytes]:
    return event, codec.encode(event)


def _losses(feed: FeedReader) -> Iterator[tuple[str, str]]:
    """The topic and the text of a note on each kind of thing that the viewer has missed."""
    if feed.bulk.lost_bytes:
        missed = f"{size(feed.bulk.lost_bytes)} of summaries and traces was missed"
        yield "gap", f"The viewer fell behind: {missed}. Facts and metrics are kept apart from those."
    if feed.steps.lost_bytes:
        yield MISSED_STEPS, "The viewer fell behind, so some steps are neither shown nor judged here."
    if feed.journal.missed_evicted:
        yield (
            "missed metrics",
            "The job has logged more values than the probe keeps, so the oldest are missing.",
        )
    if feed.journal.damaged:
        yield "corrupt", "Part of the feed was damaged, so findings may be missing."
