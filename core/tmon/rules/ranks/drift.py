"""The rule ranks_differ, which compares the ranks' fingerprints of their weights."""

from __future__ import annotations

from collections import Counter

from ...common.wording import listed
from ...events import Fingerprint, ParameterPrints
from ..base import DONE, IDLE, Coverage, Rule, Scope
from ..loop.inspected import at
from .replica_pairs import Drift, Evidence, ReplicaPairs

_MAX_CLOCKS = 4000
_FSDP_FIX = "Add adapters and new layers before FSDP wraps the model."
_UNDECIDED = (
    "The ranks have equal gradients and different weights. That is a fault if their batches differ, which tmon "
    "cannot see here."
)
# For each kind of evidence: why the parameters should be equal, and the usual fix.
_REASONS = {
    Evidence.WERE_EQUAL: (
        "Their weights and gradients were equal before, so they are replicas.",
        "Is their gradient clipped or scaled, or their learning rate or value changed, on only some ranks?",
    ),
    Evidence.SHARED_GRADIENTS: (
        "The ranks give them the same gradients, so they are replicas.",
        "Broadcast them from one rank at the start, and clip and update them alike on every rank.",
    ),
    Evidence.OUTSIDE_FSDP: ("FSDP does not manage them, so their gradients are not averaged.", _FSDP_FIX),
    Evidence.PERHAPS_IGNORED: (
        "FSDP does not manage them, which is right if each rank has its own.",
        _FSDP_FIX,
    ),
}


class RanksDiffer(Rule):
    """Parameters that should be the same on several ranks differ between them."""

    name = "ranks_differ"
    severity = "error"
    scope = Scope.LAUNCH
    uses = (Fingerprint, ParameterPrints)

    def __init__(self) -> None:
        self._has_compared = False
        # For each group and clock: the first fingerprint, and a hash of every rank's.
        self._seen: dict[tuple[str, int], tuple[Fingerprint, dict[int, int]]] = {}
        self._first_step: dict[str, int] = {}
        self._pairs = ReplicaPairs()
        self._drift: Drift | None = None  # The one that is reported.

    def coverage(self) -> Coverage:
        if len(self.launch.ranks) < 2 or self.launch.world < 2:
            return IDLE
        if self._pairs.is_undecided and self._drift is None:
            return Coverage("blind", _UNDECIDED)
        remark = (
            "The ranks' parameters have not been compared: that takes replicas of them, and up to 25 steps."
        )
        return DONE if self._has_compared or self._pairs.has_compared else Coverage("pending", remark)

    def on_fact(self, fact: Fingerprint | ParameterPrints) -> None:
        if isinstance(fact, Fingerprint):
            self._compare_wrapped(fact)
            return
        for drift in self._pairs.add(fact):
            self._report_drift(drift, fact)

    def _report_drift(self, drift: Drift, fact: ParameterPrints) -> None:
        """Keeps to the first pair of ranks that has drifted."""
        if self._drift is not None and self._drift.evidence is not Evidence.PERHAPS_IGNORED:
            if drift.ranks != self._drift.ranks or drift.evidence is Evidence.PERHAPS_IGNORED:
                return
            drift = drift._replace(evidence=self._drift.evidence)
        self._drift = drift
        since = self._first_step.setdefault("", fact.step)
        is_doubtful = drift.evidence is Evidence.PERHAPS_IGNORED
        reason, fix = _REASONS[drift.evidence]
        if not is_doubtful:
            reason += " The ranks train different models, and a checkpoint keeps only one."
        self.report(
            f"Rank {drift.ranks[0]} and rank {drift.ranks[1]} have different values of {listed(drift.names, 2)} "
            f"at their update{at(fact.source)}, first seen at step {since:,}.",
            reason,
            fix,
            severity="info" if is_doubtful else "error",
            step=fact.step,
            first=since,
            source=fact.source,
            count=len(drift.names),
            total=len(fact.names),
            size=1,
            details=tuple(drift.names[:100]),
        )

    def _compare_wrapped(self, fact: Fingerprint) -> None:
        """Compares parameters that a wrapper, such as DistributedDataParallel, declares to be replicas."""
        first, hashes = self._seen.setdefault((fact.group, fact.clock), (fact, {}))
        if len(self._seen) > _MAX_CLOCKS:
            # Recordings are read a rank at a time, so every other clock is dropped, and not the oldest.
            self._seen = dict(list(self._seen.items())[::2])
        hashes[fact.rank] = hash(tuple(fact.sums))
        if fact.rank == first.rank:
            return
        self._has_compared = True
        differing = [name for name, own, other in zip(fact.names, fact.sums, first.sums) if own != other]
        if differing:
            self._report(fact, differing, hashes)

    def _report(self, fact: Fingerprint, differing: list[str], hashes: dict[int, int]) -> None:
        since = min(self._first_step.get(fact.group, fact.step), fact.step)
        self._first_step[fact.group] = since
        usual = Counter(hashes.values()).most_common(1)[0][0]
        odd = sorted(rank for rank, value in hashes.items() if value != usual)
        alike = sorted(hashes.keys() - set(odd))
        self.withdraw(variant=fact.group)  # A rank that is read later may have differed earlier.
        self.report(
            f"{len(differing)} of {len(fact.names)} replicated parameters ({listed(differing, 2)}) differ between "
            f"rank {listed(odd)} and rank {listed(alike)}, first seen at step {since:,}.",
            fix="Is the model called without its DistributedDataParallel wrapper, or changed on only some ranks?",
            first=since,
            variant=fact.group,
            count=len(differing),
            total=len(fact.names),
            size=1,
            details=tuple(differing[:100]),
        )
