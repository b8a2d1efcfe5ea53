"""Sends the examples of a step: now and then, when a viewer asks, and when something is wrong with one."""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import dataclass, field
from time import monotonic

import torch
from torch import nn

from ....events import Step
from ....events.batches import Examples, Occasion
from ...budget.accounts import Account
from ...hooks.internals import quiet
from ...job.models import Site
from ...job.token_inputs import TokenModel
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, ModelCall, ModuleWatch, Passes, Task
from ..inspect.gradient_hooks import GradientHooks
from .reading import MicroBatch, PassInputs, ReadableInputs, RowsReading, worst_rows
from .rewards import find_rewards
from .row_losses import element_wise_losses, targets_in_output
from .shown import ShownRows
from .targets import targets_in

_SHARE = 0.02  # Of the budget.
_SHARE_IN_VIEW = 0.3  # While a viewer shows the Batch screen.
_MIN_PERIOD = 256
_REST_S = 30.0
_REST_IN_VIEW_S = 3.0  # The user needs time to read one batch before the next replaces it.
_MAX_TRIES = 4  # Steps in a row on which no input was seen.
# How many facts of each occasion are kept before new ones replace them.
_SLOTS = {Occasion.LATEST: 1, Occasion.FINDING: 32, Occasion.WORST: 32}
_WORST_ROWS = 3
_UNRANKED_ROWS = 8
# The most rows and tokens of one step: as a rule, and when the user has asked for them.
_LIMITS = (256, 1 << 14)
_ASKED_LIMITS = (1024, 1 << 17)
_MAX_PIECES = 1 << 15


@dataclass(slots=True)
class _StepBatches:
    """What is kept of one step's micro-batches. It is attached to the step."""

    batches: dict[int, MicroBatch] = field(default_factory=dict)
    unread: MicroBatch | None = None  # The latest, until its losses have been read.
    backwards: int = 0
    passes: int = 0  # How many of the step's passes came before the latest backward.
    is_late: bool = False  # It may have missed a forward pass.
    wanted: bool = False  # Its examples are to be sent.
    reads_losses: bool = False
    latest: list[RowsReading] = field(default_factory=list)
    worst: dict[int, RowsReading | None] = field(default_factory=dict)  # By micro-batch.
    rows: int = 0  # In the micro-batches that have been read.
    rows_taken: int = 0  # How many of those are sent.
    tokens_taken: int = 0


class StepExamples(Task):
    """Reads the first rows of a step when it is due, and the rows that other tasks ask for.

    It also keeps each row's loss on any attended step where that is cheap, since the graph is gone by the time that
    a spike shows.
    """

    SENDS = (Examples,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._account = context.budget.open(periodic_share=_SHARE)
        self._losses_account = context.budget.open(every_step_share=0.05, periodic_share=0.01)
        self._hooks = GradientHooks(context.guard, self._losses_account)
        self._sent_clock: int | None = None
        self._sent_at = 0.0
        self._tries = 0
        self._in_view = False
        self._clock = 0
        self._sent: Counter[Occasion] = Counter()
        self._has_seen_a_backward = False  # Of a whole step, which shows whether the graph hides the losses.
        self._gives_log_probs = False  # The model returns them, and its graph hides them.

    # ---- When it runs ----

    def due_in(self, clock: int) -> int | None:
        orders = self.context.requests.orders
        if not orders.ids:
            return None
        if orders.batch != self._in_view:
            self._in_view = orders.batch
            self._account.periodic_share = _SHARE_IN_VIEW if orders.batch else _SHARE
            if orders.batch:
                self._sent_clock = None
        if self._sent_clock is None or orders.batch_each_step:
            return 0
        period = self._account.period if self._in_view else max(_MIN_PERIOD, self._account.period)
        rest_s = self._sent_at + (_REST_IN_VIEW_S if self._in_view else _REST_S) - monotonic()
        step_s = self.context.budget.step_s or 1
        rest = max(0, self._sent_clock + period // 2 - clock, int(rest_s / step_s))
        until_multiple = -(clock + rest) % period  # After its rest, it runs on a multiple of the period.
        forced = [-clock % every for every in orders.every] if orders.keep_batches else []
        return min([rest + until_multiple, *forced])

    def begin_step(self, step: LoopStep) -> None:
        self._clock = step.clock
        seen = step.attached(_StepBatches)
        is_late = self.context.log.late or bool(step.turn.passes and step.attached(Passes).seen)
        seen.is_late = is_late
        seen.wanted = step.whole and not is_late and self.due_in(step.clock) == 0
        is_cheap = self._losses_account.due(step.clock, self.context.requests.orders.forces(step.clock))
        seen.reads_losses = seen.wanted or is_late or is_cheap
        if seen.wanted:
            self._account.begin()
        if is_late or not (seen.wanted or (is_cheap and self._gives_log_probs)):
            return
        models = self.context.token_models.known
        hidden = [site.name for site, model in models.items() if model and model.hides_losses]
        if hidden or not self._has_seen_a_backward:
            watch = ModuleWatch(hidden or None, functools.partial(self._on_output, seen))
            step.attached(Passes).watches.append(watch)
            self._account_for(seen).charge(self.context.budget.module_hooks_s)

    def _account_for(self, seen: _StepBatches) -> Account:
        return self._account if seen.wanted else self._losses_account

    # ---- What it keeps of a step ----

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        seen = step.attached(_StepBatches)
        passes = step.attached(Passes).inputs
        is_first = seen.backwards not in seen.batches and len(passes) > seen.passes
        if not (is_first and passes[-1] and passes[-1][0][0] is call.site and torch.is_grad_enabled()):
            return
        batch = MicroBatch(seen.backwards, passes[-1])
        seen.batches[seen.backwards] = batch
        if seen.wanted and batch.rows:
            with self._account, quiet():
                batch.rewards = find_rewards(batch.rows)
                self._read_first_rows(seen, batch)

    def _read_first_rows(self, seen: _StepBatches, batch: MicroBatch) -> None:
        orders = self.context.requests.orders
        max_rows, max_tokens = _ASKED_LIMITS if orders.batch_each_step or orders.keep_batches else _LIMITS
        tensors = self._inputs_of(batch, is_current=True)
        length = tensors.tokens.shape[1] if tensors.tokens else 1
        rows_for_tokens = math.ceil((max_tokens - seen.tokens_taken) / length)
        count = min(tensors.rows, max_rows - seen.rows_taken, rows_for_tokens)
        seen.rows += tensors.rows
        if count > 0:
            seen.rows_taken += count
            seen.tokens_taken += count * length
            seen.latest.append(RowsReading(batch, tensors, slice(count)))

    def _on_output(self, seen: _StepBatches, site: Site, module: nn.Module, output: object) -> None:
        batch = seen.batches.get(seen.backwards)
        model = self.context.token_models.known.get(site)
        if batch is None or model is None or batch.site is not site or batch.targets is not None:
            return
        is_read = bool(seen.latest) and seen.latest[-1].micro_batch is batch
        with self._account_for(seen), quiet():
            inputs = self._inputs_of(batch, is_current=True).tokens
            reads_logits = is_read and (model.hides_losses or self.context.requests.orders.batch_each_step)
            batch.targets = inputs and targets_in_output(model, inputs, output, reads_logits)
        if batch.targets is not None and batch.targets.classes is None:
            self._gives_log_probs = True

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        self._has_seen_a_backward |= step.whole
        seen = step.attached(_StepBatches)
        passes = step.attached(Passes).inputs
        number = sum(turn.backwards for turn in step.turns) - 1
        batch = seen.batches.get(number)
        # On a step that is attended from its middle, each micro-batch is taken to have had equally many passes.
        size, rest = divmod(len(passes), max(1, number + 1))
        if batch is None and seen.is_late and size and not rest and passes[-size]:
            batch = MicroBatch(number, passes[-size])
            seen.batches[number] = batch
        seen.backwards = number + 1
        seen.passes = len(passes)
        seen.unread = batch if batch is not None and batch.rows else None
        if seen.reads_losses or (seen.unread and self.context.token_models.known.get(seen.unread.site)):
            self.read_losses(step, backward)

    def read_losses(self, step: LoopStep, backward: Backward) -> None:
        """Keeps the loss of each row of the micro-batch whose backward is about to run, unless it has already."""
        seen = step.attached(_StepBatches)
        batch = seen.unread
        seen.unread = None
        if batch is not None:
            with self._losses_account, quiet():
                self._read_losses(batch, self.context.token_models.known.get(batch.site), backward)

    def _read_losses(self, batch: MicroBatch, model: TokenModel | None, backward: Backward) -> None:
        tokens = self._inputs_of(batch, is_current=True).tokens if model else None
        shape = tokens.shape if tokens else (batch.rows, 0)
        if tokens and model and model.is_time_first:
            shape = shape[::-1]
        rows, length = shape
        targets = targets_in(backward.losses, rows, length, self.context.models, self._hooks)
        if model is not None:
            model.hides_losses = targets is None and tokens is not None and tokens.labels is not None
        batch.targets = targets or batch.targets
        if batch.targets is None:
            batch.row_losses = element_wise_losses(backward.losses, rows, self.context.models)

    def after_backward(self, step: LoopStep) -> None:
        self._hooks.release()

    def stop(self) -> bool:
        self._hooks.release()
        return True

    def _inputs_of(self, batch: MicroBatch, is_current: bool) -> ReadableInputs:
        return ReadableInputs(batch, self.context.token_models.known, is_current)

    # ---- What it sends ----

    def end_step(self, step: LoopStep) -> None:
        seen = step.attached(_StepBatches)
        if not seen.wanted:
            return
        self._tries += 1
        # The first step shows whether the losses must be worked out from the model's output.
        lacks_losses = any(
            each.model and each.model.hides_losses and not each.micro_batch.targets for each in seen.latest
        )
        tries_again = lacks_losses and not self._sent[Occasion.LATEST]
        if (seen.latest and not tries_again) or self._tries >= _MAX_TRIES:
            self._tries = 0
            self._sent_clock = step.clock
            self._sent_at = monotonic()
        self._send(step, Occasion.LATEST, seen.latest, seen.rows)
        seen.latest = []

    def on_row(self, step: LoopStep, row: Step) -> None:
        shown = step.find(ShownRows)
        if shown is None or self._sent[Occasion.FINDING] >= _SLOTS[Occasion.FINDING]:
            return
        batches = step.attached(_StepBatches).batches
        readings = []
        with self._account, quiet():
            for number in sorted(shown.rows.keys() & batches.keys()):
                tensors = self._inputs_of(batches[number], step.clock == self._clock)
                length = tensors.tokens.shape[1] if tensors.tokens else 1
                first = range(min(_LIMITS[0], _LIMITS[1] // length))
                rows = sorted(row for row in {*first, *shown.rows[number]} if row < tensors.rows)
                if rows:
                    readings.append(RowsReading(batches[number], tensors, rows))
        self._send(step, Occasion.FINDING, readings, sum(each.rows for each in readings))

    def read_worst(self, step: LoopStep, number: int, passes: list[PassInputs], is_current: bool) -> None:
        """Starts to read the worst rows of a micro-batch, unless it has already."""
        seen = step.attached(_StepBatches)
        if number in seen.worst:
            return
        seen.worst[number] = None
        batch = seen.batches.get(number) or MicroBatch(number, next(filter(None, passes), []))
        if not batch.rows:
            return
        with self._account, quiet():
            tensors = self._inputs_of(batch, is_current)
            if tensors.tokens or tensors.others or batch.targets or batch.row_losses is not None:
                worst = worst_rows(batch, tensors, _WORST_ROWS)
                chosen = slice(_UNRANKED_ROWS) if worst is None else worst
                seen.worst[number] = RowsReading(batch, tensors, chosen)

    def send_worst(self, step: LoopStep, number: int) -> None:
        reading = step.attached(_StepBatches).worst.pop(number, None)
        if reading is not None:
            self._send(step, Occasion.WORST, [reading], reading.rows)

    def _send(self, step: LoopStep, occasion: Occasion, readings: list[RowsReading], rows: int) -> None:
        if not readings:
            return
        with self._account, quiet():
            work = [reading.seal() for reading in readings]
        publisher = self.context.publisher
        slot = self._sent[occasion] % _SLOTS[occasion]
        self._sent[occasion] += 1

        def send() -> None:
            pieces = _MAX_PIECES // len(readings)
            examples = tuple(example for reading in readings for example in reading.examples(pieces))
            decoded = any(each.model is not None and each.model.tokenizer for each in readings)
            number = max(0, step.number or 0)
            total = max(rows, len(examples))
            publisher.put(Examples(publisher.rank, number, occasion, total, examples, decoded, slot=slot))

        self.context.pending.add(step, work, send, self._account)
