"""Fills a Run for a text command: reads paths to their ends, or watches a job for some steps."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence

from tmon import verdict
from tmon.errors import TmonError
from tmon.events import Done
from tmon.request import Request
from tmon.run import Run
from tmon.sources.base import Source
from tmon.tables.stacks import is_stalled, where_it_waits

from .options import request_from, rules_from
from .printing import say

_POLL_S = 0.01
_LOGS_S = 1.0  # A long log must not hold up the findings of the job itself.
_SAY_WAITING_AFTER_S = 3.0
_VALIDATION_PATIENCE_S = 8.0


def is_pid(source: str) -> bool:
    return source.isascii() and source.isdigit()


def read(sources: Sequence[str], args: Namespace, logs: bool = False) -> Run:
    """With `logs`, a job's own logs are read too."""
    pids, paths = [int(s) for s in sources if is_pid(s)], [s for s in sources if not is_pid(s)]
    watchpoints, ignores = rules_from(args)
    if paths and not pids:
        given = [
            name
            for name in ("hunt", "record", "dump", "every", "budget", "steps", "from_step", "only")
            if getattr(args, name)
        ]
        if given:
            option = f"--{given[0].replace('_', '-')}"
            raise TmonError(
                f"{option} is for a running job, and {paths[0]} is a path.", "Leave it out, or give a pid."
            )
    run = Run(watchpoints if paths else (), ignores)
    if paths:
        from tmon.sources.opening import open_sources

        read_all(run, open_sources(paths, weights=args.command != "epochs"))
    for pid in pids:
        watch(
            run,
            pid,
            request_from(args, steps=1, every=1),
            args.timeout,
            logs=logs,
            logs_suffice=args.command == "epochs",
            stall_suffices=args.command == "violations",
        )
    return run


def read_all(run: Run, sources: Sequence[Source]) -> None:
    began, shown = time.monotonic(), False
    for source in sources:
        with contextlib.closing(source):
            run.fold(source.poll())
            while not source.caught_up:
                run.fold(source.poll())
                if sys.stderr.isatty() and run.loading is not None and time.monotonic() - began > 0.5:
                    shown = True
                    print(f"\rtmon: {run.loading:4.0%}", end="", file=sys.stderr, flush=True)
            run.fold(source.finish())
    run.settle()
    if shown:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def watch(
    run: Run,
    pid: int,
    request: Request,
    timeout_s: float,
    until: str | None = None,
    logs: bool = False,
    logs_suffice: bool = False,
    stall_suffices: bool = False,
    on_poll: Callable[[], None] | None = None,
) -> list[tuple[int, Done]]:
    """Until every rank has served the request, or the task `until`. Returns each one's pid and answer."""
    from tmon.sources.live import LiveJob

    with contextlib.closing(LiveJob(pid, request)) as job:
        if logs:
            from tmon.sources.job_logs import JobLogs

            # First, since a job that is about to end takes its list of open files with it.
            with contextlib.closing(JobLogs(job.pids, job.name)) as found:
                deadline = time.monotonic() + (math.inf if logs_suffice else _LOGS_S)
                run.fold(found.poll())
                while not found.caught_up and time.monotonic() < deadline:
                    run.fold(found.poll())
                run.fold(found.finish() if found.caught_up else ())
        patience = _Patience(run, pid, timeout_s)
        while True:
            over = job.over
            run.fold(job.poll())
            if on_poll is not None:
                on_poll()
            results = job.results(until or request.id)
            if job.refusal is not None and logs_suffice and run.metrics.runs():
                return []
            if job.refusal is not None:
                raise job.refusal
            if results and all(done for _, done in results) and not job.awaits_ranks:
                break
            if stall_suffices and is_stalled(run) and patience.is_overdue:
                return []
            if over or patience.spent(job.waiting_for, content=until is None and bool(run.tensors)):
                break
            time.sleep(_POLL_S)
        for task in request.tasks:
            for _, done in job.results(task.id):
                if done is not None and done.error and task.id != until:
                    raise TmonError(done.error, "The job goes on.")
    answers = [(pid, done) for pid, done in results if done is not None]
    for _, done in answers:
        if done.id == "*":
            raise TmonError(done.error or "", "Please report this.")
    if not answers:
        _explain_shortfall(run, pid, request, over, complete=until is not None)
    return answers


def _explain_shortfall(run: Run, pid: int, request: Request, over: bool, complete: bool) -> None:
    steps = sum(rank.steps for rank in run.ranks.values())
    if over and (complete or not (steps or run.tensors)):
        raise TmonError(
            f"Process {pid} ended before tmon had seen a whole step.",
            "Start it with `tmon run --record DIR`.",
        )
    if not over:
        say("No training step came, so this shows what the job does in eval mode or without gradients.")
    elif request.steps:
        say(f"The job ended before {request.steps:,} whole steps had been watched.")


class _Patience:
    def __init__(self, run: Run, pid: int, timeout_s: float) -> None:
        self._run = run
        self._pid = pid
        self._timeout_s = timeout_s
        self._since = time.monotonic()
        self._steps = 0
        self._said = False
        self._said_where = False

    @property
    def is_overdue(self) -> bool:
        """Whether `spent` is about to raise, unless the job is busy."""
        return 0 < self._timeout_s < time.monotonic() - self._since + 1

    def spent(self, waiting_for: str, content: bool) -> bool:
        """True to make do with validation passes. Raises once the job has been idle for too long."""
        ranks = self._run.ranks.values()
        steps = sum(rank.steps for rank in ranks)
        if steps != self._steps:
            self._steps, self._since = steps, time.monotonic()
        waited_s = time.monotonic() - self._since
        statuses = [rank.status for rank in ranks if rank.status is not None]
        training = any(
            s.activity != "validation" and s.idle_s < self._timeout_s and time.time() - s.time < 5
            for s in statuses
        )
        if waited_s > _SAY_WAITING_AFTER_S and not self._said:
            self._said = True
            say(f"Process {self._pid}: waiting for {waiting_for}.")
        if not self._said_where and (where := where_it_waits(self._run)):
            self._said_where = True
            say(f"Process {self._pid} has stopped moving. {where}")
        if content and not steps and not training and waited_s > min(_VALIDATION_PATIENCE_S, self._timeout_s):
            return True
        if self._timeout_s and waited_s > self._timeout_s and not training:
            raise TmonError(
                f"Process {self._pid} took no step in {self._timeout_s:g} s; tmon was waiting for {waiting_for}.",
                f"{where_it_waits(self._run) or 'It may be blocked, or not training.'} "
                "Raise --timeout to wait longer.",
            )
        return False


def say_caveats(run: Run) -> None:
    for line in verdict.caveats(run):
        say(line)
