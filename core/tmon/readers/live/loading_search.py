"""Finds the line on which a live job's DataLoader, or its workers, spend their time, with py-spy."""

from __future__ import annotations

import contextlib
import queue
import re
import subprocess
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from ...attach.stacks import py_spy
from ...events import Event, LoadingLine, StackFrame, Step, Steps
from ...stacks.loading import LoadingLines

_RECENT_STEPS = 16
_MIN_WAIT_S = 0.003  # For each step.
_SEARCH_AGAIN_S = 600.0
_RETRY_S = 2.0  # A search finds nothing if the workers end with an epoch.
_PATIENCE_S = 20.0
_FRAME = re.compile(r"(?P<function>.*?) \((?P<file>.*):(?P<line>\d+)\)")


class LoadingSearch:
    """Follows a live job's events, and adds a LoadingLine for each rank that waits for data.

    py-spy runs on a thread of its own, so that it never holds up the feed. It reads one rank at a time.
    """

    def __init__(self) -> None:
        # These two are by rank.
        self._steps: dict[int, deque[Step]] = defaultdict(lambda: deque(maxlen=_RECENT_STEPS))
        self._search_at: dict[int, float] = defaultdict(float)
        self._retry_s = _RETRY_S
        self._searching = False
        self._results: queue.SimpleQueue[tuple[int, LoadingLine | None]] = queue.SimpleQueue()

    def follow(
        self, events: Iterable[Event], pids: Mapping[int, int], wait_share: float
    ) -> list[LoadingLine]:
        """Returns the lines that have been found. `pids` has the process of each rank that is running."""
        for event in events:
            if isinstance(event, Steps):
                self._steps[event.rank].extend(event.steps[-_RECENT_STEPS:])
        if self._searching:
            return self._take_result()
        for rank in pids:
            if time.monotonic() >= self._search_at[rank] and _waits(self._steps[rank], wait_share):
                self._searching = True
                threading.Thread(
                    target=self._search, args=(rank, pids[rank]), name="loading", daemon=True
                ).start()
                break
        return []

    def _take_result(self) -> list[LoadingLine]:
        if self._results.empty():
            return []
        rank, line = self._results.get()
        self._searching = False
        if line is not None:
            self._search_at[rank] = time.monotonic() + _SEARCH_AGAIN_S
            return [line]
        self._search_at[rank] = time.monotonic() + self._retry_s
        self._retry_s = min(2 * self._retry_s, _SEARCH_AGAIN_S)
        return []

    def _search(self, rank: int, pid: int) -> None:
        lines = LoadingLines()
        for frames, samples in sampled_stacks(pid):
            lines.add(frames, samples)
        self._results.put((rank, lines.commonest(rank, from_outside=True)))


def _waits(steps: deque[Step], share: float) -> bool:
    """Returns whether these steps waited for data for more than `share` of their time."""
    wait_s = sum((step.data_s or 0.0) - (step.epoch_wait_s or 0.0) for step in steps)
    seconds = sum(step.seconds or 0.0 for step in steps)
    return wait_s > max(share * seconds, _MIN_WAIT_S * len(steps))


def sampled_stacks(pid: int) -> list[tuple[list[StackFrame], int]]:
    """Samples a process and its children for a second, without stopping them. Returns each stack with its count."""
    program = py_spy()
    if program is None:
        return []
    options = "record --nonblocking --idle --subprocesses --full-filenames --format raw --duration 1".split()
    text = ""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired), tempfile.NamedTemporaryFile() as output:
        command = [program, *options, "--output", output.name, "--pid", str(pid)]
        subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_S, check=False
        )
        text = output.read().decode(errors="replace")
    stacks = []
    for line in text.splitlines():
        stack, _, samples = line.rpartition(" ")
        matches = filter(None, map(_FRAME.fullmatch, reversed(stack.split(";"))))
        if samples.isdigit():
            frames = [StackFrame(match["file"], int(match["line"]), match["function"]) for match in matches]
            stacks.append((frames, int(samples)))
    return stacks
