"""Follows how long each of the latest passes over a DataLoader took to start."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from ..base import StepRow

_JUDGED_EPOCHS = 3
_MIN_RATIO = 3


@dataclass(slots=True)
class Epoch:
    """The steps from the start of one pass over a loader until the next."""

    first: int
    steps: int = 0
    start_s: float = 0.0  # The wait for its first batches, and for the end of the pass before.
    later_wait_s: float = 0.0  # For its other batches.
    seconds: float = 0.0


class EpochWaits:
    """Tells epochs apart by their waits, since a job need not count them."""

    def __init__(self) -> None:
        self.whole: deque[Epoch] = deque(maxlen=_JUDGED_EPOCHS)
        self.open: Epoch | None = None
        self._starting_steps = 0  # In a row, up to the latest.

    @property
    def has_enough(self) -> bool:
        return len(self.whole) == _JUDGED_EPOCHS

    @property
    def starts_stand_out(self) -> bool:
        """Whether the starts are most of the wait, and far longer than the wait for any other batch usually is."""
        start_s = sum(epoch.start_s for epoch in self.whole)
        later_s = sum(epoch.later_wait_s for epoch in self.whole)
        later_steps = max(1, sum(epoch.steps - 1 for epoch in self.whole))
        return start_s > later_s and start_s / len(self.whole) > _MIN_RATIO * later_s / later_steps

    def add(self, step: StepRow, workers: int) -> bool:
        """Returns whether an epoch has ended. Each worker's first batch is part of the start."""
        start_s = step.epoch_wait_s or 0.0
        begins = start_s > 0 and self._starting_steps % max(1, workers) == 0
        self._starting_steps = self._starting_steps + 1 if start_s else 0
        ended = self.open if begins else None
        if ended is not None:
            self.whole.append(ended)
        if begins:
            self.open = Epoch(step.step)
        if self.open is not None:
            self.open.steps += 1
            self.open.start_s += start_s
            self.open.later_wait_s += (step.data_s or 0.0) - start_s
            self.open.seconds += step.seconds or 0.0
        return ended is not None
