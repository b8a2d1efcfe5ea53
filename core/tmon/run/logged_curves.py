"""Picks a run's loss, gradient norm and learning rate out of all that its files have logged."""

from __future__ import annotations

from collections.abc import Callable

from ..common import metric_names as names
from .metric_history import Track
from .metrics import MetricStore


class LoggedCurves:
    """The curves of one run's files. What a relaunch has replaced is gone from them."""

    def __init__(self, store: MetricStore, run: str) -> None:
        self.histories = store.logged(run)

    @property
    def longest(self) -> int:
        """The number of values of the metric that has the most."""
        return max(map(len, self.histories.values()), default=0)

    @property
    def thinned(self) -> bool:
        return any(history.thinned for history in self.histories.values())

    def track(self, split: str, is_wanted: Callable[[str], bool]) -> Track | None:
        """Every value of the metric that has the most, among those of this split whose name is wanted."""
        wanted = (
            history for (own, name), history in self.histories.items() if own == split and is_wanted(name)
        )
        longest = max(wanted, key=len, default=None)
        return longest.by_step() if longest else None

    def loss(self, split: str = "train") -> Track | None:
        """The total loss, under whichever name the log gives it. A log's only loss is its total."""
        losses = {name for _, name in self.histories if names.is_loss(name) and name != "objf"}
        return self.track(
            split, lambda name: name in losses and (names.is_main_objective(name) or len(losses) == 1)
        )

    def grad_norm(self) -> Track | None:
        return self.track("train", names.is_grad_norm)

    def learning_rate(self) -> Track | None:
        return self.track("train", names.is_learning_rate)

    def loss_scale(self) -> Track | None:
        return self.track("train", lambda name: name in ("grad_scale", "loss_scale"))
