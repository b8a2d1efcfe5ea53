"""`tmon profile`."""

from __future__ import annotations

import dataclasses
from argparse import Namespace

from tmon.common.errors import TmonError
from tmon.common.wording import counted, percent, short_time, size
from tmon.events import Profile
from tmon.report import pace
from tmon.report.tables.profile import printed_tree, profile_table
from tmon.run.run import Run

from .options import request_from
from .printing import print_fitted, say, show_paragraph
from .reading import is_pid, not_measured, read, say_caveats, watch

_DEFAULT_STEPS = 3


def main(args: Namespace) -> None:
    run = _watch(args) if is_pid(args.source) else read([args.source], args)
    profile = next(iter(run.states(Profile, args.rank)), None)
    if profile is None:
        raise not_measured(args, "module profile", {each.rank for each in run.states(Profile)})
    if args.format == "table":
        for text in _summary(run, profile):
            show_paragraph(text)
    print_fitted(printed_tree(profile) if args.format == "table" else profile_table(profile), args.format)
    if args.rank is None and len(run.states(Profile)) > 1:
        say(f"This is rank {profile.rank}. --rank picks another.")
    say_caveats(run)


def _watch(args: Namespace) -> Run:
    if args.steps == 0:
        raise TmonError("A profile is the mean of a fixed number of steps.", "Give --steps above 0.")
    run = Run()
    request = dataclasses.replace(request_from(args, steps=_DEFAULT_STEPS), profile=True)
    watch(run, int(args.source), request, args.timeout)
    return run


def _summary(run: Run, profile: Profile) -> list[str]:
    rank = run.rank(profile.rank)
    phases = pace.phase_seconds(rank) if rank else {}
    lines = []
    if total_s := sum(phases.values()):
        shares = ", ".join(f"{phase} {percent(seconds / total_s)}" for phase, seconds in phases.items())
        lines.append(f"A step takes {short_time(total_s)}: {shares}.")
    if parts := pace.memory_parts(run, profile.rank):
        lines.append(f"Memory: {', '.join(f'{name} {size(count)}' for name, count in parts.items())}.")
    if not profile.modules:
        return [*lines, "No module was seen to run."]
    return [*lines, f"By module, as the mean of {counted(profile.steps, 'step')}:"]
