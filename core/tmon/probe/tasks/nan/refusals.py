"""Finds a NaN or Inf that never reaches backward or the update, because the job skips the batch or ends on it."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable
from threading import get_ident
from types import FrameType

from torch import Tensor

from ....events.numerics import Origin
from ...hooks import frames
from ...hooks.internals import next_sequence_nr, quiet
from ...steps.pending import PATIENCE_S, Late
from ...steps.records import LoopStep, Phase
from ...steps.task import Context, Passes
from ..faults import Faults, weight_harm
from ..gradients.gradient_norm import GradientReadings
from . import refused_values
from .evidence import Evidence
from .gradient_origin import GradientOrigins
from .loss_origin import ForwardPass, LossOrigins, SinceBackward
from .weight_check import WeightCheck


class Refusals:
    """Explains a value that the job has refused to train on, from its variables, which still hold that value."""

    def __init__(
        self,
        context: Context,
        faults: Faults,
        losses: LossOrigins,
        gradients: GradientOrigins,
        weights: WeightCheck,
    ) -> None:
        self._context = context
        self._faults = faults
        self._losses = losses
        self._gradients = gradients
        self._weights = weights
        self._looks_left = 3  # For a skipped loss as validation begins. Only those that find none count.
        self._usual_forwards = (
            1  # So many calls of a model with no backward are no reason to look for a loss.
        )

    # ---- A skipped batch ----

    def before_model_call(self, step: LoopStep) -> None:
        """Looks at the previous forward pass, if no backward has followed it."""
        seen = step.attached(Passes).seen
        if self._faults.hunter is not None and seen > 1:
            tested = self._faults.hunter.take_tested()
            if tested is not None and tested.judged is not None:
                self._report_skipped(tested.origin, [tested.judged])
        elif self._look_if_unusual(step, _unused_forwards(step)):
            since = step.attached(SinceBackward)  # The call that begins is the first of the next batch.
            since.passes_before -= 1
            since.first_input -= 1

    def after_batch(self) -> None:
        """Looks at an unused forward pass as the job draws another batch, whose own pass may go unseen."""
        tracker = self._context.tracker
        if tracker.thread == get_ident() and tracker.step is not None and self._faults.hunter is None:
            self._look_if_unusual(tracker.step, _unused_forwards(tracker.step) + 1)

    def _look_if_unusual(self, step: LoopStep, forwards: int) -> bool:
        """Returns whether a skipped loss was found, after so many calls of a model with no backward."""
        if forwards <= self._usual_forwards:
            return False
        found = self._found_skipped_loss(step)
        if not found:
            self._usual_forwards = 2 * forwards - 1  # A skipped batch still makes it more.
        return found

    def before_validation(self) -> None:
        """Looks for a bad loss on which the job left its epoch. It gives up soon: a teacher's pass looks the same."""
        step = self._context.tracker.step
        if step is None or not self._looks_left or self._faults.hunter is not None:
            return
        has_unused_pass = _unused_forwards(step) > 0 and not step.attached(Passes).validated
        if has_unused_pass and not self._found_skipped_loss(step):
            self._looks_left -= 1

    def _found_skipped_loss(self, step: LoopStep) -> bool:
        """Looks for a bad loss of a forward pass that no backward has followed, and reports it."""
        evidence = step.turn.attached(Evidence)
        passes = step.attached(Passes)
        with quiet():
            losses = refused_values.bad_losses(map(frames.variables, frames.stack()), passes.began_nr)
            if not losses or self._faults.poisoned or evidence.suspicious or evidence.earlier:
                return False
            self._explain(step, losses)
        origin = evidence.loss_origin
        evidence.loss_origin = None
        step.attached(SinceBackward).begin(step)
        passes.began_nr = next_sequence_nr()
        self._report_skipped(lambda: origin, [])
        return True

    def _report_skipped(self, origin_of: Callable[[], Origin | None], work: list[Late]) -> None:
        number = self._context.tracker.next_number or 0

        def report() -> None:
            origin = None if self._faults.poisoned else origin_of()
            if origin is not None:
                harmed = self._weights.harmed_now()
                self._faults.harmed = set(harmed or ())
                self._faults.report(origin, weight_harm(self._weights.held(harmed), loss=True), number)

        self._context.pending.add(None, work, report)
        self._context.pending.collect()

    # ---- The job's end ----

    def find_what_ended_it(self, error: BaseException | None, running: Iterable[FrameType]) -> None:
        """Looks for a bad loss, logits or gradient over which the job has raised or exited."""
        tracker = self._context.tracker
        step = tracker.step
        if step is None or self._faults.poisoned or step.turn.attached(Evidence).loss_origin is not None:
            return
        evidence = step.turn.attached(Evidence)
        with quiet():
            tested = self._faults.hunter.take_tested() if self._faults.hunter else None
            evidence.loss_origin = tested.origin() if tested else None
            if evidence.loss_origin is None:
                if tracker.phase is Phase.FORWARD:
                    self._find_refused_result(step, error, running)
                elif step.turn.backwards and refused_values.names_a_bad_value(error):
                    self._find_refused_gradient(step)
            if evidence.loss_origin is not None or evidence.refused:
                evidence.weights.append(self._weights.read_all())  # The model may be gone by the step's end.

    def _find_refused_result(
        self, step: LoopStep, error: BaseException | None, running: Iterable[FrameType]
    ) -> None:
        calls = traceback.walk_tb(None if error is None else error.__traceback__)
        raised = [frames.variables(frame) for frame, _ in calls]
        scopes = [
            *raised[::-1],
            *map(frames.variables, running),
            frames.attributes(sys.modules.get("__main__")),
        ]
        began_nr = step.attached(Passes).began_nr
        results = refused_values.bad_losses(scopes, began_nr)
        if not results and error is not None and raised:
            results = refused_values.rejected_tensors(error, raised[-1], began_nr)
            step.turn.attached(Evidence).refused = bool(results)
        if results:
            self._explain(step, results)

    def _explain(self, step: LoopStep, results: list[Tensor]) -> None:
        if self._faults.hunter is not None:
            step.turn.attached(Evidence).loss_trails.append(self._faults.hunter.trail_of_losses(results))
        self._losses.explain(step, ForwardPass.latest(step, results, next_sequence_nr()))

    def _find_refused_gradient(self, step: LoopStep) -> None:
        evidence = step.turn.attached(Evidence)
        if evidence.gradient_origin is None:
            models = self._context.models
            readings = GradientReadings()
            readings.read(models.parameter_tensors(), models)
            if readings.squares[0].batch.wait(PATIENCE_S) and readings.squares[0].bad():
                evidence.gradient_origin = self._gradients.locate(
                    step, evidence, readings.squares, None, clipped=True
                )
        evidence.refused = evidence.gradient_origin is not None


def _unused_forwards(step: LoopStep) -> int:
    """Counts the calls of a model since the last backward. A step that was attended late has missed its first ones."""
    return step.attached(Passes).seen - max(step.attached(SinceBackward).passes_before, step.turn.backwards)
