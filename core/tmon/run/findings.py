"""Every finding, and their merging over ranks."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from ..common.wording import listed
from ..events import PHASES, SEVERITIES, Finding, Launch
from ..feed.request import Ignore


class FindingStore:
    """The latest version of each finding. It is kept for each rank, and merged over the ranks on demand."""

    def __init__(self, ignores: Sequence[Ignore] = ()) -> None:
        self._ignores = ignores
        self._findings: dict[Hashable, dict[int | None, Finding]] = {}
        self._merged: list[Finding] | None = None
        self._launches: dict[str, int] = {}  # The number of each run's latest.
        self.several_ranks = False

    def count_launch(self, launch: Launch) -> None:
        self._launches[launch.run] = max(launch.number, self._launches.get(launch.run, 1))
        self._merged = None

    def add(self, finding: Finding) -> bool:
        """Whether anything changed. A finding without a message withdraws the one of its key."""
        if any(ignore.covers(finding.rule, finding.tensor) for ignore in self._ignores):
            return False
        by_rank = self._findings.setdefault(finding.key, {})
        if by_rank.get(finding.rank) == (finding if finding.message else None):
            return False
        if finding.message:
            by_rank[finding.rank] = finding
        else:
            del by_rank[finding.rank]
        self._merged = None
        return True

    def forget(self, run: str, only_from_files: bool = False) -> None:
        for each in self._findings.values():
            for rank, finding in list(each.items()):
                if finding.run == run and (finding.from_file or not only_from_files):
                    del each[rank]
        self._merged = None

    def unmerged(self) -> list[Finding]:
        """Worst first, each as its rule made it."""
        return sorted((finding for each in self._findings.values() for finding in each.values()), key=badness)

    def of(self, rank: int | None = None) -> list[Finding]:
        """Worst first. Without a rank, one for all the ranks that share it."""
        if rank is not None:
            is_kept = self._repeat_filter()
            own = (each.get(rank) or each.get(None) for each in self._findings.values())
            return sorted((self._with_launch(each) for each in own if each and is_kept(each)), key=badness)
        if self._merged is None:
            merged = map(self._merge, self._groups())
            self._merged = sorted(map(self._with_launch, merged), key=badness)
        return self._merged

    def _groups(self) -> list[list[Finding]]:
        """Returns the findings in groups, each of which is the same fault on one or more ranks."""
        is_kept = self._repeat_filter()
        groups = []
        nans = []
        for by_rank in self._findings.values():
            group = list(filter(is_kept, by_rank.values()))
            if group and group[0].rule == "non_finite":
                nans += group
            elif group:
                groups.append(_earlier_side(group))
        return groups + _where_each_nan_began(nans)

    def _repeat_filter(self) -> Callable[[Finding], bool]:
        """Returns a test that is false for a finding of a job's log which its probe has made too, by the same rule."""
        probed = {
            (finding.run, finding.rule, severity)
            for each in self._findings.values()
            for finding in each.values()
            # Of a NaN that was there before the probe, only the log says when it began.
            if not finding.from_file and (finding.phase or finding.rule != "non_finite")
            for severity in SEVERITIES[badness(finding)[0] :]
        }
        return lambda finding: (
            not finding.from_file or (finding.run, finding.rule, finding.severity) not in probed
        )

    def _with_launch(self, finding: Finding) -> Finding:
        """Returns the finding with the number of its launch in front, if that launch is not the latest."""
        latest = self._launches.get(finding.run, 1)
        if finding.launch >= latest or finding.from_file or (finding.unchecked and finding.rank is None):
            return finding
        return prefixed(finding, f"In launch {finding.launch} of {latest}")

    def _merge(self, group: list[Finding]) -> Finding:
        worst = min(group, key=badness)
        if not self.several_ranks or worst.rank is None:
            return worst
        ranks = sorted({finding.rank or 0 for finding in group if finding.severity == worst.severity})
        where = f"Rank {ranks[0]}" if len(ranks) == 1 else f"Ranks {listed(ranks, 4)}"
        first = min((finding.step for finding in group if finding.step is not None), default=None)
        merged = dataclasses.replace(worst, step=first)
        return merged if worst.names_rank else prefixed(merged, where)


def prefixed(finding: Finding, place: str) -> Finding:
    """The finding, with its words opening with a place such as "Rank 1"."""
    seen = finding.seen and f"{place}: {finding.seen}"
    return dataclasses.replace(finding, message=f"{place}: {finding.message}", seen=seen)


def badness(finding: Finding) -> tuple[int, int, float, int, str]:
    """The key that sorts findings worst first. Errors go by when they began, since the first causes the rest."""
    severity = SEVERITIES.index(finding.severity) if finding.severity in SEVERITIES else len(SEVERITIES)
    trend = finding.trend
    worsening = 1.25 if len(trend) > 3 and sum(trend[-2:]) > 1.2 * sum(trend[:2]) else 1.0
    size = finding.size * worsening if not math.isnan(finding.size) else 0.0
    first = 0
    if finding.severity == "error":
        first = sys.maxsize if finding.step is None else finding.step
    return severity, first, -size, finding.rank or 0, finding.tensor or ""


def _earlier_side(group: list[Finding]) -> list[Finding]:
    """Keeps the ranks' findings or the whole run's, whichever began first.

    A watchpoint on `grad_norm` can hold both for the steps and for the values that a trainer logs now and then.
    """
    first = min(group, key=lambda finding: (badness(finding)[0], finding.step or 0, finding.rank is None))
    return [finding for finding in group if (finding.rank is None) == (first.rank is None)]


def _where_each_nan_began(findings: list[Finding]) -> list[list[Finding]]:
    """Groups the findings of one NaN, keeping those of the ranks on which it began and not those that it spread to."""
    by_step: dict[tuple[str, int, int], list[Finding]] = defaultdict(list)
    for finding in findings:
        by_step[finding.run, finding.launch, finding.step or 0].append(finding)
    events: list[list[Finding]] = []
    for (run, launch, step), together in sorted(by_step.items()):
        if len({finding.rank for finding in together}) == 1 and not together[0].spread:
            events += [[finding] for finding in together]
            continue
        earliest = min(map(_stage, together))
        began = [finding for finding in together if _stage(finding) == earliest]
        # Ranks that were attached to late may number the same step differently, by a little.
        began_elsewhere = any(
            (other.run, other.launch) == (run, launch)
            and not other.spread
            and abs((other.step or 0) - step) < 4
            for other in findings
        )
        if not (began[0].spread and began_elsewhere):
            events.append(began)
    return events


def _stage(finding: Finding) -> tuple[bool, int]:
    """The key that sorts the ranks' findings of one NaN by how early in the step each saw it."""
    return finding.spread, PHASES.index(finding.phase) if finding.phase in PHASES else -1
