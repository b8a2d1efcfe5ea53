"""All the rules for one process, over one ledger."""

from __future__ import annotations

from ..events import Step
from . import limits
from .activations import Activations
from .ledger import Ledger
from .origin import NonFinite, Origin
from .parameters import Parameters
from .progress import LossSpikes, ScaleCollapse
from .reading import Reading
from .watches import Watches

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

    def on_sample(self, readings: dict[str, Reading], step: int, taken: bool, completes: bool) -> None:
        """`completes` says that with this sample every tensor has been refreshed."""
        pairs = []
        for name, reading in readings.items():
            if reading.kind == "output":
                self.activations.judge(reading, step)
                if reading.limits:
                    limits.judge(reading, step, self.ledger)
            elif reading.kind == "param_value" and taken:
                pairs.append((reading, readings.get(name.removesuffix("value") + "grad")))
        self._parameters.judge(pairs, step)
        if self.watches:
            self.watches.judge(readings.values(), step)
        if completes:
            self.watches.report_unmatched(step)
            if taken:
                self._parameters.judge_together(step)
