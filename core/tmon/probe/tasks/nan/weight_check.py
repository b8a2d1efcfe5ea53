"""Checks the weights after an update, as often as the budget allows, and keeps count of the steps left out."""

from __future__ import annotations

from ....events.numerics import Origin
from ...hooks.internals import quiet
from ...job.models import Held
from ...job.parameters import gradients_of, trained_parameters, updated_by, values_of
from ...job.squares import Squares, squares_cost_s
from ...job.updates import Update
from ...kernels import readable, summarize
from ...steps.pending import PATIENCE_S
from ...steps.records import LoopStep, Turn
from ...steps.task import Context
from ..faults import Faults, weight_harm
from .evidence import Evidence, UpdateReadings
from .gradient_origin import GradientOrigins


class WeightCheck:
    """Reads the trained weights, and knows since when they have not been read."""

    def __init__(self, context: Context, faults: Faults, origins: GradientOrigins) -> None:
        self.account = context.budget.open(every_step_share=0.25, periodic_share=0.08)
        self._context = context
        self._faults = faults
        self._origins = origins
        self._version = -1
        self._read_at: int | None = None  # The clock of the last step on which reading them was started.
        self._finite_after: int | None = None  # The last step after which they were seen to be finite.

    def begin_step(self, step: LoopStep) -> None:
        requests = self._context.requests
        # A viewer that is about to leave must not do so with steps unchecked.
        self.account.due(step.clock, requests.ending or requests.orders.forces(step.clock))
        if self._read_at is None:
            self._read_at = step.clock - 1

    def _was_left_out(self, clock: int) -> bool:
        """Whether the weights have not been read since the step before this one."""
        return self._read_at is None or self._read_at < clock - 1

    def check(self, step: LoopStep, turn: Turn, update: Update) -> None:
        """Starts to read the weights after an update, if that is due or the turn is suspect."""
        evidence = turn.attached(Evidence)
        models = self._context.models
        hunter = self._faults.hunter
        if not (self.account.running or hunter or evidence.suspicious):
            return
        with self.account, quiet():
            # Another optimizer may have stepped on a step that was left out.
            reads_all = self._was_left_out(step.clock) and not evidence.suspicious
            parameters = trained_parameters(models) if reads_all else updated_by(update, models)
            squares = Squares(values_of(parameters, models), list(map(id, parameters)))
        self._read_at = step.clock
        evidence.weights.append(squares)
        if self._version != models.version:
            self._version = models.version
            self.account.estimate_s = squares_cost_s(parameters)
        ready = squares.batch.ready()
        if self._faults.poisoned or evidence.earlier or not (ready or hunter):
            return
        with quiet():
            if ready and evidence.gradient_origin is None and not self.harmed(squares):
                return
            values = values_of(parameters, models)
            grads = gradients_of(parameters)
            trails = [hunter.trail(tensors, squares.keys) if hunter else None for tensors in (values, grads)]
            readings = UpdateReadings(squares, trails[0], Squares(grads, squares.keys), trails[1])
            if ready and readings.gradients.batch.wait(PATIENCE_S):
                self.judge_update(step, evidence, readings)
            else:
                evidence.updates.append(readings)

    def judge_update(self, step: LoopStep, evidence: Evidence, readings: UpdateReadings) -> None:
        """Tells a gradient that was applied from one that the job repaired, and from a bad update."""
        harmed = self.harmed(readings.weights)
        if not harmed and evidence.gradient_origin is None:
            return
        if harmed and evidence.weight_origin is None and readings.weight_trail is not None:
            evidence.weight_origin = readings.weight_trail.origin(harmed)
        if self._context.trainers.engine is not None:
            return
        bad = readings.gradients.bad()
        if bad:
            evidence.gradients_applied = True
        evidence.gradients_finite = bool(readings.gradients.read()) and not bad
        if evidence.gradients_finite and harmed:
            evidence.gradient_origin = None  # The job repaired them, so they are not what did the harm.
        if bad and not evidence.suspicious:
            squares = [readings.gradients]
            trail = readings.gradient_trail
            evidence.gradient_origin = self._origins.locate(step, evidence, squares, trail, clipped=True)

    def harmed(self, squares: Squares) -> list[int]:
        """Returns the ids of the parameters that went bad. One that holds -Inf on purpose counts only for a NaN."""
        bad = squares.bad()
        masks = self._faults.masks
        if not bad or not masks:
            return bad
        masked = {id(p): readable(p) for held, p in self._context.models.parameters() if held.name in masks}
        return [key for key in bad if (mask := masked.get(key)) is None or summarize(mask).nan]

    def read_all(self) -> Squares:
        """Starts to read every trained weight. Call it inside `quiet`."""
        parameters = trained_parameters(self._context.models)
        return Squares(values_of(parameters, self._context.models), list(map(id, parameters)))

    def harmed_now(self) -> list[int] | None:
        """Checks the weights at once, and returns the ids of the bad ones.

        None if the job has dropped its model, or the device does not answer.
        """
        squares = self.read_all()
        return self.harmed(squares) if squares.batch.wait(PATIENCE_S) and squares.read() else None

    def look_for_earlier_harm(self, step: LoopStep, evidence: Evidence) -> None:
        """Notes weights that were bad before this forward pass.

        That cannot wait, since this turn's update will put NaNs in all of the optimizer's state.
        """
        if self._was_left_out(step.clock):
            evidence.earlier = self.harmed_now() or []
            if evidence.earlier:
                evidence.earlier_origin = self._origins.from_weights(self.held(evidence.earlier) or [])

    def check_at_exit(self) -> int:
        """Reads the weights if the last steps were left out. Returns the number of steps that stay unchecked."""
        tracker = self._context.tracker
        last = (tracker.next_number or 0) - 1
        evidence = tracker.step.turn.find(Evidence) if tracker.step is not None else None
        has_a_fault = evidence is not None and (evidence.suspicious or bool(evidence.earlier))
        if self._faults.poisoned or has_a_fault or not self.has_gap_before(last + 1):
            return 0
        with quiet():
            harmed = self.harmed_now()
            if harmed:
                self.report_span(harmed, last, reached_loss=None)
        return last + 1 - self._first_unread() if harmed is None else 0

    def note_read(self, number: int) -> None:
        self._finite_after = number

    def has_gap_before(self, number: int) -> bool:
        return self._first_unread() < number

    def _first_unread(self) -> int:
        if self._finite_after is None:
            return self._faults.first_step or 0
        return self._finite_after + 1

    def report_span(
        self, harmed: list[int], last: int, reached_loss: int | None, origin: Origin | None = None
    ) -> None:
        """Reports weights that went bad on one of the steps whose own checks were left out."""
        held = self.held(harmed)
        if not held:
            return
        first = min(last, self._first_unread())
        self._faults.harmed = set(harmed)
        self.note_read(last)
        harm = weight_harm(held, loss=None if reached_loss is None else True, loss_step=reached_loss)
        self._faults.report(
            origin or self._origins.from_weights(held), harm, max(0, last), since=max(0, first)
        )

    def held(self, ids: list[int] | None) -> list[Held] | None:
        """Returns the parameters of these ids, in the models' order. None stays None."""
        if not ids:
            return None if ids is None else []
        wanted = set(ids)
        return [held for key, held in self._origins.parameter_names.by_id().items() if key in wanted]
