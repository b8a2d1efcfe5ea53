"""The base of the rules that judge what the probe's inspections have seen."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, ClassVar

from ...events import Inspected, Outcome, Subject
from ..base import DONE, Coverage, Rule


class InspectionRule(Rule):
    """A rule whose coverage follows from the outcomes of the inspections in `subjects`.

    A subclass that overrides `__init__` must call this one's.
    """

    needs = (Inspected,)
    kind = "loop"
    waiting = "The loop takes about ten steps to judge."
    subjects: ClassVar[tuple[Subject, ...]] = ()
    # What each outcome means for the all-clear. Any that is not listed counts as done.
    outcomes: ClassVar[Mapping[Outcome, Coverage]] = {}

    def __init__(self) -> None:
        self._outcomes: dict[Subject, Outcome] = {}

    def judge(self, fact: Any) -> None:
        """Judges a fact of one of the classes in `uses`."""

    def on_fact(self, fact: Any) -> None:
        if not isinstance(fact, Inspected):
            self.judge(fact)
        elif fact.subject in self.subjects:
            self._outcomes[fact.subject] = fact.outcome

    def coverage(self) -> Coverage:
        limits = [self.outcomes[each] for each in self._outcomes.values() if each in self.outcomes]
        if limits:
            return limits[0]
        return DONE if len(self._outcomes) == len(self.subjects) else Coverage("pending", self.waiting)

    def report(self, seen: str, effect: str = "", fix: str = "", **fields: Any) -> None:
        """Gives the finding a large size by default, so that it ranks above those on the tensors that it affects."""
        super().report(seen, effect, fix, **{"size": 5, **fields})


def at(source: str | None) -> str:
    """Formats a `file:line` for a sentence, as in ` (train.py:88)`."""
    return f" ({os.path.basename(source)})" if source else ""
