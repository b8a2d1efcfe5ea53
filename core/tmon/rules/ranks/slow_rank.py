"""The rule rank_slow. Ranks keep in step with each other, so the slow one is the last to reach where they meet."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...common.wording import short_time
from ...events import Ended, Status, Step
from ..base import Rule, Scope
from ..performance.data_bound import SLOW_LOADING

_MIN_STEPS = 10
_MIN_S = 0.02


def _lasting_mean(seconds: Sequence[float]) -> float:
    """Returns the lowest of the means of three thirds, which one long wait does not raise.

    A median would not do: a loader's workers deliver together, so most steps may not wait at all.
    """
    third = len(seconds) // 3
    return min(statistics.fmean(seconds[start : start + third]) for start in (0, third, 2 * third))


def _with_update(step: Step, seconds: float | None) -> float | None:
    """Ranks last met as backward ended, so one that is slow to update begins its next step late."""
    return None if seconds is None else seconds + (step.optimizer_s or 0.0)


class _UnsyncedPart(NamedTuple):
    """A part of a step in which ranks may not have waited for each other. On a GPU its time is the device's."""

    seconds: Callable[[Step], float | None]
    usual: Callable[[Sequence[float]], float]
    doing: str
    hint: str
    cause: str = ""


# The shortest comes first, since the ranks of a sharded model, or of one with buffers, already wait in forward.
_PARTS = (
    _UnsyncedPart(
        lambda step: step.data_s, _lasting_mean, "load its batches", "its data and its host", SLOW_LOADING
    ),
    _UnsyncedPart(
        lambda step: _with_update(step, step.before_forward_s),
        statistics.median,
        "get from one backward to the next forward",
        "its data, its host and what it alone does in the loop",
    ),
    _UnsyncedPart(
        lambda step: _with_update(step, step.before_backward_s),
        statistics.median,
        "get from one backward to the next",
        "its device, which may be throttled or shared, and at the size of its batches",
    ),
)


class RankSlow(Rule):
    """One rank takes much longer over a part of each step than the others, which wait for it."""

    name = "rank_slow"
    scope = Scope.LAUNCH
    # It must take `factor` times as long as the others, and `share_of_step` of a step more.
    settings = {"factor": 1.4, "share_of_step": 0.1}
    uses = (Status, Ended)

    def review(self) -> None:
        self.withdraw_all()
        steps = {n: [step for step in rank.recent if step.seconds] for n, rank in self.launch.ranks.items()}
        # The early stages of a pipeline have no loss, and wait for the later ones by design.
        has_loss = {any(step.loss is not None for step in each) for each in steps.values() if each}
        if len(steps) < 2 or len(has_loss) > 1:
            return
        for part in _PARTS:
            if self._judge(part, steps):
                return  # The longer parts of the others hold their wait for it.

    def _judge(self, part: _UnsyncedPart, steps: Mapping[int, Sequence[Step]]) -> bool:
        """Reports the ranks that are slow in this part of a step, and returns whether there are any."""
        times = {}
        for number, own in steps.items():
            known = [seconds for seconds in map(part.seconds, own) if seconds is not None]
            if len(known) >= _MIN_STEPS:
                times[number] = part.usual(known)
        typical = statistics.median_low(times.values()) if times else 0.0
        slow = [number for number, seconds in times.items() if seconds > self._limit_s(number, typical)]
        for number in slow:
            self.report(
                f"Rank {number} takes {short_time(times[number])} to {part.doing}, against {short_time(typical)} on "
                "the others, which wait for it.",
                fix=f"Look at {part.hint}.",
                first=steps[number][0].step,
                step=steps[number][-1].step,
                rank=number,
                names_rank=True,
                variant=str(number),
                worst=times[number],
                limit=typical,
                size=1,
                cause=part.cause,
            )
        return bool(slow)

    def _limit_s(self, rank: int, typical_s: float) -> float:
        margin_s = max(self.settings["share_of_step"] * (self.launch.ranks[rank].step_s or 0), _MIN_S)
        return max(self.settings["factor"] * typical_s, typical_s + margin_s)
