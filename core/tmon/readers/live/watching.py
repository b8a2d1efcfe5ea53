"""Watches a running job until it has served a request, for the text commands and `tmon.open`."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable

from ...common.errors import TmonError
from ...events import Done, JobState, Launch
from ...feed.request import Request
from ...run.reader import Reader
from ...run.run import Run
from ...run.waiting import is_stalled, where_it_waits
from .job import LiveJob

_POLL_S = 0.01
_TICK_S = 0.05
_LOGS_S = 1.0  # A long log must not hold up the findings of the job itself.
_SAY_WAITING_AFTER_S = 3.0
_VALIDATION_PATIENCE_S = 8.0


def watch(
    run: Run,
    pid: int,
    request: Request,
    timeout_s: float,
    until: str | None = None,
    *,
    logs: bool = False,
    logs_suffice: bool = False,
    findings_suffice: bool = False,
    on_poll: Callable[[], None] = lambda: None,
    say: Callable[[str], None] = lambda _: None,
) -> list[tuple[int, Done]]:
    """Follows a job until every rank has served the request, or the task `until`. Returns each one's pid and answer.

    With `logs`, the job's own logs are read too. It raises if the job takes no step, unless what has come
    suffices: the metrics in its logs, or a finding that says why.
    """
    awaited = until or request.id
    with contextlib.closing(LiveJob(pid, request)) as job, contextlib.ExitStack() as stack:
        if logs:
            from .job_logs import JobLogs

            run.fold([Launch(job.name, live=True)])  # So that the logs are known to be a live job's.
            # First, since a job that is about to end takes its list of open files with it.
            Reader(run, [JobLogs(job.pids, job.name)]).read_backlog(
                within_s=math.inf if logs_suffice else _LOGS_S
            )
        reader = Reader(run, [job], _POLL_S)
        timeout = _Timeout(run, pid, timeout_s, say)
        stack.callback(reader.stop)
        for _ in reader.follow(_TICK_S):
            on_poll()
            state = run.jobs.get(job.name, JobState(job.name))
            if job.refusal is not None and logs_suffice and run.metrics.runs():
                return []
            for error in filter(None, (job.refusal, *reader.errors)):
                raise error
            served = all(rank.answer(awaited) or rank.fault for rank in state.ranks)
            if state.over or (state.ranks and served and not state.awaits_ranks):
                break
            stalled = findings_suffice and is_stalled(run)
            if timeout.is_over(has_tensors=until is None and bool(run.tensors), explained=stalled):
                if stalled:
                    return []
                break
    _raise_failures(state, request, awaited)
    answers = [(each.pid, done) for each in state.ranks if (done := each.answer(awaited))]
    if not answers and not (findings_suffice and state.over and run.findings.of()):
        _explain_shortfall(run, pid, request, state.over, until is not None, say)
    return answers


def _raise_failures(state: JobState, request: Request, awaited: str) -> None:
    for rank in state.ranks:
        if rank.fault and not rank.answer(awaited):
            raise TmonError(rank.fault, "Please report this.")
        for done in filter(None, (rank.answer(task.id) for task in request.tasks)):
            if done.error and done.id != awaited:
                raise TmonError(done.error, "The job goes on.")


def _explain_shortfall(
    run: Run, pid: int, request: Request, over: bool, needs_answer: bool, say: Callable[[str], None]
) -> None:
    """Says why the request was not served. Raises TmonError if what has come is of no use."""
    steps = sum(rank.steps for rank in run.ranks.values())
    if over and (needs_answer or not (steps or run.tensors)):
        how = next((rank.ended.how for rank in run.ranks.values() if rank.ended), "exited")
        raise TmonError(
            f"Process {pid} ended before tmon had seen a whole step: it {how}.",
            "Start it with `tmon run --record DIR`.",
        )
    if not over:
        say("No training step came, so this shows what the job does in eval mode or without gradients.")
    elif request.steps:
        say(f"The job ended before {request.steps:,} whole steps had been watched.")


class _Timeout:
    """Tells a job that is slow from one that does not train."""

    def __init__(self, run: Run, pid: int, timeout_s: float, say: Callable[[str], None]) -> None:
        self._run = run
        self._pid = pid
        self._timeout_s = timeout_s
        self._say = say
        self._since = time.monotonic()
        self._steps = 0
        self._said = False
        self._said_where = False

    def is_over(self, has_tensors: bool, explained: bool) -> bool:
        """Returns whether to stop waiting for steps. That is sooner if validation has already given tensors.

        Raises TmonError if the job has been idle for too long, unless a finding has `explained` that.
        """
        ranks = self._run.ranks.values()
        link = self._run.link
        waiting_for = (link and link.waiting) or "its next step"
        steps = sum(rank.steps for rank in ranks)
        if steps != self._steps:
            self._steps = steps
            self._since = time.monotonic()
        waited_s = time.monotonic() - self._since
        statuses = [rank.status for rank in ranks if rank.status is not None]
        training = any(
            s.activity != "validation" and s.idle_s < self._timeout_s and time.time() - s.time < 5
            for s in statuses
        )
        if waited_s > _SAY_WAITING_AFTER_S and not self._said:
            self._said = True
            self._say(f"Process {self._pid}: waiting for {waiting_for}.")
        if not self._said_where and (where := where_it_waits(self._run)):
            self._said_where = True
            self._say(f"Process {self._pid} has stopped moving. {where}")
        only_validates = has_tensors and not steps and not training
        if only_validates and waited_s > min(_VALIDATION_PATIENCE_S, self._timeout_s):
            return True
        if self._timeout_s and waited_s > self._timeout_s and not training:
            if explained:
                return True
            raise TmonError(
                f"Process {self._pid} took no step in {self._timeout_s:g} s; tmon was waiting for {waiting_for}.",
                f"{where_it_waits(self._run) or 'It may be blocked, or not training.'} Raise --timeout to wait longer.",
            )
        return False
