"""The task that reads a language model's tokens, targets and gradients on a few steps. token_facts.py sums them up."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from ....events.language import AttentionReach, MicroBatchWeights, TakesTokens, TokenCounts
from ...hooks.frames import own_line
from ...hooks.graphs import backward_is_compiled
from ...hooks.internals import in_function_forward, quiet
from ...job.cross_entropies import cross_entropies, gathers
from ...job.models import Site
from ...kernels import Batch
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, ModelCall, ModuleWatch, Passes, Task
from ..batch.targets import targets_in
from ..batch.tokens import TokenReading
from ..inspect.gradient_hooks import GradientHooks
from ..inspect.node_lines import NodeStacks, line_of
from ..inspect.rechecks import steps_until_multiple
from .hidden_states import HiddenStates, WatchedModules
from .token_facts import PassReadings, StepTotals, TokenFacts
from .token_weight import TokenWeight
from .untrained_rows import UntrainedRows, frozen_weight_of

_SEARCH_STEPS = 3  # If the model is given no tokens on these, this task rests until another finds some.
_FIRST_STEPS = 8
_RECHECK_STEPS = 2
_MIN_PERIOD = 128
_BUDGET_SHARE = 0.05
_TOKENS_PER_STEP = 1 << 13  # Passes are read until they hold this many. Of later ones, only the weight is.
_MAX_PASSES = 16  # Of a step.
_CALLS_S = 5e-6  # About what it costs to be told of one step.


class TokenChecks(Task):
    """Is due on the first steps that have tokens, and later on two steps in each period.

    The first step with tokens only shows which modules to watch.
    """

    JOINS = False
    SENDS = (TakesTokens, TokenCounts, AttentionReach, MicroBatchWeights)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._account = context.budget.open(periodic_share=_BUDGET_SHARE)
        self._hooks = GradientHooks(context.guard, self._account)
        self._steps_left = _SEARCH_STEPS
        self._last_clock = 0
        self._modules: WatchedModules | None = None
        self._totals: StepTotals | None = None  # Of the step under way, if its modules are watched.
        self._pass: PassReadings | None = None
        self._facts = TokenFacts(context.publisher)
        self._stacks = NodeStacks()

    def due_in(self, clock: int) -> int | None:
        if self._steps_left > 0 or clock < self._last_clock:
            return 0
        if not any(self.context.token_models.known.values()):
            return None
        period = max(_MIN_PERIOD, self._account.period)
        return steps_until_multiple(period, after=self._last_clock, clock=clock)

    def begin_step(self, step: LoopStep) -> None:
        if self._steps_left <= 0:
            self._steps_left = _RECHECK_STEPS
            self._facts.begin_recheck()
            self._account.begin()
        self._account.charge(_CALLS_S)
        self._last_clock = step.clock
        if not step.whole:
            return
        self._steps_left -= 1
        if self._modules is not None:
            self._totals = StepTotals(step)
            watch = ModuleWatch(self._modules.watched, self._on_output, self._on_input)
            step.attached(Passes).watches.append(watch)

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        if not torch.is_grad_enabled():
            return
        context = self.context
        with quiet():
            found = context.token_models.find(call.site, call.module, call.args, call.kwargs)
        if found is None:
            return
        if self._modules is None:
            self._steps_left = _FIRST_STEPS
            context.publisher.put(TakesTokens(context.publisher.rank, context.tracker.next_number or 0))
        if self._modules is None or self._modules.version != context.models.version:
            root = call.site.model.root() if call.site.model is not None else None
            self._modules = WatchedModules(call.module if root is None else root, context.models)
        totals = self._totals
        if totals is None or totals.backwards >= _MAX_PASSES:
            return
        self._drop_pass()  # Of several calls before one backward, the last is read.
        model, inputs = found
        current = PassReadings(inputs.shape, has_mask=inputs.mask is not None or inputs.has_other_mask)
        self._pass = current
        if totals.tokens >= _TOKENS_PER_STEP:
            return
        with self._account, quiet():
            self._facts.source = own_line()
            current.reading = TokenReading(model, inputs, _TOKENS_PER_STEP - totals.tokens)
            current.states = HiddenStates(self._hooks, self._modules, inputs.shape[0], current.reading.count)
        if self._facts.needs_loss_line:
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
            if site.name in states.modules.embeddings and site.name not in self._facts.untrained_rows:
                self._read_embedding(site.name, module)

    def _read_embedding(self, name: str, embedding: nn.Module) -> None:
        """Looks for untrained rows as an embedding is called, since a sharded weight is whole only while it runs."""
        if "num_embeddings" not in vars(embedding):  # A wrapper has the name of what it wraps.
            return
        with quiet():
            weight = frozen_weight_of(embedding, self.context.models)
            padding_row = vars(embedding).get("padding_idx")
            rows = None if weight is None else UntrainedRows(weight, padding_row)
        self._facts.untrained_rows[name] = rows
        if rows is not None:
            self.context.pending.add(None, [rows.batch], rows.read, self._account)

    def _on_output(self, site: Site, module: nn.Module, output: object) -> None:
        states = self._watched_states()
        if states is not None:
            with self._account:
                states.on_output(site.name, output)

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        self._stacks.stop()
        if self._totals is not None:
            self._totals.backwards += 1
        current = self._pass
        if current is None or self._totals is None or not backward.losses:
            self._drop_pass()
            return
        current.index = self._totals.backwards - 1
        with self._account, quiet():
            nodes = cross_entropies(backward.losses)
            current.has_several_losses = len(nodes) > 1
            current.targets = targets_in(backward.losses, *current.shape, self.context.models, self._hooks)
            if backward_is_compiled():
                self._hooks.release()  # The job may have switched it on since the forward pass.
            elif current.states is not None:
                current.states.before_backward(backward.losses, every_layer=self._facts.needs_layer)
            if current.targets is None or len(nodes) != 1:
                return
            if self._facts.needs_loss_line and current.reading is not None:
                self._facts.needs_loss_line = False
                self._facts.loss_source = line_of(nodes[0]) or self._facts.source
            if step.turn.expected_backwards > 1 and not gathers(nodes[0]):
                current.weight = TokenWeight(self._hooks, nodes[0], current.targets)

    def after_backward(self, step: LoopStep) -> None:
        current = self._pass
        totals = self._totals
        self._drop_pass()
        if current is None or totals is None:
            return
        batches: list[Batch] = []
        with self._account, quiet():
            if current.reading is not None and current.states is not None:
                totals.tokens += current.reading.count * current.shape[1]
                batches += [current.reading.seal(current.targets), current.states.batch]
                current.states.batch.seal()
            if current.weight is not None:
                batches.append(current.weight.batch)
                current.weight.batch.seal()
        add_pass = functools.partial(self._facts.add_pass, totals, current)
        self.context.pending.add(None, batches, add_pass, self._account)

    def end_step(self, step: LoopStep) -> None:
        totals = self._totals
        self.stop()
        if totals is not None:
            self.context.pending.add(step, (), functools.partial(self._facts.send, totals), self._account)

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
        self._totals = None
        return True
