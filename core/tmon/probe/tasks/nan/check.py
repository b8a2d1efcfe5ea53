"""Checks whether a NaN or Inf has reached the loss, a gradient that was applied, or a trained weight.

A step whose loss or clipping norm is not finite is always checked. On other steps, the gradients and the weights
are checked as often as the budget allows.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Callable

from torch import Tensor

from ....events.numerics import NanChecks, NonFinite, Origin, SkippedUpdate
from ...budget.accounts import Account
from ...hooks import frames
from ...hooks.internals import quiet
from ...hooks.structure import tensors_in
from ...job import ranks
from ...job.parameters import gradients_of
from ...job.updates import Update
from ...steps.figures import TurnFigures
from ...steps.logged_terms import TurnTerms
from ...steps.losses import LossReadings
from ...steps.pending import Scalars, batches_of, value_of
from ...steps.records import LoopStep, Turn
from ...steps.task import Backward, Context, ModelCall, Passes, Task
from ..faults import Faults, weight_harm
from ..gradients.gradient_norm import GradientReadings
from .evidence import Evidence
from .gradient_origin import GradientOrigins
from .loss_origin import ForwardPass, LossOrigins, SinceBackward
from .loss_wait import Awaitable, LossWait
from .refusals import Refusals
from .weight_check import WeightCheck


class NonFiniteCheck(Task):
    """Gathers evidence during each turn of the loop, and sends what it has found once the device has done the work."""

    SENDS = (NanChecks, NonFinite, SkippedUpdate)

    def __init__(self, context: Context, faults: Faults, gradients: Account) -> None:
        super().__init__(context)
        self._loss_wait = LossWait(context.budget, context.guard)
        self._faults = faults
        self._gradients = gradients
        self._origins = GradientOrigins(context)
        self._weights = WeightCheck(context, faults, self._origins)
        self._losses = LossOrigins(context, faults, self._weights)
        self._refusals = Refusals(context, faults, self._losses, self._origins, self._weights)
        self._sent: NanChecks | None = None
        self._skipped_in_a_row = 0

    def due_in(self, clock: int) -> int | None:
        if self._skipped_in_a_row or self._sent is None:
            return 0
        return self.context.requests.orders.due_in(clock, self._weights.account)

    def begin_step(self, step: LoopStep) -> None:
        self._weights.begin_step(step)

    def after_batch(self, iterator: object, batch: object) -> None:
        self._refusals.after_batch()

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        if call.site.model is not None and call.site.model.is_root(call.site):
            self._refusals.before_model_call(step)
        else:  # A loss module, or a part of the model, is no pass of its own.
            step.attached(SinceBackward).passes_before += 1
        if self._faults.hunter is not None:
            given = tensors_in((*call.args, *call.kwargs.values()))
            inputs = [
                tensor for _, tensor in given if not tensor.requires_grad and tensor.is_floating_point()
            ]
            with quiet():
                self._faults.hunter.on_inputs(call.site, inputs)

    def before_validation(self, passes: Passes, call: ModelCall) -> None:
        self._refusals.before_validation()

    # ---- The loss ----

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        turn = step.turn
        if self._faults.hunter is not None:
            self._faults.hunter.take_tested()
        self._origins.look_at_loss(step, backward.losses)
        parts = turn.attached(LossReadings).parts
        if turn.counts and parts and backward.losses and not self._faults.poisoned:
            self._check_loss(step, parts[-1][0], backward)
        step.attached(SinceBackward).begin(step)
        step.attached(Passes).began_nr = None
        if self._gradients.running and ranks.is_distributed():
            with self._gradients:
                self._origins.watch_local_gradient(turn.attached(Evidence), backward.losses)

    def _check_loss(self, step: LoopStep, values: Scalars, backward: Backward) -> None:
        losses = backward.losses
        hunter = self._faults.hunter
        hunted = hunter is not None and hunter.interrupted is None
        if hunter is not None and hunted:  # It needs no graph, and so no wait.
            with quiet():
                step.turn.attached(Evidence).loss_trails.append(hunter.trail_of_losses(losses))
        forward = ForwardPass.latest(step, losses, backward.end_nr)
        look = functools.partial(self._look_at_loss, step, values, forward)
        if values.batch.ready():
            look()
        elif not hunted:
            self.await_loss(step, values.batch, losses, look)

    def _look_at_loss(self, step: LoopStep, values: Scalars, forward: ForwardPass) -> None:
        if not math.isfinite(sum(values.values())) and step.turn.attached(Evidence).loss_origin is None:
            self.context.pending.collect()
            with quiet():
                self._losses.explain(step, forward)

    def await_loss(
        self, step: LoopStep, late: Awaitable, losses: list[Tensor], then: Callable[[], None]
    ) -> None:
        """Has backward wait for a loss that is still on its device, if that is affordable, and then call `then`."""
        if not self._faults.poisoned:
            self._loss_wait.wait_in_backward(step.clock, step.turn.expected_backwards, late, losses, then)

    def after_backward(self, step: LoopStep) -> None:
        self._loss_wait.cancel()

    # ---- Gradients and weights ----

    def on_gradients(self, step: LoopStep, only: list[Tensor] | None) -> None:
        """Looks for NaN and Inf in the gradients, before clipping can spread one from a single gradient to all."""
        evidence = step.turn.attached(Evidence)
        if self._faults.poisoned or evidence.suspicious or evidence.earlier:
            return
        readings = step.turn.attached(GradientReadings)
        models = self.context.models
        hunter = self._faults.hunter
        must_read = hunter is not None or self._skipped_in_a_row or self.context.requests.ending
        if must_read and not readings.squares:
            readings.read(only or models.parameter_tensors(), models)
        squares = readings.squares[-1] if readings.squares else None
        if squares is None or (squares.batch.ready() and not squares.bad()):
            return
        with quiet():
            if hunter is not None:
                parameters = only or models.parameter_tensors()
                earlier = evidence.gradient_trail if only else None
                evidence.gradient_trail = hunter.trail(
                    gradients_of(parameters), list(map(id, parameters)), earlier
                )
            if squares.batch.ready() and squares.bad():
                evidence.gradient_origin = self._origins.locate(
                    step, evidence, readings.squares, evidence.gradient_trail
                )

    def before_clipping(self, step: LoopStep, norm: Tensor) -> None:
        readings = step.turn.attached(GradientReadings)
        if not readings.squares and all(batch.ready() for batch in batches_of(readings.clippings)):
            jobs_norm = readings.jobs_norm()
            if jobs_norm is not None and not math.isfinite(jobs_norm):
                readings.read(self.context.models.parameter_tensors(), self.context.models)
                self.on_gradients(step, None)

    def after_update(self, step: LoopStep, update: Update) -> None:
        if not update.skipped:
            self._weights.check(step, step.turn, update)

    # ---- The end of a step, and of the job ----

    def end_step(self, step: LoopStep) -> None:
        for turn in step.turns:
            evidence = turn.attached(Evidence)
            by_hand = turn.updates and not turn.attached(LossReadings).updates
            if by_hand and not evidence.weights:
                self._weights.check(step, turn, turn.updates[0])
            batches = [each.batch for each in (*evidence.weights, *evidence.local)]
            batches += [each.gradients.batch for each in evidence.updates]
            terms = turn.find(TurnTerms)
            if terms is not None:
                batches += batches_of(number for _, number in terms.terms)
            conclude = functools.partial(self._conclude, step, turn, self.context.models.version)
            self.context.pending.add(
                step, batches, conclude, self._weights.account if evidence.weights else None
            )
        self._origins.parameter_names.remember()
        self._loss_wait.cancel()
        self._send_periods()

    def before_exit(self) -> None:
        self._refusals.find_what_ended_it(sys.exc_info()[1], frames.stack())

    def at_exit(self, error: BaseException | None) -> None:
        self._refusals.find_what_ended_it(error, ())
        self.context.pending.collect(wait=True)
        unread = self._weights.check_at_exit()
        if unread and self._sent is not None:
            self._sent = dataclasses.replace(self._sent, last_unread=unread)
            self.context.publisher.put(self._sent)
        self._faults.flush()

    def stop(self) -> bool:
        self._loss_wait.cancel()
        self._faults.flush()
        return True

    def _conclude(self, step: LoopStep, turn: Turn, models_version: int) -> None:
        """Weighs a turn's evidence once its results have come, and reports any fault."""
        assert step.number is not None
        number = max(0, step.number)
        if self._faults.first_step is None:
            self._faults.first_step = number
        evidence = turn.attached(Evidence)
        figures = turn.source.attached(TurnFigures)
        harmed = [key for squares in evidence.weights for key in self._weights.harmed(squares)]
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if figures.skipped else 0
        if self._faults.poisoned:
            self._follow_harm(evidence, harmed, models_version)
            self._weights.note_read(number)
            return
        bad_loss = evidence.loss_origin is not None or not math.isfinite(figures.loss or 0.0)
        if bad_loss and not evidence.earlier:
            evidence.loss_origin = evidence.loss_origin or evidence.hunted_loss_origin()
        if not evidence.suspicious:
            self._origins.read_late(step, turn, evidence)
        if not figures.skipped:
            for readings in evidence.updates:
                self._weights.judge_update(step, evidence, readings)
        if evidence.earlier:
            self._weights.report_span(evidence.earlier, number - 1, number, evidence.earlier_origin)
        elif harmed or bad_loss or evidence.suspicious:
            self._report(turn, number, bad_loss, harmed)
        elif evidence.weights:
            self._weights.note_read(number)

    def _follow_harm(self, evidence: Evidence, harmed: list[int], models_version: int) -> None:
        """Keeps the set of harmed weights current, so that the checks begin again if the job restores its model."""
        faults = self._faults
        if models_version == self.context.models.version:  # Otherwise this step may be a dropped model's.
            faults.harmed &= {id(parameter) for _, parameter in self.context.models.parameters()}
        checked = {key for squares in evidence.weights for key in squares.keys}
        faults.harmed = (faults.harmed - checked) | set(harmed)

    def _report(self, turn: Turn, number: int, bad_loss: bool, harmed: list[int] | None) -> None:
        evidence = turn.attached(Evidence)
        figures = turn.source.attached(TurnFigures)
        only_skipped = figures.skipped and not bad_loss
        if not evidence.weights:
            harmed = None if only_skipped else self._weights.harmed_now()
        explained = evidence.loss_origin is not None if bad_loss else evidence.suspicious
        if harmed and not explained and self._weights.has_gap_before(number):
            self._weights.report_span(harmed, number, reached_loss=number if bad_loss else None)
            return
        self._faults.harmed = set(harmed or ())
        if harmed is not None:
            self._weights.note_read(number)
        held = self._weights.held(harmed)
        reached_loss = bad_loss and not evidence.refused
        bad_terms = [
            name for name, term in turn.attached(TurnTerms).terms if not math.isfinite(value_of(term) or 0.0)
        ]
        harm = weight_harm(
            held,
            loss=reached_loss if reached_loss or figures.loss is not None else None,
            ended=evidence.refused,
            terms=tuple(dict.fromkeys(bad_terms)),
            gradients=evidence.gradients_applied and not figures.skipped,
        )
        origin = evidence.origin(harm, held or [])
        if origin is None:
            return
        if harm.done:
            self._faults.report(origin, harm, number)
        collapsing = self._skipped_in_a_row >= self.context.requests.orders.skips_to_hunt
        if figures.skipped:
            self._faults.report_skip(origin, number, with_script=collapsing)
        # A gradient that was read late may or may not have been repaired by the job.
        unsure = not (harm.done or figures.skipped or evidence.gradients_finite)
        may_recur = harm.done and not harm.parameters and origin.phase != "data"
        self._plan_hunt(origin, number, collapsing or unsure or may_recur)

    def _plan_hunt(self, origin: Origin, number: int, wanted: bool) -> None:
        if origin.hunted:
            self._faults.hunt_succeeded = True
        elif wanted:
            self._faults.unexplained_step = number

    def _send_periods(self) -> None:
        """Tells the rules how often each check runs, whenever that changes."""
        context = self.context
        orders = context.requests.orders
        forced = orders.hunt or 1 in orders.every
        checks = NanChecks(
            context.publisher.rank,
            gradient_period=1 if forced else self._gradients.period,
            weight_period=1 if forced else self._weights.account.period,
            hidden_gradients=context.trainers.hidden_gradients,
            waits_for_loss=forced or self._loss_wait.affordable,
            last_unread=self._sent.last_unread if self._sent else 0,
        )
        if checks != self._sent:
            self._sent = checks
            context.budget.check_period = max(checks.gradient_period, checks.weight_period)
            context.publisher.put(checks)
