"""Fills a Run for a text command: reads paths to their ends, or watches a job for some steps."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Callable, Collection, Sequence

from tmon.common.errors import TmonError
from tmon.common.wording import listed
from tmon.events import FAULT, Done, TaskFailed
from tmon.feed.request import Request
from tmon.report import verdict
from tmon.rules.base import Rule
from tmon.rules.engine import judged_run
from tmon.run.reader import Reader
from tmon.run.run import Run
from tmon.run.source import Source

from .options import request_from, rules_from
from .printing import say

_FOR_A_JOB = (
    "hunt",
    "hunt_on_fault",
    "record",
    "keep_batches",
    "dump",
    "every",
    "budget",
    "steps",
    "from_step",
)


def is_pid(source: str) -> bool:
    return source.isascii() and source.isdigit()


def pids_and_paths(sources: Sequence[str], args: Namespace) -> tuple[list[int], list[str]]:
    pids = [int(s) for s in dict.fromkeys(sources) if is_pid(s)]
    paths = [s for s in sources if not is_pid(s)]
    given = [name for name in _FOR_A_JOB if getattr(args, name)]
    if given and not pids:
        option = f"--{given[0].replace('_', '-')}"
        raise TmonError(
            f"{option} is for a running job, and {paths[0]} is a path.", "Leave it out, or give a pid."
        )
    return pids, paths


def read(sources: Sequence[str], args: Namespace, logs: bool = False) -> Run:
    """Reads the sources into a Run. With `logs`, a job's own logs are read too."""
    pids, paths = pids_and_paths(sources, args)
    rules = None if pids else _rules_for_files(args.command, paths)
    run = judged_run(rules_from(args), only=args.only if paths else (), rules=rules)
    if paths:
        from tmon.readers.registry import open_sources

        read_all(run, open_sources(paths, weights=args.command != "epochs"))
    for pid in pids:
        from tmon.readers.live import watching

        watching.watch(
            run,
            pid,
            request_from(args, steps=1, every=1),
            args.timeout,
            logs=logs,
            logs_suffice=args.command == "epochs",
            findings_suffice=args.command == "violations",
            say=say,
        )
    return run


def _rules_for_files(command: str, paths: Sequence[str]) -> tuple[type[Rule], ...] | None:
    """Returns the few rules whose findings a command prints, which saves time, or None if it needs all."""
    from tmon.readers.checkpoints.opening import is_checkpoint
    from tmon.rules.files.failures import JobFailedInLog

    if command == "epochs":
        return (JobFailedInLog,)
    return () if command == "tensors" and all(map(is_checkpoint, paths)) else None


def read_all(run: Run, sources: Sequence[Source]) -> None:
    """Reads the sources to their ends. On a terminal, a long read shows its progress."""
    began = time.monotonic()
    shown = False

    def show_progress() -> None:
        nonlocal shown
        if sys.stderr.isatty() and run.loading is not None and time.monotonic() - began > 0.5:
            shown = True
            print(f"\rtmon: {run.loading:4.0%}", end="", file=sys.stderr, flush=True)

    try:
        Reader(run, sources).read_backlog(show_progress)
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def watch(
    run: Run,
    pid: int,
    request: Request,
    timeout_s: float,
    until: str | None = None,
    on_poll: Callable[[], None] = lambda: None,
) -> list[tuple[int, Done]]:
    """Follows a job until every rank has served the request, or the task `until`. Returns each one's pid and answer."""
    from tmon.readers.live import watching

    return watching.watch(run, pid, request, timeout_s, until, on_poll=on_poll, say=say)


def raise_if_failed(run: Run, task: str) -> None:
    """Raises if the probe has switched off the task of this class, which will then never answer."""
    for failed in run.states(TaskFailed):
        if failed.task == task:
            raise TmonError(
                f"The measurement failed ({failed.error}).", "The job goes on. Please report this."
            )


def not_measured(args: Namespace, what: str, ranks: Collection[int]) -> TmonError:
    """The error of a command that has nothing to print. `ranks` are those that do have `what` it wanted."""
    if ranks and args.rank is not None and args.rank not in ranks:
        return TmonError(
            f"There is no {what} of rank {args.rank}.", f"There are: {listed(sorted(ranks), 8)}."
        )
    if is_pid(args.source):
        hint = "Try again when it trains, or with more --steps."
        return TmonError(f"Process {args.source} gave no {what} while tmon watched it.", hint)
    hint = "A running job has one, and so has a recording of more than its first few steps."
    return TmonError(f"{args.source} holds no {what}.", hint)


def has_probe_fault(run: Run) -> bool:
    return any(topic == FAULT for _, topic in run.notes)


def say_caveats(run: Run, said: str = "") -> None:
    for line in verdict.caveats(run, said):
        say(line)
