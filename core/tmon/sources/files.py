"""The files of one run, followed together."""

from __future__ import annotations

import math
import time

from ..errors import TmonError
from ..events import Event, Note, Progress, Reset
from ..formats import text
from ..formats.train_log import KNOWN_SHAPES
from .base import Source
from .log_file import LogFile, RunState
from .tail import Rewritten

_POLL_S = 0.06
_SETTLED_S = 1.0


class Files(Source):
    """Subclasses say which files, and what a bad one means."""

    def __init__(self, run: str) -> None:
        self.name = run
        self.modified: float | None = None
        self._state = RunState(run)
        self._files: list[LogFile] = []
        self._loading = False
        self._sent_notes: dict[str, str] = {}

    def poll(self) -> list[Event]:
        return self._read(time.monotonic() + _POLL_S, final=False)

    def finish(self) -> list[Event]:
        """Waits for the end of a pipe."""
        events = self._read(math.inf, final=True)
        if problem := self._problem():
            raise problem
        return events

    def close(self) -> None:
        for file in self._files:
            file.tail.close()

    def _look(self, final: bool) -> None:
        """Adds to `_files` the ones that are new."""

    def _reject(self, file: LogFile, error: TmonError) -> None:
        raise error

    def _problem(self) -> TmonError | None:
        """Why there is nothing to show."""
        return None

    def _read(self, deadline: float, final: bool) -> list[Event]:
        events: list[Event] = []
        self._look(final)
        while True:
            try:
                self.caught_up = all(
                    self._read_file(file, events, deadline, final) for file in list(self._files)
                )
                break
            except Rewritten:
                events = [Reset(self.name)]
                self._start_over()
        times = [file.tail.modified for file in self._files if file.tail.modified is not None]
        self.modified = max(times, default=None)
        quiet = abs(time.time() - self.modified) > _SETTLED_S if self.modified else False
        settled = final or quiet or all(file.tail.ended for file in self._files)
        events += self._state.tensors.changes(self.caught_up, settled)
        events += self._state.icefall.changes()
        if self.caught_up:  # Until then the origin would change with every poll.
            events += self._state.non_finite.changes()
            sent, self._sent_notes = self._sent_notes, self._notes()
            events += [Note(self.name, k, v) for k, v in self._sent_notes.items() if v != sent.get(k, "")]
        if self._loading or not self.caught_up:
            total = sum(max(file.tail.size, file.tail.offset) for file in self._files)
            done = sum(file.tail.offset for file in self._files)
            events.append(Progress(self.name, total if self.caught_up else min(done, total - 1), total))
        self._loading = not self.caught_up
        return events

    def _read_file(self, file: LogFile, events: list[Event], deadline: float, final: bool) -> bool:
        try:
            return file.read(events, deadline, final)
        except TmonError as error:
            self._reject(file, error)
            return True

    def _start_over(self) -> None:
        self.close()
        old, self._files = self._files, []
        self._state, self._sent_notes = RunState(self.name), {}
        for file in old:
            try:
                self._files.append(LogFile(file.path, self._state, file.precedence))
            except TmonError as error:
                self._reject(file, error)

    def _notes(self) -> dict[str, str]:
        problem = self._problem()
        return {"shape": f"Nothing to show yet. {problem}" if problem else ""}


class OneFile(Files):
    """A file or a pipe that the user named."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._files.append(LogFile(path, self._state))

    def _problem(self) -> TmonError | None:
        file = self._files[0]
        if file.recognised:
            return None
        if file.blank and not file.tail.unfinished:
            return text.empty(self.name)
        if file.log.json_error:
            return TmonError(
                f"{text.label(self.name)} is JSON that is cut short or malformed: {file.log.json_error}.",
                hint="If it is being written, try again.",
            )
        return TmonError(
            f"{text.label(self.name)} holds no training numbers in a shape that tmon knows.",
            hint=f"It reads {KNOWN_SHAPES}.",
        )
