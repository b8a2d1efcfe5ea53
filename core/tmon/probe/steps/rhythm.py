"""How often each optimizer steps, from which the tracker foresees the end of a step."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass

from ..job.updates import Update
from .records import Turn

# This many turns in a row is a phase of training, and not a burst between two of the primary optimizer's turns.
_LONG_STREAK = 8
_MAX_OPTIMIZERS = 8192


@dataclass(slots=True)
class _Rhythm:
    """One optimizer's past."""

    turns: int = 0
    order: int = 0  # When its latest turn was, counted in the turns of all.
    step: int | None = None  # The latest that it took part in.
    gap: int | None = None  # Steps between its turns.
    regular: bool = True  # The last two gaps were equal.
    own_pass: bool = True  # It has a backward of its own, and does not share another's.
    calls: int = 0  # In its latest turn.
    usual_calls: int = 1  # In the turn before.
    streak: int = 0  # Turns since the primary optimizer's last.
    longest_streak: int = 0


class Rhythms:
    """The rhythm of each optimizer. It is true once any has stepped."""

    def __init__(self) -> None:
        self._all: dict[Hashable, _Rhythm] = {}
        self._due: dict[int, set[Hashable]] = {}  # By step: the optimizers that should take part in it.
        self._turn: Turn | None = None
        self._updates: list[Update] = []  # Of that turn, with those that came after its step had ended.
        self._turns = 0
        self._first_step: int | None = None

    def __bool__(self) -> bool:
        return bool(self._all)

    def keys(self) -> list[Hashable]:
        return list(self._all)

    def turns_of(self, key: Hashable) -> int:
        return self._all[key].turns if key in self._all else 0

    def is_familiar(self, key: Hashable) -> bool:
        return self._all[key].step is not None

    def updates_of(self, turn: Turn) -> list[Update]:
        return self._updates if turn is self._turn else turn.updates

    def note_call(self, turn: Turn, update: Update, again: bool) -> None:
        """`again` says that this optimizer has already been called on this turn."""
        if turn is not self._turn:
            self._turn = turn
            self._updates = []
        if update.key not in self._all and len(self._all) >= _MAX_OPTIMIZERS:
            del self._all[min(self._all, key=lambda key: self._all[key].order)]
        rhythm = self._all.get(update.key) or self._all.setdefault(update.key, _Rhythm())
        if not again:
            self._turns += 1
            rhythm.turns += 1
            rhythm.streak += 1
            rhythm.order = self._turns
            rhythm.own_pass = not self._updates
            rhythm.usual_calls = rhythm.calls or 1
            rhythm.calls = 0
        rhythm.calls += 1
        self._updates.append(update)

    def note_primary(self, primary: Hashable) -> None:
        """The primary optimizer has taken a turn, which ends the others' streaks."""
        own = self._all[primary]
        own.longest_streak = own.streak if len(self._all) > 1 else 0
        for key, rhythm in self._all.items():
            if key != primary and rhythm.streak:
                rhythm.longest_streak = rhythm.streak
                rhythm.streak = 0
                own.streak = 1

    def note_step(self, key: Hashable, step: int) -> None:
        rhythm = self._all[key]
        if rhythm.step == step:
            return
        self._first_step = step if self._first_step is None else self._first_step
        if rhythm.step is not None:
            rhythm.regular = rhythm.gap in (None, step - rhythm.step)
            rhythm.gap = step - rhythm.step
        rhythm.step = step
        self._due.get(step, set()).discard(key)
        gap = rhythm.gap or int(step == self._first_step)  # What stepped on the first step may step on all.
        if rhythm.regular and gap > 0:
            self._due.setdefault(step + gap, set()).add(key)
        while self._due and (past := min(self._due)) < step:
            del self._due[past]

    def is_alone(self, key: Hashable, step: int) -> bool:
        """Whether this optimizer is expected on this step, and no other on any."""
        return all(keys <= {key} for keys in self._due.values()) and key in self._due.get(step, ())

    def skip(self, key: Hashable, steps: int) -> None:
        """Counts further steps, on each of which only this optimizer took a turn."""
        rhythm = self._all[key]
        self._turns += steps
        rhythm.turns += steps
        rhythm.streak += steps
        rhythm.order = self._turns
        rhythm.step = (rhythm.step or 0) + steps
        self._due = {rhythm.step + 1: {key}}

    def resume(self, primary: Hashable, step: int, rarer: Collection[Hashable]) -> None:
        """Places the turns that were seen after a late attach, given the step of the primary optimizer's latest."""
        latest = self._all[primary].order
        for key, rhythm in sorted(self._all.items(), key=lambda item: item[1].order):
            took_part = step - 1 if rhythm.order < latest else step
            # One that seems not to have stepped from the first step is not awaited on the next.
            self._first_step = took_part - 1 if key in rarer else took_part
            self.note_step(key, took_part)
            rhythm.streak = int(rhythm.order > latest)

    def expected(self, step: int) -> Collection[Hashable]:
        return self._due.get(step, ())

    def is_due(self, key: Hashable) -> bool:
        return any(key in keys for keys in self._due.values())

    def awaited(self, step: int, turn: Turn | None) -> bool:
        """Whether more updates should come in this step. With no `turn`, only those that need new passes."""
        due = self._due.get(step, ())
        if turn is None:
            return any(self._all[key].own_pass for key in due if key in self._all)
        latest = self._all[self._updates[-1].key]
        return bool(due) or latest.calls < latest.usual_calls

    def outpaces(self, key: Hashable, primary: Hashable) -> bool:
        """Whether it has stepped more often than the primary optimizer, or the primary optimizer has stopped."""
        own = self._all[key]
        other = self._all.get(primary)
        if other is None:
            return True
        return own.turns > other.turns + 1 or (own.step or 0) - (other.step or 0) > _LONG_STREAK

    def takes_over(self, key: Hashable, primary: Hashable) -> bool:
        """Whether a familiar optimizer that has just taken a turn should be primary from now on."""
        rhythm = self._all[key]
        if rhythm.step is None:
            return False
        # Without its latest streak, or two that step equally often in bursts would be primary by turns.
        more_often = rhythm.streak > 1 and rhythm.turns - rhythm.streak > self.turns_of(primary)
        return more_often or max(rhythm.streak, rhythm.longest_streak) > _LONG_STREAK
