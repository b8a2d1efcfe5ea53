"""The built-in rule grad_spike."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from ..course import spikes
from .causes import CausalLedger
from .curves import Curves
from .rule import CurvePoint, LossKind, Rule

_FIRST_STEPS = 10  # Their norms are often large, and would hide a spike for the whole window.
_LEAST_HISTORY = 20
_LONGEST_SPIKE = 20


@dataclass(slots=True)
class _NormHistory:
    """One optimizer's gradient norms."""

    recent: deque[float] = field(default_factory=lambda: deque(maxlen=spikes.WINDOW))
    seen: int = 0
    supervised: bool = True
    converged: bool = False
    level: float = math.inf
    bound: float = math.inf
    highest: float = 0.0  # Of `recent`, or a little more.
    high: list[CurvePoint] = field(default_factory=list)  # The spike under way.

    def set_bound(self) -> None:
        self.level, self.bound = spikes.bound(self.recent, self.converged or not self.supervised)
        self.highest = max(self.recent)


class GradientSpikes(Rule):
    """Holds each optimizer's gradient norm against its own past."""

    NAMES = ("grad_spike",)

    def __init__(self, ledger: CausalLedger) -> None:
        super().__init__(ledger)
        self._curves = Curves(_NormHistory)
        self._found = 0

    def on_loss_kind(self, curve: Hashable, kind: LossKind) -> None:
        self._curves[curve].supervised = kind.supervised

    def on_point(self, point: CurvePoint) -> None:
        norm = point.grad_norm
        if norm is None or point.skipped or not 0 < norm < math.inf:
            return
        history = self._curves[point.curve]
        history.seen += 1
        if norm > history.bound and not history.high:
            history.set_bound()
        if norm > history.bound:
            history.high.append(point)
            self._report(history)
            if len(history.high) >= _LONGEST_SPIKE:  # It has not come back, so this is its level now.
                self._curves[point.curve] = _NormHistory(supervised=history.supervised)
        elif history.seen > _FIRST_STEPS:
            history.high = []
            history.recent.append(norm)
            if len(history.recent) >= _LEAST_HISTORY and (history.seen % 16 == 0 or norm > history.highest):
                history.converged = point.loss is not None and abs(point.loss) < spikes.CONVERGED_LOSS
                history.set_bound()

    def _report(self, history: _NormHistory) -> None:
        first, worst = history.high[0], max(point.grad_norm or 0.0 for point in history.high)
        self._found += len(history.high) == 1
        if self._found > spikes.MOST_FINDINGS:
            return
        norm = f"the gradient norm of {first.label}" if first.label else "the gradient norm"
        self._ledger.report(
            "grad_spike",
            "warning",
            None,
            history.high[-1].step,
            spikes.message(norm, f"Step {first.step:,}", history.level, worst),
            first=first.step,
            variant=f"{first.step} {first.label}".strip(),
            worst=worst,
            limit=history.bound,
            size=2,
            cause=spikes.cause(first.step),
        )
