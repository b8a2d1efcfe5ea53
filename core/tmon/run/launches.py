"""The ranks of one launch of a job. Nothing of one launch is compared with another."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TypeVar

from ..events import Hello, Launch, RankFact, RankState, Step
from .ranks import Rank

S = TypeVar("S", bound=RankState | RankFact)


class LaunchStore:
    """What the processes of one launch have said of themselves."""

    def __init__(self, launch: Launch, most_steps: int | None = None) -> None:
        self.launch = launch
        self.ranks: dict[int, Rank] = {}
        self.states: dict[type, dict[tuple[int, Hashable], RankState | RankFact]] = defaultdict(dict)
        self._most_steps = most_steps

    @property
    def world(self) -> int:
        """How many ranks it has, seen here or not."""
        return max((rank.hello.world for rank in self.ranks.values() if rank.hello), default=1)

    def of_kind(self, kind: type[S]) -> list[S]:
        """The latest states or facts of this class, for every rank and part."""
        return [state for state in self.states[kind].values() if isinstance(state, kind)]

    def rank(self, number: int) -> Rank:
        if number not in self.ranks:
            self.ranks[number] = Rank(self._most_steps)
        return self.ranks[number]

    def add_hello(self, hello: Hello) -> None:
        """Takes a probe's first event. A second attach may number the steps anew, so the rank starts afresh."""
        earlier = self.rank(hello.rank)
        if earlier.hello not in (None, hello):
            self.ranks[hello.rank] = Rank(self._most_steps)
            if self._most_steps is None:  # Its earlier steps stay in the table of steps.
                self.ranks[hello.rank].logs[:0] = filter(None, earlier.logs)
        rank = self.ranks[hello.rank]
        rank.hello = hello
        rank.ended = None
        rank.heard = max(rank.heard, hello.started)

    def add_steps(self, number: int, steps: Iterable[Step]) -> list[Step]:
        """Adds a rank's steps. Returns those whose sharded gradient norm is now known from the shares of all ranks."""
        rank = self.rank(number)
        pooled = []
        for step in steps:
            if step.grad_square_share is None:
                rank.add(step)
                continue
            rank.add(step._replace(grad_norm=None))
            norm = self._pool(step.step, rank.hello.world) if rank.hello else None
            if norm is not None:
                pooled.append(step._replace(grad_norm=norm))
        return pooled

    def _pool(self, number: int, world: int) -> float | None:
        """Gives every rank the norm of a step's sharded gradients, once all have given their shares."""
        found = []
        for each in reversed(range(world)):  # Recordings are read lowest rank first.
            step = self.ranks[each].logs[-1].get(number) if each in self.ranks else None
            if step is None or step.grad_square_share is None:
                return None
            found.append((self.ranks[each], step))
        norm = math.sqrt(abs(sum(step.grad_square_share or 0.0 for _, step in found)))
        for rank, step in found:
            rank.add(step._replace(grad_norm=norm))
        return norm
