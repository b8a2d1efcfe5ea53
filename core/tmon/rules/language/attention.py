"""The rules on what attention sees, which the gradient at each position shows."""

from __future__ import annotations

import statistics

from ...common.wording import number
from ...events.language import AttentionReach, TakesTokens
from ..base import DONE, IDLE, Coverage
from .base import TokenRule

_MIN_ROWS = 4
# The gradient that a balancing loss can give a position, as a multiple of a typical position's.
_MAX_FROM_BALANCING = 0.1
_NOT_TOLD_APART = "An auxiliary loss also reaches every position, so {} is not checked."


class _ReachRule(TokenRule):
    """Judges the gradient at positions that no loss should depend on."""

    uses = (TakesTokens, AttentionReach)
    judged = AttentionReach
    settings = {"ratio": 0.001}

    def usual_ratio(self, kind: str) -> float | None:
        """Returns the median over the rows that have such a position, or None if there are too few."""
        ratios = [ratio for fact in self.facts for ratio in getattr(fact, kind)]
        return statistics.median_low(ratios) if len(ratios) >= _MIN_ROWS else None

    def is_reached(self, kind: str) -> bool | None:
        """Returns whether such positions get a gradient.

        Returns None if too few were seen, or if the gradient may come from an auxiliary loss.
        """
        ratio = self.usual_ratio(kind)
        if ratio is None:
            return None
        if ratio < self.settings["ratio"]:
            return False
        if any(fact.has_side_loss for fact in self.facts):
            return None
        may_be_from_balancing = self.facts[-1].has_experts and ratio <= _MAX_FROM_BALANCING
        return None if may_be_from_balancing else True


class AttentionLeak(_ReachRule):
    """Under a next-token loss, attention sees the future, or packed documents see each other."""

    name = "attention_leak"
    kind = "attention"

    def judge(self) -> None:
        layer = self.facts[-1].layer
        where = f" The topmost layer that lets it through is {layer}." if layer else ""
        if self.predicts_next_tokens and self.is_reached("future"):
            words = (
                f"Attention sees the future: the position after a row's last target gets {self._size('future')}, "
                f"where a causal model gives it none.{where}",
                "The model can read the token that it is to predict, so its loss is too good and it cannot generate.",
                "Make the mask causal. A mask of your own, such as a 4-D one, replaces the model's causal mask.",
            )
            self.report_with_row(words, "future", module=layer, explains=("padding_attended",))
        elif self.predicts_next_tokens and self.is_reached("documents"):
            words = (
                "Packed documents see each other: the positions start again, but the end of a document gets "
                f"{self._size('documents')} from those after it.{where}",
                "Each document is learnt with unrelated text as its context, at positions that overlap its own.",
                "Pass position_ids without an attention_mask of ones, or use a block-diagonal mask or an attention "
                "kernel that takes the boundaries.",
            )
            self.report_with_row(words, "documents", module=layer)
        elif False in (self.is_reached("future"), self.is_reached("documents")):
            self.clear()

    def _size(self, kind: str) -> str:
        return f"{number(self.usual_ratio(kind), 2)} times a typical position's gradient"

    def checked(self) -> Coverage:
        if not self.predicts_next_tokens:
            return IDLE
        kinds = [kind for kind in ("future", "documents") if self.usual_ratio(kind) is not None]
        if any(self.is_reached(kind) is None for kind in kinds):
            return Coverage("blind", _NOT_TOLD_APART.format("what attention sees"))
        packed_steps = [fact for fact in self.facts if fact.has_documents]
        if "documents" not in kinds and len(packed_steps) >= _MIN_ROWS:
            return Coverage(
                "blind",
                "Whether packed documents see each other is not checked. That takes the gradient of a document's "
                "last position with no target, outside compiled code.",
            )
        if "future" in kinds:
            return DONE
        return Coverage(
            "blind",
            "Whether attention sees the future is not checked. That takes the gradient of a last position with no "
            "target, outside compiled code.",
        )


class PaddingAttended(_ReachRule):
    """Real tokens attend to padding, which no mask hides."""

    name = "padding_attended"
    kind = "padding"

    def judge(self) -> None:
        is_reached = self.is_reached("padding")
        unmasked = sum(fact.unmasked_rows for fact in self.facts)
        if is_reached or (is_reached is None and unmasked >= _MIN_ROWS):
            self.report_with_row(self._words(), "padding_reached")
        elif is_reached is False:
            self.clear()

    def _words(self) -> tuple[str, str, str]:
        is_left = any(fact.has_leading_padding for fact in self.facts)
        cause = "It stands before them" if is_left else "The model is not causal"
        if self.facts[-1].has_mask:
            mask = "the mask does not hide it"
            fix = "Check that the mask marks the padding, and reaches every layer."
        else:
            mask = "the model is given no mask"
            fix = "Pass the batch's attention_mask to the model."
        return (
            f"Real tokens attend to padding. {cause}, and {mask}.",
            "A row's result then depends on the lengths of the others in its batch, and differs at inference.",
            fix,
        )

    def checked(self) -> Coverage:
        if self.usual_ratio("padding") is None:
            is_harmless = self.follows_inputs and not any(fact.has_leading_padding for fact in self.facts)
            if is_harmless or not self.total("padding") or self.finding() is not None:
                return DONE
            return Coverage(
                "blind", "The gradient at the padding cannot be seen, so its mask is not checked."
            )
        if self.is_reached("padding") is None:
            return Coverage("blind", _NOT_TOLD_APART.format("the mask on padding"))
        return DONE
