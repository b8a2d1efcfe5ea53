"""`tmon importance`."""

from __future__ import annotations

from argparse import Namespace

from tmon.errors import TmonError
from tmon.importance import classic_lines
from tmon.tables.tensors import file_importance, importance_table, live_importance

from .printing import print_table, show
from .reading import read, say_caveats


def main(args: Namespace) -> None:
    run = read([args.source], args)
    index = next(iter(run.diagnostics.values()), None)
    shares = live_importance(run.tensors) if index is None else file_importance(index)
    if not shares:
        raise TmonError(
            f"{args.source} has no parameter with both a value and a gradient.",
            "Give a training job, a recording or a diagnostics file.",
        )
    if args.format == "classic":
        for line in classic_lines(shares):
            show(line)
    else:
        print_table(importance_table(shares), args.format)
    say_caveats(run)
