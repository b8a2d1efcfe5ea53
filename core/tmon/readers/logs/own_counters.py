"""Notices lines whose step is a count or an earlier line's, although they seem to count steps themselves."""

from __future__ import annotations

from .pairs import Line

_MAX_FORMS = 100
_RISES = 2


class OwnCounters:
    """One for each log. A whole number with no name, which rises from line to line, may be the step."""

    def __init__(self) -> None:
        self.note = ""
        self._forms: dict[
            object, tuple[list[int], int]
        ] = {}  # The last line's numbers, and the rises in a row.

    def see(self, line: Line, source: str) -> None:
        """Takes a line that has been placed."""
        record = line.record
        if self.note or not (record.step_is_inferred and line.unnamed):
            return
        form = record.label, tuple(value[:2] for value in record.values)
        if form not in self._forms and len(self._forms) >= _MAX_FORMS:
            return
        before, rises = self._forms.get(form, ([], 0))
        risen = [new for old, new in zip(before, line.unnamed) if new > old]
        rises = rises + 1 if risen and record.step not in risen else 0
        self._forms[form] = line.unnamed, rises
        if rises == _RISES:
            self.note = (
                f"{source} is shown at step {record.step:,}, which it does not name. Such lines hold a rising "
                f"number of their own, here {risen[0]:,}, which may be their step."
            )
