"""Where events leave the job. The training thread only queues them: encoding and I/O are the agent's."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections import deque
from collections.abc import Hashable

from ...events import Detail, Done, Ended, Event, Finding, Hello, Note, RankState, Step, Steps
from ...feed import codec
from ...feed.recording import Recorder
from ...feed.ring import RingWriter
from ...request import Request
from ...wording import printable

_MOST_QUEUED = 2000
# So that a viewer that polls five times a second is not lapped.
_BYTES_PER_FLUSH = 1 << 17


class Publisher:
    def __init__(self, ring: RingWriter, standing: Request | None) -> None:
        self.rank = 0
        self.backlog = False  # The last flush left some events for the next.
        self._ring = ring
        self._standing = standing
        self._recorder: Recorder | None = None
        self._events: deque[Event] = deque()
        self._steps: deque[Step] = deque(maxlen=100_000)
        # What a viewer must have however late it comes or however far it falls behind.
        self._state: dict[Hashable, bytes] = {}
        self._repeated_at = 0
        self._notes: dict[str, str] = {}
        self._printed: set[Hashable] = set()
        self._wakeup = threading.Event()

    def put(self, event: Event) -> None:
        if isinstance(event, Finding):
            event = dataclasses.replace(event, rank=self.rank)
        if len(self._events) < _MOST_QUEUED or _state_key(event) is not None:
            self._events.append(event)
        if isinstance(event, Done | Hello | Detail) or (
            isinstance(event, Finding) and event.step == event.last_step
        ):
            self.wake()

    def put_step(self, step: Step) -> None:
        self._steps.append(step)

    def note(self, topic: str, text: str) -> None:
        if self._notes.get(topic, "") != text:
            self._notes[topic] = text
            self.put(Note("", topic, text))

    def wake(self) -> None:
        self._wakeup.set()

    def wait(self, timeout_s: float) -> None:
        self._wakeup.wait(timeout_s)
        self._wakeup.clear()

    def repeat_state(self) -> None:
        for payload in self._state.values():
            self._ring.write(payload)
        self._repeated_at = self._ring.head

    def flush(self, everything: bool = False) -> None:
        limit = self._ring.head + _BYTES_PER_FLUSH
        for _ in range(len(self._events)):
            event = self._events.popleft()
            if isinstance(event, Done | Ended):
                self._flush_steps()
            self._publish(event)
            if self._ring.head > limit and not everything:
                break
        self.backlog = self._ring.head > limit
        self._flush_steps()
        if self._ring.head - self._repeated_at > self._ring.capacity // 2:
            self.repeat_state()
        if self._recorder is not None:
            try:
                self._recorder.flush()
            except OSError as error:
                self._stop_recording(error)

    def _flush_steps(self) -> None:
        while self._steps and "hello" in self._state:
            steps = [self._steps.popleft() for _ in range(min(len(self._steps), 2000))]
            self._publish(Steps(self.rank, steps))

    def _publish(self, event: Event) -> None:
        payload = codec.encode(event)
        key = _state_key(event)
        self._ring.write(payload)
        if self._standing is not None:
            if isinstance(event, Hello) and self._standing.record:
                self._start_recording(self._standing.record, event)
            if self._recorder is not None:
                self._recorder.add(payload, event)
            self._print(event, key)
        if key is not None:
            self._state[key] = payload

    def _start_recording(self, directory: str, hello: Hello) -> None:
        try:
            self._recorder = Recorder(directory, hello)
        except OSError as error:
            self._stop_recording(error)
            return
        for payload in self._state.values():
            self._recorder.keep(payload)

    def _stop_recording(self, error: OSError) -> None:
        self.close()
        self.note("recording", f"The recording stopped: {error.strerror}. The job goes on.")

    def _print(self, event: Event, key: Hashable) -> None:
        """Under `tmon run`, standard error is the only place for what no recording keeps."""
        text = ""
        if isinstance(event, Finding) and self._recorder is None and event.message:
            script = f" Script: {event.repro}" if event.repro else ""
            if event.severity != "info" or event.unchecked:
                text, key = f"{event.severity}: {event.message}{script}", (key, event.exact)
        elif isinstance(event, Note) and event.topic in ("fault", "recording"):
            text = event.text
        elif isinstance(event, Done) and event.error and event.id != "*":
            text = event.error
        if text and key not in self._printed:
            self._printed.add(key)
            with contextlib.suppress(OSError):
                os.write(2, f"tmon: {printable(text)}\n".encode())

    def end(self, ended: Ended) -> None:
        """The watcher has gone. The next one starts afresh."""
        self.put(ended)
        self.flush(everything=True)
        self.close()
        self._state.clear()
        self._notes.clear()
        self._steps.clear()
        self._standing = None

    def last_words(self, note: Note) -> None:
        with contextlib.suppress(OSError):
            self._ring.write(codec.encode(note))

    def close(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            with contextlib.suppress(OSError):
                recorder.close()


def _state_key(event: Event) -> Hashable | None:
    if isinstance(event, Finding):
        return event.key
    if isinstance(event, Note):
        return "note", event.topic
    if isinstance(event, RankState):
        return type(event).__name__, event.part
    if isinstance(event, Done):
        return "done", event.id
    if isinstance(event, Hello | Ended):
        return type(event).__name__.lower()
    return None
