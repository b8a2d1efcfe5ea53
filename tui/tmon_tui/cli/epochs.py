"""`tmon epochs`."""

from __future__ import annotations

from argparse import Namespace

from tmon.common.errors import TmonError
from tmon.common.wording import listed
from tmon.report.tables.epochs import (
    EpochGrid,
    best_within_an_epoch,
    guessed_loss,
    implausible_values,
    runs_table,
    unknown_validation,
    unlike_counts,
    values_table,
    values_without_epoch,
    where_it_ended,
)
from tmon.run.run import Run

from .printing import print_table, say, show
from .reading import read, say_caveats

_MAX_SIDE_BY_SIDE = 8
_MAX_FAILURES = 3


def main(args: Namespace) -> int:
    if args.format == "classic":
        return _classic(args.sources)
    run = read(args.sources, args, logs=True)
    names = run.metrics.metrics()
    if not names:
        _say_failures(run)
        raise TmonError(
            f"There is no loss or metric by epoch or step in {listed(args.sources)}.",
            "Training logs, experiment folders, recordings and running jobs have one.",
        )
    metric = args.metric and next((name for name in names if name.lower() == args.metric.lower()), None)
    if args.metric and not metric:
        raise TmonError(f"No metric is called {args.metric}.", f"There are: {', '.join(names)}.")
    unknown = None
    if not metric and not any(map(run.metrics.knows_objective, run.metrics.runs())):
        unknown = TmonError(
            f"tmon knows none of the names in {listed(args.sources)} as a loss or a score.",
            f"Pick one with --metric: {listed(names, 20)}.",
        )
    if unknown and args.format == "table":
        say_caveats(run)
        raise unknown
    if unknown:
        say(str(unknown))
    if args.format == "table":
        _print_tables(run, metric, args.by_step)
    else:
        print_table(values_table(run.metrics, args.by_step, metric), args.format)
    say_caveats(run)
    _say_failures(run)
    return 0


def _say_failures(run: Run) -> None:
    """Says why the runs died, since their tables only stop short."""
    failures = [
        each for each in run.findings.of(None) if (each.rule, each.severity) == ("job_failed", "error")
    ]
    is_one_of_several = len({*run.metrics.runs(), *(each.run for each in failures)}) > 1
    for finding in failures[:_MAX_FAILURES]:
        say(f"{finding.run}: {finding.message}" if is_one_of_several else finding.message)
    if len(failures) > _MAX_FAILURES:
        say(f"{len(failures):,} runs failed in all. `tmon violations` lists them.")


def _print_tables(run: Run, metric: str | None, by_step: bool) -> None:
    store = run.metrics
    runs = run.metrics.runs()
    if len(runs) > 1:
        print_table(runs_table(run, metric), "table")
        print()
    elif facts := [f"{fact}={value}" for (of, fact), value in run.facts.items() if of in runs]:
        show(f"{runs[0]}: {'  '.join(facts)}")
    if len(runs) > _MAX_SIDE_BY_SIDE:
        say(
            f"Of {len(runs):,} runs, the best {_MAX_SIDE_BY_SIDE} are shown by epoch. --format csv has them all."
        )
        runs = list(store.ranking(metric))[:_MAX_SIDE_BY_SIDE]
    # Runs that call their objectives by different names get a table each.
    chosen = [metric] if metric else [store.metrics(name)[0] for name in runs if store.knows_objective(name)]
    for name in dict.fromkeys(chosen):
        show(name)
        titles, *lines = EpochGrid(store, name, by_step, runs).lines() or [""]
        show(titles)
        print("\n".join(lines))
        if unlike := unlike_counts(store, runs, name):
            say(unlike)
        for sentence in implausible_values(store, runs, name):
            say(sentence)
        if not by_step and (ended := where_it_ended(store, runs, name)):
            say(ended)
    if len(runs) == 1 and not by_step and (better := best_within_an_epoch(store, runs[0], chosen[0])):
        say(f"{better} --by-step shows it.")
    if len(runs) == 1 and not metric and (unknown := unknown_validation(store, runs[0], chosen[0])):
        say(unknown)
    if len(runs) == 1 and not by_step and (lacking := values_without_epoch(store, runs[0], chosen[0])):
        say(f"{lacking} --by-step shows them.")
    if len(runs) == 1 and not metric and (guessed := guessed_loss(store, runs[0], chosen[0])):
        say(guessed)
    others = [name for name in run.metrics.metrics() if name not in chosen]
    if others and not metric:
        say(f"With --metric: {listed(others, 12)}.")


def _classic(directories: list[str]) -> int:
    """Prints the classic line of each folder.

    As the Perl script does, it goes on to the next directory after a bad one.
    """
    from tmon.report.classic import kaldi_line

    code = 0
    for directory in directories:
        try:
            show(kaldi_line(directory))
        except TmonError as error:
            say(str(error))
            code = 2
    return code
