"""`tmon memory`."""

from __future__ import annotations

import dataclasses
from argparse import Namespace

from tmon.common.errors import TmonError
from tmon.common.wording import size
from tmon.events import PeakMemory
from tmon.feed.request import Task
from tmon.report.tables.peak import limit_text, peak_table, peak_text
from tmon.run.run import Run

from .options import request_from
from .printing import print_fitted, print_table, say, show, show_paragraph
from .reading import is_pid, not_measured, raise_if_failed, read, say_caveats, watch

_DEFAULT_STEPS = 2
_MAX_ROWS = 15


def main(args: Namespace) -> None:
    run = _watch(args) if is_pid(args.source) else read([args.source], args)
    peaks = run.states(PeakMemory, args.rank)
    if not peaks:
        raise not_measured(args, "measurement of peak memory", {peak.rank for peak in run.states(PeakMemory)})
    if args.format != "table":
        print_table(peak_table(peaks), args.format)
    else:
        highest = max(peaks, key=lambda peak: peak.nbytes)
        _print(highest)
        if len(peaks) > 1:
            say(f"This is rank {highest.rank}, whose peak is the highest. --rank picks another.")
    say_caveats(run)


def _watch(args: Namespace) -> Run:
    if args.steps == 0:
        raise TmonError("The peak is that of a fixed number of steps.", "Give --steps above 0.")
    run = Run()
    task = Task("peak", args.steps or _DEFAULT_STEPS)
    request = dataclasses.replace(request_from(args, task), steps=None)
    watch(run, int(args.source), request, args.timeout, task.id, lambda: raise_if_failed(run, "Peak"))
    return run


def _print(peak: PeakMemory) -> None:
    show_paragraph(peak_text(peak))
    if limit := limit_text(peak):
        show_paragraph(limit)
    print_fitted(peak_table([peak], _MAX_ROWS))
    if rest := peak.parts[_MAX_ROWS:]:
        show(f"and {size(sum(part.nbytes for part in rest))} in {len(rest):,} more, which --format csv lists")
