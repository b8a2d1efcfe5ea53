"""What a viewer keeps of one process's feed: on disk under --record, and in memory for saving after the fact."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Hashable

from ...events import RECORDING, Ended, Ending, Event, Hello, Metric, Note
from ...feed import codec
from ...feed.recorder import Recorder, stopped_recording
from ...feed.request import Request
from ...feed.retention import state_key


class ViewerRecording:
    """A viewer's own recording of a process. In memory it holds all the state, and the newest of the rest."""

    def __init__(self, hello: Hello, request: Request) -> None:
        self._hello = hello
        self._request = request
        self._numbers = itertools.count()
        self._state: dict[Hashable, tuple[int, bytes]] = {}
        self._recent: deque[tuple[int, bytes]] = deque()
        self._recent_bytes = 0
        self._ended = False
        self._recorder: Recorder | None = None
        self._failure: OSError | None = None
        try:
            self._recorder = Recorder(request.record, hello, request) if request.record else None
        except OSError as error:
            self._failure = error

    def add(self, event: Event, payload: bytes, most_bytes: int) -> None:
        if self._recorder is not None:
            self._recorder.add(payload, event)
        self._ended |= isinstance(event, Ended)
        key = state_key(event)
        held = (next(self._numbers), payload)
        # A job may log training values without end, so those count among the recent events.
        endless = isinstance(event, Metric) and event.split == "train" and not event.running
        if key is not None and not endless and not isinstance(event, Ended):
            self._state[key] = held
            return
        self._recent.append(held)
        self._recent_bytes += len(payload)
        while self._recent_bytes > most_bytes:
            self._recent_bytes -= len(self._recent.popleft()[1])

    def flush(self) -> list[Event]:
        """Writes what is pending. Returns a note, once, if the recording has had to stop."""
        try:
            if self._recorder is not None:
                self._recorder.flush()
        except OSError as error:
            self._failure = error
            self._recorder = None
        failure = self._failure
        self._failure = None
        return [] if failure is None else [Note("", RECORDING, stopped_recording(failure))]

    def save(self, directory: str) -> None:
        """Writes what is held in memory as a recording. Raises OSError."""
        recorder = Recorder(directory, self._hello, self._request)
        for _, payload in sorted([*self._state.values(), *self._recent]):
            recorder.add(payload, codec.decode(payload))
        self._finish(recorder)

    def close(self) -> None:
        recorder = self._recorder
        self._recorder = None
        if recorder is not None:
            with contextlib.suppress(OSError):
                self._finish(recorder)

    def _finish(self, recorder: Recorder) -> None:
        if not self._ended:
            ended = Ended(self._hello.rank, time.time(), Ending.VIEWER_LEFT)
            recorder.add(codec.encode(ended), ended)
        recorder.close()
