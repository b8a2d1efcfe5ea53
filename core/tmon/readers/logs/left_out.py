"""Accounts for the lines of a log that seem to be about training and gave no value."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...common import metric_names as names
from ...common.wording import counted
from .records import LogRecord, Value

MOST_HELD = 2**17

_MAX_FORMS = 1000
_MIN_TO_NUMBER = 3
_WHOLE_NUMBER = re.compile(r"(?<![\w.:,-])\d+(?![\w.%-]|[:,]\d)")


class HeldLine(NamedTuple):
    """A line whose values lack their place so far."""

    record: LogRecord
    source: str
    text: str


@dataclass
class _Form:
    """The lines that differ only in their numbers."""

    first_source: str
    is_certain: bool  # Otherwise it may be prose or a setting, and counts only once its values have changed.
    first_values: list[Value]
    count: int = 0
    held: list[HeldLine] = field(default_factory=list)


class LeftOutLines:
    """One for each file."""

    def __init__(self) -> None:
        self.count = 0
        self._forms: dict[Hashable, _Form] = {}
        self._numbered: HeldLine | None = None  # One that was numbered, if that is in doubt.

    def add(self, record: LogRecord, source: str, text: str, follows_training: bool) -> None:
        """Counts a line whose values have no place in training."""
        is_certain = any(own or names.is_main_objective(name) for own, name, _ in record.values)
        is_certain |= follows_training and any(value % 1 for _, _, value in record.values)
        is_average = not {"avg", "average", "mean"}.isdisjoint(record.label)
        form = self._count(
            (is_average, *(value[:2] for value in record.values)), source, is_certain, record.values
        )
        form.is_certain |= record.values != form.first_values
        has_loss = any(
            own in (None, "train") and names.is_main_objective(name) for own, name, _ in record.values
        )
        if has_loss and not record.placed and len(form.held) < MOST_HELD:
            form.held.append(HeldLine(record, source, text))

    def take_numbered(self) -> list[HeldLine]:
        """Takes out the commonest lines with a train loss, and numbers them from 1."""
        key = max(self._forms, key=lambda key: len(self._forms[key].held), default=None)
        if key is None or not _MIN_TO_NUMBER <= len(self._forms[key].held) == self._forms[key].count:
            return []
        held = self._forms.pop(key).held
        # A whole number may be their step, and other results may be of a pass that the count knows nothing of.
        self._numbered = held[-1] if _WHOLE_NUMBER.search(held[-1].text) or self.note else None
        for step, line in enumerate(held, 1):
            line.record.count_as(step, "The lines have no epoch or step, so they are counted.")
        return held

    @property
    def numbered_note(self) -> str:
        if self._numbered is None:
            return ""
        return (
            f"Lines such as {self._numbered.source} name no step that tmon knows, so STEP only counts them."
        )

    @property
    def note(self) -> str:
        forms = [form for form in self._forms.values() if form.is_certain]
        if not forms:
            return ""
        lines = counted(sum(form.count for form in forms), "line")
        return f"{lines} with a loss or a score could not be placed in training, the first at {forms[0].first_source}."

    def _count(self, key: Hashable, source: str, is_certain: bool, values: list[Value]) -> _Form:
        if key not in self._forms and len(self._forms) >= _MAX_FORMS:
            key = is_certain
        form = self._forms.get(key) or self._forms.setdefault(key, _Form(source, is_certain, values))
        form.count += 1
        self.count += 1
        return form
