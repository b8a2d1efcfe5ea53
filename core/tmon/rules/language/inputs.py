"""The rules on the tokens that the model is given."""

from __future__ import annotations

import statistics
from collections import deque

from ...common.wording import counted, percent, short_time
from ..base import StepRow
from .base import TokenRule

_MIN_ROWS = 4
_TIMED_STEPS = 8


class DoubleBos(TokenRule):
    """Rows begin with two start tokens."""

    name = "double_bos"
    effects = ()
    kind = "padding"
    settings = {"share": 0.25}

    def judge(self) -> None:
        doubled = self.total("doubled_starts")
        rows = self.total("rows")
        if doubled >= max(_MIN_ROWS, self.settings["share"] * rows):
            words = (
                f"{doubled:,} of {counted(rows, 'row')} begin with two start tokens.",
                "The model is trained on a prefix that it was not pretrained on, and will not get at inference.",
                "Add it only once: tokenize the text of a chat template with add_special_tokens=False, and leave it "
                "out of the labels of an encoder-decoder.",
            )
            self.report_with_row(words, "doubled_starts")
        elif not doubled:
            self.clear()


class PaddingWaste(TokenRule):
    """Over half of all tokens are padding."""

    name = "padding_waste"
    effects = ()
    kind = "padding"
    settings = {"share": 0.5, "tokens": 300}  # Fewer padding tokens in a batch cost too little to matter.
    min_steps = 6

    def __init__(self) -> None:
        super().__init__()
        self._passes_s: deque[float] = deque(maxlen=_TIMED_STEPS)

    def on_step(self, step: StepRow) -> None:
        if self.counts and step.forward_s is not None and step.backward_s is not None:
            self._passes_s.append(step.forward_s + step.backward_s)

    def judge(self) -> None:
        padding = self.total("padding")
        share = padding / max(1, self.total("tokens"))
        if share <= self.settings["share"]:
            self.clear()
        elif padding >= self.settings["tokens"] * self.total("passes"):
            saving = f"about {percent(share)} of the forward and backward passes"
            if self._passes_s:
                saving += f", or {short_time(share * statistics.median(self._passes_s))} of each step"
            words = (
                f"{percent(share)} of all tokens are padding, in rows of up to "
                f"{max(fact.width for fact in self.counts):,}.",
                f"The results are right, but padding takes {saving}.",
                "Pad only to the longest row of each batch, group rows by length, or pack them.",
            )
            self.report_with_row(words, "padding")
