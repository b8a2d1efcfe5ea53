"""The files of one run, followed together."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable

from ...common.errors import TmonError
from ...events import Event, Note, Progress, Reset
from ...run.source import Source
from ..base.followed_file import FollowedFile
from ..base.log_survey import Form
from ..base.tail import Rewritten
from ..logs import settings
from .run_state import RunState

POLL_S = 0.06
_SETTLED_S = 1.0

Follow = Callable[[str, RunState], FollowedFile]  # Picks the reader for a path, as `registry.follow` does.


class Files(Source):
    """Reads several files as one run. A subclass says which files, and what to do about a bad one."""

    def __init__(self, run: str, follow: Follow) -> None:
        self.name = run
        self._follow = follow
        self.modified: float | None = None
        self._state = RunState(run)
        self._files: list[FollowedFile] = []
        self._loading = False
        self._sent_notes: dict[str, str] = {}

    def poll(self) -> list[Event]:
        return self.read(time.monotonic() + POLL_S, final=False)

    def finish(self) -> list[Event]:
        """Reads all that is left, and for a pipe waits for its end. Raises TmonError if there is nothing to show."""
        events = self.read(math.inf, final=True)
        if problem := self._problem():
            raise problem
        return events

    def close(self) -> None:
        for file in self._files:
            file.tail.close()

    def read(self, deadline: float, final: bool) -> list[Event]:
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
        events += self._state.changes(
            self.caught_up, final or quiet or all(f.tail.ended for f in self._files)
        )
        if self.caught_up:
            sent = self._sent_notes
            self._sent_notes = self._notes()
            events += changed_notes(self.name, sent, self._sent_notes)
        if self._loading or not self.caught_up:
            total = sum(max(file.tail.size, file.tail.offset) for file in self._files)
            done = sum(file.tail.offset for file in self._files)
            events.append(Progress(self.name, total if self.caught_up else min(done, total - 1), total))
        self._loading = not self.caught_up
        self.over = self.caught_up and bool(self._files) and all(file.tail.ended for file in self._files)
        return events

    def _look(self, final: bool) -> None:
        """Adds to `_files` the ones that are new."""

    def _reject(self, file: FollowedFile, error: TmonError) -> None:
        raise error

    def _problem(self) -> TmonError | None:
        """Returns the error that says why there is nothing to show, if that is so."""
        return None

    def _read_file(self, file: FollowedFile, events: list[Event], deadline: float, final: bool) -> bool:
        try:
            return file.read(events, deadline, final)
        except TmonError as error:
            self._reject(file, error)
            return True

    def _start_over(self) -> None:
        self.close()
        old = self._files
        self._files = []
        self._state = RunState(self.name)
        self._sent_notes = {}
        for file in old:
            self._reopen(file)

    def _reopen(self, file: FollowedFile) -> None:
        self._files.append(self._follow(file.path, self._state))

    def _notes(self) -> dict[str, str]:
        """Returns the files' notes, by topic.

        Where files have a note of one topic, that of the highest precedence stands.
        """
        problem = self._problem()
        by_file = [file.notes() for file in self._files]
        notes = {topic: text for own in by_file for topic, text in own.items() if text}
        for file, own in zip(self._files, by_file):
            is_shown = file.form is Form.TRACKER and file.recognised and not file.only_ends
            if is_shown and "relaunch" in notes and not own.get("relaunch"):
                notes["relaunch"] = (
                    f"Training starts over in the console, but the steps of {file.path} go on. "
                    "Its values may be of several launches or fits, and are judged as one."
                )
        return {**notes, "overlap": self._state.overlaps.note, "shape": waiting_note(problem)}


class OneFile(Files):
    """A file or a pipe that the user named."""

    def __init__(self, path: str, follow: Follow) -> None:
        super().__init__(path, follow)
        self._files.append(follow(path, self._state))

    def settings_of(self, name: str) -> dict[str, str]:
        """Returns the settings that the file holds, and those that are saved beside it."""
        saved, _ = settings.read_folder(os.path.dirname(name) or ".")
        return self._files[0].settings | saved

    def _problem(self) -> TmonError | None:
        file = self._files[0]
        return None if file.recognised else file.problem()


def waiting_note(problem: TmonError | None) -> str:
    return f"Nothing to show yet. {problem}" if problem else ""


def changed_notes(run: str, old: dict[str, str], new: dict[str, str]) -> list[Note]:
    topics = {**old, **new}
    return [
        Note(run, topic, new.get(topic, "")) for topic in topics if new.get(topic, "") != old.get(topic, "")
    ]
