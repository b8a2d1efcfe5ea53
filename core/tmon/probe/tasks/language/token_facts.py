"""Makes the facts of an inspected step from its passes, once their tokens and gradients are on the host."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ....events.language import KEPT_STEPS, AttentionReach, MicroBatchWeights, RowPlace, TokenCounts
from ...steps.records import LoopStep
from ...steps.task import Publisher
from ..batch.shown import show_row
from ..batch.targets import Targets
from ..batch.tokens import TokenReading
from .counting import PassCounts, TokenCounter
from .hidden_states import HiddenStates
from .leaks import document_ends, leaks_in
from .token_pass import TokenPass, token_pass_of
from .token_weight import TokenWeight
from .untrained_rows import UntrainedRows

_MAX_RATIOS = 16  # Of each kind, in one fact.
# A row that adds to one of these counts is sent to viewers, so that a finding can lead to it.
_SUSPECT = "doubled_starts same_tokens later_tokens empty_rows padding_targets fresh_tokens".split()


@dataclass(slots=True)
class PassReadings:
    """What is read of one micro-batch, from the call of the model until the results are on the host."""

    shape: tuple[int, int]
    has_mask: bool
    reading: TokenReading | None = None
    states: HiddenStates | None = None
    index: int = 0  # Of its backward in the step.
    targets: Targets | None = None
    has_several_losses: bool = False
    weight: TokenWeight | None = None


@dataclass(slots=True)
class StepTotals:
    """What the passes of one step add up to."""

    step: LoopStep
    backwards: int = 0
    tokens: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    described: dict[str, Any] = field(default_factory=dict)  # The other fields of TokenCounts.
    ratios: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    attention: dict[str, Any] = field(default_factory=dict)  # The other fields of AttentionReach.
    weights: list[tuple[int, float]] = field(default_factory=list)
    examples: dict[str, RowPlace] = field(default_factory=dict)


class TokenFacts:
    """Adds up the passes of each step, and sends the facts. It keeps what later steps need of earlier ones."""

    def __init__(self, publisher: Publisher) -> None:
        self.source: str | None = None  # The line that calls the model.
        self.loss_source: str | None = None
        self.untrained_rows: dict[str, UntrainedRows | None] = {}  # By the embedding's name.
        # These ask the task for more on a later pass, once something looks wrong.
        self.needs_loss_line = False
        self.needs_layer = False
        self._publisher = publisher
        self._counter = TokenCounter()
        self._inspected_steps = 0
        self._shown: set[str] = set()  # The kinds of example that this inspection has sent.
        self._layer: str | None = None  # The topmost that leaks. It is empty if the search found none.

    def begin_recheck(self) -> None:
        self._shown.clear()
        self.untrained_rows.clear()

    def add_pass(self, totals: StepTotals, done: PassReadings) -> None:
        if done.weight is not None and (weight := done.weight.value()) is not None:
            totals.weights.append(weight)
        reading = done.reading
        if reading is None or done.states is None:
            return
        token_pass = token_pass_of(reading, done.states, done.has_several_losses)
        if token_pass is None:
            return
        special = reading.model.special
        counted = self._counter.count(token_pass, special, reading.is_weighted)
        self._count_fresh_tokens(totals, counted, token_pass)
        totals.counts.update(counted.counts)
        totals.described["width"] = max(len(token_pass.tokens[0]), totals.described.get("width", 0))
        if special.pad in special.eos or token_pass.padding.token in special.eos:
            totals.described["end_is_padding"] = True
        if token_pass.shift in (0, 2) and self.loss_source is None:
            self.needs_loss_line = done.targets is not None
        for name in _worth_showing(counted.counts):
            self._show(totals, name, done.index, counted.rows[name])
        self._read_attention(totals, done, token_pass, reading, done.states)

    def _count_fresh_tokens(self, totals: StepTotals, counted: PassCounts, token_pass: TokenPass) -> None:
        if token_pass.embedding_call is None or token_pass.shift != 1 or token_pass.targets is None:
            return
        table = self.untrained_rows.get(token_pass.embedding_call.embedding)
        fresh = table.tokens - {token_pass.padding.token} if table is not None else frozenset()
        found = [fresh.intersection(row) for row in token_pass.targets] if fresh else []
        if any(found):
            counted.rows["fresh_tokens"] = next(index for index, tokens in enumerate(found) if tokens)
            count = len(set().union(*found))
            counted.counts["fresh_tokens"] = max(0, count - totals.counts["fresh_tokens"])
            totals.described["embedding"] = token_pass.embedding_call.embedding

    def _read_attention(
        self,
        totals: StepTotals,
        done: PassReadings,
        token_pass: TokenPass,
        reading: TokenReading,
        states: HiddenStates,
    ) -> None:
        left_padded = [row for row, span in enumerate(token_pass.padding.spans) if span.start]
        needs_mask = reading.model.shifts_labels and not reading.model.is_encoder_decoder
        attention = totals.attention
        attention["has_mask"] = done.has_mask
        attention["has_experts"] = states.modules.has_experts
        if states.has_side_loss:
            attention["has_side_loss"] = True
        if any(document_ends(token_pass, row) for row in range(len(token_pass.tokens))):
            attention["has_documents"] = True
        if left_padded:
            attention["has_leading_padding"] = True
        if left_padded and needs_mask and not (done.has_mask or token_pass.positions):
            attention["unmasked_rows"] = len(left_padded) + attention.get("unmasked_rows", 0)
            self._show(totals, "padding_reached", done.index, left_padded[0])
        for leak in leaks_in(token_pass):
            totals.ratios[leak.kind].append(leak.ratio)
            if not leak.ratio or states.has_side_loss:
                continue
            example = "padding_reached" if leak.kind == "padding" else leak.kind
            self._show(totals, example, done.index, leak.row)
            if self._layer is None and leak.kind != "padding":
                if states.reads_every_layer:
                    self._layer = states.layer_that_reaches(leak.row, leak.positions) or ""
                self.needs_layer = self._layer is None

    def _show(self, totals: StepTotals, name: str, micro_batch: int, row: int) -> None:
        """Has a row sent to viewers as the example of one kind, unless this inspection has sent one already."""
        if name not in self._shown:
            self._shown.add(name)
            totals.examples[name] = RowPlace(0, micro_batch, row)  # The step may have no number yet.
            show_row(totals.step, micro_batch, row)

    def send(self, totals: StepTotals) -> None:
        number = totals.step.number
        if number is None:
            return
        publisher = self._publisher
        examples = {name: place._replace(step=number) for name, place in totals.examples.items()}
        common = publisher.rank, number, self._inspected_steps % KEPT_STEPS, self.source, examples
        self._inspected_steps += 1
        counts: dict[str, Any] = {**totals.counts, **totals.described, "loss_source": self.loss_source}
        publisher.put(TokenCounts(*common, **counts))
        if not totals.counts["passes"]:
            return
        ratios: dict[str, Any] = {kind: _subsample(values) for kind, values in totals.ratios.items()}
        publisher.put(AttentionReach(*common, **{**ratios, **totals.attention, "layer": self._layer or None}))
        if len(totals.weights) > 1:
            targets, weights = zip(*totals.weights)
            publisher.put(MicroBatchWeights(*common, targets, weights))


def _worth_showing(counts: Counter[str]) -> list[str]:
    names = [name for name in _SUSPECT if counts[name]]
    if counts["untrained_ends"] > counts["trained_ends"]:
        names.append("untrained_ends")
    if counts["padding"] > counts["tokens"] - counts["padding"]:
        names.append("padding")
    return names


def _subsample(ratios: Sequence[float]) -> tuple[float, ...]:
    return tuple(ratios[:: math.ceil(len(ratios) / _MAX_RATIOS)])
