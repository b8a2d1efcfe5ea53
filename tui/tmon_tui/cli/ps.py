"""`tmon ps`."""

from __future__ import annotations

import dataclasses
import os
import sys
from argparse import Namespace

from tmon.attach.jobs import find_jobs
from tmon.report.tables.jobs import NO_JOBS, jobs_table

from .printing import print_table, say


def main(args: Namespace) -> None:
    jobs = find_jobs()
    if args.format == "table" and sys.stdout.isatty():
        jobs = [dataclasses.replace(job, command=_without_folder(job.command)) for job in jobs]
    print_table(jobs_table(jobs), args.format, cuts_lines=True)
    if not jobs:
        say(NO_JOBS)
    for job in jobs if args.format == "table" else ():
        if job.reason:
            say(job.reason)


def _without_folder(command: str) -> str:
    """Drops the interpreter's folder, so that the script still shows on a narrow terminal."""
    program, space, arguments = command.partition(" ")
    return f"{os.path.basename(program)}{space}{arguments}"
