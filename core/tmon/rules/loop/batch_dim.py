"""The rule batch_dim."""

from __future__ import annotations

from ...common.names import common_module
from ...common.wording import listed, shape_text
from ...events import (
    BatchGivenFirst,
    Outcome,
    Subject,
)
from ..base import IDLE, Coverage
from ..findings import SIGNS_OF_NO_PROGRESS
from .inspected import InspectionRule, at


class BatchDim(InspectionRule):
    """A layer that takes the sequence first is given the batch first."""

    name = "batch_dim"
    settings = {"steps": 3}
    kind = "layout"
    waiting = "The layers' shapes take a few steps to judge."
    uses = (BatchGivenFirst,)
    subjects = (Subject.SEQUENCE_LAYERS,)
    outcomes = {
        Outcome.ABSENT: IDLE,
        Outcome.COMPILED: Coverage(
            "blind", "Some layers take the sequence first, and torch.compile hides what they are given."
        ),
        Outcome.UNSEEN: Coverage(
            "blind", "Some layers take the sequence first, and the sizes do not tell which dim is the batch."
        ),
    }

    def judge(self, fact: BatchGivenFirst) -> None:
        if not fact.steps:
            self.withdraw()
        elif fact.steps >= self.settings["steps"]:
            self.report(
                f"A batch of {fact.shape[0]:,} examples goes into {listed(fact.layers, 2)}{at(fact.source)} with "
                f"the batch first ({shape_text(fact.shape)}), but batch_first is False there.",
                "The examples are taken for the steps of a sequence, so each is mixed with the others and never "
                "sees its own context.",
                "Pass batch_first=True when the layer is made, or transpose its input and output.",
                first=fact.first_step,
                source=fact.source,
                module=common_module(list(fact.layers)),
                explains=SIGNS_OF_NO_PROGRESS,
            )
