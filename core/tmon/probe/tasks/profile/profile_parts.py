"""Cuts a model into parts, when profiling all of it on one step would slow that step too much."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...job.models import Site


class Part(NamedTuple):
    """Modules that run one after another. Its time runs from the call of one of them to the next call of another."""

    names: set[str]
    watched: set[str]  # The same, and the modules whose calls and returns bound that time.


def parts_of(
    order: Sequence[str], marks: Sequence[Site | None], size: int, holders: Callable[[str], Sequence[str]]
) -> list[Part]:
    """Splits the modules into parts of at most `size`.

    `marks` has the innermost module after each call and return of a pass.
    """
    parts = []
    start = 0
    while start < len(order):
        end = start + size
        if end < len(order):  # Between blocks where it can, since a block may be checkpointed as one.
            end = min(range(end, end - (size + 1) // 2, -1), key=lambda at: order[at].count("."))
        parts.append(Part(set(order[start:end]), {*order[start : end + 1], *holders(order[start])}))
        start = end
    part_of = {name: part for part in parts for name in part.names}
    stack: list[Site | None] = [None]
    current: Part | None = None
    for site in marks:
        if current is not None and site is not None:
            current.watched.add(site.name)
        if len(stack) > 1 and site is stack[-2]:
            stack.pop()
        elif site is not None:
            # A module that no model holds is its caller's own code, and so in its caller's part.
            if site.model is not None or len(stack) == 1:
                current = part_of.get(site.name)
            stack.append(site)
    return parts
