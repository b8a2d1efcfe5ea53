"""`tmon violations`."""

from __future__ import annotations

import shutil
import sys
from argparse import Namespace

from tmon.errors import TmonError


def main(args: Namespace) -> int:
    return _classic(args) if args.format == "classic" else _findings(args)


def _classic(args: Namespace) -> int:
    from tmon.formats.classic import violation_lines

    if any(source.isdigit() for source in args.sources):
        raise TmonError(
            "--format classic prints the lines of a diagnostics file, and a pid has none.",
            "Try: tmon diagnostics PID | tmon violations - --format classic",
        )
    if args.watch or args.rules or (args.check and "-" in args.sources):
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

    return int(any(finding.severity == "error" for finding in read(args.sources, args).findings.of()))


def _findings(args: Namespace) -> int:
    from tmon import verdict
    from tmon.tables.findings import findings_table, grouped_table
    from tmon.tables.stacks import is_stalled

    from .printing import print_table, say, show
    from .reading import read, say_caveats

    run = read(args.sources, args, logs=True)
    findings = run.findings.of()
    height = shutil.get_terminal_size().lines if sys.stdout.isatty() else None
    table = grouped_table(findings, height) if args.format == "table" else findings_table(findings)
    print_table(table, args.format)
    if not verdict.tally(run):
        (show if args.format == "table" else say)(verdict.nothing_found(run))
    for finding in findings if args.format == "table" else ():
        if finding.repro:
            say(f"A script that runs the guilty op again: {finding.repro}")
    say_caveats(run)
    failed = any(finding.severity == "error" for finding in findings)
    if args.check and not failed and any(topic == "fault" for _, topic in run.notes):
        raise TmonError("The probe failed, so what came after was not checked.", "Please report this.")
    if args.check and not failed and run.link is not None and is_stalled(run):
        raise TmonError("The job is stalled, so the steps that were asked for were not checked.")
    return int(args.check and failed)
