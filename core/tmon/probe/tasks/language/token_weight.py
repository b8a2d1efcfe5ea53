"""Reads how much one token of a micro-batch weighs in the step's gradient."""

from __future__ import annotations

from torch import Tensor

from ...job.loss_graph import Node
from ...job.token_inputs import IGNORED
from ...kernels import Batch
from ..batch.targets import Targets
from ..inspect.gradient_hooks import GradientHooks
from ..inspect.loss_kinds import takes_mean


class TokenWeight:
    """Reads the gradient that reaches the node of `nll_loss`. Make it before backward, and seal `batch` after."""

    def __init__(self, hooks: GradientHooks, node: Node, targets: Targets) -> None:
        self.batch = Batch()
        self._is_mean = takes_mean(node)
        self._targets = targets
        self._slots: list[int] = []
        hooks.add(node, 0, self._on_gradient)

    def _on_gradient(self, gradient: Tensor) -> None:
        if self._slots:
            return
        counted = self._targets.ids != IGNORED
        if gradient.numel() == counted.numel():
            counted &= gradient.reshape(counted.shape) != 0
        self._slots = [self.batch.elements(each, 0, 1) for each in (counted.sum(), gradient.abs().max())]

    def value(self) -> tuple[int, float] | None:
        """Returns the number of targets and the weight of one, or None if no target got a gradient."""
        if not self._slots:
            return None
        count, factor = self.batch.firsts(self._slots)
        if not (count and 0 < factor < float("inf")):
            return None
        return int(count), factor / count if self._is_mean else factor
