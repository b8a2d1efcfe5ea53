"""The rule overfitting: validation has worsened for several rounds while training improves."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

from ...common.metric_names import is_main_objective
from ...common.wording import counted, number
from ...events import Metric, MetricUpdate, ReinforcementLearning
from ...run.metric_sheet import Sheet
from ..base import Rule, Scope

_MIN_CHANGE = 0.01  # Of the best value.
_MAX_METRICS = 4


class Overfitting(Rule):
    """Validation worsens while training improves.

    It judges the metric by which the run picks its best checkpoint, or else the first that was validated.
    """

    name = "overfitting"
    severity = "info"
    scope = Scope.LAUNCH | Scope.FILES
    settings = {"rounds": 3}
    uses = (Metric, MetricUpdate)

    def __init__(self) -> None:
        self._rounds = max(2, round(self.settings["rounds"]))
        self._validated = False  # Since the last review.

    def on_fact(self, fact: Any) -> None:
        if getattr(fact, "split", None) != "train":
            self._validated = True

    def review(self) -> None:
        if self._validated:
            self._validated = False
            self.withdraw()
            if not self.latest(ReinforcementLearning):
                self._judge()

    def _judge(self) -> None:
        store = self.run.metrics
        run = self.context.name
        histories = store.histories(run)
        held_out = {
            name for (split, name), each in histories.items() if split != "train" and len(each) > self._rounds
        }
        names = [name for name in store.metrics(run) if name in held_out] if held_out else []
        losses = [name for split, name in histories if split == "train" and is_main_objective(name)]
        for name, by_step in itertools.product(names[:_MAX_METRICS], (False, True)):
            sheet = store.sheet(run, name, by_step)
            rounds = _finite(sheet, sheet.judged)
            if sheet.judged == "train" or sheet.best is None or len(rounds) <= self._rounds:
                continue
            training = (
                sheet if "train" in sheet.values or not losses else store.sheet(run, losses[0], by_step)
            )
            if _worsened(rounds, sheet.best, self._rounds) and _improved(training, sheet.places[sheet.best]):
                self._report(sheet, name, sheet.best, rounds)
            return

    def _report(self, sheet: Sheet, name: str, best_at: int, rounds: Sequence[tuple[int, float]]) -> None:
        best = sheet.cell(sheet.judged, best_at)
        last = sheet.cell(sheet.judged, rounds[-1][0])
        assert best is not None and last is not None
        epochs = [sheet.epochs[at] for at, _ in rounds]
        by_epoch = best.step is None or (best.epoch is not None and len(set(epochs)) == len(epochs))
        place = f"epoch {best.epoch}" if by_epoch else f"step {best.step:,}"
        split = "validation" if sheet.judged == "valid" else "test"
        since = counted(sum(at > best_at for at, _ in rounds), "round")
        self.report(
            f"The {split} {name} was best at {place} ({number(best.value, 4)}), and has worsened to "
            f"{number(last.value, 4)} in the {since} since, while training improves:",
            "the model is memorising its training data.",
            f"Keep the checkpoint of {place}, and stop earlier, or add data or regularisation.",
            first=best.step,
            step=last.step,
            source=best.source or None,
            size=1,
        )


def _finite(sheet: Sheet, split: str) -> list[tuple[int, float]]:
    """A split's finite values, each with its row, turned so that lower is better."""
    sign = -1 if sheet.higher_is_better else 1
    values = sheet.values.get(split, ())
    return [
        (at, sign * value) for at, value in enumerate(values) if value is not None and math.isfinite(value)
    ]


def _worsened(rounds: Sequence[tuple[int, float]], best_at: int, least: int) -> bool:
    """Whether validation has worsened by more than its noise: how much the curve turns from round to round."""
    best = next(value for at, value in rounds if at == best_at)
    after = [value for at, value in rounds if at > best_at]
    if len(after) < least:
        return False
    values = [value for _, value in rounds]
    turns = [abs(a - 2 * b + c) for a, b, c in zip(values, values[1:], values[2:])][-max(len(after), 10) :]
    noise = statistics.median_low(turns)
    steady = all(a < b for a, b in itertools.pairwise(values[-least - 1 :]))
    worse = after[-1] - best if steady else min(after[-least:]) - best
    return worse > max(_MIN_CHANGE * abs(best), noise * (1.5 if steady else 3))


def _improved(training: Sheet, since: tuple[float, ...]) -> bool:
    values = _finite(training, "train")
    later = [value for at, value in values if training.places[at] > since]
    earlier = [value for at, value in values if training.places[at] <= since]
    if not later or not earlier:
        return False
    count = max(1, len(later) // 3)
    # A loss that fell steeply into the best round has a long mean far above where it stood then.
    before = min(statistics.fmean(earlier[-count:]), statistics.fmean(earlier[-max(1, count // 4) :]))
    now = statistics.fmean(later[-count:])
    return before - now > _MIN_CHANGE * abs(before)
