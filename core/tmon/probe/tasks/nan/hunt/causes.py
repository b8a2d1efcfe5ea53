"""Judges the ops of a hunt in order: did one pass on a NaN or Inf, write a mask, or make one of its own?"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .....events.numerics import Cause, Origin
from .....events.summary import Summary
from ....job.models import Models
from ....job.parameters import is_packed
from ....job.timeline import Timeline
from ....kernels import readable
from ....kernels.extremes import NAN, NEG_INF, POS_INF
from ...trace.listener import Call
from . import unseen
from .history import History
from .origin_op import OriginOp, origin_at
from .seen_tensors import HuntedOp, SeenTensor, StorageState, deferred_summary

CONSTANTS = ("lift_fresh", "lift_fresh_copy", "scalar_tensor")
_MAX_SCRIPTS = 8  # On one step.


@dataclass(slots=True, eq=False)
class Taint:
    """One origin of non-finite values, shared by all the memory that they have reached."""

    describe: Callable[[], Origin | None]  # It may wait for the device, so call it only once harm is done.
    position: int
    phase: str
    mask: bool = False  # Infinities that were put there on purpose, and have done nothing yet.
    positive: bool = False  # The mask holds +Inf.
    not_numbers: bool = False  # Bits that are no numbers: uninitialised memory, or packed quantized codes.
    codes: bool = False  # They are codes, so any other origin comes first.

    def origin(self) -> Origin | None:
        origin = self.describe()
        if origin is not None:
            origin = dataclasses.replace(origin, hunted=True)
        self.describe = lambda: origin
        return origin


@dataclass(slots=True)
class Unfilled:
    """Memory that `empty` gave or a collective is to fill. No op that we see will say what it comes to hold."""

    call: Call
    position: int
    # What `empty` left there, if that was not finite and no custom Function asked for the memory.
    initial: Callable[[], Summary | None] | None = None
    partly_written: bool = False  # By ops that we saw.
    carried: Taint | None = None  # What this rank put into the collective.


class Causes:
    """Keeps, for one step, the origin of the bad values in each storage."""

    def __init__(
        self, models: Models, history: History, directory: str | None, earlier_origins: set[object]
    ) -> None:
        self.timeline = Timeline()
        self.room_bytes = 0  # For the copies that scripts need.
        self.has_seen_bad_values = False  # Some value has been seen not to be finite.
        self.unfilled = 0  # How many storages are Unfilled.
        # Bad values that no op has used yet. Unseen code that gives a bad result has likely been given one.
        self.unused_taints: dict[StorageState, Taint] = {}
        self._models = models
        self._history = history
        self._directory = directory
        self._earlier_origins = earlier_origins
        self._scripts = 0
        self._script_bytes = 0
        self._names: dict[int, str] | None = None

    def follow(self, op: HuntedOp) -> None:
        """Judges an op, and notes the origin of any bad values in its outputs."""
        taint = self._explain(op) if any(output.kinds for output in op.outputs) else None
        if self.unused_taints and any(output.floating for output in op.outputs):
            for each in op.inputs:
                if each.kinds:
                    self.unused_taints.pop(each.memory, None)
        for output in op.outputs:
            if output.kinds:
                self._set(output.memory, taint)
            elif output.whole:
                self._set(output.memory, None)
            elif isinstance(output.memory.state, Unfilled):
                output.memory.state.partly_written = True
        if taint is not None:
            for each in (*op.inputs, *op.outputs):
                # A cycle through the taint would keep tensors until the next collection.
                each.memory = StorageState()

    def allocate(self, op: HuntedOp, initial: Callable[[], Summary | None] | None) -> None:
        (output,) = op.outputs
        self._set(output.memory, Unfilled(op.call, op.position, initial if output.kinds else None))

    def communicate(self, op: HuntedOp) -> None:
        carried = earliest(taint for taint in self._given(op) if not taint.not_numbers)
        for output in op.outputs:
            self._set(output.memory, Unfilled(op.call, op.position, carried=carried))

    def enter_model(self, module: str, inputs: list[SeenTensor], position: int) -> None:
        """Blames the batch for a model's inputs that are not finite, unless an op of this step made them."""
        for each in inputs:
            state = each.memory.state
            if each.kinds and (state is None or (isinstance(state, Unfilled) and state.call.phase == "data")):
                _, counts = deferred_summary(each)
                describe = functools.partial(unseen.in_batch, module, counts)
                taint = Taint(describe, position, "data", mask=each.kinds == NEG_INF)
                self._set(each.memory, self._inherited(taint))

    def taint_of(self, seen: SeenTensor, user: Call | None, position: int) -> Taint:
        """Returns where the bad values came from, for a tensor that is not finite as it reaches `user`."""
        state = seen.memory.state
        if isinstance(state, Taint):
            return state
        taint = self._from_outside(seen, state, user, position)
        self._set(seen.memory, taint)
        return taint

    def of_unread(self, state: Unfilled) -> Taint:
        """Returns the origin of unfilled memory that has turned out not to be finite, though no op has read it."""
        return self._from_unfilled(state, None)

    def _set(self, memory: StorageState, state: Taint | Unfilled | None) -> None:
        if isinstance(memory.state, Unfilled):
            self.unfilled -= 1
        if isinstance(state, Unfilled):
            self.unfilled += 1
        memory.state = state
        if isinstance(state, Taint):
            self.has_seen_bad_values = True
            if not (state.mask or state.not_numbers):
                self.unused_taints[memory] = state
        elif state is None:
            self.unused_taints.pop(memory, None)

    def _given(self, op: HuntedOp) -> list[Taint]:
        """Returns the origins of the bad values among an op's inputs.

        For an input that was overwritten before it was read, it uses what was last known of its memory.
        """
        found = []
        schema = op.call.schema
        for each in op.inputs if not schema.ignores_inputs else ():
            state = each.memory.state
            if each.kinds:
                found.append(self.taint_of(each, op.call, op.position))
            elif each.kinds == 0 or (schema.ignores_target and not schema.communicates):
                continue
            elif isinstance(state, Taint):
                found.append(state)
            elif state is not None and not schema.communicates:
                found.append(self.of_unread(state))
        return found

    def _explain(self, op: HuntedOp) -> Taint:
        """Returns the origin of an op's bad output: an input's origin, a constant, or the op itself."""
        call = op.call
        given = self._given(op)
        real = earliest(taint for taint in given if not taint.mask)
        if real is not None:
            return real
        kinds = functools.reduce(int.__or__, (output.kinds or 0 for output in op.outputs))
        if given and not kinds & NAN and (not kinds & POS_INF or any(taint.positive for taint in given)):
            return given[0]
        from_data = next((taint for taint in given if taint.phase == "data"), None)
        if from_data is not None and not any(word in call.schema.short for word in ("softmax", "attention")):
            return Taint(
                from_data.origin, from_data.position, "data"
            )  # Used in this way, the batch's -Inf is no mask.
        scalars = [value for value in (*op.args, *op.kwargs.values()) if isinstance(value, float)]
        if not kinds & NAN and (call.schema.short in CONSTANTS or any(map(math.isinf, scalars))):
            describe = functools.partial(origin_at, call, Cause.INFINITE_CONSTANT)
            return Taint(describe, op.position, call.phase, mask=True, positive=bool(kinds & POS_INF))
        if call.schema.short in CONSTANTS:
            describe = functools.partial(origin_at, call, Cause.NAN_CONSTANT)
            return self._inherited(Taint(describe, op.position, call.phase))
        if self.unused_taints and any(each.unreadable for each in op.inputs):
            return self._inherited(Taint(lambda: None, op.position, call.phase))
        origin_op = OriginOp(op, bool(given), self._history, self._directory)
        self._earlier_origins.update((call.schema.short, (call.schema.short, call.module)))
        self._scripts += 1
        room_bytes = self.room_bytes - self._script_bytes if self._scripts <= _MAX_SCRIPTS else 0
        self._script_bytes += origin_op.keep_values(room_bytes)
        return Taint(origin_op.origin, op.position, call.phase)

    def _from_outside(
        self, bad: SeenTensor, state: Unfilled | None, user: Call | None, position: int
    ) -> Taint:
        name = self._name_of(bad.storage)
        phase = user.phase if user else "forward"
        if is_packed(bad.values, self._models):
            return Taint(lambda: None, position, phase, not_numbers=True, codes=True)
        if state is not None and (name is None or state.call.schema.communicates):
            return self._from_unfilled(state, bad)
        _, counts = deferred_summary(bad)
        kinds = bad.kinds or NAN
        if name is not None and user is not None:
            describe = functools.partial(unseen.in_held_tensor, name, user, counts)
            return Taint(describe, position, phase, mask=not kinds & NAN, positive=bool(kinds & POS_INF))
        if bad.function is not None:
            site = self.timeline.maker_of(bad.function[1])
            describe = functools.partial(unseen.from_function, bad.function[0], site, counts)
            taint = Taint(describe, position, "forward")
        else:
            maker = functools.partial(self._history.maker_of, bad.identity, position)
            taint = Taint(functools.partial(unseen.found_bad, maker, user, counts), position, phase)
            taint.phase = "data" if phase == "forward" else phase
        taint.mask = kinds == NEG_INF
        return self._inherited(taint)

    def _from_unfilled(self, state: Unfilled, bad: SeenTensor | None) -> Taint:
        call = state.call
        kinds = (bad and bad.kinds) or NAN
        summary, counts = deferred_summary(bad) if bad else (lambda: None, lambda: None)
        if state.carried is not None and (kinds == NEG_INF or not state.carried.mask):
            return state.carried
        if call.schema.communicates:
            describe = functools.partial(unseen.received, call, counts)
            return Taint(describe, state.position, call.phase, mask=kinds == NEG_INF)
        not_numbers = state.initial is not None
        if not_numbers:
            changed = functools.partial(_changed_unseen, state, summary)
            describe = functools.partial(unseen.uninitialised, call, changed, counts)
        else:
            describe = functools.partial(
                unseen.from_kernel, call, bad.function[0] if bad and bad.function else None, counts
            )
        return self._inherited(
            Taint(describe, state.position, call.phase, kinds == NEG_INF, not_numbers=not_numbers)
        )

    def _inherited(self, taint: Taint) -> Taint:
        """Prefers a bad value that no op has used yet, since the code that we cannot see was probably given it."""
        return taint if taint.mask else earliest(self.unused_taints.values()) or taint

    def _name_of(self, storage: int) -> str | None:
        if self._names is None:
            everything = (*self._models.buffers(), *self._models.held_parameters())
            tensors = ((held.name, readable(held.get())) for held in reversed(everything))
            self._names = {t.untyped_storage()._cdata: name for name, t in tensors if t is not None}
        return self._names.get(storage)


def earliest(taints: Iterable[Taint]) -> Taint | None:
    """Returns the origin to blame first. Masks and packed codes count only if there is no other."""
    return min(taints, key=lambda taint: (taint.mask, taint.codes, taint.position), default=None)


def _changed_unseen(state: Unfilled, summary: Callable[[], Summary | None]) -> bool:
    """Whether memory that no op has written to is no longer as `empty` left it."""
    then = state.initial and state.initial()
    now = summary()
    if state.partly_written or then is None or now is None or then.total != now.total:
        return False
    counts = operator.attrgetter("negative", "zero", "positive", "nan", "neg_inf", "pos_inf")
    return counts(then) != counts(now)
