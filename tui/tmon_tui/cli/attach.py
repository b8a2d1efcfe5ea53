"""`tmon attach`."""

from __future__ import annotations

import contextlib
import sys
import time
from argparse import Namespace
from collections.abc import Hashable

from tmon import verdict
from tmon.attach.jobs import find_jobs
from tmon.errors import TmonError
from tmon.run import Run
from tmon.sources.job_logs import JobLogs
from tmon.sources.live import LiveJob
from tmon.sources.load import JobLoad
from tmon.tables.jobs import NO_JOBS
from tmon.wording import listed

from .options import request_from
from .printing import say, show

_POLL_S = 0.05
_TRACED_STEPS = 20


def main(args: Namespace) -> int:
    request = request_from(args)
    pid = args.pid or _pick(args.ascii)
    return 0 if pid is None else follow(LiveJob(pid, request), args.ascii)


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


def follow(job: LiveJob, ascii_only: bool) -> int:
    run = Run(ignores=job.request.ignores, most_traced_steps=_TRACED_STEPS)
    with contextlib.closing(job):
        run.fold(job.poll())  # Now, so that the probe is on its way while the screens load.
        logs = JobLogs(job.pids, job.name)
        if not sys.stdout.isatty():
            return _print_findings(run, job, logs)
        from ..app import view

        return view(run, [job, logs, JobLoad(job.pids)], job.name, ascii_only, job)


def _print_findings(run: Run, job: LiveJob, logs: JobLogs) -> int:
    printed: set[Hashable] = set()
    settled = 0.0
    with contextlib.closing(logs):
        while True:
            over = job.over
            run.fold([*job.poll(), *logs.poll(), *(logs.finish() if over else ())])
            # With several ranks, the one where a fault began may be heard a moment after the others.
            if len(run.ranks) < 2 or over or time.monotonic() > settled:
                settled = time.monotonic() + 1
                _print_new(run, printed)
            if over:
                break
            time.sleep(_POLL_S)
    if not verdict.tally(run):
        say(verdict.nothing_found(run))
    return 2 if any(done.error for done in run.done.values()) else 0


def _print_new(run: Run, printed: set[Hashable]) -> None:
    for finding in run.findings.of():
        key = finding.key, finding.exact
        if key not in printed and not finding.provisional:
            printed.add(key)
            script = f" Script: {finding.repro}" if finding.repro else ""
            show(f"{finding.severity} {finding.rule}: {finding.message}{script}")
    sys.stdout.flush()
    for line in verdict.caveats(run):
        gist = "".join(letter for letter in line if not letter.isdigit() and letter != ".")
        if gist not in printed and not line.startswith(("Only ", "The ranks' parameters")):
            printed.add(gist)
            say(line)
