"""The task that reads the passes of a few steps, and sends what they teach the model."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ....events.language import (
    KEPT_STEPS,
    AttentionReach,
    MicroBatchWeights,
    RowPlace,
    TakesTokens,
    TokenCounts,
)
from ...hooks.frames import own_line
from ...hooks.graphs import backward_is_compiled
from ...hooks.internals import in_function_forward, quiet
from ...job.cross_entropies import cross_entropies, gathers
from ...job.models import Site
from ...kernels import Batch
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, ModelCall, ModuleWatch, Passes, Task
from ..batch.shown import show_row
from ..batch.targets import Targets, targets_in
from ..batch.tokens import TokenReading
from ..inspect.gradient_hooks import GradientHooks
from ..inspect.node_lines import NodeStacks, line_of
from .fresh_rows import FreshRows, frozen_table
from .hidden_states import HiddenStates, Layout
from .lessons import Lesson, lesson_of
from .reach import document_ends, reaches_in
from .tallies import Tallies, Tally
from .token_weight import TokenWeight

_SEARCH_STEPS = (
    3  # A job whose model is given no tokens on these is left alone until another task finds some.
)
_FIRST_STEPS = 8
_RECHECK_STEPS = 2
_MIN_PERIOD = 128
_BUDGET_SHARE = 0.05
_TOKENS_PER_STEP = 1 << 13  # Passes are read until they hold this many. Of later ones, only the weight is.
_MAX_PASSES = 16  # Of a step.
_MAX_RATIOS = 16  # Of each kind, in one fact.
_CALLS_S = 5e-6
# The counts for which a row is worth showing, however few they are.
_SUSPECT = "doubled_starts same_tokens later_tokens empty_rows padding_targets fresh_tokens".split()


@dataclass(slots=True)
class _Pass:
    """One micro-batch, from the call of the model until its results have been read."""

    shape: tuple[int, int]
    has_mask: bool
    reading: TokenReading | None = None
    states: HiddenStates | None = None
    index: int = 0  # Of its backward in the step.
    targets: Targets | None = None
    has_several_losses: bool = False
    weight: TokenWeight | None = None


@dataclass(slots=True)
class _StepFacts:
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


class TokenChecks(Task):
    """Is due on the first steps that have tokens, and then on two steps now and then.

    The first step with tokens only shows which modules to watch.
    """

    JOINS = False
    SENDS = (TakesTokens, TokenCounts, AttentionReach, MicroBatchWeights)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._account = context.budget.open(thinned=_BUDGET_SHARE)
        self._hooks = GradientHooks(context.guard, self._account)
        self._steps_left = _SEARCH_STEPS
        self._last_clock = 0
        self._inspected_steps = 0
        self._layout: Layout | None = None
        self._facts: _StepFacts | None = None  # Of the step under way, if its modules are watched.
        self._pass: _Pass | None = None
        self._tallies = Tallies()
        self._fresh_rows: dict[
            str, FreshRows | None
        ] = {}  # By the embedding's name. Each inspection looks anew.
        self._shown: set[str] = set()  # The kinds of example that this inspection has sent.
        self._source: str | None = None
        self._loss_source: str | None = None
        self._stacks = NodeStacks()
        self._needs_loss_line = False
        self._needs_layer = False
        self._layer: str | None = None

    def due_in(self, clock: int) -> int | None:
        if self._steps_left > 0 or clock < self._last_clock:
            return 0
        if not any(self.context.token_models.known.values()):
            return None
        period = max(_MIN_PERIOD, self._account.period)
        return max(0, (self._last_clock // period + 1) * period - clock)

    # ---- In the step ----

    def begin_step(self, step: LoopStep) -> None:
        if self._steps_left <= 0:
            self._steps_left = _RECHECK_STEPS
            self._shown.clear()
            self._fresh_rows.clear()
            self._account.begin()
        self._account.charge(_CALLS_S)
        self._last_clock = step.clock
        if not step.whole:
            return
        self._steps_left -= 1
        if self._layout is not None:
            self._facts = _StepFacts(step)
            watch = ModuleWatch(self._layout.watched, self._on_output, self._on_input)
            step.attached(Passes).watches.append(watch)

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        if not torch.is_grad_enabled():
            return
        context = self.context
        with quiet():
            found = context.token_models.find(call.site, call.module, call.args, call.kwargs)
        if found is None:
            return
        if self._layout is None:
            self._steps_left = _FIRST_STEPS
            context.publisher.put(TakesTokens(context.publisher.rank, context.tracker.next_number or 0))
        if self._layout is None or self._layout.version != context.models.version:
            root = call.site.model.root() if call.site.model is not None else None
            self._layout = Layout(call.module if root is None else root, context.models)
        facts = self._facts
        if facts is None or facts.backwards >= _MAX_PASSES:
            return
        self._drop_pass()  # Of several calls before one backward, the last is read.
        model, inputs = found
        self._pass = current = _Pass(inputs.shape, inputs.mask is not None or inputs.has_other_mask)
        if facts.tokens >= _TOKENS_PER_STEP:
            return
        with self._account, quiet():
            self._source = own_line()
            current.reading = TokenReading(model, inputs, _TOKENS_PER_STEP - facts.tokens)
            current.states = HiddenStates(self._hooks, self._layout, inputs.shape[0], current.reading.count)
        if self._needs_loss_line:
            self._stacks.record()

    def _watched_states(self) -> HiddenStates | None:
        is_training = torch.is_grad_enabled() or in_function_forward()
        return self._pass.states if self._pass is not None and is_training else None

    def _on_input(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        states = self._watched_states()
        if states is None or not args:
            return
        with self._account:
            states.on_input(site.name, args[0])
            if site.name in states.layout.embeddings and site.name not in self._fresh_rows:
                self._read_table(site.name, module)

    def _read_table(self, name: str, embedding: nn.Module) -> None:
        """A sharded weight is whole only while its module runs."""
        if "num_embeddings" not in vars(embedding):  # A wrapper has the name of what it wraps.
            return
        with quiet():
            weight = frozen_table(embedding, self.context.models)
            padding_row = vars(embedding).get("padding_idx")
            self._fresh_rows[name] = table = None if weight is None else FreshRows(weight, padding_row)
        if table is not None:
            self.context.pending.add(None, [table.batch], table.read, self._account)

    def _on_output(self, site: Site, module: nn.Module, output: object) -> None:
        states = self._watched_states()
        if states is not None:
            with self._account:
                states.on_output(site.name, output)

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        self._stacks.stop()
        if self._facts is not None:
            self._facts.backwards += 1
        current = self._pass
        if current is None or self._facts is None or not backward.losses:
            self._drop_pass()
            return
        current.index = self._facts.backwards - 1
        with self._account, quiet():
            nodes = cross_entropies(backward.losses)
            current.has_several_losses = len(nodes) > 1
            current.targets = targets_in(backward.losses, *current.shape, self.context.models, self._hooks)
            if backward_is_compiled():
                self._hooks.release()  # The job may have switched it on since the forward pass.
            elif current.states is not None:
                current.states.before_backward(backward.losses, every_layer=self._needs_layer)
            if current.targets is None or len(nodes) != 1:
                return
            if self._needs_loss_line and current.reading is not None:
                self._needs_loss_line = False
                self._loss_source = line_of(nodes[0]) or self._source
            if step.turn.expected_backwards > 1 and not gathers(nodes[0]):
                current.weight = TokenWeight(self._hooks, nodes[0], current.targets)

    def after_backward(self, step: LoopStep) -> None:
        current = self._pass
        facts = self._facts
        self._drop_pass()
        if current is None or facts is None:
            return
        batches: list[Batch] = []
        with self._account, quiet():
            if current.reading is not None and current.states is not None:
                facts.tokens += current.reading.count * current.shape[1]
                batches += [current.reading.seal(current.targets), current.states.batch]
                current.states.batch.seal()
            if current.weight is not None:
                batches.append(current.weight.batch)
                current.weight.batch.seal()
        self.context.pending.add(None, batches, functools.partial(self._read, facts, current), self._account)

    def end_step(self, step: LoopStep) -> None:
        facts = self._facts
        self.stop()
        if facts is not None:
            self.context.pending.add(step, (), functools.partial(self._send, facts), self._account)

    def _drop_pass(self) -> None:
        self._hooks.release()
        self._pass = None

    def tend(self) -> None:
        self._stacks.pause_if_overdue()

    def abandon(self) -> None:
        self._stacks.stop()

    def stop(self) -> bool:
        self._stacks.stop()
        self._drop_pass()
        self._facts = None
        return True

    # ---- Once the results are on the host ----

    def _read(self, facts: _StepFacts, done: _Pass) -> None:
        if done.weight is not None and (weight := done.weight.value()) is not None:
            facts.weights.append(weight)
        reading = done.reading
        if reading is None or done.states is None:
            return
        lesson = lesson_of(reading, done.states, done.has_several_losses)
        if lesson is None:
            return
        special = reading.model.special
        tally = self._tallies.of(lesson, special, reading.is_weighted)
        self._count_fresh_tokens(facts, tally, lesson)
        facts.counts.update(tally.counts)
        facts.described["width"] = max(len(lesson.tokens[0]), facts.described.get("width", 0))
        if special.pad in special.eos or lesson.padding.token in special.eos:
            facts.described["end_is_padding"] = True
        if lesson.shift in (0, 2) and self._loss_source is None:
            self._needs_loss_line = done.targets is not None
        for name in _worth_showing(tally.counts):
            self._show(facts, name, done.index, tally.rows[name])
        self._read_attention(facts, done, lesson, reading, done.states)

    def _count_fresh_tokens(self, facts: _StepFacts, tally: Tally, lesson: Lesson) -> None:
        if lesson.stream is None or lesson.shift != 1 or lesson.targets is None:
            return
        table = self._fresh_rows.get(lesson.stream.embedding)
        fresh = table.tokens - {lesson.padding.token} if table is not None else frozenset()
        found = [fresh.intersection(row) for row in lesson.targets] if fresh else []
        if any(found):
            tally.rows["fresh_tokens"] = next(index for index, tokens in enumerate(found) if tokens)
            count = len(set().union(*found))
            tally.counts["fresh_tokens"] = max(0, count - facts.counts["fresh_tokens"])
            facts.described["embedding"] = lesson.stream.embedding

    def _read_attention(
        self, facts: _StepFacts, done: _Pass, lesson: Lesson, reading: TokenReading, states: HiddenStates
    ) -> None:
        index = done.index
        has_mask = done.has_mask
        left_padded = [row for row, span in enumerate(lesson.padding.spans) if span.start]
        needs_mask = reading.model.shifts_labels and not reading.model.is_encoder_decoder
        attention = facts.attention
        attention["has_mask"] = has_mask
        attention["has_experts"] = states.layout.has_experts
        attention["has_side_loss"] = states.has_side_loss or attention.get("has_side_loss", False)
        if any(document_ends(lesson, row) for row in range(len(lesson.tokens))):
            attention["has_documents"] = True
        attention["has_leading_padding"] = bool(left_padded) or attention.get("has_leading_padding", False)
        if left_padded and needs_mask and not (has_mask or lesson.positions):
            attention["unmasked_rows"] = len(left_padded) + attention.get("unmasked_rows", 0)
            self._show(facts, "padding_reached", index, left_padded[0])
        for reach in reaches_in(lesson):
            facts.ratios[reach.kind].append(reach.ratio)
            if not reach.ratio or states.has_side_loss:
                continue
            self._show(facts, "padding_reached" if reach.kind == "padding" else reach.kind, index, reach.row)
            if self._layer is None and reach.kind != "padding":
                if states.reads_every_layer:
                    self._layer = states.layer_that_reaches(reach.row, reach.positions) or ""
                self._needs_layer = self._layer is None

    def _show(self, facts: _StepFacts, name: str, micro_batch: int, row: int) -> None:
        if name not in self._shown:
            self._shown.add(name)
            facts.examples[name] = RowPlace(0, micro_batch, row)  # The step may have no number yet.
            show_row(facts.step, micro_batch, row)

    def _send(self, facts: _StepFacts) -> None:
        number = facts.step.number
        if number is None:
            return
        publisher = self.context.publisher
        examples = {name: place._replace(step=number) for name, place in facts.examples.items()}
        common = publisher.rank, number, self._inspected_steps % KEPT_STEPS, self._source, examples
        self._inspected_steps += 1
        counts: dict[str, Any] = {**facts.counts, **facts.described, "loss_source": self._loss_source}
        publisher.put(TokenCounts(*common, **counts))
        if not facts.counts["passes"]:
            return
        ratios: dict[str, Any] = {kind: _thinned(values) for kind, values in facts.ratios.items()}
        publisher.put(AttentionReach(*common, **{**ratios, **facts.attention, "layer": self._layer or None}))
        if len(facts.weights) > 1:
            targets, weights = zip(*facts.weights)
            publisher.put(MicroBatchWeights(*common, targets, weights))


def _worth_showing(counts: Counter[str]) -> list[str]:
    names = [name for name in _SUSPECT if counts[name]]
    if counts["untrained_ends"] > counts["trained_ends"]:
        names.append("untrained_ends")
    if counts["padding"] > counts["tokens"] - counts["padding"]:
        names.append("padding")
    return names


def _thinned(ratios: Sequence[float]) -> tuple[float, ...]:
    return tuple(ratios[:: -(-len(ratios) // _MAX_RATIOS)])
