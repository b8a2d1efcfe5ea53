"""`tmon batch`."""

from __future__ import annotations

import dataclasses
from argparse import Namespace

from tmon.common.errors import TmonError
from tmon.events import Examples
from tmon.readers.recordings.source import Recording
from tmon.readers.registry import open_sources
from tmon.report.tables.batch import WITHHELD, batch_table, batches_of, describe_batch
from tmon.run.run import Run

from .options import request_from
from .printing import print_table, say, show
from .reading import is_pid, not_measured, pids_and_paths, read_all, say_caveats, watch


def main(args: Namespace) -> None:
    run = _watch(args) if is_pid(args.source) else _read(args)
    batches = batches_of(run, args.rank, args.step)
    if not batches:
        raise _nothing(args, run)
    if args.format == "table" and len(batches) == 1:
        show(describe_batch(batches[0]))
    print_table(batch_table(batches), args.format)
    if any(batch.withheld for batch in batches):
        say(WITHHELD)
    elif not batches[0].decoded and any(each.text for each in batches[0].examples):
        say("No tokenizer was found in the job, so the text is token ids.")
    if any(len(batch.examples) < batch.rows for batch in batches):
        say("These are only some of the step's rows.")
    say_caveats(run)


def _watch(args: Namespace) -> Run:
    if args.step is not None:
        raise TmonError("--step is for a recording.", "For a later step of a running job, give --from-step.")
    if args.steps == 0:
        raise TmonError("A batch is that of one step.", "Give --steps above 0.")
    run = Run()
    watch(run, int(args.source), dataclasses.replace(request_from(args, steps=1), batch=True), args.timeout)
    return run


def _read(args: Namespace) -> Run:
    """A Run keeps only the latest batches, so a recording is read no further than the step that is wanted."""
    sources = open_sources(pids_and_paths([args.source], args)[1])
    run = Run()
    read_all(run, [each.at(args.step) if isinstance(each, Recording) else each for each in sources])
    return run


def _nothing(args: Namespace, run: Run) -> TmonError:
    known = run.states(Examples)
    ranks = {batch.rank for batch in known}
    if not known or args.rank not in (None, *ranks):
        return not_measured(args, "batch" if args.step is None or known else "such batch", ranks)
    hint = f"The nearest before it is that of step {max(batch.step for batch in known)}."
    return TmonError(f"{args.source} holds no batch of step {args.step}.", hint)
