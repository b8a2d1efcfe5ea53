"""Decides which events a recording keeps, so that its size follows from the number of its steps."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Hashable

from ..events import (
    Detail,
    Event,
    Examples,
    Finding,
    Fingerprint,
    Metric,
    ModelOutline,
    ParameterPrints,
    Profile,
    RankFact,
    Sample,
    Stack,
    Trace,
)
from .retention import state_key

# All but tensors share this. It leaves a margin below 100 bytes for what is always kept.
BYTES_PER_STEP = 90
STARTING_BYTES = 48 << 10
_KEPT_FOR_FACTS_BYTES = 16 << 10  # A flood of metrics leaves this much for other events.
_FREE_BYTES_PER_CLASS = 64 << 10  # Before compression. So frequent facts cannot crowd out rare ones.
_MAX_HELD_BACK = 10_000

# For each kind of event whose size follows the model: the bytes that it may take at once, and then each second.
TENSOR_ALLOWANCES: dict[type, tuple[int, int]] = {
    Sample: (64 << 20, 2000),
    Trace: (32 << 20, 200),
    Detail: (4 << 20, 50),
    Examples: (32 << 20, 200),
    Fingerprint: (16 << 20, 200),
    ParameterPrints: (16 << 20, 200),
    Profile: (8 << 20, 20),
    ModelOutline: (4 << 20, 10),
}


class Allowance:
    """A number of bytes that refills with time, up to its starting value."""

    def __init__(self, burst_bytes: int, bytes_per_s: int) -> None:
        self._burst_bytes = burst_bytes
        self._bytes_per_s = bytes_per_s
        self._left = float(burst_bytes)
        self._refilled_at = time.monotonic()

    def has_room(self) -> bool:
        now = time.monotonic()
        self._left = min(self._burst_bytes, self._left + self._bytes_per_s * (now - self._refilled_at))
        self._refilled_at = now
        return self._left > 0

    def spend(self, size: int) -> None:
        self._left -= size


class Thinning:
    """Steps and heartbeats are not its concern: the recorder keeps all steps, and a heartbeat in each block.

    An event that does not fit is dropped, unless it states how something stands. Then the newest is held back
    until there is room, or until the recording ends.
    """

    def __init__(self) -> None:
        self.lost: dict[str, None] = {}  # The names of the classes of which an event has been lost.
        self._left = STARTING_BYTES
        self._first_step: int | None = None
        self._allowances = {kind: Allowance(*limits) for kind, limits in TENSOR_ALLOWANCES.items()}
        self._bytes_by_class: Counter[type] = Counter()
        self._seen: set[Hashable] = set()
        self._decisions: dict[type, tuple[int, bool]] = {}  # The latest step of each kind, and if it is kept.
        self._held_back: dict[Hashable, tuple[Event, bytes]] = {}

    def earn(self, first_step: int, count: int) -> None:
        """Counts steps, which earn room."""
        self._left += BYTES_PER_STEP * count
        if self._first_step is None:
            self._first_step = first_step

    def spend(self, size: int) -> None:
        """Counts the bytes of a block that holds no tensors."""
        self._left -= size

    def is_first_of_its_kind(self, event: Event) -> bool:
        """Whether it is the first of its key, which is always kept. Call it once for each event."""
        key = _kind_key(event)
        if key is None or key in self._seen:
            return False
        self._seen.add(key)
        self._held_back.pop(_held_key(event), None)
        return True

    def keeps(self, event: Event, payload: bytes) -> bool:
        """Whether to write an event that is not the first of its kind."""
        if type(event) in self._allowances:
            kept = self._keeps_tensors(event, len(payload))
        else:
            self._bytes_by_class[type(event)] += len(payload)
            kept = self._bytes_by_class[type(event)] < _FREE_BYTES_PER_CLASS or self._has_room_for(event)
        key = _held_key(event)
        replaced = self._held_back.pop(key, None)
        if not kept and key is not None and len(self._held_back) < _MAX_HELD_BACK:
            self._held_back[key] = event, payload
        elif not kept:
            self.lost[type(event).__name__] = None
        if replaced is not None and not (isinstance(event, Metric) and event.running):
            self.lost[type(event).__name__] = None
        return kept

    def release(self, everything: bool) -> list[tuple[Event, bytes]]:
        """Takes the events that were held back and now have room."""
        if not everything and self._left <= 0:
            return []
        keys = [key for key, (event, _) in self._held_back.items() if everything or self._has_room_for(event)]
        return [self._held_back.pop(key) for key in keys]

    def _has_room_for(self, event: Event) -> bool:
        if type(event) in self._allowances:
            return False
        if isinstance(event, Metric):
            # What was logged before the recording began is of steps that take no room.
            earlier = self._first_step is None or (event.step is not None and event.step < self._first_step)
            return earlier or event.split != "train" or self._left > _KEPT_FOR_FACTS_BYTES
        return isinstance(event, Stack) or self._left > 0

    def _keeps_tensors(self, event: Event, size: int) -> bool:
        """The parts of one step are kept or dropped together."""
        allowance = self._allowances[type(event)]
        step = getattr(event, "step", 0)
        if self._decisions.get(type(event), (None,))[0] != step:
            self._decisions[type(event)] = step, allowance.has_room()
        kept = self._decisions[type(event)][1] and (isinstance(event, Sample | Trace) or allowance.has_room())
        if kept:
            allowance.spend(size)
        return kept


def _kind_key(event: Event) -> Hashable | None:
    if isinstance(event, Finding):
        return event.key, event.severity, event.exact, bool(event.message)
    if isinstance(event, Metric):
        finite = event.value is None or math.isfinite(event.value)
        return Metric, event.source, event.split, event.metric, finite
    if isinstance(event, RankFact):
        return type(event).__name__, event.part
    return state_key(event)


def _held_key(event: Event) -> Hashable | None:
    """The key under which the newest event waits for room. None for an event that is dropped."""
    if isinstance(event, Sample):
        return Sample, event.training, *event.names[:1]
    if isinstance(event, Metric) and not event.running:
        return None
    if isinstance(event, RankFact) and event.part is None:
        return None
    return state_key(event)
