"""Finds a NaN that the train loss does not show, as where Hugging Face's Trainer has logged it as 0.0."""

from __future__ import annotations

import math

from ...events import Metric, MetricUpdate
from ...events.files import place_in_words
from ...run.logged_curves import LoggedCurves
from ...run.metric_history import Track
from ..base import Rule, Scope

_VARIANT = "hidden"


class HiddenNaN(Rule):
    """A NaN or Inf has reached the loss, a gradient, a parameter or a buffer.

    The Trainer leaves NaN and Inf out of the loss that it logs, so with nothing else left it logs 0.0. A loss may
    also be 0.0 by rounding, and a gradient norm NaN on a step that a GradScaler skips. It takes both.
    """

    name = "non_finite"
    severity = "error"
    scope = Scope.FILES
    uses = (Metric, MetricUpdate)

    def review(self) -> None:
        self.withdraw(variant=_VARIANT)
        curves = LoggedCurves(self.run.metrics, self.context.name)
        loss = curves.loss()
        if loss is None:
            self._judge_by_validation(curves.loss("valid"))
            return
        if 0.0 not in loss.values or not math.isfinite(sum(filter(None, loss.values))):
            return
        zeros = {
            (loss.epochs[at], loss.withins[at]): at for at, value in enumerate(loss.values) if value == 0.0
        }
        other_curves = {
            "the gradient norm": curves.grad_norm(),
            "the validation loss": curves.loss("valid"),
            "the mean of the logits": curves.track("train", lambda name: name.startswith("logits/")),
        }
        for what, track in other_curves.items():
            at = None if track is None else _first_beside_a_nan(track, zeros)
            if at is not None:
                self._report(loss.metric(at), what)
                return

    def _judge_by_validation(self, valid: Track | None) -> None:
        """Reports a NaN in the last validation of a log that has no train loss to show it."""
        last = valid.metric(len(valid.values) - 1) if valid is not None and valid.values else None
        if last is not None and last.value is not None and math.isnan(last.value):
            self.report(
                f"The valid {last.metric} is nan at {place_in_words(last)}.",
                "The log has no train loss to show whether the weights are NaN too.",
                severity="warning",
                step=last.step,
                variant=_VARIANT,
                source=last.source,
                details=(last.text,),
            )

    def _report(self, zero: Metric, what: str) -> None:
        self.report(
            f"The train loss is exactly 0.0 at {place_in_words(zero)}, and {what} is nan.",
            "Hugging Face's Trainer logs a NaN loss as 0.0; logging_nan_inf_filter=False shows it.",
            "The log does not say where that began.",
            step=zero.step,
            variant=_VARIANT,
            source=zero.source,
            details=(zero.text,),
        )


def _first_beside_a_nan(track: Track, zeros: dict[tuple[float, float], int]) -> int | None:
    """The first of the zeros at whose place this track has a NaN."""
    for at, value in enumerate(track.values):
        place = track.epochs[at], track.withins[at]
        if value is not None and math.isnan(value) and place in zeros:
            return zeros[place]
    return None
