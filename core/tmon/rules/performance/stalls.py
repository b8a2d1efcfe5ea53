"""The rule stalled."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...common.wording import duration
from ...events import Ended, Ending, Stack
from ...run.ranks import Rank
from ...stacks import meaning
from ...stacks.groups import StackGroup, grouped, is_at_work, named_ranks
from ..base import Rule, Scope
from .pause_history import PauseHistory, Period


class Stalled(Rule):
    """The job has taken no step, and has not moved, for a long time."""

    name = "stalled"
    scope = Scope.LAUNCH
    uses = (Stack, Ended)

    def __init__(self) -> None:
        self._history = PauseHistory()

    def on_fact(self, fact: Stack | Ended) -> None:
        if isinstance(fact, Stack):
            self._history.on_stack(fact)

    def review(self) -> None:
        stall = self._history.latest_stall(self.launch.ranks)
        self.withdraw()
        if stall:
            self._report(stall)

    def _report(self, stall: list[Period]) -> None:
        ranks = self.launch.ranks
        numbers = {period.stack.rank for period in stall}
        workers = [stack for stack in self._history.workers.values() if stack.rank in numbers]
        groups = grouped([*(period.stack for period in stall), *workers])
        culprit = groups[0]
        known = ranks.keys() | self._history.ranks
        period = next(period for period in stall if period.stack is culprit.stacks[0])
        blocker = _blocking_workers(culprit, groups)
        world = max(len(known), period.stack.world)
        frame = meaning.users_frame((blocker or culprit).frames)
        over = period.end != math.inf or _has_finished(ranks.get(period.stack.rank))
        fix = ""
        if over:
            seen = _went_on(period, culprit, world)
        else:
            if world == 1:
                seen = meaning.stall_of_a_lone_job(period.stack)
            else:
                places = _of_ranks(groups, absent=sorted(known - numbers))
                seen = f"No progress for {meaning.how_long(period.stack)}. {places}"
            if blocker is not None:
                where = meaning.whereabouts(blocker.frames)
                seen += f" It waits for a worker (pid {blocker.stacks[0].pid}), which is {where}."
            if not any(ranks[number].ended for number in culprit.ranks if number in ranks):
                fix = _advice(culprit, groups, len(known), world)
        self.report(
            seen,
            fix=fix,
            severity="info" if over or self._history.may_wait_for_another_host(stall, ranks) else "warning",
            step=period.pause.step,
            rank=culprit.ranks[0] if culprit.odd or len(numbers) == 1 else None,
            size=0 if over else 10,
            worst=period.stack.still_s,
            limit=period.pause.patience_s,
            source=frame.source if frame else None,
            details=tuple(_details(groups)),
            cleared=over,
        )


def _went_on(period: Period, culprit: StackGroup, world: int) -> str:
    lasted_s = period.stack.still_s if period.end == math.inf else period.end - period.pause.still_since
    after = "" if period.pause.step is None else f" after step {period.pause.step:,}"
    who = culprit.name.capitalize() if world > 1 else "It"
    return (
        f"The job went on, having not moved for {duration(lasted_s)}{after}. "
        f"{who} had been {meaning.whereabouts(culprit.frames)}."
    )


def _has_finished(rank: Rank | None) -> bool:
    """Whether it has come to its own end, which it can do before it is next seen to move."""
    ended = rank and rank.ended
    return bool(ended and ended.cause is Ending.EXITED and not ended.code and ended.signal is None)


def _blocking_workers(culprit: StackGroup, groups: list[StackGroup]) -> StackGroup | None:
    if not meaning.waits_for_children(culprit.frames):
        return None
    theirs = (group for group in groups if group.workers and set(group.ranks) & set(culprit.ranks))
    return next(filter(is_at_work, theirs), None)


def _of_ranks(groups: list[StackGroup], absent: list[int]) -> str:
    """Says where the first two groups of ranks are, and the last."""
    ranks = [group for group in groups if not group.workers]
    sentences = []
    if absent and all(meaning.in_a_collective(group.frames) for group in ranks):
        sentences.append(f"The others wait for {named_ranks(absent)}, whose stack is not known.")
    for group in ranks[:2] + ranks[2:][-1:]:
        verb = "is" if len(group.ranks) == 1 else "are"
        odd = " not where the others are, but" if group.odd else ""
        sentences.append(f"{group.name.capitalize()} {verb}{odd} {meaning.whereabouts(group.frames)}.")
    return " ".join(sentences)


def _advice(culprit: StackGroup, groups: list[StackGroup], seen: int, world: int) -> str:
    if culprit.stacks[0].stopped:
        return f"A signal has stopped it. Resume it: kill -CONT {culprit.stacks[0].pid}"
    if world > seen:
        return f"Only {seen} of the {world} ranks are seen here: run `tmon stack` on the others."
    if meaning.in_a_collective(culprit.frames) and len(groups) > 1:
        return "Every rank must make the same collective calls, in the same order."
    if meaning.waits_for_children(culprit.frames):
        return "`tmon stack` shows where each of its workers is."
    return "`tmon stack` shows where its other threads are."


def _details(groups: list[StackGroup]) -> Iterator[str]:
    for group in groups:
        yield f"{group.name.capitalize()}:"
        yield from meaning.frame_lines(meaning.without_plumbing(group.frames))
