"""Works out from one pass which tokens the model saw, and which target the output at each position had."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...job.token_inputs import IGNORED
from ..batch.tokens import TokenReading, TokenRow
from .hidden_states import EmbeddingCall, HiddenStates, Table
from .padding import Padding, padding_of

Rows = list[list[int]]

_SHIFTS = (1, 0, 2)  # The right one comes first, since a text that repeats itself may fit several.
_MIN_AGREEMENT = 0.98
_MAX_SHARE_WITHOUT_GRADIENT = 0.05  # In float16, the gradient of a token that is well learnt can underflow.


@dataclass(slots=True)
class TokenPass:
    """One pass, on the host. Each list has an item for each row."""

    tokens: Rows
    padding: Padding
    positions: Rows | None
    embedding_call: EmbeddingCall | None  # None if none was seen to get the tokens, as in compiled code.
    targets: Rows | None  # What the output at each position is compared with, or IGNORED.
    shift: int | None  # The target at position t is the token at t + shift. None for any other objective.
    is_assumed: bool  # The loss hides its targets, so these are the labels as the model's library uses them.
    hides_padding: bool  # The model is given a mask that hides it, or one whose contents are not read.
    output_gradient: Table | None = None  # The size of the last hidden state's gradient at each position.
    input_gradient: Table | None = None  # The same for the embeddings.


def token_pass_of(reading: TokenReading, states: HiddenStates, has_several_losses: bool) -> TokenPass | None:
    """Returns None for a pass whose tokens were not seen."""
    rows = reading.rows()
    given = [row.ids for row in rows]
    is_transposed = bool(given[0]) and len(given[0]) != reading.shape[1]
    output_gradient = None if is_transposed else states.output_gradient()
    targets, is_assumed = _targets_of(reading, rows, None if has_several_losses else output_gradient)
    # The sequences of tokens that the targets may follow, each with the call that embedded it.
    candidates: list[tuple[EmbeddingCall | None, Rows]] = []
    if not is_transposed:
        candidates += [(call, states.ids(call)) for call in states.embedding_calls]
    if not candidates and reading.model.is_encoder_decoder:
        candidates = [(None, [row.decoder_ids for row in rows if row.decoder_ids])]
    if not candidates:
        candidates = [(None, given)]
    candidates = [(call, tokens) for call, tokens in candidates if len(tokens) == len(rows)]

    def pass_over(embedding_call: EmbeddingCall | None, tokens: Rows) -> TokenPass:
        width = len(tokens[0])
        is_given = tokens == [row[:width] for row in given]
        masks = [row.mask[:width] for row in rows if row.mask and is_given]
        positions = [row.positions[:width] for row in rows if row.positions and is_given]
        padding = padding_of(tokens, masks or None, reading.model.special)
        hides_padding = padding.is_masked or reading.has_other_mask
        token_pass = TokenPass(
            tokens, padding, positions or None, embedding_call, targets, None, is_assumed, hides_padding
        )
        if output_gradient is not None and len(output_gradient[0]) == width:
            token_pass.output_gradient = output_gradient
            token_pass.input_gradient = states.input_gradient(embedding_call)
        return token_pass

    # A decoder's tokens are embedded after its encoder's, which may well equal the targets.
    for embedding_call, tokens in reversed(candidates):
        if targets is not None and abs(len(targets[0]) - len(tokens[0])) <= 1:
            token_pass = pass_over(embedding_call, tokens)
            token_pass.shift = _shift_of(token_pass, targets)
            if token_pass.shift is not None:
                return token_pass
    if not given[0]:
        return None
    return pass_over(next((call for call, tokens in candidates if tokens == given), None), given)


def _targets_of(
    reading: TokenReading, rows: list[TokenRow], output_gradient: Table | None
) -> tuple[Rows | None, bool]:
    """Returns the targets, and whether they are only assumed.

    A fused loss hides its targets. But only the positions that have one get a gradient, and that shows how far
    the loss has moved the labels.
    """
    if rows[0].targets is not None:
        return [row.targets or [] for row in rows], False
    labels = [row.labels for row in rows if row.labels]
    if not labels:
        return None, True
    if output_gradient is not None and len(output_gradient[0]) == len(labels[0]):
        misfits = {offset: _misfit(_shifted(labels, offset), output_gradient) for offset in _SHIFTS}
        offset = min(misfits, key=misfits.__getitem__)
        if misfits[offset] <= _MAX_SHARE_WITHOUT_GRADIENT:
            return _shifted(labels, offset), False
    if reading.model.shifts_labels:
        is_aligned = reading.labels_are_shifted or reading.model.is_encoder_decoder
        return _shifted(labels, 0 if is_aligned else 1), True
    return None, True


def _shifted(labels: Rows, offset: int) -> Rows:
    return [
        [label if label >= 0 else IGNORED for label in row[offset:]] + [IGNORED] * offset for row in labels
    ]


def _misfit(targets: Rows, output_gradient: Table) -> float:
    """Returns the share of targets that get no gradient, or 1 if a position with no target gets one."""
    count = 0
    missing = 0
    for row, sizes in zip(targets, output_gradient):
        if not any(sizes):  # As when its advantage is 0.
            continue
        trained = [size for target, size in zip(row, sizes) if target != IGNORED]
        if len(trained) - trained.count(0) < len(sizes) - sizes.count(0):
            return 1.0
        count += len(trained)
        missing += trained.count(0)
    return missing / count


def _shift_of(token_pass: TokenPass, targets: Rows) -> int | None:
    """Returns the shift at which nearly all targets equal the input tokens, or None if there is no such shift."""
    for shift in _SHIFTS[:1] if token_pass.is_assumed else _SHIFTS:
        agreements: list[bool] = []
        for tokens, span, row in zip(token_pass.tokens, token_pass.padding.spans, targets):
            start = max(span.start, shift)
            pairs = zip(row[start - shift :], tokens[start : span.stop])
            agreements += [target == token for target, token in pairs if target != IGNORED]
        if agreements and agreements.count(True) >= _MIN_AGREEMENT * len(agreements):
            return 1 if shift == 0 and _shifts_inside(token_pass, targets) else shift
    return None


def _shifts_inside(token_pass: TokenPass, targets: Rows) -> bool:
    """Returns whether the model shifts its embeddings itself, and if so corrects the pass's targets.

    It shows in that the input token at the last target's position gets no gradient.
    """
    if token_pass.input_gradient is None:
        return False
    lasts = [
        (sizes, _last_target(row[: len(sizes)])) for sizes, row in zip(token_pass.input_gradient, targets)
    ]
    if any(sizes[last] for sizes, last in lasts if last is not None):
        return False
    token_pass.targets = _shifted(targets, 1)
    # The positions of the gradients no longer agree with those of the targets.
    token_pass.output_gradient = None
    token_pass.input_gradient = None
    return True


def _last_target(targets: Sequence[int]) -> int | None:
    return next((index for index in reversed(range(len(targets))) if targets[index] != IGNORED), None)
