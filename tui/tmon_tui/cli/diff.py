"""`tmon diff`."""

from __future__ import annotations

import os
from argparse import Namespace
from collections import Counter

from tmon.diagnostics_diff import compare
from tmon.dumps.index import dump_folders
from tmon.errors import TmonError
from tmon.events import Difference
from tmon.run import Run
from tmon.sources.dump import DumpComparison
from tmon.sources.paths import open_paths
from tmon.tables.differences import describe, diagnostics_table, dumps_table, first_parting
from tmon.wording import counted, listed

from .printing import print_table, say, show
from .reading import read_all, say_caveats

_HINT = "Give two dumps (--dump DIR), or two diagnostics files."
_WORDS = {"equal": "equal", "differs": "different", "only_a": "only in A", "only_b": "only in B"}


def main(args: Namespace) -> int:
    paths = args.a, args.b
    if not any(map(os.path.isdir, paths)):
        return _diagnostics(args)
    for path in paths:
        if not dump_folders(path):
            raise TmonError(f"{path} {'is not a dump' if os.path.exists(path) else 'does not exist'}.", _HINT)
    return _dumps(args)


def _dumps(args: Namespace) -> int:
    run, source = Run(), DumpComparison(args.a, args.b, args.eps)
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
        show(f"Equal: {counted(len(differences), 'op')}, within {args.eps:g}.")
    for problem in source.problems:
        say(problem)
    return int(first is not None)


def _report(first: Difference, differences: list[Difference]) -> None:
    show(f"The runs part here. {describe(first)}")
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
    parts = (f"{counts[status]:,} {word}" for status, word in _WORDS.items() if counts[status])
    return f"Of {counted(len(statuses), noun)}: {listed(parts, 4)}."


def _diagnostics(args: Namespace) -> int:
    run = Run()
    read_all(run, open_paths([args.a, args.b]))
    for path in (args.a, args.b):
        if not run.diagnostics.get(path):
            raise TmonError(f"{path} is not an icefall diagnostics file.", _HINT)
    changes = compare(run.diagnostics[args.a], run.diagnostics[args.b])
    unequal = [change for change in changes if change.status != "equal"]
    if args.format == "table":
        show(_tally([change.status for change in changes], "tensor"))
    print_table(diagnostics_table(unequal if args.format == "table" else changes), args.format)
    say_caveats(run)
    if not unequal and run.unreadable and args.a != args.b:
        raise TmonError(
            "Some lines could not be read, so the files cannot be called equal.", "Mend or remove them."
        )
    return int(bool(unequal))
