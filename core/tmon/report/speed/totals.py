"""Sums over the steps of one rank."""

from __future__ import annotations

import copy
import math
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress, repeat

from ...run.steps import StepLog

_UNSETTLED_STEPS = 4  # The latest rows may yet be replaced.
_PHASES = ("data", "generate", "forward", "backward", "optimizer", "validation", "loop")
_FIELDS = (
    *(f"{phase}_s" for phase in _PHASES),
    *("seconds", "other_s", "epoch_wait_s", "compile_s", "gc_s", "device_memory_bytes", "loss"),
)


class Totals:
    """The seconds of the steps whose whole time is known. The phases are those of `SampledTime.phase`."""

    def __init__(self) -> None:
        self.steps = 0
        self.seconds = 0.0
        self.phases: dict[str, float] = defaultdict(float)
        self.gc_s = 0.0
        self.compile_s = 0.0
        self.epoch_wait_s = 0.0
        # The steps on which only the update or backward was seen, as in a compiled function.
        self.hidden_passes = 0
        self.on_gpu = False
        self.has_loss = False
        self.is_itemised = False  # Older recordings do not tell validation or collections from the rest.

    def add(self, log: StepLog, start: int, stop: int) -> None:
        for columns in log.columns(_FIELDS, start, stop):
            is_timed = [0 <= seconds < math.inf for seconds in columns.get("seconds", ())]
            if not all(is_timed):
                columns = {name: list(compress(values, is_timed)) for name, values in columns.items()}
            if any(is_timed):
                self._add_columns(columns)

    def _add_columns(self, columns: Mapping[str, Sequence[float]]) -> None:
        """Adds steps that all have the same fields."""
        seconds = columns["seconds"]
        self.steps += len(seconds)
        self.seconds += sum(seconds)
        for phase in _PHASES:
            self.phases[phase] += sum(columns.get(f"{phase}_s", ()))
        if "loop_s" not in columns:
            pairs = zip(columns.get("other_s", ()), columns.get("validation_s", repeat(0.0)))
            self.phases["loop"] += sum(
                other - validation for other, validation in pairs if other > validation
            )
        self.epoch_wait_s += sum(columns.get("epoch_wait_s", ()))
        compile_s = columns.get("compile_s", [0.0] * len(seconds))
        self.compile_s += sum(map(min, compress(compile_s, compile_s), compress(seconds, compile_s)))
        # The collections of a step that compiles are nearly all the compiler's, and go when it does.
        rows = zip(columns.get("gc_s", ()), seconds, compile_s)
        self.gc_s += sum(min(gc_s, step_s) for gc_s, step_s, compiled in rows if gc_s and not compiled)
        if "forward_s" not in columns and ("loop_s" in columns or "other_s" in columns):
            self.hidden_passes += len(seconds)
        self.on_gpu |= "device_memory_bytes" in columns
        self.has_loss |= "loss" in columns
        self.is_itemised |= "gc_s" in columns

    def mean_s(self, *phases: str) -> float:
        return sum(self.phases[phase] for phase in phases) / self.steps


# For each log, the number of the last step that has been added up, and the sums. A screen asks again and again.
_settled: weakref.WeakKeyDictionary[StepLog, tuple[int, Totals]] = weakref.WeakKeyDictionary()


def totals_of(log: StepLog, most_steps: int) -> Totals:
    """Returns the sums over a log, reading at most its latest `most_steps`.

    The steps that earlier calls have read stay in the sums, even if the log has dropped them.
    """
    last, totals = _settled.get(log) or (-1, Totals())
    first = max(log.count_up_to(last), len(log) - most_steps)
    unsettled = max(first, len(log) - _UNSETTLED_STEPS)
    if unsettled > first:
        totals.add(log, first, unsettled)
        _settled[log] = log[unsettled - 1].step, totals
    totals = copy.deepcopy(totals)
    totals.add(log, unsettled, len(log))
    return totals
