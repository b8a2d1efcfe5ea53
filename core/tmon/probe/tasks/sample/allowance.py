"""Keeps one sample to its planned cost, by leaving out modules that turn out not to fit."""

from __future__ import annotations

from torch import Tensor

from .costs import SampleCosts

_TOLERANCE = 1.3  # A sample may take this many times its limit.


class Allowance:
    """Admits modules to a sample while they fit.

    The plan may not have known a module's outputs, or even the module. The first one always fits.
    """

    def __init__(
        self, costs: SampleCosts, limit_s: float, kept: set[str], with_held: bool, weights: int
    ) -> None:
        """`with_held` says that parameters and buffers are sampled too.

        `kept` modules are never left out. Nor are the first modules that train a matrix, up to `weights` of them.
        """
        self.estimate_s = 0.0
        self._costs = costs
        self._limit_s = limit_s
        self._kept = kept
        self._with_held = with_held
        self._owed_weights = weights
        self._admitted: dict[str, float] = {}  # With the estimate for each one's outputs so far.

    def admits(self, name: str, outputs: list[Tensor] | None = None) -> bool:
        """Returns whether the module fits, and counts its cost if so.

        It is asked for each call of a module, and with no `outputs` before its parameters or buffers are read.
        """
        earlier_s = self._admitted.get(name)
        outputs_s = 0.0 if outputs is None else self._costs.see_outputs(name, outputs, earlier_s or 0.0)
        cost_s = outputs_s
        if earlier_s is None:
            cost_s += self._costs.of_held(name) if self._with_held else 0.0
            over = self.estimate_s + cost_s > _TOLERANCE * self._limit_s
            if self._owed_weights and self._costs.trains_a_matrix(name):
                self._owed_weights -= 1
            elif over and self._admitted and name not in self._kept:
                return False
        self._admitted[name] = (earlier_s or 0.0) + outputs_s
        self.estimate_s += cost_s
        return True
