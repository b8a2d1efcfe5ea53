"""Measures the gradient at the positions that no loss should depend on: the future, other documents and padding."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from .token_pass import TokenPass

# The most tokens after a row's last target. A longer tail may go on in another rank's part of the sequence.
_MAX_TAIL = 3


class Leak(NamedTuple):
    """The gradient at some positions of one row that should get none. Its ratio is 0 if the masks are right."""

    kind: str  # A field of the fact AttentionReach.
    row: int
    positions: list[int]
    ratio: float  # To a typical position's.


def leaks_in(token_pass: TokenPass) -> Iterator[Leak]:
    if token_pass.output_gradient is None or token_pass.input_gradient is None:
        return
    rows = zip(token_pass.output_gradient, token_pass.input_gradient, token_pass.padding.spans)
    for row, (output_gradient, input_gradient, span) in enumerate(rows):
        usual = [size for size in input_gradient[span.start : span.stop] if size]
        if not usual or not any(output_gradient):
            continue
        # A position that has a loss and may attend to nothing attends to everything, in some implementations.
        may_reach_all = token_pass.hides_padding and any(output_gradient[: span.start])
        typical = statistics.median(usual)
        for kind, positions in _masked_positions(token_pass, row, output_gradient, input_gradient).items():
            # Where there is a mask, a convolution may still reach the nearest padding. Only attention reaches all.
            pick = min if kind == "padding" and token_pass.hides_padding else max
            size = pick((input_gradient[place] for place in positions), default=None)
            if size is not None and not (size and may_reach_all):
                yield Leak(kind, row, positions, size / typical)


def document_ends(token_pass: TokenPass, row: int) -> list[int]:
    """Returns the last position of each packed document but the last."""
    if token_pass.positions is None:
        return []
    positions = token_pass.positions[row]
    return [
        place for place in token_pass.padding.spans[row][:-1] if positions[place] > positions[place + 1] == 0
    ]


def _masked_positions(
    token_pass: TokenPass, row: int, output_gradient: list[float], input_gradient: list[float]
) -> dict[str, list[int]]:
    """Returns, for each kind of leak, the positions of a row that should get no gradient."""
    span = token_pass.padding.spans[row]
    leading = [place for place in range(span.start) if not output_gradient[place]]
    if token_pass.shift in (0, 2):
        return {"padding": leading}
    if token_pass.shift is None:
        trailing = [*range(span.stop, len(output_gradient))]
        # A model that takes its output from the padding is meant to read it, as SigLIP's text tower is.
        return {} if any(output_gradient[span.stop :]) else {"padding": leading + trailing}
    after = 1 + max(place for place, size in enumerate(output_gradient) if size)
    # Padding that gets no gradient says nothing, since a mask that is not causal may still hide it.
    is_near_end = span.stop - _MAX_TAIL <= after < len(output_gradient)
    is_informative = is_near_end and (after < span.stop or input_gradient[after] > 0)
    return {
        "future": [after] if is_informative else [],
        "documents": [
            place for place in document_ends(token_pass, row) if place < after and not output_gradient[place]
        ],
        "padding": leading,
    }
