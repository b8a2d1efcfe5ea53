"""`tmon attach`."""

from __future__ import annotations

import contextlib
import sys
from argparse import Namespace
from collections.abc import Sequence

from tmon.attach.jobs import find_jobs
from tmon.common.errors import TmonError
from tmon.common.wording import listed
from tmon.feed.request import Request
from tmon.readers.live.job import LiveJob
from tmon.readers.live.job_logs import JobLogs
from tmon.readers.live.load import JobLoad
from tmon.report.tables.jobs import NO_JOBS
from tmon.run.run import Run

from .options import request_from
from .reading import has_probe_fault

_TRACED_STEPS = 20
_MAX_STEPS = 20_000


def main(args: Namespace) -> int:
    request = request_from(args)
    pid = args.pid or _pick(args.ascii)
    return 0 if pid is None else follow(LiveJob(pid, request), args.ascii, args.on_finding)


def _pick(ascii_only: bool) -> int | None:
    jobs = find_jobs()
    if not jobs:
        raise TmonError(NO_JOBS)
    if not sys.stdout.isatty():
        raise TmonError(
            "There is no terminal to pick a job in.", f"Give a pid: {listed([job.pid for job in jobs], 8)}."
        )
    from ..picker import pick

    return pick(jobs, ascii_only)


def run_for(request: Request, only: Sequence[str] = ()) -> Run:
    """Returns a Run whose size is bounded, however long the job is watched."""
    from tmon.rules.config import RuleConfig
    from tmon.rules.engine import judged_run

    return judged_run(RuleConfig.of(request), _TRACED_STEPS, _MAX_STEPS, only)


def follow(job: LiveJob, ascii_only: bool, on_finding: str | None = None) -> int:
    run = run_for(job.request)
    with contextlib.closing(job):
        run.fold(job.poll())  # Now, so that the probe is on its way while the screens load.
        logs = JobLogs(job.pids, job.name)
        if sys.stdout.isatty():
            from ..app import view

            return view(run, [job, logs, JobLoad(job.pids)], job.name, ascii_only, job, on_finding)
        from . import following

        following.follow(run, [job], [logs], on_finding, following.print_lines)
        following.conclude(run)
    return 2 if has_probe_fault(run) or any(done.error for done in run.done.values()) else 0
