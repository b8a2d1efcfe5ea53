"""`tmon speed`."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import textwrap
import time
from argparse import Namespace

from tmon.common.errors import TmonError
from tmon.common.wording import counted, short_time
from tmon.report.speed.causes import MeanStep, mean_step
from tmon.report.tables.speed import speed_table
from tmon.report.verdict import cost_caveat
from tmon.rules.engine import judged_run
from tmon.run.run import Run

from .options import request_from, rules_from
from .printing import print_table, say, show
from .reading import is_pid, not_measured, read, say_caveats, watch

# Without --steps, a job is watched for at least this long and this many steps.
_WATCH_S = 10.0
_MIN_STEPS = 5
_BUDGET_PCT = 0.25
_MIN_SHARE_FOR_ADVICE = 0.05


class _WatchedEnoughError(Exception):
    """Ends the watch of a job."""


def main(args: Namespace) -> None:
    run = _watch(args) if is_pid(args.source) else read([args.source], args)
    step = mean_step(run, args.rank)
    if step is None:
        raise not_measured(args, "step that tmon timed", run.ranks)
    if args.format == "table":
        whose = f" on rank {step.rank}" if run.world > 1 else ""
        show(f"A step takes {short_time(step.seconds)}{whose}, as the mean of {counted(step.steps, 'step')}.")
    print_table(speed_table(step), args.format)
    if args.format == "table":
        _show_advice(step)
    if args.rank is None and len(run.ranks) > 1:
        say(f"This is rank {step.rank}. --rank picks another.")
    # Going over a budget that this command chose itself is no news to the user.
    has_own_budget = is_pid(args.source) and not args.budget
    say_caveats(run, said=" ".join(cost_caveat(run)) if has_own_budget else "")


def _watch(args: Namespace) -> Run:
    """Watches under a small budget. Other commands sample every step, which would be a part of its time."""
    if args.steps == 0:
        raise TmonError("The split is of the mean of a fixed number of steps.", "Give --steps above 0.")
    run = judged_run(rules_from(args))
    request = dataclasses.replace(request_from(args), budget_pct=args.budget or _BUDGET_PCT)
    first_step_at: float | None = None

    def stop_in_time() -> None:
        nonlocal first_step_at
        steps = min((rank.steps for rank in run.ranks.values()), default=0)
        if steps and first_step_at is None:
            first_step_at = time.monotonic()
        is_time = first_step_at is not None and time.monotonic() - first_step_at >= _WATCH_S
        if args.steps is None and steps >= _MIN_STEPS and is_time:
            raise _WatchedEnoughError

    with contextlib.suppress(_WatchedEnoughError):
        watch(run, int(args.source), request, args.timeout, on_poll=stop_in_time)
    return run


def _show_advice(step: MeanStep) -> None:
    width = min(shutil.get_terminal_size().columns, 110)
    show("")
    for cause in step.causes:
        if cause.share >= _MIN_SHARE_FOR_ADVICE:
            for text in textwrap.wrap(f"{cause.cause}: {cause.advice}", width, subsequent_indent="  "):
                show(text)
