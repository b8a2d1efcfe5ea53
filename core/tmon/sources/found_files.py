"""Files that tmon found by itself, of which some are no logs at all."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Iterable
from datetime import datetime

from ..errors import TmonError
from ..events import Event
from ..names import natural_key
from .files import Files
from .log_file import LogFile

MOST_FILES = 256
_GIVE_UP_BYTES = 16 * 2**20  # Without a number by then, it is a data set.
_HEAD_BYTES = 4096
_RANKS_START_WITHIN_S = 120

_TIME = re.compile(r"(20\d\d)-(\d\d)-(\d\d)[ T_-](\d\d)[:-](\d\d)[:-](\d\d)")
_RANK = re.compile(r"(?:\d{4}(?:-\d\d){5}-|rank[_-]?)(\d{1,6})(?!\d)")


class FoundFiles(Files):
    """A bad file is passed over. Of files with the same epoch, the latest launch's lowest rank wins."""

    look_interval_s = 1.0

    def __init__(self, run: str) -> None:
        super().__init__(run)
        self._next_look = 0.0
        self._rejected: dict[str, tuple[int, int]] = {}

    @property
    def paths(self) -> list[str]:
        """The files that have turned out to be logs."""
        return [file.path for file in self._files if file.recognised]

    def _candidates(self) -> Iterable[str]:
        raise NotImplementedError

    def _look(self, final: bool) -> None:
        if time.monotonic() < self._next_look and not final:
            return
        started = time.monotonic()
        paths = {file.path for file in self._files}
        identities = {identity for file in self._files for identity in file.identities}
        found = []
        for path in self._candidates():
            if path not in paths and (status := _status(path)):
                identity = status.st_dev, status.st_ino
                # An empty file is left for later: it may become a recording, and it has no start time yet.
                if status.st_size and identity not in identities and self._rejected.get(path) != identity:
                    identities.add(identity)
                    found.append((status.st_mtime, path))
        for _, path in sorted(found, reverse=True)[: MOST_FILES - len(self._files)]:
            self._open(path)
        self._files.sort(key=lambda file: (file.precedence, natural_key(file.path)))
        # A look at a large directory on NFS is slow, and is to take a twentieth of the time at most.
        self._next_look = started + max(self.look_interval_s, 20 * (time.monotonic() - started))

    def _open(self, path: str) -> None:
        try:
            file = LogFile(path, self._state)
        except TmonError:  # Not ours to read, or gone. It is tried again at the next look.
            return
        self._files.append(file)
        try:
            head = file.tail.peek(0, _HEAD_BYTES).decode("utf-8", "replace")
        except TmonError:
            self._drop(file)
            return
        if '"tmon-recording"' in head.partition("\n")[0]:
            self._drop(file)
            return
        name = os.path.basename(path)
        rank = int(match[1]) if (match := _RANK.search(name)) else 0
        started = _time(name) or _time(head) or file.tail.modified or 0.0
        file.precedence = started - (_RANKS_START_WITHIN_S + rank if rank else 0)

    def _read_file(self, file: LogFile, events: list[Event], deadline: float, final: bool) -> bool:
        if (
            file.tail.offset > _GIVE_UP_BYTES
            and not file.recognised
            and not file.path.endswith((".log", ".out"))
        ):
            self._drop(file)
            return True
        return super()._read_file(file, events, deadline, final)

    def _reject(self, file: LogFile, error: TmonError) -> None:
        self._drop(file)

    def _drop(self, file: LogFile) -> None:
        file.tail.close()
        self._rejected[file.path] = file.tail.identity
        if file in self._files:
            self._files.remove(file)


def _status(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _time(text: str) -> float | None:
    """A time in the name or the text outlasts copying, which the time of the last change does not."""
    match = _TIME.search(text)
    try:
        return (
            datetime.fromisoformat("{}-{}-{}T{}:{}:{}".format(*match.groups())).timestamp() if match else None
        )
    except ValueError:
        return None
