"""The check on every step: has a NaN or Inf reached the loss, an applied gradient or a trained weight?

The loss is always checked. The gradients and the weights are checked as often as the budget allows, and at
once when something else looks wrong.
"""

from __future__ import annotations

import functools
import math
import traceback
from collections.abc import Sequence

from torch import Tensor

from ...events import Check
from ...rules.job.origin import Harm
from ..job import deepspeed, ranks
from ..job.models import Held
from ..job.parameters import all_parameters, gradients_of, updated_by, values_of
from ..job.recalled_timeline import recalled_timeline
from ..job.squares import Squares, squares_cost_s
from ..kernels import readable, summarize
from ..sampling.budget import Account
from ..step.observer import Backward, Context, ModelCall, Observer, Passes
from ..step.pending import PATIENCE_S, batches_of, value_of
from ..step.records import LoopStep, Turn, Update
from ..step.rows import TurnFigures
from ..torch_api import frames
from ..torch_api.internals import quiet
from ..torch_api.structure import tensors_in
from ..vitals.gradient_norm import GradientReadings
from ..vitals.logged_terms import TurnTerms
from ..vitals.losses import LossReadings
from . import graph_search
from .evidence import Evidence
from .faults import Faults
from .gradient_origin import GradientOrigins
from .loss_wait import LossWait

_MOST_INPUTS = 16


class NonFiniteCheck(Observer):
    """Gathers evidence as a turn goes by, and gives its verdict once the device has done the work."""

    def __init__(self, context: Context, faults: Faults, gradients: Account) -> None:
        super().__init__(context)
        self._faults = faults
        self._gradients = gradients
        self._account = context.budget.open(whole=0.25, thinned=0.08)
        self._origins = GradientOrigins(context, faults)
        self._loss_wait = LossWait(context)
        self._version = -1
        self._unchecked = False  # The last update's weights were not checked.
        self._first_unchecked: int | None = (
            None  # The first step since the weights were last seen to be finite.
        )
        self._said: tuple[object, ...] = ()

    def begin_step(self, step: LoopStep) -> None:
        self._account.due(step.clock, self.context.requests.orders.forces(step.clock))

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        evidence = step.turn.attached(Evidence)
        if (
            step.attached(Passes).seen > 1
            and call.site.model is not None
            and call.site.model.is_root(call.site)
        ):
            self._report_unheeded_loss()
        inputs = [
            t
            for _, t in tensors_in((*call.args, call.kwargs))
            if not t.requires_grad and t.is_floating_point()
        ]
        if len(evidence.inputs) < _MOST_INPUTS:
            evidence.inputs += [(call.site, tensor) for tensor in inputs]
        if self._faults.hunter is not None:
            with quiet():
                self._faults.hunter.on_inputs(call.site, inputs)

    # ---- The loss ----

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        turn, hunter = step.turn, self._faults.hunter
        evidence, parts = turn.attached(Evidence), turn.attached(LossReadings).parts
        if hunter is not None:
            hunter.take_tested()
        if turn.counts and parts and backward.losses and not self._faults.poisoned:
            losses = parts[-1][0]
            if hunter is not None:
                losses.batch.wait(PATIENCE_S)
            elif not losses.batch.ready():
                self._loss_wait.wait(step, losses.batch, backward.losses[0])
            if (
                losses.batch.ready()
                and not math.isfinite(sum(losses.values()))
                and evidence.loss_origin is None
            ):
                self.context.pending.collect()
                with quiet():
                    self._explain_loss(step, backward.losses)
        evidence.inputs, step.attached(Passes).began_nr = [], None
        if ranks.is_distributed() and self._gradients.running:
            with self._gradients:
                self._origins.watch_local_gradient(evidence, backward.losses)

    def _explain_loss(self, step: LoopStep, losses: Sequence[Tensor]) -> None:
        evidence, hunter, models = step.turn.attached(Evidence), self._faults.hunter, self.context.models
        if self._unchecked and not (self._faults.poisoned or evidence.earlier):
            evidence.earlier = self._harmed_now()
        if self._faults.poisoned or evidence.earlier:
            return
        passes = step.attached(Passes)
        timeline = passes.timeline
        if timeline is None or passes.missed:
            timeline = recalled_timeline(losses, models, passes.began_nr)
        hunted = hunter.origin_of(losses) if hunter else None
        evidence.loss_origin = hunted or graph_search.in_forward(losses, evidence.inputs, timeline)

    def _report_unheeded_loss(self) -> None:
        """The job tested a loss that was not finite, and then left out backward."""
        origin = self._faults.hunter.take_tested() if self._faults.hunter else None
        if origin is not None and not self._faults.poisoned:
            self.context.judge.non_finite.report(
                origin, Harm(loss=True), self.context.tracker.next_number or 0
            )

    def at_exit(self, error: BaseException | None) -> None:
        """A job that raises on a bad loss, before backward, leaves that loss in its traceback."""
        step, hunter = self.context.tracker.step, self._faults.hunter
        if step is None or self._faults.poisoned:
            return
        evidence = step.turn.attached(Evidence)
        evidence.loss_origin = evidence.loss_origin or (hunter.take_tested() if hunter else None)
        with quiet():
            losses = [] if evidence.loss_origin or step.turn.backwards else _bad_losses(error)
            if losses:
                self._explain_loss(step, losses)
            elif self._unchecked and not step.turn.passes:
                harmed, last = self._harmed_now(), (self.context.tracker.next_number or 1) - 1
                self._report_span(harmed, last, reached_loss=None)

    # ---- Gradients and weights ----

    def on_gradients(self, step: LoopStep, only: list[Tensor] | None) -> None:
        """Now, since clipping spreads a NaN to every gradient."""
        readings, evidence = step.turn.attached(GradientReadings), step.turn.attached(Evidence)
        if self._faults.poisoned or evidence.suspicious or evidence.earlier:
            return
        if self._faults.hunter is not None and not readings.squares:
            readings.read(only or all_parameters(self.context.models), self.context.models)
        squares = readings.squares[-1] if readings.squares else None
        if squares is not None and self._ready(squares) and squares.bad():
            evidence.gradient_origin = self._origins.locate(step, evidence, readings.squares)

    def before_clipping(self, step: LoopStep, norm: Tensor) -> None:
        readings = step.turn.attached(GradientReadings)
        if not readings.squares and all(batch.ready() for batch in batches_of(readings.clippings)):
            jobs_norm = readings.jobs_norm()
            if jobs_norm is not None and not math.isfinite(jobs_norm):
                readings.read(all_parameters(self.context.models), self.context.models)
                self.on_gradients(step, None)

    def after_update(self, step: LoopStep, update: Update) -> None:
        if not update.skipped:
            self._check_weights(step, step.turn, update)

    def _check_weights(self, step: LoopStep, turn: Turn, update: Update) -> None:
        evidence, models, hunter = turn.attached(Evidence), self.context.models, self._faults.hunter
        self._unchecked = not (self._account.running or hunter or evidence.suspicious)
        if self._unchecked:
            return
        with self._account, quiet():
            parameters = updated_by([update], models)
            squares = Squares(values_of(parameters, models), list(map(id, parameters)))
        evidence.weights.append(squares)
        if self._version != models.version:
            self._version, self._account.estimate_s = models.version, squares_cost_s(parameters)
        if self._faults.poisoned or evidence.earlier or not self._ready(squares):
            return
        with quiet():
            harmed = set(self._harmed(squares))
            if harmed or evidence.gradient_origin is not None:
                self._look_at_applied_gradients(step, evidence, parameters, bool(harmed))
            if hunter is not None and harmed and evidence.weight_origin is None:
                evidence.weight_origin = hunter.origin_of([p for p in parameters if id(p) in harmed])

    def _look_at_applied_gradients(
        self, step: LoopStep, evidence: Evidence, parameters: list[Tensor], harmed: bool
    ) -> None:
        gradients = Squares(gradients_of(parameters), list(map(id, parameters)))
        if self.context.trainers.engine is not None or not gradients.batch.wait(PATIENCE_S):
            return
        bad, read = gradients.bad(), gradients.read()
        evidence.gradients_applied |= bool(bad)
        evidence.gradients_finite = bool(read) and not bad
        if evidence.gradients_finite and harmed:
            evidence.gradient_origin = None  # The job mended them, so they are not what did the harm.
        if bad and not evidence.suspicious:
            evidence.gradient_origin = self._origins.locate(step, evidence, [gradients], clipped=True)

    def _ready(self, squares: Squares) -> bool:
        return squares.batch.ready() or (self._faults.hunter is not None and squares.batch.wait(PATIENCE_S))

    def _harmed(self, squares: Squares) -> list[int]:
        """The ids of parameters that went bad. One that holds -Inf on purpose counts only for a NaN."""
        bad, masks = squares.bad(), self._faults.masks
        if not bad or not masks:
            return bad
        masked = {id(p): readable(p) for held, p in self.context.models.parameters() if held.name in masks}
        return [key for key in bad if (mask := masked.get(key)) is None or summarize(mask).nan]

    def _harmed_now(self) -> list[int]:
        parameters = updated_by([], self.context.models)
        squares = Squares(values_of(parameters, self.context.models), list(map(id, parameters)))
        return self._harmed(squares) if squares.batch.wait(PATIENCE_S) else []

    # ---- The verdict ----

    def end_step(self, step: LoopStep) -> None:
        for turn in step.turns:
            evidence, terms = turn.attached(Evidence), turn.find(TurnTerms)
            if turn.updates and not turn.attached(LossReadings).updates and not evidence.weights:  # By hand.
                self._check_weights(step, turn, turn.updates[0])
            evidence.inputs = []
            batches = [each.batch for each in (*evidence.weights, *evidence.local)]
            batches += batches_of(number for _, number in terms.terms) if terms else []
            account = self._account if evidence.weights else None
            self.context.pending.add(step, batches, functools.partial(self._judge, step, turn), account)
        self._say_how_often()

    def _judge(self, step: LoopStep, turn: Turn) -> None:
        assert step.number is not None
        faults, evidence, figures = self._faults, turn.attached(Evidence), turn.source.attached(TurnFigures)
        number = max(0, step.number)
        harmed = [key for squares in evidence.weights for key in self._harmed(squares)]
        if faults.poisoned:
            living = {id(parameter) for _, parameter in self.context.models.parameters()}
            checked = {key for squares in evidence.weights for key in squares.keys}
            faults.harmed = (faults.harmed & living) - checked | set(harmed)
            return
        bad_loss = evidence.loss_origin is not None or not math.isfinite(figures.loss or 0.0)
        if not evidence.suspicious:
            self._origins.read_late(step, turn, evidence)
        if not (harmed or bad_loss or evidence.suspicious or evidence.earlier):
            self._note_clean(turn, evidence, number, figures.skipped)
            return
        if evidence.earlier:
            self._report_span(evidence.earlier, number - 1, reached_loss=number)
            return
        if not evidence.weights and turn.updates and not figures.skipped:
            harmed = self._harmed_now()
        explained = evidence.loss_origin is not None if bad_loss else evidence.suspicious
        if harmed and not explained and self._first_unchecked is not None:
            self._report_span(harmed, number, reached_loss=number if bad_loss else None)
            return
        faults.harmed, self._first_unchecked = set(harmed), None
        terms = turn.attached(TurnTerms).terms
        harm = Harm(
            loss=bad_loss if figures.loss is not None or bad_loss else None,
            terms=tuple(
                dict.fromkeys(name for name, term in terms if not math.isfinite(value_of(term) or 0.0))
            ),
            gradients=evidence.gradients_applied and not figures.skipped,
            parameters=tuple(held.name for held in self._held(harmed)),
        )
        origin = evidence.origin(harm) or (
            evidence.origin_in_update(harm.parameters) if harm.parameters else None
        )
        figures.skip_cause = origin if figures.skipped else None
        faults.pinned |= origin is not None and origin.exact
        if harm and origin is not None:
            self.context.judge.non_finite.report(origin, harm, number)
            faults.recurring |= not (harm.parameters or origin.exact or origin.phase == "data")
        elif origin is not None and not figures.skipped and not evidence.gradients_finite:
            faults.recurring = True  # Read late, so we could not see whether the job mended the gradient.

    def _note_clean(self, turn: Turn, evidence: Evidence, number: int, skipped: bool) -> None:
        if evidence.weights:
            self._first_unchecked = None
        elif turn.updates and not skipped and self._first_unchecked is None:
            self._first_unchecked = number

    def _report_span(self, harmed: list[int], last: int, reached_loss: int | None) -> None:
        """For weights that went bad on some step whose own checks were left out."""
        if not harmed:
            return
        first = min(last, last if self._first_unchecked is None else self._first_unchecked)
        self._faults.harmed, self._first_unchecked = set(harmed), None
        held = self._held(harmed)
        origin = self._origins.from_weights(held)
        names = tuple(each.name for each in held)
        harm = Harm(loss=reached_loss is not None or None, parameters=names, loss_step=reached_loss)
        self.context.judge.non_finite.report(origin, harm, max(0, last), since=max(0, first))

    def _held(self, ids: list[int]) -> list[Held]:
        wanted = set(ids)
        return (
            [held for held, parameter in self.context.models.parameters() if id(parameter) in wanted]
            if ids
            else []
        )

    def _say_how_often(self) -> None:
        context, engine = self.context, self.context.trainers.engine
        unread = engine is not None and deepspeed.keeps_gradients(engine)
        state = self._gradients.period, self._account.period, unread, self._loss_wait.affordable
        if context.requests.orders.hunt or 1 in context.requests.orders.every:
            state = 1, 1, unread, True
        if state == self._said:
            return
        self._said, context.budget.check_period = state, max(state[0], state[1])
        gradients = "DeepSpeed's own norm of the gradients" if unread else "the gradients"
        remark = (
            f"NaN is looked for in the loss on every step, in {gradients} on {_every(1 if unread else state[0])}, "
            f"and in the weights on {_every(state[1])}."
        )
        remark = remark if unread or max(state[:2]) > 1 else ""
        if not state[3]:
            remark += " Waiting for the loss would idle the device, so a forward NaN gets its module only from a hunt."
        context.publisher.put(Check(context.publisher.rank, "NaN", "done", remark.strip()))


def _every(period: int) -> str:
    return "every step" if period == 1 else f"one step in {period:,}"


def _bad_losses(error: BaseException | None) -> list[Tensor]:
    """The scalars with a graph that the failing functions held, and that are not finite."""
    found = []
    for frame, _ in traceback.walk_tb(error.__traceback__ if error else None):
        for value in frames.variables(frame).values():
            tensor = readable(value) if type(value) is Tensor and value.grad_fn is not None else None
            if tensor is not None and tensor.dim() == 0 and summarize(tensor).spoilt:
                found.append(tensor)
    return found
