"""Says where steps end and what their numbers are, however many optimizers the job has."""

from __future__ import annotations

import itertools
import weakref

from torch.optim import Optimizer


class StepCounter:
    """A step ends once every optimizer that took part in the last one has stepped, or one steps again."""

    def __init__(self, from_start: bool) -> None:
        self.number: int | None = 0 if from_start else None  # Of the step under way.
        self.counted = True  # False when the numbers begin at the attach, and not at the job's start.
        self._regular: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._last_seen: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def updated(self, optimizer: Optimizer, skipped: bool) -> bool:
        """Whether this update ends the step."""
        if self.number is None:
            taken = _own_count(optimizer)
            self.counted = taken is not None
            self.number = 0 if taken is None else max(0, taken - (not skipped))
        if optimizer not in self._regular and self._regular and not self._stepped:
            # A newcomer belongs to the step that we ended before we knew of it.
            self.number = max(0, self.number - 1)
            if (
                self._last_seen.get(optimizer, self.number - 1) == self.number - 1
            ):  # Not one that comes now and then.
                self._regular.add(optimizer)
            self._last_seen[optimizer] = self.number
            return True
        if optimizer in self._stepped:  # Some regular has sat a step out, and so two steps have passed.
            self._regular = weakref.WeakSet(self._stepped)
            self.number += 1
            return True
        self._stepped.add(optimizer)
        self._regular.add(optimizer)
        return len(self._stepped) == len(self._regular)

    def close(self) -> int:
        """Ends the step and returns its number."""
        if self.number is None:
            self.number, self.counted = 0, False
        self._stepped.clear()
        self.number += 1
        return self.number - 1


def _own_count(optimizer: Optimizer) -> int | None:
    inner = vars(optimizer).get("optim", optimizer)  # ZeroRedundancyOptimizer keeps its state there.
    holders = (*itertools.islice(getattr(inner, "state", {}).values(), 16), *optimizer.param_groups)
    counts = [holder["step"] for holder in holders if isinstance(holder, dict) and "step" in holder]
    return max(map(int, counts), default=None)
