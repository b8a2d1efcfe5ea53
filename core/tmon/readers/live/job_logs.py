"""The logs that a running job writes."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import psutil

from ...events import Event, Note, Reset
from ...events.file_facts import RunEnded
from ...events.files import LEFT_OUT
from ..base.checkpoint_names import is_checkpoint_name
from ..following.found_files import FoundFiles, LookTimer
from ..following.listing import folders_under
from ..following.survey import Surveyor
from ..registry import follow
from ..tensorboard.records import is_hparams_folder

_MAX_FOLDERS = 2000
_NOT_A_LOG = re.compile(r"^/(?:proc|dev|sys)/|\.(?:npy|npz|db|sqlite3?|wandb|lock|arrow)$")
_CLOCK_SLACK_S = 2
_EVENT_FILE = re.compile(r"tfevents\.(?P<time>\d+)\..*?\.(?P<pid>\d+)\.\d+(?:\D.*)?$")


class JobLogs(FoundFiles):
    """Reads the files that a job's processes have open for writing, and their TensorBoard files.

    `named` gives more paths, which the job itself has told of.
    """

    def __init__(
        self, pids: Callable[[], Sequence[int]], run: str, named: Callable[[], Sequence[str]] = tuple
    ) -> None:
        super().__init__(run, Surveyor(follow))
        self._pids = pids
        self._named = named
        self._timer = LookTimer(2.0)
        self._found: dict[str, None] = {}

    def read(self, deadline: float, final: bool) -> list[Event]:
        # How the job ends is known from its processes, whatever tracebacks its logs hold.
        return [_marked(event) for event in super().read(deadline, final) if not isinstance(event, RunEnded)]

    def _look(self, final: bool) -> None:
        if self._timer.begin(anyway=final):
            self._found.update(dict.fromkeys((*self._named(), *self._candidates())))
            self.adopt(self._surveyor.look(self._found))
            self._timer.end()

    def _notes(self) -> dict[str, str]:
        notes = super()._notes()
        return {**notes, LEFT_OUT: self._surveyor.left_out or notes.get(LEFT_OUT, "")}

    def _candidates(self) -> Iterator[str]:
        starts: dict[int, float] = {}
        roots: dict[str, None] = {}
        for pid in self._pids():
            with contextlib.suppress(psutil.Error, OSError):  # It has ended, or is another user's.
                process = psutil.Process(pid)
                files = [file.path for file in process.open_files() if file.mode != "r"]
                files = [path for path in files if not (_NOT_A_LOG.search(path) or is_checkpoint_name(path))]
                yield from files
                starts[pid] = process.create_time()
                roots.update(dict.fromkeys(_likely_folders(process, files)))
        # TensorBoard's writer opens its file for each write, so it has to be searched for, by the pid in its name.
        for root in roots:
            for folder, names in islice(folders_under(root), _MAX_FOLDERS):
                if not is_hparams_folder(folder):
                    yield from (os.path.join(folder, name) for name in names if _is_written_by(name, starts))


def _is_written_by(name: str, start_times: dict[int, float]) -> bool:
    """Returns whether the name is that of a TensorBoard file of one of these processes, which are by pid."""
    match = _EVENT_FILE.search(name) if "tfevents" in name else None
    if match is None or int(match["pid"]) not in start_times:
        return False
    return int(match["time"]) >= start_times[int(match["pid"])] - _CLOCK_SLACK_S


def _marked(event: Event) -> Event:
    """The logs share their run with the job's probes, so what they say has to be told apart."""
    if isinstance(event, Note):
        return dataclasses.replace(event, from_file=True)
    return Reset(event.run, beside_job=True) if isinstance(event, Reset) else event


def _likely_folders(process: psutil.Process, files: list[str]) -> Iterator[str]:
    """Folders that may hold a job's logs: those that its command names, its own, and those of its other logs."""
    cwd = process.cwd()
    for argument in process.cmdline()[1:]:
        path = os.path.normpath(os.path.join(cwd, argument.rpartition("=")[2] or "."))
        if os.path.exists(path):
            yield path if os.path.isdir(path) else os.path.dirname(path)
    yield from (cwd, *map(os.path.dirname, files))
