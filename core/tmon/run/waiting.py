"""Whether a job has stopped moving, and where."""

from __future__ import annotations

from ..events import Stack
from ..stacks import meaning, pauses
from ..stacks.groups import grouped
from .run import Run


def where_it_waits(run: Run) -> str:
    """Returns a sentence on where the job, or the rank that differs, is stuck. It is empty while the job moves."""
    lead = next(iter(grouped(still_stacks(run))), None)
    if lead is None:
        return ""
    who = "It" if lead.stacks[0].world == 1 else lead.name.capitalize()
    return f"{who} {'is' if len(lead.ranks) == 1 else 'are'} {meaning.whereabouts(lead.frames)}."


def is_stalled(run: Run) -> bool:
    return any(finding.rule == "stalled" and not finding.cleared for finding in run.findings.of())


def still_stacks(run: Run) -> list[Stack]:
    """The stacks of all processes that still run, if one of them has stopped moving."""
    ended = {number for number, rank in run.ranks.items() if rank.ended is not None}
    stacks = [stack for stack in run.states(Stack) if stack.threads and stack.rank not in ended]
    return stacks if any(stack.still_s >= pauses.onset_s() for stack in stacks) else []
