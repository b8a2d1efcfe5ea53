"""The rules on the targets of a next-token loss."""

from __future__ import annotations

import statistics

from ...common.wording import counted, number, percent
from ...events import ReinforcementLearning
from ...events.language import MicroBatchWeights, TakesTokens
from ..base import DONE, IDLE, Coverage
from ..loop.inspected import at
from .base import TokenRule

_MIN_ROWS = 4
_MIN_TARGETS = 8
_MAX_TRAINED_SHARE = 0.1  # Of the end tokens. Another special token may close a target now and then.
_MAX_SPREAD_OF_MEANS = 1.25


class _LabelRule(TokenRule):
    """Applies only to a next-token loss."""

    kind = "labels"

    def checked(self) -> Coverage:
        return DONE if self.predicts_next_tokens else IDLE

    @property
    def is_reinforced(self) -> bool:
        """Whether the model writes its own targets, which a length limit or an advantage may rightly cut off."""
        return self.latest(ReinforcementLearning) is not None


class EosNotTrained(_LabelRule):
    """The end-of-sequence token is in the inputs and is never a target, so the model does not learn to stop."""

    name = "eos_not_trained"

    def judge(self) -> None:
        untrained = self.total("untrained_ends")
        trained = self.total("trained_ends")
        if trained > _MAX_TRAINED_SHARE * untrained or self.is_reinforced:
            self.clear()
        elif untrained >= _MIN_ROWS and self.predicts_next_tokens:
            seen = f"The end-of-sequence token follows trained text {untrained:,} times in the inputs, and is"
            fix = "Keep it in the labels, and check that the mask of the answer reaches as far as it."
            if any(fact.end_is_padding for fact in self.counts):
                fix = (
                    "It is also the padding token, so mask the labels by attention_mask and not by the token's id, "
                    "or give the tokenizer a padding token of its own."
                )
            words = (
                f"{seen} {'almost never' if trained else 'never'} a target.",
                "The model does not learn to stop, so it will generate until the length limit.",
                fix,
            )
            self.report_with_row(words, "untrained_ends")


class LabelShift(_LabelRule):
    """The targets that reach the loss are the inputs shifted by 0 or by 2, and not the next tokens."""

    name = "label_shift"

    def judge(self) -> None:
        source = self.counts[-1].loss_source or self.counts[-1].source
        if self._is_shift_of_most("same_tokens"):
            words = (
                f"The labels are not shifted: the loss{at(source)} compares each position with its own input token.",
                "The model learns to copy its input, so the loss falls to almost 0 and it learns no language.",
                "Compare logits[:, :-1] with labels[:, 1:], or for a masked LM hide the tokens that it predicts.",
            )
            self.report_with_row(words, "same_tokens", source=source)
        elif self._is_shift_of_most("later_tokens"):
            words = (
                f"The labels are shifted twice: the loss{at(source)} compares each position with the token after "
                "the next.",
                "The model learns to skip a token, so its loss stays high and it generates broken text.",
                "Shift only once. The models of Transformers shift inside their own loss, so give them labels that "
                "equal input_ids. If they already do, the model's loss is at fault.",
            )
            self.report_with_row(words, "later_tokens", source=source)
        elif self.predicts_next_tokens:
            self.clear()

    def _is_shift_of_most(self, name: str) -> bool:
        return self.total(name) >= _MIN_TARGETS and self.is_nearly_all_targets(name)

    def checked(self) -> Coverage:
        if self.total("hidden_passes") == self.total("passes") and self.predicts_next_tokens:
            return Coverage("blind", "The loss hides its targets, so the shift of the labels is not checked.")
        return DONE if self.finding() is not None else super().checked()


class PaddingInLoss(_LabelRule):
    """Padding tokens are targets of the loss."""

    name = "padding_in_loss"
    settings = {"share": 0.02}

    def judge(self) -> None:
        padding = self.total("padding_targets")
        share = padding / max(1, self.total("next_tokens"))
        affected_steps = [fact for fact in self.counts if fact.padding_targets]
        is_usual = 2 * len(affected_steps) >= len(self.counts)
        is_much = padding >= _MIN_TARGETS and share >= self.settings["share"]
        if is_much and is_usual and self.predicts_next_tokens:
            words = (
                f"{percent(share)} of the targets are padding.",
                "Padding is easy to predict, so the loss looks better than it is, and the text gets less weight.",
                "Set the labels to -100 where attention_mask is 0, or give the loss an ignore_index.",
            )
            self.report_with_row(words, "padding_targets")
        elif not padding:
            self.clear()


class RowsWithoutLabels(_LabelRule):
    """Many rows have no target, often because truncation has cut off their answers."""

    name = "rows_without_labels"
    settings = {"share": 0.25}
    min_steps = 6

    def judge(self) -> None:
        empty = self.total("empty_rows")
        rows = empty + self.total("labelled_rows")
        applies = self.total("next_tokens") >= self.total("other_targets") and not self.is_reinforced
        if not applies or empty < self.settings["share"] * rows / 2:
            self.clear()
        elif empty >= max(_MIN_ROWS, self.settings["share"] * rows):
            self.report_with_row(self._words(empty, rows), "empty_rows")

    def _words(self, empty: int, rows: int) -> tuple[str, str, str]:
        seen = f"{empty:,} of {counted(rows, 'row')} have no target."
        effect = (
            "They cost as much as the others and teach nothing, and a batch of only such rows has no loss."
        )
        widths = {fact.width for fact in self.counts if fact.empty_rows}
        if 2 * self.total("full_empty_rows") > empty and len(widths) == 1:
            return (
                f"{seen} They are at the length limit of {widths.pop():,} tokens, so truncation has cut off their "
                "answers.",
                effect,
                "Raise the limit, truncate the prompt instead, or drop those rows.",
            )
        return (
            seen,
            effect,
            "Check that the collator finds where the answer begins, as the chat template writes it.",
        )


class UntrainedTokens(_LabelRule):
    """Added tokens are targets while their embedding and output rows are frozen and still as initialised."""

    name = "untrained_tokens"

    def judge(self) -> None:
        seen = [fact for fact in self.counts if fact.fresh_tokens]
        if not seen:
            self.clear()
        elif len(seen) > 1:
            words = (
                f"The targets hold {counted(max(fact.fresh_tokens for fact in seen), 'added token')} whose rows of "
                f"{seen[-1].embedding} are still as they were initialised, and that embedding and the output layer "
                "are frozen.",
                "The model cannot learn what such tokens mean, and can hardly generate them.",
                "Train those rows: with PEFT, set trainable_token_indices, or put the embedding and the head in "
                "modules_to_save.",
            )
            self.report_with_row(words, "fresh_tokens", module=seen[-1].embedding)


class TokenWeights(TokenRule):
    """Under gradient accumulation, the tokens of short micro-batches weigh several times more than others."""

    name = "token_weights"
    severity = "info"
    settings = {"ratio": 2.5}
    uses = (TakesTokens, MicroBatchWeights)
    judged = MicroBatchWeights

    def judge(self) -> None:
        ratio = statistics.median_high(map(_ratio_from_means, self.facts))
        if ratio >= self.settings["ratio"] and self.latest(ReinforcementLearning) is None:
            words = (
                f"Each micro-batch is averaged by itself, so a token of the shortest weighs {number(ratio, 2)} times "
                "as much as one of the longest.",
                "The gradient then differs from that of one large batch, and favours short answers.",
                "Sum the tokens' losses, and divide by the number of targets in the whole step.",
            )
            self.report_with_row(words, "")
        elif ratio < _MAX_SPREAD_OF_MEANS:
            self.clear()


def _ratio_from_means(fact: MicroBatchWeights) -> float:
    """Returns the ratio of the largest weight to the smallest, if all micro-batches weigh the same as a whole."""
    totals = [count * weight for count, weight in zip(fact.targets, fact.weights)]
    return max(fact.weights) / min(fact.weights) if max(totals) <= _MAX_SPREAD_OF_MEANS * min(totals) else 1.0
