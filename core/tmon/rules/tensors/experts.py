"""The rule expert_collapse."""

from __future__ import annotations

from dataclasses import dataclass

from ...common.wording import listed
from ...events import ExpertLoad, LayerLoad
from ..base import DONE, IDLE, Coverage, Rule

_MIN_READINGS = 3
_MIN_TOKENS_PER_EXPERT = 10
_MAX_DETAILS = 50


@dataclass(slots=True)
class _Streak:
    """One layer's load, added up over the readings in a row on which the same few experts took nearly all of it."""

    first_step: int
    load: LayerLoad
    readings: int = 1


class ExpertCollapse(Rule):
    """A few experts of a mixture take nearly all tokens, lastingly."""

    name = "expert_collapse"
    settings = {"share": 0.9, "steps": 100}
    uses = (ExpertLoad,)
    kind = "tensors"

    def __init__(self) -> None:
        self._streaks: dict[str, _Streak] = {}
        self._has_experts = False

    def on_fact(self, fact: ExpertLoad) -> None:
        self._has_experts = True
        for load in fact.layers:
            self._add(load, fact.step)
        lasting = [each for each in self._streaks.values() if self._has_lasted(each, fact.step)]
        if lasting:
            self._report(lasting, max(len(fact.layers), len(lasting)))
        else:
            self.clear()

    def _add(self, load: LayerLoad, step: int) -> None:
        streak = self._streaks.pop(load.module, None)
        if not self._is_collapsed(load):
            return
        self._streaks[load.module] = _Streak(step, load)
        if streak is not None and len(streak.load.counts) == len(load.counts):
            # Batches of one kind each may go to different experts, which is specialisation.
            counts = [sum(pair) for pair in zip(streak.load.counts, load.counts)]
            total = LayerLoad(load.module, streak.load.tokens + load.tokens, counts)
            if self._is_collapsed(total):
                self._streaks[load.module] = _Streak(streak.first_step, total, streak.readings + 1)

    def _is_collapsed(self, load: LayerLoad) -> bool:
        busiest = _busiest(load)
        return 2 * len(busiest) <= len(load.counts) and _share_of(busiest, load) >= self.settings["share"]

    def _has_lasted(self, streak: _Streak, step: int) -> bool:
        has_enough_tokens = streak.load.tokens >= _MIN_TOKENS_PER_EXPERT * len(streak.load.counts)
        is_long = streak.readings >= _MIN_READINGS and step - streak.first_step >= self.settings["steps"]
        return has_enough_tokens and is_long

    def _report(self, streaks: list[_Streak], layers: int) -> None:
        worst = max(streaks, key=lambda each: _share_of(_busiest(each.load), each.load))
        load = worst.load
        busiest = _busiest(load)
        share = _share_of(busiest, load)
        others = f" That holds for {len(streaks):,} of {layers:,} layers." if layers > 1 else ""
        self.report(
            f"In {load.module}, {len(busiest):,} of {len(load.counts):,} experts have taken {share:.0%} of the "
            f"tokens since step {worst.first_step:,}.{others}",
            "The other experts hardly train, so most of those parameters are wasted.",
            "Add a load-balancing loss, or raise its coefficient. In Transformers it needs output_router_logits=True.",
            first=min(each.first_step for each in streaks),
            count=len(streaks),
            total=layers,
            worst=share,
            limit=self.settings["share"],
            size=3.5,
            details=tuple(_describe(each.load) for each in streaks[:_MAX_DETAILS]),
        )

    def coverage(self) -> Coverage:
        if self._streaks and self.finding() is None:
            return Coverage(
                "pending",
                f"A few experts take most tokens, which takes {self.settings['steps']:g} steps to judge.",
            )
        return DONE if self._has_experts else IDLE


def _busiest(load: LayerLoad) -> list[int]:
    """Returns the busiest quarter of the experts, or as many as each token goes to if that is more."""
    per_token = round(sum(load.counts) / max(1, load.tokens))
    ranked = sorted(range(len(load.counts)), key=lambda expert: -load.counts[expert])
    return sorted(expert for expert in ranked[: max(1, per_token, len(ranked) // 4)] if load.counts[expert])


def _share_of(experts: list[int], load: LayerLoad) -> float:
    return sum(load.counts[expert] for expert in experts) / max(1, sum(load.counts))


def _describe(load: LayerLoad) -> str:
    busiest = _busiest(load)
    names = listed([f"expert {expert}" for expert in busiest])
    return f"{load.module}: {_share_of(busiest, load):.0%} go to {names}."
