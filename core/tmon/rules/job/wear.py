"""Units that die or saturate in the course of reinforcement learning, as they do in runs that learn well."""

from __future__ import annotations

from collections.abc import Hashable

from .causes import CausalLedger
from .rule import LossKind, Rule

_FIRST_STEPS = 10
_USUAL = "This is common in reinforcement learning, and matters only if the reward has stopped rising."


class WearRule(Rule):
    """A rule on a fault that moving targets and large returns also bring about."""

    def __init__(self, ledger: CausalLedger) -> None:
        super().__init__(ledger)
        self._rewarded = False

    def on_loss_kind(self, curve: Hashable, kind: LossKind) -> None:
        self._rewarded |= kind.rewarded

    def _verdict(self, first: int, advice: str, total: bool = False) -> tuple[str, str]:
        """The severity and the last sentence. A fault that is `total`, or there from the start, is never usual."""
        usual = self._rewarded and first > _FIRST_STEPS and not total
        return ("info", _USUAL) if usual else ("warning", advice)
