"""The rule validation_leak."""

from __future__ import annotations

from ...common.wording import counted
from ...events import ReinforcementLearning
from ...events.language import ValidationRows
from ..base import IDLE, Coverage, Rule
from .base import fields_of

_MIN_SHARE = 0.01  # A large corpus holds a few duplicates.
_MAX_SHARE_OF_TRAINING = 0.5
_MAX_REPEATED_SHARE = (
    0.02  # If more rows are repeated within their own batch, equal rows are usual in this data.
)


class ValidationLeak(Rule):
    """Validation rows are also training rows."""

    name = "validation_leak"
    kind = "validation"
    settings = {"rows": 3}
    needs = (ValidationRows,)

    def on_fact(self, fact: ValidationRows) -> None:
        if _is_repetitive(fact):
            self.withdraw()
            return
        rows = sum(each.rows for each in fact.sets)
        trained = sum(each.trained for each in fact.sets)
        # A job that also has a clean set, or that measures most of its training data, does so on purpose.
        has_clean_set = any(not each.trained for each in fact.sets)
        is_meant = has_clean_set or trained > _MAX_SHARE_OF_TRAINING * fact.training_rows
        if is_meant or self.latest(ReinforcementLearning) is not None:
            self.withdraw()
        elif trained >= max(self.settings["rows"], _MIN_SHARE * rows):
            self.report(
                f"At least {trained:,} of {counted(rows, 'validation row')} are also training rows.",
                "The validation loss then measures memory, and will not show overfitting.",
                "Split the data before it is shuffled or repeated, and remove duplicates across the splits.",
                source=fact.source,
                size=5,
                **fields_of(fact.example),
            )

    def coverage(self) -> Coverage:
        fact = self.latest(ValidationRows)
        if fact is None or not fact.sets or _is_repetitive(fact):
            return IDLE
        return Coverage(
            "done", f"Validation rows have been compared with {counted(fact.training_rows, 'training row')}."
        )


def _is_repetitive(fact: ValidationRows) -> bool:
    return fact.repeated_share > _MAX_REPEATED_SHARE
