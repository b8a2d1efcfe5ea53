"""Tells which part of each row is padding, also where there is no mask and no tokenizer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...job.tokenizer import SpecialTokens

Row = Sequence[int]

_MIN_RUN = 3  # A token is taken for padding only if some row begins or ends with this many of it.
_MAX_SHARE_INSIDE = 0.1  # A declared padding token that is more common inside the rows is an ordinary token.


class Padding(NamedTuple):
    """The padding of one batch."""

    spans: list[range]  # The real tokens of each row.
    token: int | None = None
    is_masked: bool = False  # The mask shows it.


def padding_of(rows: Sequence[Row], masks: Sequence[Row] | None, special: SpecialTokens) -> Padding:
    """Takes the padding from the mask, if all that it hides at the ends of rows is one token.

    Otherwise it looks for a token with which some rows begin or end several times over.
    """
    if masks is not None:
        spans = [_stripped(mask, 0) for mask in masks]
        hidden = {
            token for row, span in zip(rows, spans) for token in (*row[: span.start], *row[span.stop :])
        }
        if len(hidden) == 1:
            return Padding(spans, hidden.pop(), is_masked=True)
    repeated = (end[0] for row in rows for end in (row[-_MIN_RUN:], row[:_MIN_RUN]) if len(set(end)) == 1)
    for token in dict.fromkeys(repeated):
        if _is_padding(token, rows, special):
            return Padding(_spans_without(token, rows, special), token)
    return Padding([range(len(row)) for row in rows])


def _is_padding(token: int, rows: Sequence[Row], special: SpecialTokens) -> bool:
    if len(rows[0]) <= _MIN_RUN:
        return False
    if token in special.eos or token == special.bos:  # These also stand between packed documents.
        return True
    spans = [_stripped(row, token) for row in rows]
    inside = sum(row[span.start : span.stop].count(token) for row, span in zip(rows, spans))
    if token == special.pad:
        return inside <= _MAX_SHARE_INSIDE * sum(len(row) - len(span) for row, span in zip(rows, spans))
    # Where the special tokens are known, a run of another of them stands for an image or a sound.
    return not inside and any(spans) and (token == 0 or not special.added)


def _spans_without(token: int, rows: Sequence[Row], special: SpecialTokens) -> list[range]:
    """Returns each row's real positions. If the token is also BOS or EOS, the copy next to the text is real."""
    spans = [_stripped(row, token) for row in rows]
    pads_left = any(span.start >= _MIN_RUN for span in spans)
    opening = 1 if token == special.bos else 0
    closing = 1 if token in special.eos else 0
    widened = []
    for row, span in zip(rows, spans):
        start = max(span.start - opening, 0) if pads_left else 0
        stop = min(span.stop + closing, len(row))
        widened.append(range(start, stop) if span else span)
    return widened


def _stripped(row: Row, value: int) -> range:
    """Returns the positions that are left when a value is stripped from both ends."""
    start = next((index for index, each in enumerate(row) if each != value), None)
    if start is None:
        return range(0)
    return range(start, len(row) - next(index for index, each in enumerate(reversed(row)) if each != value))
