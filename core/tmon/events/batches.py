"""The examples of a step, and which of their parts are the user's own data."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Hashable

from .base import RankFact
from .declaring import value_class


class TokenKind(enum.IntFlag):
    """What a token is to the model and the loss. A token with no flag is read, and is no target."""

    TRAINED = 1
    PADDING = 2
    SPECIAL = 4
    NOT_INPUT = 8  # A target that is not the next token of the input, such as a decoder's or a masked word.


class Occasion(str, enum.Enum):
    """Why a step's examples were sent."""

    LATEST = "latest"
    FINDING = "finding"  # A task has seen a mistake in one of its rows.
    WORST = "worst"  # The step may have a spike or a NaN, and these are its worst rows.


@value_class
class Thumbnail:
    """A small copy of an image, scaled to its own range."""

    width: int
    pixels: bytes  # Red, green and blue, line by line.


@value_class
class RowInput:
    """One row of an input that is not tokens. Its values are private."""

    name: str
    shape: tuple[int, ...]
    non_finite: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    thumbnail: Thumbnail | None = None


@value_class
class Text:
    """The tokens of one row, decoded or else as ids. It is private."""

    text: str
    trained_text: str | None = None
    pieces: tuple[str, ...] = ()  # The text of each token. Empty in the later rows of a very large batch.
    kinds: bytes = b""  # A TokenKind for each piece.
    losses: tuple[float, ...] = ()  # One for each trained piece, if they are known.


@value_class
class Example:
    """One row of a micro-batch. Both count from 0."""

    micro_batch: int
    row: int
    tokens: int | None = None  # Without padding.
    trained_tokens: int | None = None
    padding: int | None = None
    loss: float | None = None  # The mean over its targets.
    reward: float | None = None
    advantage: float | None = None
    inputs: tuple[RowInput, ...] = ()
    text: Text | None = None
    label: str | None = None  # Its class, which is private.

    def without_content(self) -> Example:
        inputs = tuple(RowInput(each.name, each.shape, each.non_finite) for each in self.inputs)
        return dataclasses.replace(self, inputs=inputs, text=None, label=None)


@value_class
class Examples(RankFact):
    """The examples of one step, or the first of them if there are very many."""

    rank: int
    step: int
    occasion: Occasion
    rows: int  # How many the micro-batches that were read have in all.
    examples: tuple[Example, ...]
    decoded: bool = False  # A tokenizer was found.
    withheld: bool = False  # Their content has been taken out.
    slot: int = 0  # It replaces the last of its occasion with the same slot, so that only a few are kept.

    @property
    def part(self) -> Hashable:
        return self.occasion, self.slot
