"""Says which watchpoints have had nothing to judge. That is known only of a run's ranks and files together."""

from __future__ import annotations

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from ...common.wording import listed
from ...events import Finding, Watchpoint
from ...feed.watch_syntax import Condition, Watch, WatchList
from ...run.run import Run


def rule_name(watchpoint: Watchpoint) -> str:
    return watchpoint.name or watchpoint.text


@dataclass
class Matches:
    """What the watchpoints have met in one run."""

    on_tensors: set[Watchpoint] = field(default_factory=set)
    on_run: set[tuple[Watchpoint, Condition]] = field(default_factory=set)
    metrics: set[str] = field(default_factory=set)  # The names of those that have been logged.
    has_tensors: bool = False
    has_figures: bool = False
    live: bool = False
    sampled_all: bool = False  # Until then, a live job may yet show what a watchpoint is about.


class Unmatched:
    """Holds the Matches of each run of one Run, and keeps the findings about them current."""

    def __init__(self) -> None:
        self.runs: dict[str, Matches] = defaultdict(Matches)
        self._reported: dict[Hashable, Finding] = {}

    def report(self, run: Run, watches: WatchList) -> None:
        findings: dict[Hashable, Finding] = {finding.key: finding for finding in self._findings(watches)}
        gone = [finding for key, finding in self._reported.items() if key not in findings]
        self._reported = findings
        run.report([*(dataclasses.replace(finding, message="") for finding in gone), *findings.values()])

    def _findings(self, watches: WatchList) -> Iterator[Finding]:
        """Where some runs have tensors or figures, nothing is said of those that have none."""
        any_tensors = any(matches.has_tensors for matches in self.runs.values())
        any_figures = any(matches.has_figures for matches in self.runs.values())
        for run, matches in self.runs.items():
            if matches.live and not matches.sampled_all:
                continue
            for watch in watches.on_tensors if matches.has_tensors or not any_tensors else ():
                if watch.watchpoint not in matches.on_tensors:
                    reason = (
                        f"{watch.glob} matches no tensor. Names end in "
                        ".output, .grad, .param_value, .param_grad, .buffer, .input or .target"
                    )
                    yield _finding(run, watch, "unmatched", reason)
            for watch, condition in watches.on_run if matches.has_figures or not any_figures else ():
                if (watch.watchpoint, condition) not in matches.on_run:
                    reason = f"{condition.quantity} has been neither measured nor logged so far"
                    if matches.metrics:
                        reason += f". The metrics are {listed(sorted(matches.metrics), 8)}"
                    yield _finding(run, watch, f"unmatched {condition.quantity} in", reason)


def _finding(run: str, watch: Watch, variant: str, reason: str) -> Finding:
    text = watch.watchpoint.text
    message = f"Could not check `{text}`: {reason}."
    name = rule_name(watch.watchpoint)
    return Finding(name, "info", message, run=run, variant=f"{variant} {text}", unchecked=True, seen=message)


_OF_RUNS: weakref.WeakKeyDictionary[Run, Unmatched] = weakref.WeakKeyDictionary()


def unmatched_in(run: Run) -> Unmatched:
    return _OF_RUNS.setdefault(run, Unmatched())
