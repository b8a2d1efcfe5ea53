"""`tmon trace`."""

from __future__ import annotations

import contextlib
import gzip
import os
import zlib
from argparse import Namespace
from collections.abc import Iterator
from typing import TextIO

from tmon.attach.process import take_file
from tmon.common.errors import TmonError
from tmon.common.wording import counted, listed, percent, short_time
from tmon.feed.request import Request, Task
from tmon.report.profiler.costs import Summary, summarize
from tmon.report.profiler.perfetto import PerfettoFile
from tmon.report.profiler.trace import Trace
from tmon.report.tables.profiler import costs_table
from tmon.run.run import Run

from .options import writable_folder
from .printing import print_fitted, say, show, show_paragraph
from .reading import raise_if_failed, watch

_MIN_BUDGET_PCT = 0.001  # So that tmon's other checks stay out of the trace.
_MAX_ROWS = 10
_TITLES = {"kernel": "KERNEL", "op": "OP", "wait": "CALL"}


def main(args: Namespace) -> None:
    _check_output(args.output)
    packed = _record(args)
    summaries = []
    with _opened(args.output) as file:
        output = PerfettoFile(file)
        for rank in sorted(packed):
            trace = Trace(rank, zlib.decompress(packed[rank]))
            summaries.append(summarize(trace))
            output.add(trace)
        output.finish()
    say(f"Wrote {args.output}, with {counted(len(packed), 'rank')}. Open it at https://ui.perfetto.dev")
    chosen = [summary for summary in summaries if args.rank in (None, summary.rank)]
    if not chosen:
        raise TmonError(f"Rank {args.rank} was not traced.", f"There are: {listed(sorted(packed), 8)}.")
    if args.format != "table":
        print_fitted(costs_table([cost for summary in chosen for cost in summary.costs]), args.format)
        return
    _print(chosen[0])
    if len(chosen) > 1:
        say(f"This is rank {chosen[0].rank}. --rank picks another, and --format json gives all.")


def _check_output(path: str) -> None:
    if os.path.isdir(path) or not os.path.basename(path):
        raise TmonError(f"{path or 'The output'} is not the name of a file.", "Name one, such as trace.json.")
    if os.path.isfile(path) and os.path.getsize(path):
        raise TmonError(f"{path} exists, and a trace never replaces a file.", "Name a new one.")
    if not os.path.exists(path):
        writable_folder(os.path.dirname(os.path.abspath(path)))
    elif not os.access(path, os.W_OK):
        raise TmonError(f"{path} may not be written to.", "Name another place.")


@contextlib.contextmanager
def _opened(path: str) -> Iterator[TextIO]:
    """Opens the output, and leaves no half of a trace behind."""
    _check_output(path)
    try:
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        with gzip.open(path, "wt", compresslevel=3) if path.endswith(".gz") else open(path, "w") as file:
            yield file
    except BaseException as error:
        if os.path.isfile(path) and not os.path.islink(path):
            os.unlink(path)
        if isinstance(error, OSError):
            raise TmonError(f"Cannot write {path}: {error.strerror}.", "Name another place.") from None
        raise


def _record(args: Namespace) -> dict[int, bytes]:
    """Returns each rank's trace, compressed. It takes them while attached, since the probe removes what is left."""
    run = Run()
    task = Task("profiler", args.steps)
    packed: dict[int, bytes] = {}

    def take_traces() -> None:
        raise_if_failed(run, "Profiler")
        for process in (each for job in run.jobs.values() for each in job.ranks):
            done = process.answer(task.id)
            if done is None or done.rank in packed:
                continue
            which = f"Rank {done.rank}: " if done.rank or len(run.ranks) > 1 else ""
            if done.path is None:
                raise TmonError(f"{which}{done.error}", "No trace was written, and the job goes on.")
            packed[done.rank] = zlib.compress(take_file(process.pid, done.path, remove=True), 1)
            if done.error:
                say(f"{which}{done.error} So the trace is cut short.")

    request = Request(budget_pct=_MIN_BUDGET_PCT, from_step=args.from_step, tasks=(task,))
    watch(run, args.pid, request, args.timeout, task.id, on_poll=take_traces)
    if missing := sorted(run.ranks.keys() - packed.keys()):
        say(f"No trace came from rank {listed(missing, 8)}.")
    return packed


def _print(summary: Summary) -> None:
    time = short_time(summary.step_s)
    if summary.steps:
        text = f"A step takes {time} under the profiler, as the mean of {summary.steps}."
    else:
        text = f"The trace holds {time}, which is only a part of a step."
    if summary.gpu_busy_s is None:
        show_paragraph(f"{text} No GPU kernel was recorded.")
        headings = {
            "op": "The costliest ops, without the ops that they call:",
            "wait": "Lines that read values, which on a GPU would make the host wait:",
        }
    else:
        show_paragraph(f"{text} The GPU is busy for {percent(summary.gpu_busy_s / summary.step_s)} of that.")
        headings = {
            "kernel": "The costliest kernels:",
            "op": "The costliest ops, by the time of their kernels:",
            "wait": "Lines that make the host wait for the GPU:",
        }
    for kind, heading in headings.items():
        costs = [cost for cost in summary.costs if cost.kind == kind]
        show("")
        show(heading if costs else f"{heading} none.")
        print_fitted(costs_table(costs[:_MAX_ROWS], _TITLES[kind]))
        if len(costs) > _MAX_ROWS:
            show(f"and {len(costs) - _MAX_ROWS:,} more, which --format csv lists")
