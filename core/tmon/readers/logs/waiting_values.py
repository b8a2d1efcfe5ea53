"""Holds the values of an epoch that the log names only after them."""

from __future__ import annotations

from dataclasses import replace

from .left_out import MOST_HELD, HeldLine


class WaitingValues:
    """One for each log. Batch lines are never held, since their steps place them."""

    def __init__(self) -> None:
        self._unplaced: list[HeldLine] = []
        # The last line of each kind that was filed at a step alone.
        self._by_step: dict[object, HeldLine] = {}

    def __len__(self) -> int:
        return len(self._unplaced) + len(self._by_step)

    def add(self, line: HeldLine) -> bool:
        """Returns whether there was room for it."""
        if len(self) >= MOST_HELD:
            return False
        if line.record.step is None:
            self._unplaced.append(line)
        else:
            self._by_step[tuple(value[:2] for value in line.record.values)] = line
        return True

    def take_unplaced(self) -> list[HeldLine]:
        """Returns the lines that have no place so far."""
        taken = self._unplaced
        self._unplaced = []
        return taken

    def take_by_step(self) -> list[HeldLine]:
        """Returns the lines that have been filed at their steps."""
        taken = list(self._by_step.values())
        self._by_step = {}
        return taken


def in_epoch(line: HeldLine, epoch: float) -> HeldLine:
    record = replace(line.record, epoch=epoch, placed_by_context=True, remark="A later line names the epoch.")
    return line._replace(record=record)
