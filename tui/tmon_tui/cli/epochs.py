"""`tmon epochs`."""

from __future__ import annotations

from argparse import Namespace

from tmon.errors import TmonError
from tmon.formats.classic import kaldi_line
from tmon.run import Run
from tmon.tables.epochs import epochs_table, values_table
from tmon.wording import listed

from .printing import print_table, say, show
from .reading import read, say_caveats


def main(args: Namespace) -> int:
    if args.format == "classic":
        return _classic(args.sources)
    run = read(args.sources, args, logs=True)
    names = run.metrics.metrics()
    if not names:
        raise TmonError(
            f"There is no objective by epoch or step in {listed(args.sources)}.",
            "Training logs, experiment folders, recordings and running jobs have one.",
        )
    metric = args.metric and next((name for name in names if name.lower() == args.metric.lower()), None)
    if args.metric and not metric:
        raise TmonError(f"No metric is called {args.metric}.", f"There are: {', '.join(names)}.")
    if args.format == "table":
        _print_tables(run, metric, args.by_step)
    else:
        print_table(values_table(run.metrics, args.by_step, metric), args.format)
    say_caveats(run)
    return 0


def _print_tables(run: Run, metric: str | None, by_step: bool) -> None:
    for name in run.metrics.runs():
        facts = [f"{fact}={value}" for (of, fact), value in run.facts.items() if of == name]
        if facts:
            show(f"{name}: {'  '.join(facts)}")
    # Runs that call their objectives by different names get a table each.
    chosen = [metric] if metric else [run.metrics.metrics(name)[0] for name in run.metrics.runs()]
    for name in dict.fromkeys(chosen):
        show(name)
        print_table(epochs_table(run.metrics, name, by_step), "table")
    others = [name for name in run.metrics.metrics() if name not in chosen]
    if others and not metric:
        say(f"With --metric: {listed(others, 12)}.")


def _classic(directories: list[str]) -> int:
    """As the Perl script does, it goes on to the next directory after a bad one."""
    code = 0
    for directory in directories:
        try:
            show(kaldi_line(directory))
        except TmonError as error:
            say(str(error))
            code = 2
    return code
