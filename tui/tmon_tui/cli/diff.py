"""`tmon diff`."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections import Counter

from tmon.common.errors import TmonError
from tmon.common.wording import counted, listed
from tmon.events import Difference
from tmon.readers.checkpoints.opening import is_checkpoint, read_contents, weights_in
from tmon.readers.dumps.index import dump_folders
from tmon.readers.dumps.source import DumpComparison
from tmon.readers.registry import DEFAULT_EPS
from tmon.report.diagnostics_diff import compare
from tmon.report.tables.differences import (
    STATUS_WORDS,
    checkpoints_table,
    describe,
    diagnostics_table,
    dumps_table,
    first_parting,
)
from tmon.run.run import Run

from .printing import print_fitted, print_table, say, show
from .reading import read_all, say_caveats

_HINT = "Give two recordings or logs, two dumps (--dump DIR), two checkpoints or two diagnostics files."
_UNREAD_HINT = "Their rows say why."


def main(args: Namespace) -> int:
    paths = args.a, args.b
    saved = [_checkpoint_at(path) for path in paths]
    if saved[0] and saved[1]:
        return _checkpoints(saved[0], saved[1], args)
    dumped = [bool(dump_folders(path)) for path in paths]
    if all(dumped):
        return _dumps(args)
    for path in paths:
        if path != "-" and not os.path.exists(path):
            raise TmonError(f"{path} does not exist.", _HINT)
    if any(map(is_checkpoint, paths)):
        raise TmonError(f"{paths[saved.index(None)]} is not a checkpoint.", _HINT)
    if any(dumped):
        raise TmonError(f"{paths[dumped.index(False)]} is not a dump.", _HINT)
    from .diff_runs import compare_runs, read_side

    a = read_side(args.a)
    b = a if args.a == args.b else read_side(args.b)
    if a.run.diagnostics or b.run.diagnostics:
        return _diagnostics(a.run, b.run, args)
    return compare_runs(a, b, args)


def _dumps(args: Namespace) -> int:
    eps = DEFAULT_EPS if args.eps is None else args.eps
    run = Run()
    source = DumpComparison(args.a, args.b, eps)
    read_all(run, [source])
    differences = run.differences or []
    first = first_parting(differences)
    if args.format != "table":
        print_table(dumps_table(differences), args.format)
    elif first is not None:
        _report(first, differences)
    if first is None and (source.problems or not differences):
        problems = " ".join(source.problems) or "No op in them has an output to compare."
        raise TmonError(
            f"{problems} So they cannot be called equal.", "Make the dumps again, with a higher --max-gb."
        )
    if first is None and args.format == "table":
        show(f"Equal: {counted(len(differences), 'op')}, within {eps:g}.")
    for problem in source.problems:
        say(problem)
    return int(first is not None)


def _report(first: Difference, differences: list[Difference]) -> None:
    show(f"The runs first differ here. {describe(first)}")
    for side, path in (("A", first.file_a), ("B", first.file_b)):
        if path is not None:
            show(f"  {side}: {path}")
    show(_tally([difference.status for difference in differences], "op"))
    print()
    print_table(
        dumps_table([difference for difference in differences if difference.status != "equal"]), "table"
    )


def _tally(statuses: list[str], noun: str) -> str:
    counts = Counter(statuses)
    parts = (f"{counts[status]:,} {word}" for status, word in STATUS_WORDS.items() if counts[status])
    return f"Of {counted(len(statuses), noun)}: {listed(parts, 5)}."


def _diagnostics(a: Run, b: Run, args: Namespace) -> int:
    for path, run in ((args.a, a), (args.b, b)):
        if not run.diagnostics.get(path):
            raise TmonError(f"{path} is not an icefall diagnostics file.", _HINT)
    changes = compare(a.diagnostics[args.a], b.diagnostics[args.b])
    unequal = [change for change in changes if change.status != "equal"]
    if args.format == "table":
        show(_tally([change.status for change in changes], "tensor"))
    print_table(diagnostics_table(unequal if args.format == "table" else changes), args.format)
    for run in dict.fromkeys((a, b)):
        say_caveats(run)
    if not unequal and (a.unreadable or b.unreadable) and args.a != args.b:
        raise TmonError(
            "Some lines could not be read, so the files cannot be called equal.", "Correct or remove them."
        )
    return int(bool(unequal))


def _checkpoint_at(path: str) -> str | None:
    """Returns the file of weights that a path stands for, or None if it is no checkpoint."""
    if os.path.isdir(path):
        return weights_in(path)
    return path if is_checkpoint(path) else None


def _checkpoints(a: str, b: str, args: Namespace) -> int:
    """A small learning rate moves weights by less than any tolerance, so by default every change counts."""
    from tmon.readers.checkpoints import comparison
    from tmon.readers.checkpoints.contents import shown

    contents = read_contents(a, whole=a != args.a), read_contents(b, whole=b != args.b)
    weights = [shown(each) for each in contents]
    changes = comparison.compare(weights[0], weights[1], args.eps or 0.0, _show_progress)
    _show_progress(None)
    equal = [change.tensor for change in changes if change.status == "equal"]
    if args.format == "table":
        show(_tally([change.status for change in changes], "tensor"))
        unequal = [change for change in changes if change.status != "equal"]
        if unequal and all(change.tied_to and change.status.startswith("only") for change in unequal):
            show("They differ only in tied copies, which one of them does not store.")
        print_fitted(checkpoints_table(unequal))
        if 0 < len(equal) < len(changes):
            print("\nUnchanged:")
            for name in equal:
                show(f"  {name}")
    else:
        print_table(checkpoints_table(changes), args.format)
    if any(len(some) < len(every) for some, every in zip(weights, contents)):
        say("Only the weights were compared, and not the optimizer state or other tensors.")
    statuses = {change.status for change in changes} - {"equal"}
    if statuses == {"unread"}:
        raise TmonError(
            "Some tensors could not be read, so the checkpoints cannot be called equal.", _UNREAD_HINT
        )
    return int(bool(statuses))


def _show_progress(share: float | None) -> None:
    if sys.stderr.isatty():
        print("\r\x1b[K" if share is None else f"\rtmon: {share:4.0%}", end="", file=sys.stderr, flush=True)
