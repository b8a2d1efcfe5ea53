"""All that a run has said about where one rank's time goes."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from typing import TypeVar

from ...events import (
    Arithmetic,
    Compiled,
    Loader,
    LoadingLine,
    PassWaits,
    SampledTime,
    StackSamples,
    TokenCounts,
)
from ...run.run import Run
from .totals import Totals, totals_of

T = TypeVar("T")

PASSES = ("forward", "backward")
_MAX_ROWS = 200_000  # Of all ranks together, so that a long recording does not hold up the screen.


class Evidence:
    """The sums of a rank's step rows, and the facts that explain them. Times are those of a mean step."""

    def __init__(self, run: Run, rank: int) -> None:
        self.rank = rank
        self.world = run.world
        most_steps = _MAX_ROWS // len(run.ranks)
        all_ranks = {number: totals_of(each.logs[-1], most_steps) for number, each in run.ranks.items()}
        self.totals = all_ranks[rank]
        self.loader = _first(run.states(Loader, rank))
        self.loading_line = max(
            run.states(LoadingLine, rank), key=lambda line: line.from_outside, default=None
        )
        self.compiled = max(run.states(Compiled, rank), key=lambda each: each.times[-1:], default=None)
        self.arithmetic = _first(run.states(Arithmetic, rank))
        self.token_counts = run.states(TokenCounts, rank)
        self._samples = _first(run.states(StackSamples, rank))
        self._waits = run.states(PassWaits, rank)
        self.peers: dict[int, Totals] = {number: each for number, each in all_ranks.items() if each.steps}
        # The early stages of a pipeline have no loss, and their work is not like that of the later ones.
        if len({each.has_loss for each in self.peers.values()}) > 1:
            self.peers = {rank: self.totals}

    def samples(self, kind: str, phases: Iterable[str] = ()) -> list[SampledTime]:
        """Returns the samples of this kind of work, in these phases or in all, the longest first."""
        times = self._samples.times if self._samples else ()
        found = [each for each in times if each.kind == kind and (not phases or each.phase in phases)]
        return sorted(found, key=lambda each: -each.seconds)

    def sampled_s(self, kind: str, phase: str) -> float:
        steps = max(1, self._samples.steps) if self._samples else 1
        return sum(each.seconds for each in self.samples(kind, [phase])) / steps

    def usual_wait(self, field: str) -> float:
        """Returns the mean of the middle half of a field of PassWaits, or 0 if it was not measured."""
        values = sorted(value for fact in self._waits if (value := getattr(fact, field)) is not None)
        outliers = (len(values) + 1) // 4
        return statistics.fmean(values[outliers : len(values) - outliers]) if values else 0.0

    @property
    def padding_share(self) -> float:
        tokens = sum(fact.tokens for fact in self.token_counts)
        return sum(fact.padding for fact in self.token_counts) / tokens if tokens else 0.0

    @property
    def waits_as_epochs_start(self) -> bool:
        """Whether that is most of the wait for data."""
        return self.totals.epoch_wait_s > self.totals.phases["data"] / 2

    def waits_for_stragglers(self) -> tuple[float, float]:
        """Returns how long this rank waits in forward, and in backward, for ranks that get there later.

        Ranks leave a collective together, so the last to come has the shortest phase. A forward that is longer
        than the others' is a wait only as far as another rank spends more time outside the passes.
        """
        own = self.totals
        peers = self.peers.values()
        longer_s = [own.mean_s(phase) - min(each.mean_s(phase) for each in peers) for phase in PASSES]
        later_s = max(map(_outside_passes_s, peers)) - _outside_passes_s(own)
        return min(longer_s[0], later_s), longer_s[1]

    @property
    def straggler(self) -> int:
        """The rank that this one waits for: the last to reach the phase in which it waits longer."""
        by_backward = min(self.peers, key=lambda number: self.peers[number].mean_s("backward"))
        by_forward = min(self.peers, key=lambda number: self.peers[number].mean_s("forward"))
        forward_s, backward_s = self.waits_for_stragglers()
        return by_forward if forward_s > backward_s else by_backward


def _outside_passes_s(totals: Totals) -> float:
    return totals.seconds / totals.steps - totals.mean_s(*PASSES)


def _first(items: list[T]) -> T | None:
    return items[0] if items else None
