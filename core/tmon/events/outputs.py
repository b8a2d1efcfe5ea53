"""Facts about what a model's layers take and give. The inspections send them, and rules/loop/ judges them."""

from __future__ import annotations

from .base import RankFact
from .declaring import value_class

CLOSE_SPREAD = 0.05  # Rows with a larger spread differ, and no OutputRows gives it.


@value_class
class OutputRows(RankFact):
    """The rows of a batch got nearly the same output, while the loss pulled them in different directions.

    A spread is the deviation between rows, as a share of the values' size. Both are None once the rows differ.
    """

    rank: int
    step: int
    head: str = ""  # The last module with parameters before the loss.
    spread: float | None = None  # Of its output.
    input_spread: float | None = None  # Of its input, where that is known.
    has_differed: bool = False  # The rows differed on an earlier step.
    has_blanks: bool = False  # The loss is CTC.
    equal_inputs: tuple[str, ...] = ()  # Those of the model's inputs whose rows are equal.
    all_inputs_equal: bool = False
    first_module: str | None = None  # From which all the modules give equal rows, if they have been followed.
    first_spread: float | None = None  # Of that module's output.
    is_from_the_start: bool = False  # That is the first module to run.
    source: str | None = None  # The line that calls it, or the model.

    @property
    def part(self) -> str:
        return ""


@value_class
class OutputsUnused(RankFact):
    """Some outputs of a last layer have had a gradient of exactly 0 on every inspected step."""

    rank: int
    step: int
    head: str
    unused: tuple[int, ...] = ()
    total: int = 0
    steps: int = 0  # That were inspected since another output last got its first gradient.
    first_step: int = 0
    source: str | None = None  # Of the backward.

    @property
    def part(self) -> str:
        return self.head


@value_class
class BatchGivenFirst(RankFact):
    """A layer with `batch_first=False` got the batch in its first dim, and something else in its second."""

    rank: int
    step: int
    layers: tuple[str, ...] = ()  # All that did.
    shape: tuple[int, ...] = ()  # The first two dims, at the first of them.
    steps: int = 0  # On which it was seen, with no step that showed the opposite.
    first_step: int = 0
    source: str | None = None

    @property
    def part(self) -> str:
        return ""
