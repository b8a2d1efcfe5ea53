"""Which module the job is in, and which module made each node of the autograd graph."""

from __future__ import annotations

import bisect

from ..hooks.internals import next_sequence_nr
from .models import Site

_MAX_MARKS = 200_000


class Timeline:
    """The entries to and exits from modules on one step, against autograd's sequence numbers."""

    def __init__(self) -> None:
        self.complete = True  # Every module was hooked, so a node with no maker was made outside them all.
        self.stack: list[Site] = []
        self.may_hold_hooks = False  # On saved tensors, as checkpointing sets.
        # Each time the innermost module changes: autograd's next sequence number, and that module.
        self.numbers: list[int] = []
        self.sites: list[Site | None] = []
        self._pass = 0, 0  # Where the marks before the latest backward begin and end.
        self._end_nr = 0  # The sequence number at that backward.

    @property
    def current(self) -> Site | None:
        return self.stack[-1] if self.stack else None

    def enter(self, site: Site) -> None:
        self.stack.append(site)
        self.numbers.append(next_sequence_nr())
        self.sites.append(site)

    def leave(self, site: Site) -> bool:
        """Marks the return from a module. False for a call whose start we did not see."""
        stack = self.stack
        if not stack or (stack[-1] is not site and site not in stack):
            return False
        while stack.pop() is not site:
            pass
        self.numbers.append(next_sequence_nr())
        self.sites.append(stack[-1] if stack else None)
        if not stack and len(self.numbers) > _MAX_MARKS:
            self.clear()
        return True

    def end_pass(self) -> int:
        """Ends the pass as backward begins. Returns the number of module calls since the backward before."""
        end = len(self.sites)
        start = min(self._pass[1], end)
        self._pass = start, end
        self._end_nr = next_sequence_nr()
        return (end - start) // 2

    def latest_pass(self) -> Timeline:
        start, end = self._pass
        copy = Timeline()
        copy.numbers = self.numbers[start:end]
        copy.sites = self.sites[start:end]
        copy._end_nr = self._end_nr
        return copy

    def replayed(self, began_nr: int | None, end_nr: int) -> Timeline | None:
        """Returns this pass renumbered for a later one that ran unhooked, or None if their graphs differ in size."""
        shift = end_nr - self._end_nr
        if not self.numbers or began_nr not in (None, self.numbers[0] + shift):
            return None
        copy = Timeline()
        copy.numbers = [number + shift for number in self.numbers]
        copy.sites = self.sites
        return copy

    def maker_of(self, sequence_nr: int) -> Site | None:
        at = bisect.bisect_right(self.numbers, sequence_nr)
        return self.sites[at - 1] if at else None

    def makers_between(self, start: int, end: int) -> list[Site | None]:
        """Returns the modules whose own code added to the graph between two marks. None is code outside them all."""
        marks = zip(self.sites[start:end], self.numbers[start:end], self.numbers[start + 1 : end + 1])
        return [site for site, first, last in marks if last > first]

    def graphless_before(self, sequence_nr: int) -> list[Site]:
        """Returns the innermost modules that ran, and added nothing to the graph, just before this node was made."""
        end = bisect.bisect_right(self.numbers, sequence_nr) - 1
        if end < 0:
            return []
        # The node's own module may have made a view or a cast before it.
        start = bisect.bisect_left(self.numbers, self.numbers[end])
        return list(dict.fromkeys(site for site in self.sites[start:end] if site and site.leaf))

    def clear(self) -> None:
        self.stack = []
        self.numbers = []
        self.sites = []
