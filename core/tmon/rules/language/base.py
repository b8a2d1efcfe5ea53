"""The base class of the rules that judge the latest inspected steps of a language model."""

from __future__ import annotations

from collections import deque
from typing import Any, ClassVar

from ...events.language import KEPT_STEPS, RowPlace, TakesTokens, TokenCounts, TokenFact
from ..base import DONE, IDLE, Coverage, Rule

_NEARLY_ALL = 0.9


class TokenRule(Rule):
    """Sums up the facts of the latest inspected steps. It does not apply to a job without tokens."""

    needs = (TokenCounts,)
    uses: ClassVar[tuple[type[Any], ...]] = (TakesTokens,)
    waiting = "Tokens take about ten steps to judge."
    judged: ClassVar[type[TokenFact]] = TokenCounts  # The class of the facts on which `judge` is called.
    min_steps: ClassVar[int] = 3
    effects: ClassVar[tuple[str, ...]] = ("not_learning",)  # The rules whose warnings its own may explain.

    def __init__(self) -> None:
        self.counts: deque[TokenCounts] = deque(maxlen=KEPT_STEPS)
        self.facts: deque[Any] = deque(maxlen=KEPT_STEPS)  # Of the class that is `judged`.
        self._examples: dict[str, RowPlace] = {}

    def judge(self) -> None:
        """Reports what the latest facts show, or clears it."""

    def checked(self) -> Coverage:
        """How far it has got, once enough steps have been inspected."""
        return DONE

    def on_fact(self, fact: Any) -> None:
        if not isinstance(fact, TokenFact):
            return
        known = self.finding()
        if known is None or known.cleared:
            self._examples = self._examples | fact.examples
        else:  # A finding keeps the example row of its first step.
            self._examples = fact.examples | self._examples
        if isinstance(fact, TokenCounts):
            self.counts.append(fact)
        if isinstance(fact, self.judged):
            self.facts.append(fact)
            if len(self.facts) >= self.min_steps:
                self.judge()

    def coverage(self) -> Coverage:
        if not self.counts and self.latest(TakesTokens) is None:
            return IDLE
        if len(self.counts) < self.min_steps:
            return Coverage("pending", self.waiting)
        # Integers with neither padding nor a next-token loss may be no text at all, such as a table's categories.
        is_text = self.total("padding") or self.follows_inputs or self.finding() is not None
        return self.checked() if is_text else IDLE

    def total(self, name: str) -> int:
        """Adds up a field of TokenCounts."""
        return sum(getattr(fact, name) for fact in self.counts)

    def is_nearly_all_targets(self, name: str) -> bool:
        kinds = ("next_tokens", "same_tokens", "later_tokens", "other_targets")
        return self.total(name) > _NEARLY_ALL * sum(map(self.total, kinds))

    @property
    def follows_inputs(self) -> bool:
        """Whether the targets are the inputs, however they are shifted."""
        from_inputs = sum(map(self.total, ("next_tokens", "same_tokens", "later_tokens")))
        return from_inputs > self.total("other_targets")

    @property
    def predicts_next_tokens(self) -> bool:
        return self.total("next_tokens") > self.total("other_targets")

    def report_with_row(self, words: tuple[str, str, str], example: str, **fields: Any) -> None:
        """Reports a finding that leads to the row which the probe has sent for this kind of example."""
        place = self._examples.get(example)
        fields.setdefault("source", self.facts[-1].source)
        fields["explains"] = (*self.effects, *fields.get("explains", ()))
        if place is not None:
            fields["first"] = place.step
        self.report(*words, **{"size": 5, **fields_of(place), **fields})


def fields_of(place: RowPlace | None) -> dict[str, Any]:
    """Returns the fields of a finding that lead to a row."""
    if place is None:
        return {}
    return {
        "example_step": place.step,
        "micro_batch": place.micro_batch,
        "row": place.row,
        "details": (f"Row {place.row} of micro-batch {place.micro_batch} of step {place.step:,} shows it.",),
    }
