"""Counts what the rows of one pass hold. The counts are fields of the fact TokenCounts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from ...job.token_inputs import IGNORED
from ...job.tokenizer import SpecialTokens
from .token_pass import TokenPass

_BY_SHIFT = {1: "next_tokens", 0: "same_tokens", 2: "later_tokens", None: "other_targets"}
_CLOSING_TOKENS = 2  # A chat template may put a newline after its end-of-turn token.
_MAX_GAP = 4  # Positions from the last target of an answer to its end token.
_MIN_ROWS = 4
_USUAL_SHARE = 0.75
_MAX_ROWS = 4096


class PassCounts:
    """The counts of one pass, and for each the row that adds the most to it."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.rows: dict[str, int] = {}
        self._largest: Counter[str] = Counter()

    def add(self, name: str, row: int, count: int = 1) -> None:
        self.counts[name] += count
        if count > self._largest[name]:
            self._largest[name] = count
            self.rows[name] = row


class UsualToken:
    """The token that most rows have in one place. With no tokenizer, this finds the start and the end token."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, tokens: Collection[int]) -> None:
        if self._counts.total() > _MAX_ROWS:
            self._counts.clear()
        self._counts.update(tokens)

    def get(self) -> set[int]:
        """Returns that token, or nothing if there is none."""
        least = max(_MIN_ROWS, _USUAL_SHARE * self._counts.total())
        return {token for token, count in self._counts.most_common(1) if count >= least}


class TokenCounter:
    """Counts the passes of one job. With no tokenizer, it learns the start and the end token from earlier passes."""

    def __init__(self) -> None:
        self._first = UsualToken()
        self._last = UsualToken()

    def count(self, token_pass: TokenPass, special: SpecialTokens, is_weighted: bool) -> PassCounts:
        """Returns the counts of one pass. `is_weighted` says that targets whose loss got no gradient are left out."""
        counted = PassCounts()
        spans = token_pass.padding.spans
        if token_pass.shift == 1 and not special.added:
            self._first.add([row[span.start] for row, span in zip(token_pass.tokens, spans) if span])
            self._last.add([row[span.stop - 1] for row, span in zip(token_pass.tokens, spans) if span])
        self._count_inputs(counted, token_pass, special)
        counted.counts["hidden_passes"] = 1 if token_pass.is_assumed else 0
        if token_pass.targets is None:
            return counted
        counts = [len(row) - row.count(IGNORED) for row in token_pass.targets]
        for index, count in enumerate(counts):
            counted.add(_BY_SHIFT[token_pass.shift], index, count)
        if token_pass.shift == 1 or (not any(counts) and not is_weighted and len(token_pass.targets[0]) > 1):
            _count_empty_rows(counted, token_pass, counts, is_weighted)
        if token_pass.shift == 1:
            _count_padding_targets(counted, token_pass, token_pass.targets)
            _count_ends(counted, token_pass, token_pass.targets, special, special.eos | self._last.get())
        return counted

    def _count_inputs(self, counted: PassCounts, token_pass: TokenPass, special: SpecialTokens) -> None:
        starts = (special.all - {special.mask, special.pad}) | {special.bos}
        usual = self._first.get()
        # Equal integers at the end of a table's rows need be no padding.
        has_token_targets = token_pass.targets is not None and len(token_pass.targets[0]) > 1
        is_text = token_pass.padding.is_masked or has_token_targets or special.pad is not None
        counted.counts["passes"] = 1
        for index, (row, span) in enumerate(zip(token_pass.tokens, token_pass.padding.spans)):
            counted.add("rows", index)
            counted.add("tokens", index, len(row))
            counted.add("padding", index, len(row) - len(span) if is_text else 0)
            if len(span) > 2 and row[span.start] == row[span.start + 1] != row[span.start + 2]:
                token = row[span.start]
                if token in starts or (token in usual and token not in row[span.start + 2 : span.stop]):
                    counted.add("doubled_starts", index)


def _count_empty_rows(
    counted: PassCounts, token_pass: TokenPass, counts: list[int], is_weighted: bool
) -> None:
    width = len(token_pass.tokens[0])
    lengths = list(map(len, token_pass.padding.spans))
    # A weight of 0 may be an advantage, or a margin that has been met. Only truncation picks the longest rows.
    of_shorter_rows = [count for count, length in zip(counts, lengths) if 0 < length < width]
    if is_weighted and not (of_shorter_rows and all(of_shorter_rows)):
        return
    for index, (count, length) in enumerate(zip(counts, lengths)):
        if length > 1:  # A row of padding alone only fills up the batch.
            counted.add("labelled_rows" if count else "empty_rows", index)
            if not count and length == width:
                counted.add("full_empty_rows", index)


def _count_padding_targets(counted: PassCounts, token_pass: TokenPass, targets: list[list[int]]) -> None:
    if token_pass.is_assumed and not any(IGNORED in row[:-1] for row in targets):
        return  # The loss may leave out the padding by itself.
    for index, (row, span) in enumerate(zip(targets, token_pass.padding.spans)):
        places = [*range(span.start - 1), *range(span.stop, len(row))]
        if token_pass.output_gradient is not None:  # A class weight of 0 leaves a target out too.
            sizes = token_pass.output_gradient[index]
            places = [place for place in places if place < len(sizes) and sizes[place]]
        padding_targets = [place for place in places if row[place] == token_pass.padding.token]
        counted.add("padding_targets", index, len(padding_targets))


def _count_ends(
    counted: PassCounts,
    token_pass: TokenPass,
    targets: list[list[int]],
    special: SpecialTokens,
    ends: Collection[int],
) -> None:
    """Counts the end tokens that are targets, and those that follow trained text without being targets.

    Any special token that closes an answer counts as one, since a chat model's settings may not name its end of
    turn.
    """
    closers = special.all - {special.pad, special.bos, special.mask}
    markers = {*ends, *closers}
    for index, (tokens, span, row) in enumerate(zip(token_pass.tokens, token_pass.padding.spans, targets)):
        for place in (place for place, target in enumerate(row) if target in markers):
            following = row[place + 1 : place + 1 + _CLOSING_TOKENS]
            if row[place] in ends or IGNORED in following or len(following) < _CLOSING_TOKENS:
                counted.add("trained_ends", index)
        for place in range(max(2, span.start), min(span.stop, len(row) + 1)):
            if tokens[place] not in markers or row[place - 1] != IGNORED:
                continue
            if set(row[max(0, place - 1 - _MAX_GAP) : place]) == {IGNORED}:  # It ends a prompt.
                continue
            opens_document = token_pass.positions is not None and token_pass.positions[index][place] == 0
            closes_answer = place >= span.stop - _CLOSING_TOKENS and row[place - 2] != IGNORED
            if not opens_document and (tokens[place] in ends or closes_answer):
                counted.add("untrained_ends", index)
