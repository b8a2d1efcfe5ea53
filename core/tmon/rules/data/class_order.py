"""The rule unshuffled_data."""

from __future__ import annotations

from ...events import ClassRuns, LossKind
from ..base import Rule
from ..findings import SIGNS_OF_INSTABILITY
from ..loop.inspected import at


class UnshuffledData(Rule):
    """A DataLoader does not shuffle data that is sorted by class, so that most batches hold one class."""

    name = "unshuffled_data"
    settings = {"examples": 24}  # The shortest run of one class that counts. It must also fill a batch.
    uses = (ClassRuns,)

    def on_fact(self, fact: ClassRuns) -> None:
        kind = self.latest(LossKind)
        if kind is not None and kind.adversarial:  # Its labels say real or fake, and are not the data's.
            self.withdraw()
            return
        least = max(self.settings["examples"], fact.batch_size)
        # Where one class is rare, the common one has long runs by chance. So two classes must have them.
        long_runs = [length for length in fact.longest_runs if length >= least]
        if len(long_runs) < 2 or fact.examples < least * fact.changes:
            self.withdraw()
            return
        fix = "Give the DataLoader shuffle=True, or a sampler that shuffles."
        if fact.is_iterable:
            fix = "Shuffle the data before it is streamed, or interleave the classes."
        self.report(
            f"The DataLoader over {fact.dataset}{at(fact.source)} gives the examples class by class, so most "
            "batches hold only one class.",
            "The model learns to answer with the latest class and forgets the others, while the loss looks low "
            "between the changes of class.",
            fix,
            first=fact.first_step,
            source=fact.source,
            size=5,
            explains=SIGNS_OF_INSTABILITY,
            details=(f"Changes of class among {fact.examples:,} inspected examples: {fact.changes:,}.",),
        )
