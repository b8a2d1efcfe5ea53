"""The formulas for a row's times and input sizes, which attended steps and logged ones share."""

from __future__ import annotations

import operator
from typing import Any

from .column import Seconds, at_least_zero
from .records import DIMENSIONS, ELEMENTS, ROWS, InputSizes
from .routine import PhaseLabels

DATA, GENERATE, FORWARD, BACKWARD, OPTIMIZER, OTHER, VALIDATION = range(7)
PHASE_NAMES = ("data", "generate", "forward", "backward", "optimizer", "loop", "validation")
_ROWS_OF = operator.itemgetter(ROWS)
_ELEMENTS_OF = operator.itemgetter(ELEMENTS)


def input_figures(
    batches: list[int | None], inputs: list[InputSizes], batch_first: bool
) -> tuple[int | None, int | None]:
    """Returns a step's samples, and the elements of its inputs.

    `batches` has the samples that each call of a loader gave, and `inputs` the sizes of each pass.
    """
    size = sum(map(_ELEMENTS_OF, inputs)) or None
    if batches:
        samples = 0 if None in batches else sum(filter(None, batches))
    elif batch_first and inputs and inputs[0][DIMENSIONS] > 1:
        samples = sum(map(_ROWS_OF, inputs))
    else:
        samples = 0
    return samples or None, size


def time_figures(labels: PhaseLabels, seconds: Seconds, spans: list[Seconds]) -> dict[str, Any]:
    """Returns the fields of a step's row that give its time, or their columns for many steps."""
    totals = [0.0] * (VALIDATION + 1)
    starts: dict[int, float] = {}  # When each phase first began.
    elapsed_s = 0.0
    for phase, span in zip(labels.phases, spans):
        if phase not in starts:
            starts[phase] = elapsed_s
        totals[phase] += span
        elapsed_s += span
    figures: dict[str, Any] = {
        "forward_s": totals[FORWARD] if labels.forward_known else None,
        "backward_s": totals[BACKWARD] if BACKWARD in starts else None,
        "optimizer_s": totals[OPTIMIZER] if labels.updated else None,
    }
    if not labels.from_start:
        return figures
    figures["seconds"] = seconds
    figures["data_s"] = totals[DATA]
    if labels.generates:
        figures["generate_s"] = totals[GENERATE]
    figures["loop_s"] = totals[OTHER]
    if VALIDATION in starts:
        figures["validation_s"] = totals[VALIDATION]
    figures["before_backward_s"] = starts.get(BACKWARD)
    if labels.forward_known:
        figures["other_s"] = at_least_zero(seconds - sum(totals[:OTHER]))
        figures["before_forward_s"] = starts.get(FORWARD)
    return figures
