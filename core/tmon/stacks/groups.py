"""Puts processes that are at the same place together, so that the odd one stands out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..common.wording import counted, listed
from ..events import Stack, StackFrame
from . import meaning


@dataclass(frozen=True)
class StackGroup:
    """Ranks, or workers, whose training threads have the same stack."""

    stacks: tuple[Stack, ...]
    odd: bool = False  # These ranks are not where the others are.

    @property
    def frames(self) -> tuple[StackFrame, ...]:
        return self.stacks[0].frames

    @property
    def workers(self) -> bool:
        return self.stacks[0].worker

    @property
    def ranks(self) -> list[int]:
        return sorted({stack.rank for stack in self.stacks})

    @property
    def name(self) -> str:
        """The group's name as within a sentence: `ranks 0 and 2`, or `4 workers of rank 1`."""
        ranks = named_ranks(self.ranks)
        return f"{counted(len(self.stacks), 'worker')} of {ranks}" if self.workers else ranks


def named_ranks(ranks: list[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {listed(ranks, 8)}"


def grouped(stacks: Iterable[Stack]) -> list[StackGroup]:
    """Groups equal stacks. The odd ranks come first, then the other ranks, and then the workers.

    Among the workers, those in the user's code come first.
    """
    alike: dict[object, list[Stack]] = defaultdict(list)
    for stack in sorted(stacks, key=lambda stack: (stack.rank, stack.pid)):
        alike[stack.worker, stack.stopped, _own_part(stack)].append(stack)
    groups = [StackGroup(tuple(each)) for each in alike.values()]
    ranks = sorted((group for group in groups if not group.workers), key=_usualness)
    odd = [group for group in ranks if _usualness(group) < _usualness(ranks[-1])]
    if any(meaning.in_a_collective(group.frames) for group in ranks):
        # A rank that waits for others is not the cause while one of those is elsewhere.
        odd = [group for group in odd if not _waits_for_others(group)] or odd
    workers = sorted((group for group in groups if group.workers), key=lambda group: not is_at_work(group))
    return [StackGroup(group.stacks, group in odd) for group in ranks] + workers


def is_at_work(workers: StackGroup) -> bool:
    """Whether they are in the user's code, and not waiting to be given something to do."""
    return meaning.users_frame(workers.frames) is not None


def _waits_for_others(group: StackGroup) -> bool:
    return meaning.in_a_collective(group.frames) and not group.stacks[0].stopped


def _usualness(group: StackGroup) -> tuple[bool, bool, int, bool]:
    """Returns a sort key. The group with the lowest is the likeliest to hold up the others."""
    running = not group.stacks[0].stopped
    return (
        running,
        meaning.in_a_collective(group.frames),
        len(group.stacks),
        not meaning.is_blocked(group.frames),
    )


def _own_part(stack: Stack) -> tuple[tuple[str, int], ...]:
    """A stack's files and lines, in a form that is the same whichever host they are on and whoever read them."""
    return tuple(
        (frame.file.rpartition("/")[2], frame.line) for frame in meaning.without_plumbing(stack.frames)
    )
