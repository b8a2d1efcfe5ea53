"""`tmon steps`."""

from __future__ import annotations

from argparse import Namespace

from tmon.common.errors import TmonError
from tmon.report import throughput
from tmon.report.tables.steps import steps_table

from .printing import print_fitted, say
from .reading import read, say_caveats


def main(args: Namespace) -> None:
    run = read([args.source], args)
    table = steps_table(run)
    if not table.keys and run.link is not None:
        raise TmonError(f"Process {args.source} took no training step.", "Try again when it trains.")
    if not table.keys:
        raise TmonError(
            f"{args.source} holds no steps that tmon watched.",
            "A running job and a recording do. For a log, try: tmon epochs --by-step",
        )
    print_fitted(table, args.format)
    if reason := throughput.why_no_flops(throughput.arithmetic_of(run, None)):
        say(reason)
    say_caveats(run)
