"""`tmon tensors`."""

from __future__ import annotations

from argparse import Namespace

from tmon.common.errors import TmonError
from tmon.report.tables.tensors import printed_tensors

from .printing import print_fitted
from .reading import read, say_caveats


def main(args: Namespace) -> None:
    run = read([args.source], args)
    table = printed_tensors(run)
    if not table.keys and args.only:
        raise TmonError(
            f"No module matches {' or '.join(args.only)}.", "Leave out --only to see their names."
        )
    if not table.keys:
        raise TmonError(
            f"{args.source} holds no tensor summaries.",
            "A running job, a recording and a diagnostics file do.",
        )
    print_fitted(table, args.format)
    say_caveats(run)
