"""The rule repeated_data, across data-parallel ranks."""

from __future__ import annotations

from ...common.wording import listed
from ...events import BatchPrints, Outcome, Subject
from ..base import IDLE, Coverage, Scope
from ..loop.inspected import InspectionRule, at

_KEPT_STEPS = 96


class SameBatchOnAllRanks(InspectionRule):
    """Data-parallel ranks train on the same batches."""

    name = "repeated_data"
    scope = Scope.LAUNCH
    # Ranks that take the whole dataset on each step agree too, so the batch must also change from step to step.
    settings = {"different_batches": 4}
    uses = (BatchPrints,)
    kind = "data"
    waiting = "The batches take a few steps to compare."
    subjects = (Subject.RANK_BATCHES,)
    outcomes = {
        Outcome.ABSENT: IDLE,
        Outcome.UNSEEN: Coverage(
            "blind", "The ranks' batches are not compared: no data-parallel model is seen to take them."
        ),
    }

    def __init__(self) -> None:
        super().__init__()
        # By group, rank and clock.
        self._checksums: dict[tuple[int, ...], dict[int, dict[int, int]]] = {}
        self._has_compared = False

    def judge(self, fact: BatchPrints) -> None:
        """Reports only if all the group's ranks agree, since some may share a batch to split its sequences."""
        group = self._checksums.setdefault(tuple(fact.group), {})
        own = group.setdefault(fact.rank, {})
        own.update(zip(fact.clocks, fact.sums))
        # Recordings may be read a rank at a time, so the first steps are the ones that are kept.
        for clock in list(own)[_KEPT_STEPS:]:
            del own[clock]
        clocks = sorted(set(own).intersection(*group.values()))
        if len(group) < 2 or not clocks:
            return
        self._has_compared = True
        variant = f"ranks {fact.group[0]}"
        all_equal = all(sums[clock] == own[clock] for sums in group.values() for clock in clocks)
        different = len({own[clock] for clock in clocks})
        if not all_equal or different < max(self.settings["different_batches"], len(clocks) // 2):
            self.withdraw(variant=variant)
            return
        self.report(
            f"Ranks {listed(sorted(group), 4)} give the model{at(fact.source)} the same batch, on all "
            f"{len(clocks)} steps that were compared.",
            "They work out the same gradient, so all but one are wasted.",
            "Give the DataLoader a DistributedSampler, or each rank its own part of the data or its own seed.",
            first=clocks[0],
            step=clocks[-1],
            variant=variant,
            source=fact.source,
        )

    def coverage(self) -> Coverage:
        if self._checksums and not self._has_compared:
            return Coverage(
                "pending", "No two ranks have yet given their batches of the same step to compare."
            )
        return super().coverage()
