"""Finds a model that gives every example the same output, and outputs that the loss never uses."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ....events import Outcome, OutputRows, OutputsUnused, Subject
from ....events.outputs import CLOSE_SPREAD
from ...hooks.frames import own_line
from ...hooks.graphs import backward_is_compiled
from ...job.loss_graph import Function, loss_graph
from ...job.models import Site
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, ModelCall, ModuleWatch, Passes
from .gradient_hooks import GradientHooks
from .heads import HeadCall, HeadReadings, heads_of
from .inspection import Inspection, runs_eagerly
from .rechecks import Rechecks

_FULL_PASS_AFTER = 100  # So many steps later, every module is read, to find where the rows become equal.
_MAX_FULL_PASSES = 3  # In a row. The rechecks take over after that.
_FOLLOWED_STEPS = 16  # Of outputs that get no gradient.
_MAX_TRIES = 4  # The steps of an inspection on which it looks for a head that it can read.
_MAX_HEADS = 32


class ModelOutputs(Inspection):
    """Finds the heads on one pass, and reads them on a later one. A recheck reads one pass.

    It needs no access to the targets, and so works with any loss: if equal outputs get different gradients, then
    their targets differ.
    """

    SUBJECT = Subject.OUTPUTS
    SENDS = (OutputRows, OutputsUnused)

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._hooks = GradientHooks(context.guard, self.account)
        self._heads: set[str] = set()
        self._readings: HeadReadings | None = None  # Until the first backward of the step is over.
        self._is_forward = False
        self._on_read: Callable[[], None] | None = None
        self._wants_pass = True
        self._has_compared = False
        self._has_seen_a_loss = False
        self._has_differed = False
        self._full_passes = 0
        self._full_pass_at: int | None = None  # A clock.
        self._origin: dict[str, Any] = {}  # The fields of OutputRows that a full pass has found.
        self._unused: dict[str, OutputsUnused] = {}

    def due_in(self, clock: int) -> int | None:
        usual = super().due_in(clock)
        if self._full_pass_at is None or usual is None:
            return usual
        return min(usual, max(0, self._full_pass_at - clock))

    def begin_inspection(self) -> None:
        self._wants_pass = True

    def begin_inspected_step(self, step: LoopStep) -> None:
        reads_all_modules = self._full_pass_at is not None and step.clock >= self._full_pass_at
        if reads_all_modules:
            self._full_pass_at = None
        if not (self._wants_pass or reads_all_modules) or not step.whole:
            return
        self._wants_pass = False
        self._is_forward = True
        self._readings = HeadReadings(frozenset(self._heads), self._hooks, reads_all_modules)
        self.account.charge(self.context.budget.module_hooks_s)
        names = None if reads_all_modules else self._readings.heads
        step.attached(Passes).watches.append(ModuleWatch(names, self._on_output, self._on_input))

    def _on_input(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._is_forward and self._readings is not None and runs_eagerly():
            with self.account:
                self._readings.on_input(site, module, args)

    def _on_output(self, site: Site, module: nn.Module, output: object) -> None:
        if self._is_forward and self._readings is not None and runs_eagerly():
            with self.account:
                self._readings.on_output(site, module, output)

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        if self._is_forward and self._readings is not None and self._readings.heads:
            with self.account:
                self._readings.on_model_call(call)

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        readings = self._readings
        timeline = step.attached(Passes).timeline
        if not self._is_forward or readings is None:
            return
        self._is_forward = False
        if backward_is_compiled():
            self._hooks.release()
        with self.account:
            heads = [] if timeline is None else heads_of(backward.losses, timeline, self.context.models)
            has_blanks = any(term.function is Function.CTC for term in loss_graph(backward.losses).terms)
        if backward.losses:
            self._has_seen_a_loss = True
        if len(self._heads) > _MAX_HEADS:
            self._heads.clear()
        self._heads.update(heads)
        if heads and all(head in readings.heads for head in heads):
            fact = OutputRows(self.rank, self.step_number, heads[0], has_blanks=has_blanks, source=own_line())
            self._on_read = functools.partial(self._read_results, readings, heads, fact, step.clock)

    def after_backward(self, step: LoopStep) -> None:
        if self._readings is not None and self._on_read is not None:
            self._readings.batch.seal()
            self.context.pending.add(None, [self._readings.batch], self._on_read, self.account)
            self.stop()

    def end_inspected_step(self, step: LoopStep) -> None:
        if self._readings is not None and self.steps < _MAX_TRIES:
            self._ask_for_pass()
        self.stop()

    def _ask_for_pass(self) -> None:
        self._wants_pass = True
        self.extend()

    def _read_results(self, readings: HeadReadings, heads: list[str], fact: OutputRows, clock: int) -> None:
        calls = [call for call in readings.calls if call.name in heads]
        self._compare_rows(readings, [call for call in calls if call.gradient is not None], fact, clock)
        if not readings.has_all_calls:
            return
        for head in heads:
            slots = [call.channels for call in calls if call.name == head and call.channels is not None]
            sizes = [sum(each) for each in zip(*map(readings.batch.values, slots))]
            if any(sizes):
                self._count_unused(head, sizes, fact)

    # ---- Equal rows ----

    def _compare_rows(
        self, readings: HeadReadings, calls: list[HeadCall], fact: OutputRows, clock: int
    ) -> None:
        spreads = [call.output.value() for call in calls if call.output is not None]
        if not spreads:
            return
        self._has_compared = True
        inputs = [call.input.value() for call in calls if call.input is not None]
        equal_inputs, all_inputs_equal = readings.equal_inputs()
        if not all_inputs_equal and not all(spread < CLOSE_SPREAD for spread in (*spreads, *inputs)):
            self._has_differed = True
            self._full_passes = 0
            self._full_pass_at = None
            self._origin = {}
            self.correct(OutputRows(self.rank, fact.step))
            return
        if readings.reads_all_modules:
            self._origin = _where_rows_become_equal(readings)
        if not any(call.gradient is not None and call.gradient.value() > CLOSE_SPREAD for call in calls):
            if self.steps < _MAX_TRIES:  # The targets of this batch were equal too.
                self._ask_for_pass()
            return
        if self._full_pass_at is None and self._full_passes < _MAX_FULL_PASSES:
            self._full_passes += 1
            self._full_pass_at = clock + _FULL_PASS_AFTER
        fields: dict[str, Any] = {
            "spread": max(spreads),
            "input_spread": max(inputs, default=None),
            "has_differed": self._has_differed,
            "equal_inputs": equal_inputs,
            "all_inputs_equal": all_inputs_equal,
            "source": readings.model_source,
        }
        self.send(dataclasses.replace(fact, **(fields | self._origin)), repeats=True)

    # ---- Unused outputs ----

    def _count_unused(self, head: str, sizes: list[float], seen: OutputRows) -> None:
        """Narrows down a head's outputs that have had no gradient. `sizes` has this pass's gradient for each."""
        known = self._unused.get(head)
        if known is None or known.total != len(sizes):
            everything = tuple(range(len(sizes)))
            known = OutputsUnused(self.rank, seen.step, head, everything, len(sizes), first_step=seen.step)
        unused = tuple(index for index in known.unused if not sizes[index])
        steps = known.steps + 1 if unused == known.unused else 1
        fact = dataclasses.replace(known, step=seen.step, unused=unused, steps=steps, source=seen.source)
        self._unused[head] = fact
        if unused and steps <= _FOLLOWED_STEPS:
            self.send(fact)
            if steps < _FOLLOWED_STEPS:
                self._ask_for_pass()
        elif known.unused and not unused:
            self.correct(fact)

    def conclude(self) -> Outcome:
        if not self._has_seen_a_loss:
            return Outcome.ABSENT
        return Outcome.COMPLETE if self._has_compared else Outcome.UNSEEN

    def stop(self) -> bool:
        self._hooks.release()
        self._readings = None
        self._on_read = None
        self._is_forward = False
        return True


def _where_rows_become_equal(readings: HeadReadings) -> dict[str, Any]:
    """Finds the module from which all the later ones give equal rows."""
    modules = readings.modules
    start = len(modules)
    while start and modules[start - 1].output.value() < CLOSE_SPREAD:
        start -= 1
    if start == len(modules):
        return {}
    origin: dict[str, Any] = {
        "first_module": modules[start].name,
        "first_spread": modules[start].output.value(),
        "is_from_the_start": start == 0,
    }
    if start or not readings.equal_inputs()[0]:
        origin["source"] = modules[start].source
    return origin
