"""A folder that holds one run or several."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Collection

from ...common.errors import TmonError
from ...common.wording import counted, listed
from ...events import Event, Fact, Reset
from ...events.files import LEFT_OUT, Rival
from ...run.source import Source
from ..base.log_survey import LogSurvey
from ..base.text import KNOWN_SHAPES
from ..checkpoints.opening import checkpoints_in
from ..logs import settings
from .files import POLL_S, Follow, changed_notes, waiting_note
from .found_files import FoundFiles, LookTimer
from .grouping import group_runs
from .listing import list_logs
from .survey import Surveyor

_MAX_RUNS_KEPT_OPEN = 16


class Directory(Source):
    """Finds the logs, sorts them into runs, and follows each run. It does so again as files appear."""

    def __init__(
        self,
        path: str,
        follow: Follow,
        weights_read: Collection[str] | None = None,
        unreadable_weights: TmonError | None = None,
    ) -> None:
        """`weights_read` are the checkpoint files that another source reads. None if no weights are wanted."""
        self.name = path
        self._weights_read = weights_read
        self._other_checkpoints: list[str] = []
        self._unreadable_weights = unreadable_weights
        self.modified: float | None = None
        self._surveyor = Surveyor(follow)
        self._timer = LookTimer(1.0)
        self._surveys: list[LogSurvey] = []
        self._runs: dict[str, FoundFiles] = {}
        self._groups: dict[str, list[LogSurvey]] = {}
        # By run, the settings in which it differs from the others.
        self._facts: dict[str, dict[str, str]] = {}
        self._left_out = ""
        self._refused_settings: list[TmonError] = []
        self._sent_notes: dict[str, str] = {}

    def poll(self) -> list[Event]:
        return self._read(final=False)

    def finish(self) -> list[Event]:
        events = self._read(final=True)
        if problem := self._problem():
            raise problem
        return events

    def close(self) -> None:
        for run in self._runs.values():
            run.close()

    def _read(self, final: bool) -> list[Event]:
        events: list[Event] = []
        if self._timer.begin(anyway=final) and (self.caught_up or final):
            events += self._look()
            self._timer.end()
        deadline = math.inf if final else time.monotonic() + POLL_S
        for name, run in self._runs.items():
            own = run.read(deadline, final)
            events += own
            if own and isinstance(own[0], Reset):
                events += self._facts_of(name)
                self._sent_notes = {} if name == self.name else self._sent_notes
        self.caught_up = all(run.caught_up for run in self._runs.values())
        self.modified = max((run.modified for run in self._runs.values() if run.modified), default=None)
        weights = self._unreadable_weights.message if self._unreadable_weights else ""
        left_out = " ".join(filter(None, (weights, self._left_out, self._surveyor.left_out)))
        sent = self._sent_notes
        self._sent_notes = {
            LEFT_OUT: left_out,
            "shape": waiting_note(self._problem()),
            "settings": self._settings_note(),
            "recordings": self._recordings_note(),
            "checkpoints": self._checkpoints_note(),
        }
        return [*events, *changed_notes(self.name, sent, self._sent_notes)]

    def _look(self) -> list[Event]:
        paths, self._left_out, checkpoints = list_logs(self.name)
        if self._weights_read is not None:
            self._other_checkpoints = [path for path in checkpoints if path not in self._weights_read]
        surveys = self._surveyor.look(paths)
        if surveys == self._surveys:
            return []
        self._surveys = surveys
        groups = group_runs(self.name, surveys)
        self._refused_settings = []
        self._groups = groups
        facts = settings.differences({name: self.settings_of(name) for name in groups if len(groups) > 1})
        facts = {name: facts.get(name, {}) for name in groups}
        events: list[Event] = []
        for name, run in list(self._runs.items()):
            kept = {log.path for log in groups.get(name, ())}
            if not kept.issuperset(run.paths) or not kept or self._facts[name].keys() - facts[name].keys():
                self._runs.pop(name).close()
                self._sent_notes = {} if name == self.name else self._sent_notes
                events.append(Reset(name))
        self._facts = facts
        self._runs = {name: self._runs.get(name) or FoundFiles(name, self._surveyor) for name in groups}
        for name, run in self._runs.items():
            run.keeps_files_open = len(groups) <= _MAX_RUNS_KEPT_OPEN
            run.adopt([log for log in groups[name] if not log.only_settings])
            events += self._facts_of(name)
        return events

    def settings_of(self, name: str) -> dict[str, str]:
        """Returns a run's settings, from the folders of its logs, and those above them that are the run's own."""
        logs = self._groups.get(name, [])
        found = {key: value for log in logs for key, value in log.settings.items()}
        if (name != self.name or len(self._groups) == 1) and os.path.isdir(name):
            folders = {name, *(os.path.dirname(log.path) for log in logs)}
            for folder in sorted(folders, key=len, reverse=True):
                saved, refusals = settings.read_folder(folder)
                found |= saved
                self._refused_settings += refusals
        return found

    def _facts_of(self, run: str) -> list[Event]:
        facts = (Fact(run, name, value) for name, value in self._facts[run].items())
        return [Rival(run), *facts] if len(self._runs) > 1 else [*facts]

    def _settings_note(self) -> str:
        refused = self._refused_settings
        if not refused:
            return ""
        return f"The settings in {counted(len(refused), 'file')} were not read. {refused[0].message}"

    def _recordings_note(self) -> str:
        own = os.path.normpath(self.name)
        folders = [folder for folder in self._surveyor.recordings if os.path.normpath(folder) != own]
        return (
            f"A recording is read only where its own folder is given: {listed(folders)}." if folders else ""
        )

    def _checkpoints_note(self) -> str:
        others = self._other_checkpoints
        return f"Not checked, since each needs its own path: {listed(others)}." if others else ""

    def _problem(self) -> TmonError | None:
        if self._runs or self._weights_read:
            return None
        left_out = " ".join(filter(None, (self._left_out, self._surveyor.left_out, self._recordings_note())))
        saved = checkpoints_in(self.name) or self._other_checkpoints
        return self._unreadable_weights or TmonError(
            f"{self.name} holds no log in a shape that tmon knows. {left_out}".rstrip(),
            hint=f"For a checkpoint, give its own path: {listed(saved)}."
            if saved
            else f"It reads {KNOWN_SHAPES}.",
        )
