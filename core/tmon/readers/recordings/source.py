"""A directory of recordings, followed as its files grow and as new ranks and launches add theirs."""

from __future__ import annotations

import dataclasses
import time
from pathlib import Path

from ...common.names import natural_key
from ...common.wording import listed
from ...events import Ended, Event, Finding, Launch, Note, Progress, Stack, Steps
from ...events.files import LEFT_OUT
from ...feed import verdict
from ...feed.recording import has_format
from ...feed.request import RecordedRequest
from ...run.source import Source
from ..base.attribution import attributed
from ..base.launch_numbers import LaunchNumbers
from ..following.listing import list_logs
from .recorded_file import RecordedFile

_POLL_S = 0.05
_LOOK_EVERY_S = 2.0
_STEPS_READ_BEYOND = 2000


def recording_files(path: Path) -> list[Path]:
    return [file for file in _candidates(path) if has_format(file)]


def _candidates(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [file for file in path.glob("*.jsonl") if not _is_the_listeners(file)]
    return sorted(files, key=lambda file: natural_key(file.name))


def _is_the_listeners(path: Path) -> bool:
    """Such a file is read together with the file of its process."""
    return path.name.startswith(verdict.FILE_PREFIX) and has_format(path)


class Recording(Source):
    """Reads the files of a recording, as they were at the step `until` if that is given.

    Where several are open, only the `primary` one shows its tensors and ops.
    """

    def __init__(self, path: str, primary: bool = True, until: int | None = None) -> None:
        self.name = path
        self.primary = primary
        self._until = until
        self._files: dict[Path, RecordedFile] = {}  # By launch, and in each by rank.
        self._numbers = LaunchNumbers()
        self._look_at = 0.0
        self._loading = True
        self._failures: dict[Path, OSError] = {}
        self._left_out = ""

    def at(self, step: int | None) -> Recording:
        """The same recording, to be read from its start."""
        return Recording(self.name, self.primary, step)

    def poll(self) -> list[Event]:
        if self.caught_up:
            self._look()
        deadline = time.monotonic() + _POLL_S
        events: list[Event] = []
        for file in self._files.values():
            if file.path not in self._failures and time.monotonic() < deadline:
                events += self._read(file, deadline)
        files = self._files.values()
        self.caught_up = time.monotonic() < deadline
        self.over = self.caught_up and self._all_over() and (self.over or not self._add_new_files())
        if self._loading:
            self._loading = not self.caught_up
            total = sum(file.size for file in files)
            done = total if self.caught_up else min(total - 1, sum(file.offset for file in files))
            events.append(Progress(self.name, done, total))
            if not self._loading:
                events += self._note_logs()
        return events + self._note_failures()

    def _all_over(self) -> bool:
        return bool(self._files) and all(file.over for file in self._files.values())

    def _look(self) -> None:
        self._failures = {}
        if time.monotonic() >= self._look_at:
            self._add_new_files()
            self._look_at = time.monotonic() + (0 if self._failures else _LOOK_EVERY_S)
        for file in self._files.values():
            try:
                file.look()
            except OSError as error:
                self._failures[file.path] = error

    def _add_new_files(self) -> bool:
        """Starts to read the files that have appeared, and returns whether there were any."""
        new = []
        for path in _candidates(Path(self.name)):
            try:
                if path not in self._files and has_format(path):
                    new.append(RecordedFile(path, self.name))
            except OSError as error:
                self._failures[path] = error
        for file in sorted(new, key=lambda file: file.hello.started if file.hello else float("inf")):
            file.launch = self._numbers.number(file.hello) if file.hello else self._numbers.latest
            self._files[file.path] = file
        self._files = dict(sorted(self._files.items(), key=lambda item: (item[1].launch, item[1].rank)))
        return bool(new)

    def _read(self, file: RecordedFile, deadline: float) -> list[Event]:
        read: list[Event] = []
        try:
            for event in file.read(deadline) if file.behind else ():
                read += _as_of(self._until, event, file)
            if self._until is None:
                read += file.inferred_ending()
            for event in file.listeners_news():
                read += _as_of(self._until, event, file)
        except OSError as error:
            self._failures[file.path] = error
        if not read:
            return []
        launch = Launch(self.name, file.launch, primary=self.primary)
        is_lowest_rank = file.rank <= min(
            other.rank for other in self._files.values() if other.launch == file.launch
        )
        marked = [each for event in read for each in attributed(event, launch, file.rank, is_lowest_rank)]
        return [RecordedRequest(self.name, file.request), launch, *marked]

    def _note_logs(self) -> list[Event]:
        paths = list_logs(self.name).paths if Path(self.name).is_dir() else []
        others = [
            path for path in paths if not path.endswith(".jsonl") or Path(path).parent == Path(self.name)
        ]
        own = {*self._files, *self._failures, *(file.verdict_path for file in self._files.values())}
        if not (logs := [path for path in others if Path(path) not in own]):
            return []
        text = f"Only the recording was read. To read a log beside it, give its own path: {listed(logs)}."
        return [Note(self.name, "logs", text)]

    def _note_failures(self) -> list[Event]:
        text = next((f"Cannot read {path}: {error.strerror}." for path, error in self._failures.items()), "")
        before = self._left_out
        self._left_out = text
        return [] if text == before else [Note(self.name, LEFT_OUT, text)]

    def finish(self) -> list[Event]:
        return [gap for file in self._files.values() for gap in file.finish()]


def _as_of(until: int | None, event: Event, file: RecordedFile) -> list[Event]:
    """Returns what was known of an event at the step `until`. It sets `file.passed` well beyond that step."""
    if until is None:
        return [event]
    if isinstance(event, Steps):
        # Steps are written in batches, a little after the samples and findings of the same steps.
        file.passed = bool(event.steps) and event.steps[0].step > until + _STEPS_READ_BEYOND
        return [dataclasses.replace(event, steps=[step for step in event.steps if step.step <= until])]
    if isinstance(event, Finding):
        first = event.step is not None and event.step == event.last_step
        refreshed_later = not first and (event.last_step or 0) > until and event.count is not None
        return [] if (event.step or 0) > until or refreshed_later or event.cleared else [event]
    return [] if isinstance(event, Ended | Stack) or (getattr(event, "step", None) or 0) > until else [event]
