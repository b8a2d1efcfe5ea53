"""The logs that a running job has open."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import psutil

from .found_files import FoundFiles


class JobLogs(FoundFiles):
    look_interval_s = 2.0

    def __init__(self, pids: Callable[[], Sequence[int]], run: str) -> None:
        super().__init__(run)
        self._pids = pids

    def _candidates(self) -> Iterator[str]:
        for pid in self._pids():
            try:
                files = psutil.Process(pid).open_files()
            except (psutil.Error, OSError):  # It has ended, or is another user's.
                continue
            yield from (
                file.path for file in files if file.mode != "r" and not file.path.startswith("/proc/")
            )
