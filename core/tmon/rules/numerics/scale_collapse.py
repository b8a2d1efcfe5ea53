"""The rule `scale_collapse`, for a job with a probe."""

from __future__ import annotations

from ...common.wording import number
from ...events.numerics import NanChecks, Origin, SkippedUpdate
from ..base import Rule, StepRow
from . import origins

# Before its first update, a scaler has to find its scale, which takes this many times as many skips.
_PATIENCE_AT_THE_START = 2.5


def _tells_more(known: Origin | None, than: Origin) -> bool:
    """Returns whether the known origin is from a hunt, or has a script, where the other is not or has none."""
    if known is None:
        return False
    return (known.hunted and not than.hunted) or (known.script is not None and than.script is None)


class ScaleCollapse(Rule):
    """The loss scaler skips update after update, and its scale keeps falling.

    GradScaler skips a few steps to find its scale, and one now and then ever after. That is healthy.
    """

    name = "scale_collapse"
    severity = "error"
    settings = {"skipped_in_a_row": 12}
    needs = (NanChecks,)
    uses = (SkippedUpdate,)

    def __init__(self) -> None:
        self._good_scale = 0.0  # The highest at which a step was taken.
        # The step on which the scale began to fall, and the scale then.
        self._fall: tuple[int, float] | None = None
        self._streak = 0
        self._skipped = 0
        self._origin: Origin | None = None
        self._collapsing = False

    def on_fact(self, fact: NanChecks | SkippedUpdate) -> None:
        if isinstance(fact, SkippedUpdate) and not _tells_more(self._origin, than=fact.origin):
            self._origin = fact.origin

    def on_step(self, step: StepRow) -> None:
        scale = step.scale
        if scale is None:
            return
        if not step.skipped:
            self._note_update(scale)
            return
        self._fall = self._fall or (step.step, scale)
        self._streak += 1
        self._skipped += 1
        limit: float = self.settings["skipped_in_a_row"]
        if self._good_scale:
            is_tiny = scale < min(1.0, self._good_scale / 2**12)
        else:
            limit *= _PATIENCE_AT_THE_START
            is_tiny = scale < 1e-3 and self._streak >= 3
        if is_tiny or self._streak >= limit:
            self._collapsing = True
        if self._collapsing:
            self._report(step.step, scale, *self._fall)

    def _note_update(self, scale: float) -> None:
        self._streak = 0
        if scale >= self._good_scale / 4:
            self._fall = None
            self._skipped = 0
            self._origin = None
            self._collapsing = False
        self._good_scale = max(self._good_scale, scale)

    def _report(self, step: int, scale: float, first: int, first_scale: float) -> None:
        origin = self._origin
        self.report(
            f"The loss scale has fallen from {number(first_scale)} to {number(scale)} since step {first:,}, and "
            f"{self._skipped:,} steps were skipped ({self._streak:,} in a row), so the model is not learning.",
            "A gradient is NaN or Inf at any scale."
            if origin is None
            else f"The cause: {origins.clause(origin)}.",
            origins.HOW_TO_HUNT if origin is None else origins.advice(origin),
            first=first,
            count=self._skipped,
            total=step - first + 1,
            worst=scale,
            size=1,
            point=scale,
            **(origins.finding_fields(origin) if origin else {}),
        )
