"""Sends events out of the job. The training thread only queues them, and the probe's thread encodes and writes."""

from __future__ import annotations

import contextlib
import math
import os
import queue
from collections import deque
from collections.abc import Hashable, Sequence

from ...common.wording import printable
from ...events import (
    FAULT,
    RECORDING,
    Detail,
    Done,
    Ended,
    EpochsWithdrawn,
    Event,
    Hello,
    Note,
    Step,
    Steps,
    TaskFailed,
)
from ...feed import codec
from ...feed.lanes import FeedWriter
from ...feed.recorder import Recorder, stopped_recording
from ...feed.request import Request
from ...feed.retention import state_key
from . import identity, last_word
from .event_queue import EventQueue

_BULK_BYTES_PER_FLUSH = 1 << 17  # Any more could be overwritten before a viewer has polled for it.
_EVENTS_PER_FLUSH = 2000
_STEPS_PER_EVENT = 1000
_MAX_HELD_STEPS = 50_000
_DROPPED = "The probe could not send its summaries and traces as fast as it made them, and dropped some."


class Publisher:
    """Sends events to the feed and, under `tmon run --record`, to the recording."""

    def __init__(self, feed: FeedWriter, standing: Request | None) -> None:
        self.rank = 0
        self.introduced = False
        self.steps_ended = 0  # The training thread counts them, ahead of their rows.
        self.events_put = 0
        self._feed = feed
        self.standing = standing
        self._recorder: Recorder | None = None
        self._events = EventQueue()
        self._steps: deque[Step] = deque(maxlen=100_000)
        # The state that was sent before the Hello, which the recording must get too. None after the Hello.
        self._early: dict[Hashable, Event] | None = {}
        self._notes: dict[str, str] = {}
        self._printed: set[str] = set()
        # A threading.Event would not do: a signal handler that interrupts `set` can leave its lock held.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    # ---- For any thread ----

    def introduce(self) -> None:
        """Sends the Hello, once. Callers wait until the job trains, since it may have no rank before that."""
        if not self.introduced:
            hello = identity.hello()
            self.rank = hello.rank
            self.introduced = True
            self.put(hello)

    def put(self, event: Event) -> None:
        self._events.put(event)
        self.events_put += 1
        if isinstance(event, Done | Hello | Detail):
            self.wake()

    def put_steps(self, steps: Sequence[Step]) -> None:
        self._steps.extend(steps)

    def note(self, topic: str, text: str) -> None:
        if self._notes.get(topic, "") != text:
            self._notes[topic] = text
            self.put(Note("", topic, text))

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    # ---- For the probe's thread ----

    @property
    def backlog(self) -> bool:
        return bool(self._events)

    def wait(self, timeout_s: float) -> bool:
        """Returns whether the thread was woken before its time."""
        try:
            self._wakeups.get(timeout=timeout_s)
        except queue.Empty:
            return False
        return True

    def answer(self, event: Event, request_id: str) -> None:
        """Sends an event at once to the viewers that are attached. No later viewer gets it, nor does the recording."""
        self._feed.add_passing(codec.encode(event), request_id)
        self._feed.commit()

    def flush(self, everything: bool = False) -> None:
        """Writes out what is queued. Unless `everything` is set, a large backlog is spread over several calls."""
        if self._events.dropped:
            self.note("dropped", _DROPPED)
        limit = self._feed.bulk_bytes + _BULK_BYTES_PER_FLUSH
        before: float = math.inf
        for count in range(len(self._events)):
            if not everything and (self._feed.bulk_bytes > limit or count >= _EVENTS_PER_FLUSH):
                # A rule must get the facts of a step before its row.
                before = getattr(self._events.oldest(), "step", None) or 0
                break
            event = self._events.take()
            if isinstance(event, Done | Ended | EpochsWithdrawn):
                self._flush_steps()
            self._publish(event)
        self._flush_steps(before)
        if self._recorder is not None:
            self._flush_recording(self._recorder)
        self._feed.commit()

    def _flush_recording(self, recorder: Recorder) -> None:
        fd = recorder.fd
        try:
            recorder.flush()
        except OSError as error:
            self._stop_recording(error)
            return
        if recorder.fd != fd:
            last_word.set_file(last_word.RECORDING, recorder.fd)

    def _flush_steps(self, before: float = math.inf) -> None:
        if self._early is not None:
            return
        rows = self._steps
        due: list[Step] = []
        while rows and (rows[0].step < before or len(rows) > _MAX_HELD_STEPS):
            due.append(rows.popleft())
        for start in range(0, len(due), _STEPS_PER_EVENT):
            self._publish(Steps(self.rank, due[start : start + _STEPS_PER_EVENT]))

    def _publish(self, event: Event) -> None:
        payload = codec.encode(event)
        if isinstance(event, Hello):
            self._begin(event)
        elif self._recorder is not None:
            self._recorder.add(payload, event)
        elif self._early is not None and (key := state_key(event)) is not None:
            self._early[key] = event
        self._feed.add(event, payload)
        if self.standing is not None:
            self._print_failure(event)

    def _begin(self, hello: Hello) -> None:
        """Starts the recording, if one was asked for, now that the rank is known."""
        early = self._early or {}
        self._early = None
        if hello.rank:
            last_word.prepare_lines(hello.rank)
        if self.standing is None or not self.standing.record:
            return
        try:
            self._recorder = Recorder(self.standing.record, hello, self.standing, promises_last_word=True)
        except OSError as error:
            self._stop_recording(error)
            return
        last_word.set_file(last_word.RECORDING, self._recorder.fd)
        for event in early.values():
            self._recorder.add(codec.encode(event), event)

    def _stop_recording(self, error: OSError) -> None:
        self.close()
        self.note(RECORDING, stopped_recording(error))

    def _print_failure(self, event: Event) -> None:
        """Says on standard error that what `tmon run` asked for cannot be done. The listener prints the findings."""
        text = event.error if isinstance(event, Done) else None
        if isinstance(event, TaskFailed):
            text = (
                f"The probe's task {event.task} failed and was switched off ({event.error}). The job goes on."
            )
        elif isinstance(event, Note) and event.topic in (FAULT, RECORDING):
            text = event.text
        if text and text not in self._printed:
            self._printed.add(text)
            with contextlib.suppress(OSError):
                os.write(2, f"tmon: {printable(text)}\n".encode())

    def end(self, ended: Ended) -> None:
        """Sends the ending of a watcher that has gone, and lets the next one start afresh."""
        self.put(ended)
        self.flush(everything=True)
        self.close()
        self._feed.start_afresh()
        self._notes.clear()
        self._steps.clear()
        self._events.dropped = 0
        self._early = {}
        self.standing = None
        self.introduced = False

    def fail(self, text: str, ended: Ended) -> None:
        """Reports that the probe's thread cannot go on. What is queued may be the cause, so it is left out."""
        self._events = EventQueue()
        self._steps.clear()
        with contextlib.suppress(Exception):
            self.note(FAULT, text)
            self.put(ended)
            self.flush(everything=True)

    def close(self) -> None:
        recorder = self._recorder
        self._recorder = None
        if recorder is not None:
            last_word.set_file(last_word.RECORDING, None)
            with contextlib.suppress(OSError):
                recorder.close()
