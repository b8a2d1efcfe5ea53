"""All the rules for one process, over one ledger."""

from __future__ import annotations

from ...events import Step
from ..ledger import Ledger
from ..measurement import Measurement
from ..watches import Watches
from . import limits
from .activations import Activations
from .origin import NonFinite, Origin
from .parameters import Parameters
from .progress import LossSpikes, ScaleCollapse

BUILT_IN_RULES = (
    *("non_finite", "scale_collapse", "ranks_differ", "rank_stalled", "rank_slow"),
    *("not_in_optimizer", "weight_stuck", "dead_units", "saturated", "near_overflow"),
    *("vanishing_grad", "update_too_large", "loss_spike", "clipping"),
    *limits.RULES,
)


class Judge:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.watches = Watches(self.ledger)
        self.activations = Activations(self.ledger)
        self.non_finite = NonFinite(self.ledger)
        self.scale = ScaleCollapse(self.ledger)
        self._parameters = Parameters(self.ledger)
        self._spikes = LossSpikes(self.ledger)

    def start_afresh(self) -> None:
        """A new optimizer, as for the next fold, may well begin at a far higher loss."""
        self._spikes = LossSpikes(self.ledger)

    def on_step(self, step: Step, skip_cause: Origin | None) -> None:
        self._spikes.judge(step)
        self.scale.judge(step, skip_cause)

    def on_sample(
        self, measurements: dict[str, Measurement], step: int, taken: bool, completes: bool
    ) -> None:
        """`completes` says that with this sample every tensor has been refreshed."""
        pairs = []
        for name, measurement in measurements.items():
            if measurement.kind == "output":
                self.activations.judge(measurement, step)
                if measurement.limits:
                    limits.judge(measurement, step, self.ledger)
            elif measurement.kind == "param_value" and taken:
                pairs.append((measurement, measurements.get(name.removesuffix("value") + "grad")))
        self._parameters.judge(pairs, step)
        if self.watches:
            self.watches.judge(measurements.values(), step)
        if completes:
            self.watches.report_unmatched(step)
            if taken:
                self._parameters.judge_together(step)
