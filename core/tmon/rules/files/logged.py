"""Applies the rules on logged metrics, whether they come from text, tables, JSON or TensorBoard files."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Hashable, Iterable, Sequence

from ...events import Finding, Metric, MetricUpdate
from .course import course
from .hidden_nan import hidden_nan
from .logged_run import LoggedRun

# A rule looks at all that a run has logged, and gives the findings that hold. The others are withdrawn.
RULES: tuple[Callable[[LoggedRun], Iterable[Finding]], ...] = (hidden_nan, course)

_REST_FACTOR = 20  # While a long log grows, the rules take a twentieth of the time at most.


class LoggedRules:
    """Keeps a run's metrics as they stand after its relaunches, and judges them when they have changed."""

    def __init__(self, run: str) -> None:
        self._logged = LoggedRun(run)
        self._sent: dict[Hashable, Finding] = {}
        self._changed = False
        self._next_time = 0.0

    def take(self, events: Sequence[Metric | MetricUpdate], supervised: bool) -> None:
        self._logged.supervised &= supervised
        self._changed |= bool(events)
        for event in events:
            if isinstance(event, Metric):
                self._logged.store.add(event)
            else:
                self._logged.store.apply(event)

    def changes(self, settled: bool) -> list[Finding]:
        began = time.monotonic()
        if not self._changed or (began < self._next_time and not settled):
            return []
        found = (
            dataclasses.replace(each, run=self._logged.name) for rule in RULES for each in rule(self._logged)
        )
        sent, self._sent = self._sent, {finding.key: finding for finding in found}
        self._changed, self._next_time = False, began + _REST_FACTOR * (time.monotonic() - began)
        withdrawn = [
            dataclasses.replace(old, message="") for key, old in sent.items() if key not in self._sent
        ]
        return withdrawn + [finding for key, finding in self._sent.items() if sent.get(key) != finding]
