"""The events that wait for the probe's thread. Any thread may put one, and none ever waits."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Hashable

from ...events import Event
from ...feed.retention import state_key

_CAPACITY = 2000


class EventQueue:
    """A bounded queue. Once it is full, an event of state replaces the earlier one, and other events are lost."""

    def __init__(self) -> None:
        self.dropped = 0
        self._events: OrderedDict[Hashable, Event] = OrderedDict()
        self._numbers = itertools.count()
        self._keyless: set[Hashable] = set()

    def __len__(self) -> int:
        return len(self._events)

    def put(self, event: Event) -> None:
        key = state_key(event)
        if key is not None:
            crowded = len(self._events) >= _CAPACITY or key in self._events
            self._events[key if crowded else next(self._numbers)] = event
        elif len(self._keyless) < _CAPACITY:
            number = next(self._numbers)
            self._keyless.add(number)
            self._events[number] = event
        else:
            self.dropped += 1

    def oldest(self) -> Event:
        """Returns the oldest event, and leaves it in the queue. Only the thread that takes events may call it."""
        key, event = self._events.popitem(last=False)
        self._events[key] = self._events.get(key, event)
        self._events.move_to_end(key, last=False)
        return event

    def take(self) -> Event:
        """Removes the oldest event, and returns it."""
        key, event = self._events.popitem(last=False)
        self._keyless.discard(key)
        return event
