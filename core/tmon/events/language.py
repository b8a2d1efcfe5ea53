"""Facts about what a model of tokens is taught. They hold counts and places, and never a token of the job's data.

The rules in rules/language/ judge them.
"""

from __future__ import annotations

from dataclasses import field
from typing import NamedTuple

from .base import RankFact
from .declaring import value_class

KEPT_STEPS = 16  # The facts on single steps replace each other, so that only those of this many are kept.


class RowPlace(NamedTuple):
    """Where a row is, as `tmon batch` numbers it."""

    step: int
    micro_batch: int
    row: int


@value_class
class TakesTokens(RankFact):
    """The job's model is given token ids, so its next steps will be inspected."""

    rank: int
    step: int

    @property
    def part(self) -> str:
        return "job"


@value_class
class TokenFact(RankFact):
    """A fact about the rows that were read on one inspected step."""

    rank: int
    step: int
    slot: int  # Counts the inspected steps, modulo KEPT_STEPS.
    source: str | None = None  # The `file:line` that calls the model.
    # For some of the fields below, by name, a row that adds to it. Viewers are sent those rows.
    examples: dict[str, RowPlace] = field(default_factory=dict)

    @property
    def part(self) -> int:
        return self.slot


@value_class
class TokenCounts(TokenFact):
    """What the inputs and the targets of a step hold."""

    passes: int = 0
    rows: int = 0
    tokens: int = 0  # With padding.
    padding: int = 0
    width: int = 0  # Of the widest batch.
    doubled_starts: int = 0  # Rows that begin with the same start token twice.
    # Targets, by how they relate to the inputs in their pass.
    next_tokens: int = 0  # The output at a position is compared with the next input.
    same_tokens: int = 0
    later_tokens: int = 0  # The input after the next.
    other_targets: int = 0  # As of a masked LM or a classifier.
    hidden_passes: int = 0  # Whose loss hides its targets. The labels may still give `next_tokens`.
    loss_source: str | None = None  # Known only once a shift has been found wrong.
    # The rest are of the passes with a next-token loss, and of those with no target at all.
    labelled_rows: int = 0
    empty_rows: int = 0  # With no target.
    full_empty_rows: int = 0  # Those of them that have no padding.
    padding_targets: int = 0  # Without the first of each row, which may be an end token.
    trained_ends: int = 0
    untrained_ends: int = 0  # End tokens that come just after a target, and are none.
    end_is_padding: bool = False  # One token serves as both.
    # Distinct targets whose rows of the vocabulary are frozen as they were initialised.
    fresh_tokens: int = 0
    embedding: str | None = None  # The module that has those rows.


@value_class
class AttentionReach(TokenFact):
    """How much gradient reaches the inputs at positions that nothing with a loss should depend on.

    Each value is of one row, as a multiple of a typical position's gradient. It is 0 if the masks are right.
    """

    future: tuple[float, ...] = ()  # At the position after the last one with a target.
    documents: tuple[float, ...] = ()  # At the end of a packed document.
    padding: tuple[float, ...] = ()
    layer: str | None = None  # The topmost whose input gets that gradient while its output does not.
    has_side_loss: bool = False  # Some loss reaches the layers without passing through the last hidden state.
    has_experts: bool = False  # A layer may add such a loss where the graph does not show it.
    has_documents: bool = False  # The positions start again within a row.
    has_mask: bool = False
    has_leading_padding: bool = False
    # Rows that are padded on the left, for a model that is known to need a mask and is given none.
    unmasked_rows: int = 0


@value_class
class MicroBatchWeights(TokenFact):
    """For each micro-batch of a step, its number of targets and the factor on the loss of one of them."""

    targets: tuple[int, ...] = ()
    weights: tuple[float, ...] = ()


class ValidationSet(NamedTuple):
    """The rows that one loader gave to validation. Short rows and common ones are left out."""

    rows: int
    trained: int  # Those that were also seen in training.


@value_class
class ValidationRows(RankFact):
    """Compares the validation rows that have been seen with the training rows that have been seen."""

    rank: int
    step: int
    training_rows: int  # Distinct ones.
    sets: tuple[ValidationSet, ...]  # Without the training loader's own.
    example: RowPlace | None = None  # In training.
    source: str | None = None  # The `file:line` that calls the model for validation.
    repeated_share: float = 0.0  # Of the training rows, that equal another row of their own batch.

    @property
    def part(self) -> str:
        return "job"
