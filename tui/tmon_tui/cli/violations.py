"""`tmon violations`."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from tmon.common.errors import TmonError

if TYPE_CHECKING:
    from tmon.events import Finding
    from tmon.run.run import Run
    from tmon.run.source import Source


def main(args: Namespace) -> int:
    if args.on_finding is not None and not args.follow:
        raise TmonError("--on-finding is for findings as they come.", "Add --follow.")
    args.check |= args.fail_on is not None
    if args.format == "classic":
        return _classic(args)
    return _follow(args) if args.follow else _findings(args)


def _classic(args: Namespace) -> int:
    from tmon.report.classic import violation_lines

    if any(source.isdigit() for source in args.sources):
        raise TmonError(
            "--format classic prints the lines of a diagnostics file, and a pid has none.",
            "Try: tmon diagnostics PID | tmon violations - --format classic",
        )
    if (
        args.watch
        or args.rules
        or args.plugin
        or args.only
        or args.follow
        or (args.check and "-" in args.sources)
    ):
        raise TmonError("--format classic prints only what the Perl script does.", "Use another format.")
    lines = violation_lines(args.sources)
    if sys.stdout.isatty():  # Byte for byte, except where a file's escapes would reach the terminal.
        from .printing import show

        for line in lines:
            show(line.decode(errors="replace").rstrip("\r\n"))
    else:
        sys.stdout.buffer.writelines(lines)
    if not args.check:
        return 0
    from .reading import read

    return _check(read(args.sources, args), args)


def _findings(args: Namespace) -> int:
    from tmon.report import verdict
    from tmon.report.tables.findings import findings_table, grouped_table

    from .printing import print_table, say, show_paragraph
    from .reading import read, say_caveats

    run = read(args.sources, args, logs=True)
    findings = run.findings.of()
    height = shutil.get_terminal_size().lines if sys.stdout.isatty() else None
    table = (
        grouped_table(findings, height, run.metrics.runs())
        if args.format == "table"
        else findings_table(findings)
    )
    print_table(table, args.format)
    headline = "" if verdict.tally(run) else verdict.nothing_found(run, beside_findings=True)
    if headline and args.format == "table":
        show_paragraph(headline)
    elif headline:
        say(headline)
    for finding in findings if args.format == "table" else ():
        if finding.repro:
            say(f"A script that runs the failing op again: {finding.repro}")
    say_caveats(run, said=f"{headline} {verdict.told_by_findings(run)}")
    return _check(run, args) if args.check else 0


def _fails(findings: list[Finding], args: Namespace) -> bool:
    return any(finding.severity in ("error", args.fail_on) for finding in findings)


def _check(run: Run, args: Namespace) -> int:
    """Returns 1 if a finding fails the check, and otherwise 0. Raises if some of the input was not checked."""
    from tmon.report.verdict import why_unchecked

    from .reading import has_probe_fault

    if _fails(run.findings.of(), args):
        return 1
    if reason := why_unchecked(run):
        raise TmonError(reason, "Please report this." if has_probe_fault(run) else "")
    return 0


def _follow(args: Namespace) -> int:
    from tmon.report.tables.findings import FIELDS, findings_table, with_run_names

    from . import following
    from .printing import Records
    from .reading import has_probe_fault

    failed = False
    with contextlib.ExitStack() as stack:
        run, sources, logs = _open_to_follow(args, stack)
        records = (
            None
            if args.format == "table"
            else stack.enter_context(Records(args.format, FIELDS, sys.stdout, True))
        )

        def print_new(findings: list[Finding]) -> None:
            nonlocal failed
            failed |= _fails(findings, args)
            if records is None:
                following.print_lines(with_run_names(findings, run.metrics.runs()))
            else:
                records.write(findings_table(findings).rows())

        with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to stop following.
            following.follow(run, sources, logs, args.on_finding, print_new)
    following.conclude(run, had_error=failed)
    if failed:
        return 1
    return _check(run, args) if args.check or has_probe_fault(run) else 0


def _open_to_follow(args: Namespace, stack: contextlib.ExitStack) -> tuple[Run, list[Source], list[Source]]:
    """The Run, the sources that it ends with, and the jobs' logs. What cannot be used at all raises here."""
    from tmon.readers.live.job import LiveJob
    from tmon.readers.live.job_logs import JobLogs
    from tmon.readers.recordings.source import Recording
    from tmon.readers.registry import open_sources

    from .attach import run_for
    from .options import request_from
    from .reading import pids_and_paths

    pids, paths = pids_and_paths(args.sources, args)
    request = request_from(args)
    run = run_for(request, args.only if paths else ())
    # A job may be about to record into an empty folder, or to log there.
    empty = [path for path in paths if os.path.isdir(path) and not os.listdir(path)]
    opened = [stack.enter_context(contextlib.closing(source)) for source in open_sources(paths)]
    files = [source for source in opened if source.name not in empty]
    files += map(Recording, empty)
    jobs = [stack.enter_context(contextlib.closing(LiveJob(pid, request))) for pid in pids]
    for source in (*files, *jobs):
        if source.name != "-":  # Its first line may be long in coming.
            run.fold(source.poll())
    logs = [*(JobLogs(job.pids, job.name) for job in jobs), *(each for each in opened if each.name in empty)]
    return run, [*files, *jobs], logs
