"""Tells launchers, ranks and workers apart by their stacks, and numbers the ranks, with no probe to ask."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import time
from collections.abc import Mapping, Sequence

import psutil

from ..events import Stack, StackFrame, ThreadStack
from ..stacks.meaning import short_name
from . import process as proc

_WORKER_FILES = re.compile(
    r"/(utils/data/_utils/worker|multiprocessing/(pool|managers)|futures/process)\.py$"
)
_WORKER_LOOPS = {"_worker_loop", "worker", "_process_worker", "_run_server"}
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
_WORLD_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE")
_BOOTSTRAP_FILES = re.compile(r"/multiprocessing/(process|spawn)\.py$")


def as_stacks(read: Mapping[psutil.Process, Sequence[ThreadStack]]) -> list[Stack]:
    """Returns a Stack for each process but the launchers. One that could not be read has no threads."""
    mains = {process: threads[0].frames if threads else () for process, threads in read.items()}
    parents = {process: _parent_among(process, read) for process in read}
    workers = {process for process, frames in mains.items() if _is_worker(process, frames)}
    launchers = {
        process
        for process, frames in mains.items()
        if _is_launcher(frames, sum(parents[child] == process for child in read.keys() - workers))
    }
    declared = {process: _from_environment(process, _RANK_VARIABLES) for process in read}
    for process, parent in parents.items():
        # A child of a rank is a helper, unless it was started as another rank.
        if parent is not None and parent not in launchers and declared[process] == declared[parent]:
            workers.add(process)
    ranks = sorted(read.keys() - workers - launchers, key=lambda process: process.pid)
    numbers = {process: declared[process] or 0 for process in ranks}
    # multiprocessing sets no variable for the rank, but it starts the ranks in order.
    if len(set(numbers.values())) < len(ranks):
        numbers = {process: number for number, process in enumerate(ranks)}

    def rank_of(process: psutil.Process | None) -> int:
        """A worker has the number of the rank that started it."""
        if process is None:
            return 0
        return numbers[process] if process in numbers else rank_of(parents[process])

    return [
        Stack(
            rank_of(process),
            process.pid,
            time.time(),
            _of_a_worker(threads) if process in workers else tuple(threads),
            worker=process in workers,
            world=max(len(ranks), _from_environment(process, _WORLD_VARIABLES) or 1),
            stopped=_is_stopped(process),
        )
        for process, threads in read.items()
        if process not in launchers
    ]


def _of_a_worker(threads: Sequence[ThreadStack]) -> tuple[ThreadStack, ...]:
    return tuple(
        dataclasses.replace(each, training=False, frames=_since_the_fork(each.frames)) for each in threads
    )


def _since_the_fork(frames: tuple[StackFrame, ...]) -> tuple[StackFrame, ...]:
    """Leaves out the parent's calls that a forked worker still has below its own.

    They would pass for the user's line.
    """
    starts = (
        at for at, f in enumerate(frames) if short_name(f) == "_bootstrap" and _BOOTSTRAP_FILES.search(f.file)
    )
    return frames[: next(starts, len(frames)) + 1]


def _parent_among(process: psutil.Process, others: Mapping[psutil.Process, object]) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        return next((parent for parent in process.parents() if parent in others), None)
    return None


def _is_worker(process: psutil.Process, frames: Sequence[StackFrame]) -> bool:
    with contextlib.suppress(psutil.Error):
        if process.name() == "pt_data_worker":
            return True
    return any(short_name(frame) in _WORKER_LOOPS and _WORKER_FILES.search(frame.file) for frame in frames)


def _is_launcher(frames: Sequence[StackFrame], children: int) -> bool:
    """Whether it only waits for processes that it has started. A rank may wait for one helper too."""
    own = _since_the_fork(tuple(frames))
    if any(short_name(f) == "join" and f.file.endswith("/torch/multiprocessing/spawn.py") for f in own):
        return True
    waits = (("join", "/multiprocessing/process.py"), ("wait", "/subprocess.py"))
    return children > 1 and any(
        short_name(f) == name and f.file.endswith(file) for f in own for name, file in waits
    )


def _is_stopped(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


def _from_environment(process: psutil.Process, names: Sequence[str]) -> int | None:
    environment = proc.environment(process)
    values = (environment.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)
