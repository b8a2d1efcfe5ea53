"""For a step with a NaN or a jump: the statistics of its inputs, and the parameters that dominated its gradient."""

from __future__ import annotations

import functools
import math
from collections import deque
from dataclasses import dataclass, field

from torch import Tensor

from ....events import Step
from ....events.numerics import BatchFacts, GradientShares, InputSummary, MicroBatch
from ....events.summary import unpack
from ...hooks.internals import quiet
from ...kernels import Batch
from ...steps.figures import TurnFigures
from ...steps.losses import LossReadings
from ...steps.pending import Scalars, batches_of
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, Passes, Task
from ..batch.examples import StepExamples
from ..batch.reading import PassInputs
from ..faults import MAX_NAMES, Faults
from ..gradients.gradient_norm import GradientReadings

_MAX_MICRO_BATCHES = 16
_MAX_INPUTS = 16  # Of one micro-batch.
_MAX_SHARES = 3
_USUAL_EVERY = 64  # Steps between two descriptions of an ordinary batch.
# After the first few, at most one step in so many is described, which bounds the time and the recording's size.
_BURST = 16
_DESCRIBE_EVERY = 16


class _Recent:
    """The latest values of the loss or the gradient norm."""

    def __init__(self) -> None:
        self._values: deque[float] = deque(maxlen=48)

    def stands_out(self, value: float | None, factor: float, limit: float) -> bool:
        """Whether a value is not finite, is above a rule's limit, or is near the top and `factor` times the usual."""
        if value is None:
            return False
        if not -math.inf < value < limit:
            return True
        if not self._values:
            return False
        ordered = sorted(self._values)
        level = ordered[len(ordered) // 2]
        return value > ordered[len(ordered) * 15 // 16] and value > level + (factor - 1) * abs(level)

    def add(self, value: float | None) -> None:
        if value is not None and math.isfinite(value):
            self._values.append(value)


@dataclass(slots=True)
class _MicroBatch:
    """The forward passes before one call of backward."""

    number: int
    passes: list[PassInputs]
    loss: Scalars | None
    batch: Batch | None = None
    # Each input's name and shape, and the slot of its summary.
    slots: list[tuple[str, tuple[int, ...], int]] = field(default_factory=list)

    def read(self, is_current: bool) -> Batch:
        """Starts to summarise the inputs. The job may have overwritten a large one, unless it `is_current`."""
        if self.batch is None:
            self.batch = Batch()
            inputs = [(name, reference) for each in self.passes for _, name, reference in each]
            for name, reference in inputs[:_MAX_INPUTS]:
                tensor = reference.get() if is_current or reference.is_copy else None
                if tensor is not None and tensor.numel():
                    self.slots.append((name, tuple(reference.shape), self.batch.summary(tensor)))
            self.batch.seal()
        return self.batch

    def loss_value(self) -> float | None:
        values = self.loss.values() if self.loss is not None and self.loss.batch.ready() else []
        return sum(values) if values else None

    def inputs(self) -> tuple[InputSummary, ...]:
        batch = self.batch
        if batch is None:
            return ()
        return tuple(
            InputSummary(name, shape, unpack(batch.values(slot))) for name, shape, slot in self.slots
        )


@dataclass(slots=True)
class _MicroBatches:
    """The micro-batches of the step that this is attached to."""

    each: list[_MicroBatch] = field(default_factory=list)
    passes: int = 0  # How many of the step's forward passes they hold.

    def add(self, step: LoopStep, loss: Scalars | None) -> _MicroBatch:
        passes = step.attached(Passes).inputs
        self.each.append(_MicroBatch(len(self.each), passes[self.passes :], loss))
        self.passes = len(passes)
        return self.each[-1]

    def catch_up(self, step: LoopStep, backwards: int) -> None:
        """Shares the passes out among the backward calls that came before the step was attended."""
        passes = step.attached(Passes).inputs
        size = len(passes) // max(1, sum(turn.backwards for turn in step.turns))
        parts = step.turn.attached(LossReadings).parts
        has_losses = len(step.turns) == 1 and not step.turn.evaluation and len(parts) == step.turn.backwards
        while len(self.each) < backwards:
            loss = parts[len(self.each)][0] if has_losses else None
            self.each.append(_MicroBatch(len(self.each), passes[self.passes : self.passes + size], loss))
            self.passes += size


class BatchEvidence(Task):
    """Describes a step that stands out, and an ordinary one now and then to compare it with.

    The batch is gone before a rule outside the job could ask for it. So this describes more steps than turn out to
    have a spike.
    """

    def __init__(self, context: Context, faults: Faults, examples: StepExamples) -> None:
        super().__init__(context)
        self._examples = examples
        self._faults = faults
        self._account = context.budget.open()
        self._usual: tuple[InputSummary, ...] = ()
        self._usual_at = -_USUAL_EVERY
        self._losses = _Recent()
        self._micro_losses = _Recent()
        self._norms = _Recent()
        self._gradients_read_at = -math.inf
        self._allowed_at = 0  # The clock by which the steps described so far will have been paid for.
        self._latest_clock = 0

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        parts = step.turn.attached(LossReadings).parts
        batches = step.attached(_MicroBatches)
        if not batches.each:
            batches.catch_up(step, sum(turn.backwards for turn in step.turns) - 1)
        batch = batches.add(step, parts[-1][0] if parts and step.turn.counts else None)
        loss = batch.loss_value()
        if self._loss_stands_out(self._micro_losses, loss) and not self._faults.poisoned:
            with self._account, quiet():
                batch.read(is_current=True)  # A large input will be gone by the end of the step.
            self._examples.read_losses(step, backward)
            if not all(reference.is_copy for each in batch.passes for _, _, reference in each):
                self._examples.read_worst(step, batch.number, batch.passes, is_current=True)
        self._micro_losses.add(loss)

    def on_gradients(self, step: LoopStep, only: list[Tensor] | None) -> None:
        """Reads the gradients if the loss has jumped. On a big model they are otherwise read only on some steps."""
        if only is None and any(each.batch is not None for each in step.attached(_MicroBatches).each):
            self._read_gradients(step)

    def before_clipping(self, step: LoopStep, norm: Tensor) -> None:
        readings = step.turn.attached(GradientReadings)
        is_known = all(batch.ready() for batch in batches_of(readings.clippings))
        if is_known and not readings.squares and self._norm_stands_out(readings.jobs_norm()):
            self._read_gradients(step)

    def _loss_stands_out(self, recent: _Recent, loss: float | None) -> bool:
        requests = self.context.requests
        return recent.stands_out(loss, requests.orders.jump_to_describe, requests.loss_limit)

    def _norm_stands_out(self, norm: float | None) -> bool:
        requests = self.context.requests
        return self._norms.stands_out(norm, requests.orders.jump_to_describe, requests.grad_norm_limit)

    def _read_gradients(self, step: LoopStep) -> None:
        """Reads the gradients out of turn, at most once for each time that the budget has them read."""
        readings = step.turn.attached(GradientReadings)
        if not readings.squares and step.clock >= self._gradients_read_at + self.context.budget.check_period:
            self._gradients_read_at = step.clock
            with self._account:
                readings.read(self.context.models.parameter_tensors(), self.context.models)

    def end_step(self, step: LoopStep) -> None:
        self._latest_clock = step.clock
        if not step.whole:  # It may get no row.
            self.context.pending.add(step, (), functools.partial(self._conclude, step, stands_out=False))

    def on_row(self, step: LoopStep, row: Step) -> None:
        if step.whole and not step.continues:
            stands_out = self._loss_stands_out(self._losses, row.loss) or self._norm_stands_out(row.grad_norm)
            self._losses.add(row.loss)
            self._norms.add(row.grad_norm)
            self._conclude(step, stands_out and not self._faults.poisoned)

    def _conclude(self, step: LoopStep, stands_out: bool) -> None:
        may_describe = self._allowed_at <= step.clock + _BURST * _DESCRIBE_EVERY
        if step.number == self._faults.reported_step or (stands_out and may_describe):
            self._allowed_at = max(self._allowed_at, step.clock) + _DESCRIBE_EVERY
            self._describe(step)
        elif not stands_out and step.clock >= self._usual_at + _USUAL_EVERY and step.whole:
            for batch in self._micro_batches(step)[-1:]:
                self._usual_at = step.clock
                with self._account:
                    work = batch.read(is_current=step.clock == self._latest_clock)
                self.context.pending.add(
                    None, [work], functools.partial(self._note_usual, batch), self._account
                )

    def _note_usual(self, batch: _MicroBatch) -> None:
        self._usual = batch.inputs()

    def _micro_batches(self, step: LoopStep) -> list[_MicroBatch]:
        batches = step.attached(_MicroBatches)
        if not batches.each:
            batches.catch_up(step, sum(turn.backwards for turn in step.turns))
        without_backward = step.attached(Passes).inputs[batches.passes :]  # As when the job ends before it.
        if not batches.each or any(without_backward):
            batches.add(step, None)
        return batches.each

    def _describe(self, step: LoopStep) -> None:
        batches = self._micro_batches(step)
        chosen = sorted(batches, key=_interest, reverse=True)[:_MAX_MICRO_BATCHES]
        worst = chosen[0]
        is_current = worst is batches[-1] and step.clock == self._latest_clock
        self._examples.read_worst(step, worst.number, worst.passes, is_current)
        self._examples.send_worst(step, worst.number)
        chosen.sort(key=lambda batch: batch.number)
        with self._account:
            work = [each.read(each is batches[-1] and step.clock == self._latest_clock) for each in chosen]
        gradient = self._gradient(step)
        publisher = self.context.publisher

        def send() -> None:
            described = tuple(MicroBatch(each.number, each.loss_value(), each.inputs()) for each in chosen)
            publisher.put(
                BatchFacts(publisher.rank, step.number or 0, len(batches), described, self._usual, gradient)
            )

        self.context.pending.add(None, work, send, self._account)

    def _gradient(self, step: LoopStep) -> GradientShares:
        turn = max(step.turns, key=lambda each: each.source.attached(TurnFigures).grad_norm or 0.0).source
        readings = turn.attached(GradientReadings)
        squares = {
            key: square
            for each in readings.squares
            if each.batch.ready()
            for key, square in zip(each.keys, each.values())
            if square not in (-1, 0) and (key in readings.updated or not readings.updated)
        }
        named = [
            (squares[id(p)], held.name) for held, p in self.context.models.parameters() if id(p) in squares
        ]
        bad = [name for square, name in named if not math.isfinite(square)]
        if bad:
            return GradientShares(len(named), len(bad), tuple(bad[:MAX_NAMES]), ())
        total = sum(square for square, _ in named)
        largest = sorted(named, reverse=True)[:_MAX_SHARES]
        shares = tuple(square / total for square, _ in largest)
        return GradientShares(len(named), 0, tuple(name for _, name in largest), shares)


def _interest(batch: _MicroBatch) -> float:
    loss = batch.loss_value()
    if loss is None:
        return -math.inf
    return loss if math.isfinite(loss) else math.inf
