"""Turns a row of tokens into text, and says of each token whether it is trained."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress, groupby
from typing import NamedTuple

from ....events.batches import Text, TokenKind
from ...job.token_inputs import IGNORED, TokenModel
from .tokens import TokenRow

# Plain integers, since arithmetic on flags takes a microsecond.
_TRAINED = TokenKind.TRAINED.value
_PADDING = TokenKind.PADDING.value
_SPECIAL = TokenKind.SPECIAL.value
_NOT_INPUT = TokenKind.NOT_INPUT.value


class Target(NamedTuple):
    """A token or a class that reaches the loss."""

    position: int  # Of the output that predicts it.
    id: int
    loss: float | None


class Decoder:
    """Decodes with the model's tokenizer, and gives ids where it has none. It must not be kept."""

    def __init__(self, model: TokenModel | None) -> None:
        self.tokenizer = model.tokenizer if model else None
        self._size = model.tokenizer_size if model else 0

    def text(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        runs = ((is_known, list(run)) for is_known, run in groupby(ids, self._knows))
        return "".join(self.tokenizer.decode(run) if known else "".join(_as_ids(run)) for known, run in runs)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        if self.tokenizer is None:
            return _as_ids(ids)
        pieces = []
        for is_known, run in groupby(ids, self._knows):
            tokens = list(run)
            pieces += self.tokenizer.pieces(tokens) if is_known else _as_ids(tokens)
        return pieces

    def _knows(self, token: int) -> bool:
        return 0 <= token < self._size


def _as_ids(ids: Sequence[int]) -> list[str]:
    return [f" {token}" for token in ids]


def targets_of(
    row: TokenRow, model: TokenModel, labels_are_shifted: bool
) -> tuple[list[Target] | None, bool]:
    """Returns a row's targets if they are known, and whether they are a sequence of their own, as a decoder's."""
    ids = row.targets
    is_separate = row.targets_apart
    if ids is None and row.labels is not None and model.shifts_labels:
        is_separate = model.is_encoder_decoder
        is_masked = model.special.mask is not None and model.special.mask in row.ids
        ids = row.labels if is_separate or labels_are_shifted or is_masked else row.labels[1:]
    if ids is None:
        return None, is_separate
    losses: Sequence[float | None] = row.losses or [None] * len(ids)
    return [Target(at, token, losses[at]) for at, token in enumerate(ids) if token != IGNORED], is_separate


def text_of(row: TokenRow, targets: list[Target] | None, decoder: Decoder, are_tokens: bool) -> Text:
    """Returns the row's text, without its pieces. Targets that are not tokens are classes, and stay numbers."""
    trained = [target.id for target in targets or ()]
    trained_text = (decoder if are_tokens else Decoder(None)).text(trained)
    text = decoder.text(list(compress(row.ids, row.real))) if row.ids else trained_text
    return Text(text, None if targets is None else trained_text)


def pieces_of(
    row: TokenRow,
    targets: list[Target],
    is_separate: bool,
    decoder: Decoder,
    are_tokens: bool,
    special: frozenset[int],
) -> tuple[tuple[str, ...], bytes, tuple[float, ...]]:
    """Returns the fields of a Text that show it token by token.

    Where each target is the next token of the input, that token is marked. Otherwise each target follows the
    token whose output predicts it, which shows a masked word, a tag, or labels that are shifted wrongly.
    """
    ids = row.ids
    texts = decoder.pieces(ids)
    kinds = [
        (0 if real else _PADDING) | (_SPECIAL if token in special else 0)
        for token, real in zip(ids, row.real)
    ]
    follow_inputs = (ids[at + 1 : at + 2] in ([token], []) for at, token, _ in targets)
    is_next = are_tokens and not is_separate and all(follow_inputs)
    target_decoder = decoder if are_tokens else Decoder(None)
    after: dict[int, list[tuple[str, int]]] = {}  # By position, the targets that are shown after its token.
    names = target_decoder.pieces([target.id for target in targets]) if is_separate else None
    for index, (at, token, _) in enumerate(targets):
        if is_next and at + 1 < len(ids):
            kinds[at + 1] |= _TRAINED
            continue
        name = names[index] if names else target_decoder.text([token]).strip(" ")
        kind = _TRAINED | _NOT_INPUT | (_SPECIAL if are_tokens and token in special else 0)
        after.setdefault(len(ids) - 1 if is_separate else at, []).append((name, kind))
    pieces = list(after.get(-1, ()))  # A row with no input tokens has only these.
    for at, piece in enumerate(zip(texts, kinds)):
        pieces.append(piece)
        pieces += after.get(at, ())
    losses = tuple(round(target.loss, 3) for target in targets if target.loss is not None)
    return tuple(text for text, _ in pieces), bytes(kind for _, kind in pieces), losses
