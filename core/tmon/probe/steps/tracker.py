"""Decides where steps begin and end, and what their numbers are. It measures nothing, and needs no torch.

A step is one turn of the optimizer that steps most often, the primary one. The other optimizers' turns belong to
the primary optimizer's turn before them. docs/reference/jobs.md has the whole definition.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Protocol

from ..job.updates import BY_HAND, IN_BACKWARD, Resumption, Update
from .records import LoopStep, Phase, SinceBackward, Turn
from .rhythm import Rhythms

# An optimizer that has never stepped after this many batches is not what updates the weights.
_PATIENCE_EVALUATIONS = 32
# The same update this often with no pass between means passes that we cannot see, as in a CUDA graph.
_MAX_REPEATS = 3
# So many new optimizers in a row means a new one for each step, and so many turns of one that it has taken over.
_MAX_UNDECIDED = 4

# Is given the optimizers that have stepped since a late attach, and answers None while it is too early to tell.
# The flag says that one has stepped twice, so that all have been seen.
Resume = Callable[[Sequence[Hashable], bool], Resumption | None]


class StepListener(Protocol):
    """What the tracker tells of each step."""

    def begin_step(self, step: LoopStep) -> None: ...

    def end_step(self, step: LoopStep) -> None: ...


class StepTracker:
    """A state machine over the job's calls. `resume` is given after a late attach, and None from the start."""

    def __init__(self, listener: StepListener, resume: Resume | None = None) -> None:
        self.thread: int | None = None  # The one that trains.
        self.phase = Phase.DATA
        self.step: LoopStep | None = None
        self.next_number = None if resume else 0
        self.counted = True  # False when the numbers begin at the attach, and not at the job's start.
        self.has_optimizer = False  # One has been found, though it may not have stepped.
        self.in_closure = False
        # Is asked after a regular step. True says that the next steps will be counted elsewhere, until `open`.
        self.starts_logging_after: Callable[[LoopStep], bool] = lambda step: False
        self.is_running: Callable[[int], bool] = lambda thread: True
        self._listener = listener
        self._resume = resume
        self._at_boundary = resume is None
        self._rhythms = Rhythms()
        self._primary: Hashable = None
        self._has_phases = False  # A new optimizer has taken over before, so the next may do so at once.
        self._last: LoopStep | None = None
        self._undecided: list[LoopStep] = []  # Ended, and waiting for a later update to give them numbers.
        self._backwards_after: dict[Hashable, int] = {}  # By the update before them.
        self._last_key: Hashable = None
        self._late_by_hand = False  # Updates by hand show only once the next forward pass is over.

    def follows(self, thread: int, claims: bool) -> bool:
        """Whether a call belongs to the training. One that `claims` it can take it from an idle or ended thread."""
        if self.thread == thread:
            return True
        if self.thread is not None:
            is_busy = self.step is not None and self.step.turn.backwards > 0
            if not claims or (is_busy and self.is_running(self.thread)):
                return False
        self.abandon(at_boundary=self._at_boundary)
        self.thread = thread
        return True

    @property
    def by_hand(self) -> bool:
        """Whether steps are told from what becomes of the gradients, since no optimizer is seen to step."""
        return self._primary == BY_HAND or not (self.has_optimizer or self._rhythms or self.in_closure)

    def expected(self) -> Collection[Hashable]:
        """The optimizers that should take part in the next step."""
        return self._rhythms.expected(self.next_number or 0)

    def will_return(self, key: Hashable) -> bool:
        """Whether this optimizer is expected on some later step."""
        return self._rhythms.is_due(key)

    # ---- The job's calls ----

    def forward(self, since: SinceBackward = SinceBackward.GRADS_ACCUMULATING) -> LoopStep:
        self._end_by_hand(since, before_forward=True)
        self.phase = Phase.FORWARD
        return self._count_pass()

    def validation(self, since: SinceBackward = SinceBackward.GRADS_ACCUMULATING) -> None:
        self._end_by_hand(since, before_forward=True)
        self.phase = Phase.VALIDATION

    def backward(self, since: SinceBackward = SinceBackward.GRADS_ACCUMULATING) -> LoopStep:
        self._end_by_hand(since, before_forward=False)
        step = self._count_pass()
        turn = step.turn
        if turn.backwards and since is not SinceBackward.GRADS_ACCUMULATING:
            turn.first_counts |= self.in_closure or since is SinceBackward.WEIGHTS_CHANGED
            turn.evaluation += 1
            turn.backwards = 0
        turn.backwards += 1
        if not turn.evaluation:
            turn.first_backwards += 1
        self.phase = Phase.BACKWARD
        return step

    def other_pass(self) -> None:
        """Gradients are worked out without backward, so the next update is not a repeat of the last."""
        if self.step is not None and not (self.step.turn.passes and not self.step.turn.updates):
            self._count_pass()

    def backward_done(self) -> None:
        self.phase = Phase.OPTIMIZER

    def update(self, closure: bool = False) -> LoopStep:
        """An optimizer's step begins. With a `closure`, its passes are still to come."""
        self.phase = Phase.OPTIMIZER
        self.in_closure = closure
        return self.open()

    def updated(self, update: Update) -> None:
        self.in_closure = False
        step = self.open()
        if self._repeats_unseen_passes(step, update):
            step = self._new_turn(step)
        elif not (step.turn.passes or step.turn.updates) and self._last is not None:
            step.turn.shares = self._last.turn.source
        turn = step.turn
        earlier = turn.updates if turn.shares is None else self._rhythms.updates_of(turn.shares)
        again = bool(earlier) and any(other.key == update.key for other in earlier)
        if turn.passes and not turn.updates:
            self._learn_backwards(turn)
        turn.updates.append(update)
        self._last_key = update.key
        self._rhythms.note_call(turn.source, update, again)
        if update.number is not None:
            step = self._number_by_trainer(step, update.key, update.number)
        elif self.next_number is None:
            self._resume_numbering(step, update, again)
        elif not again:
            step = self._number_by_turns(step, update.key)
        elif step.number is None:
            self._join_last(step)
        if step.number is None or not self._rhythms.awaited(step.number, turn.source):
            self._end(step, may_log=True)

    def skip(self, key: Hashable, steps: int) -> None:
        """Takes in steps like the last, which were only logged. `next_number` has already been raised for them."""
        self._rhythms.skip(key, steps)
        if self._last is not None:
            self._last = dataclasses.replace(self._last, number=(self.next_number or 1) - 1)

    def finish(self) -> None:
        """The job is ending, perhaps in the middle of a step."""
        step = self.step
        if step is not None and step.turn.backwards and not step.turn.updates and self.by_hand:
            self.updated(Update(BY_HAND))
            step = self.step
        self._decide(self._successor())
        if step is not None and (step.number is not None or step.turn.passes):
            if step.number is None:
                step.number = self.next_number or 0
                step.whole = False
            step.primary = self._primary
            self.step = None
            self._listener.end_step(step)

    def abandon(self, at_boundary: bool = False) -> None:
        """Gives up the step under way. It ends with no turns."""
        step = self.step
        self.step = None
        self._at_boundary = at_boundary
        if step is not None:
            step.turn = Turn(whole=False)
            step.whole = False
            step.turns = [step.turn]
            step.number = self.next_number or 0
            self._listener.end_step(step)

    # ---- Where steps and turns begin and end ----

    def open(self, turn: Turn | None = None) -> LoopStep:
        """Returns the step under way. If there is none, it begins one, with this turn if one is given."""
        if self.step is None:
            turn = turn or self._turn(self._at_boundary)
            self.step = LoopStep(self.next_number or 0, self._at_boundary, [turn], turn)
            self._listener.begin_step(self.step)
        return self.step

    def _turn(self, whole: bool) -> Turn:
        return Turn(whole, expected_backwards=self._backwards_after.get(self._last_key, 1))

    def _count_pass(self) -> LoopStep:
        step = self.open()
        if step.turn.updates:
            step = self._new_turn(step)
        step.turn.passes += 1
        return step

    def _new_turn(self, step: LoopStep) -> LoopStep:
        if step.turn.updates and step.number is not None and self._rhythms.awaited(step.number, None):
            step.turn = self._turn(whole=True)
            step.turns.append(step.turn)
        elif step.turn.updates:
            self._end(step)
        return self.open()

    def _end(self, step: LoopStep, carried: Turn | None = None, may_log: bool = False) -> None:
        step.primary = self._primary
        self.step = None
        self._last = step
        self._at_boundary = self.next_number is not None
        self.phase = Phase.DATA
        if step.number is None:
            self._undecided.append(step)
        self._listener.end_step(step)
        steady = (
            may_log and not self._undecided and self._rhythms.is_alone(self._primary, self.next_number or 0)
        )
        if not (steady and self.starts_logging_after(step)):
            self.open(carried)

    def _split(self, step: LoopStep) -> LoopStep:
        """An optimizer that was awaited has not come, so the latest turn is already the next step's."""
        carried = step.turns.pop()
        step.mixed = True
        step.turn = step.turns[-1]
        self._end(step, carried)
        following = self.open()
        following.mixed = True
        return following

    def _repeats_unseen_passes(self, step: LoopStep, update: Update) -> bool:
        """Whether an update has come so often with no pass before it that the passes must be hidden from us."""
        turn = step.turn
        if turn.passes and not turn.updates:
            return False
        source = turn.source if turn.updates else self._last.turn.source if self._last else None
        if source is None:
            return False
        calls = self._rhythms.updates_of(source)
        repeats = sum((other.key, other.part) == (update.key, update.part) for other in calls)
        return repeats >= (_MAX_REPEATS if source.passes else 1)

    def _learn_backwards(self, turn: Turn) -> None:
        if len(self._backwards_after) > 1000:
            self._backwards_after.clear()
        counted = turn.first_backwards if turn.first_counts else turn.backwards
        self._backwards_after[self._last_key] = max(1, counted) if turn.whole else 1

    def _end_by_hand(self, since: SinceBackward, before_forward: bool) -> None:
        """Ends the turn under way if the job has updated its weights without an optimizer."""
        step = self.step
        if step is None or not step.turn.backwards or step.turn.updates or self.in_closure:
            return
        turn = step.turn
        gave_up = not self._rhythms and turn.evaluation >= _PATIENCE_EVALUATIONS
        foreseen = before_forward and self._late_by_hand and turn.backwards == turn.expected_backwards
        if (self.by_hand or gave_up) and (since is not SinceBackward.GRADS_ACCUMULATING or foreseen):
            if gave_up and self.next_number is not None:
                self.next_number += turn.evaluation
            step.mixed = not before_forward and self.phase is Phase.FORWARD
            self._late_by_hand |= step.mixed
            self.updated(Update(BY_HAND))

    # ---- Numbers ----

    def _take_number(self, step: LoopStep) -> None:
        step.number = self.next_number or 0
        self.next_number = step.number + 1

    def _join_last(self, step: LoopStep) -> None:
        """Makes this step continue the one before. If that one has no number yet, neither has this."""
        if not self._undecided:
            step.number = (self.next_number or 1) - 1
            step.continues = True

    def _number_by_trainer(self, step: LoopStep, key: Hashable, number: int) -> LoopStep:
        """Gives the step the number that a trainer, such as Lightning, has for it."""
        goes_first = self.next_number != number + 1
        self.next_number = self.next_number or number
        self._decide(None)
        if step.number not in (None, number) and len(step.turns) > 1:
            step = self._split(step)
        if step.number is None:
            step.continues = self._last is not None and self._last.number == number
        step.number = number
        self.next_number = number + 1
        self._rhythms.note_step(key, number)
        wins_a_tie = goes_first and self._rhythms.turns_of(key) >= self._rhythms.turns_of(self._primary)
        if wins_a_tie or self._rhythms.outpaces(key, self._primary):
            self._primary = key
        return step

    def _number_by_turns(self, step: LoopStep, key: Hashable) -> LoopStep:
        """Gives the step the next number if this optimizer is the primary one, or has become it."""
        rhythms = self._rhythms
        if self._undecided and self._stays_undecided(step, key):
            return step
        if self._primary in (None, BY_HAND) or (
            key != self._primary and step.turn.shares is None and rhythms.takes_over(key, self._primary)
        ):
            self._primary = key
        if key == self._primary:
            self._decide(None)
            if step.number is not None and len(step.turns) > 1:
                step = self._split(step)
            if step.number is None or step.continues:
                step.continues = False
                self._take_number(step)
            rhythms.note_primary(key)
        elif step.number is None and (rhythms.is_familiar(key) or not step.turn.passes):
            self._join_last(step)
        if step.number is not None:
            rhythms.note_step(key, step.number)
        return step

    def _stays_undecided(self, step: LoopStep, key: Hashable) -> bool:
        """Weighs new optimizers against the primary one. Returns True if the primary one's turn must wait too.

        A few turns in a row may only make up for a delay, as an actor's do in SAC. Then the primary optimizer
        comes back, and takes as many.
        """
        rival, rival_turns, primary_turns = self._strongest_rival()
        if key == self._primary:
            return primary_turns + 1 < rival_turns
        turns = self._rhythms.turns_of(key)
        if key == rival and (primary_turns or self._has_phases or turns >= _MAX_UNDECIDED):
            self._decide(key)
        elif turns == 1 and step.turn.passes and rival_turns > 1 and not primary_turns:
            self._decide(rival)  # Its short phase is over.
        elif len(self._undecided_turns()) >= _MAX_UNDECIDED and rival_turns == 1:
            self._decide(key)
        return False

    def _undecided_turns(self) -> list[Hashable]:
        return [step.turn.updates[0].key for step in self._undecided if step.turn.shares is None]

    def _strongest_rival(self) -> tuple[Hashable, int, int]:
        """Returns the other optimizer with the most undecided turns, their number, and that of the primary one."""
        turns = Counter(self._undecided_turns())
        primary_turns = turns.pop(self._primary, 0)
        rival, rival_turns = turns.most_common(1)[0] if turns else (None, 0)
        return rival, rival_turns, primary_turns

    def _decide(self, successor: Hashable) -> None:
        """Numbers the turns of new optimizers: as steps if one has taken over, or else as parts of one."""
        if not self._undecided:
            return
        steps = self._undecided
        self._undecided = []
        # An optimizer that stepped once at the very start has only gone first. It was never the primary optimizer.
        went_first = self.next_number == 1
        repeated = any(step.turn.updates[0].key == successor for step in steps)
        self._has_phases |= successor is not None
        self._primary = self._primary if successor is None else successor
        for step in steps:
            key = step.turn.updates[0].key
            if repeated or successor is None:
                own = key == self._primary and step.turn.shares is None
            else:
                own = bool(step.turn.passes)
            if own and not (went_first and repeated):
                self._take_number(step)
            else:
                self._join_last(step)
            went_first &= not own
            step.primary = key if own else self._primary
            self._rhythms.note_step(key, step.number or 0)

    def _successor(self) -> Hashable:
        """For the job's end: a new optimizer that has stepped twice, or that came after many steps."""
        rival, rival_turns, primary_turns = self._strongest_rival()
        likely = rival_turns > 1 or self._rhythms.turns_of(self._primary) > 2 * _MAX_REPEATS
        return rival if likely and not primary_turns else None

    def _resume_numbering(self, step: LoopStep, update: Update, again: bool) -> None:
        """After a late attach, waits until it can tell which optimizer leads and how far it has got."""
        assert self._resume is not None
        seen_all = not again and self._rhythms.turns_of(update.key) > 1
        keys = self._rhythms.keys()
        if keys[-1] not in (BY_HAND, IN_BACKWARD):  # One that only shares a backward must not win a tie.
            turns = [each.turn for each in (*self._undecided, step)]
            own = {turn.updates[0].key for turn in turns if turn.passes and turn.updates}
            keys.sort(key=lambda key: key not in own)
        found = self._resume(keys, seen_all or len(self._undecided) > 2 * _MAX_UNDECIDED)
        if found is None:
            return
        self._primary, taken, rarer = found
        self.counted = taken is not None
        if taken is not None and update.skipped and update.key == self._primary:
            taken += 1  # The optimizer has not counted this step.
        self.next_number = taken or 0
        step.number = self.next_number - 1
        self._rhythms.resume(self._primary, step.number, rarer)
        for earlier in self._undecided:
            earlier.number = step.number
        self._undecided = []
