"""The rule recompiling."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass

from ...common.wording import short_time
from ...events import Compiled
from ..base import Rule, StepRow

_SETTLED_STEPS = 100
_SETTLED_GAPS = 4
_MAX_FUNCTIONS = 1000
_RECENT_STEPS = 4096


@dataclass(slots=True)
class _History:
    """The compilations of one function. Those of one step, as for each layer of a model, count once."""

    first: int
    last: int
    steps: int = 1
    seconds: float = 0.0
    gave_up: bool = False


class Recompiling(Rule):
    """torch.compile keeps compiling one function, or has given up on it.

    It gives one finding for the job, about the function that was last at fault.
    """

    name = "recompiling"
    # A healthy job compiles for its first shapes, for any shapes, for validation, and for a last short batch.
    settings = {"steps": 8}
    uses = (Compiled,)
    judges_logs = False

    def __init__(self) -> None:
        # The time at which each recent step ended, and its number.
        self._ends: deque[tuple[float, int]] = deque(maxlen=_RECENT_STEPS)
        self._waiting: list[Compiled] = []  # Those that may be of steps whose rows have not come.
        self._functions: dict[tuple[str, int], _History] = {}
        self._blamed: _History | None = None

    def on_fact(self, fact: Compiled) -> None:
        if not fact.times:
            return
        if fact.gave_up or (self._ends and self._ends[-1][0] >= fact.times[-1]):
            self._add(fact)
        else:
            self._waiting.append(fact)

    def on_step(self, step: StepRow) -> None:
        self._ends.append((step.time, step.step))
        while self._waiting and self._waiting[0].times[-1] <= step.time:
            self._add(self._waiting.pop(0))
        history = self._blamed
        if history is None or history.gave_up:
            return
        gap = (history.last - history.first) / history.steps
        if step.step - history.last > max(_SETTLED_STEPS, _SETTLED_GAPS * gap):
            self._blamed = None
            history.first = step.step
            history.steps = 0
            history.seconds = 0.0
            self.clear()

    def _step_at(self, time: float) -> int:
        """Returns the step that was under way at this time. What came before the attach counts under the first."""
        at = bisect_left(self._ends, (time, 0))
        if at < len(self._ends):
            return self._ends[at][1]
        return self._ends[-1][1] + 1 if self._ends else self.context.step or 0

    def _add(self, compiled: Compiled) -> None:
        if len(self._functions) > _MAX_FUNCTIONS:
            self._functions.clear()
        steps = sorted(set(map(self._step_at, compiled.times)))
        history = self._functions.setdefault(compiled.part, _History(steps[0], steps[0]))
        history.steps += len([step for step in steps if step > history.last])
        history.last = max(history.last, steps[-1])
        history.seconds += compiled.seconds
        worse_is_known = self._blamed is not None and self._blamed.gave_up
        history.gave_up |= compiled.gave_up
        if (history.gave_up or history.steps >= self.settings["steps"]) and not worse_is_known:
            self._blamed = history
            self._report(compiled, history)

    def _report(self, compiled: Compiled, history: _History) -> None:
        what = compiled.function
        if compiled.source:
            what += f" ({os.path.basename(compiled.source)})"
        if history.gave_up:
            seen = f"has given up on {what} after compiling it too often, so new cases of it run uncompiled"
        else:
            seen = (
                f"keeps compiling {what}: on {history.steps:,} steps since step {history.first:,}, which has taken "
                f"{short_time(history.seconds)}"
            )
        self.report(
            f"torch.compile {seen}.",
            f"Its reason: {compiled.reason.rstrip('.')}." if compiled.reason else "",
            advice(compiled.reason),
            step=history.last,
            first=history.first,
            source=compiled.source,
            size=1,
            explains=("slowdown",),
        )


def advice(reason: str) -> str:
    """Returns the fix for a recompilation, given Dynamo's reason for it."""
    if "size mismatch" in reason or ".size()" in reason:
        fix = "Pad the inputs to a few shapes, or compile with dynamic=True."
    else:
        fix = "Keep what changes in a tensor, or out of the compiled code."
    return f"{fix} TORCH_LOGS=recompiles shows each time."
