"""The asyncio core: polls every source, each in a thread of its own, and folds what comes into one Run."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Hashable, Sequence

from .errors import TmonError
from .events import Detail, Event, Finding, Load, Note, Sample, Status
from .run import Run
from .sources.base import Source

_IDLE_S = 0.2
_EAGER_S, _EAGER_FOR_S = 0.02, 1.0  # At first, and after a request, when someone is waiting for an answer.
_HUNG_S = 5.0
_MOST_HELD = 500


class Monitor:
    def __init__(self, run: Run, sources: Sequence[Source]) -> None:
        self.run = run
        self.sources = list(sources)
        run.metrics.order = [source.name for source in sources]
        self.errors: list[Exception] = []
        self._pollers: list[_Poller] = []
        self._held: list[Event] | None = None
        self._most_held = _MOST_HELD

    def start(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called in the event loop, as is all that touches the Run."""
        loop = asyncio.get_running_loop()

        def deliver(poller: _Poller, result: list[Event] | Exception) -> None:
            if isinstance(result, Exception):
                self.errors.append(result)
                text = (
                    str(result)
                    if isinstance(result, TmonError)
                    else f"Reading {poller.source.name} failed: {result}"
                )
                result = [Note(poller.source.name, "error", text)]
            if self._held is None:
                self._fold(result)
                on_change()
            else:
                self._hold(result, self._held)
            poller.taken.set()

        self._pollers = [_Poller(source, loop, deliver) for source in self.sources]
        for poller in self._pollers:
            poller.start()

    @property
    def caught_up(self) -> bool:
        return all(poller.source.caught_up and poller.polls for poller in self._pollers)

    def _fold(self, events: list[Event]) -> None:
        self.run.fold(events)
        if self.caught_up:
            self.run.settle()

    @property
    def frozen(self) -> bool:
        return self._held is not None

    def freeze(self) -> None:
        """The Run stays as it is. The sources are still read, so nothing is missed."""
        self._held = []

    def thaw(self) -> None:
        held, self._held = self._held or [], None
        self._fold(held)

    def _hold(self, events: list[Event], held: list[Event]) -> None:
        held += events
        if len(held) > self._most_held:
            latest = {_place(event): i for i, event in enumerate(held)}
            held[:] = [held[i] for i in sorted(latest.values())]
            self._most_held = max(_MOST_HELD, 2 * len(held))

    def hurry(self) -> None:
        for poller in self._pollers:
            poller.hurry()

    def hung(self) -> list[tuple[str, float]]:
        """The sources whose read has not returned, and for how long."""
        waits = [
            (p.source.name, time.monotonic() - p.reading_since) for p in self._pollers if p.reading_since
        ]
        return [(name, seconds) for name, seconds in waits if seconds > _HUNG_S]

    def stop(self) -> None:
        """Waits a moment for each source to be closed, and not for one that hangs."""
        for poller in self._pollers:
            poller.stopping = True
            poller.taken.set()
            poller.hurry()
        deadline = time.monotonic() + 1.0
        for poller in self._pollers:
            poller.join(max(0.0, deadline - time.monotonic()))


def _place(event: Event) -> Hashable:
    """The same for two events of which the later makes the earlier all but needless."""
    if isinstance(event, Sample):
        return Sample, event.rank, event.training, *event.names[:1]
    if isinstance(event, Finding):
        return event.key, event.rank
    if isinstance(event, Status | Detail | Load):
        return type(event).__name__, getattr(event, "rank", 0)
    return id(event)


class _Poller(threading.Thread):
    """A daemon, unlike an executor's threads, so that a read that hangs on NFS cannot keep tmon from quitting."""

    def __init__(
        self,
        source: Source,
        loop: asyncio.AbstractEventLoop,
        deliver: Callable[[_Poller, list[Event] | Exception], None],
    ) -> None:
        super().__init__(name=f"poll {source.name}", daemon=True)
        self.source = source
        self.polls = 0
        self.stopping = False
        self.reading_since = 0.0
        self.taken = threading.Event()
        self._loop = loop
        self._context = contextvars.copy_context()  # The caller's, which its callback may rely on.
        self._deliver = deliver
        self._wakeup = threading.Event()
        self._eager_until = time.monotonic() + _EAGER_FOR_S

    def hurry(self) -> None:
        self._eager_until = time.monotonic() + _EAGER_FOR_S
        self._wakeup.set()

    def run(self) -> None:
        with contextlib.closing(self.source):
            while not self.stopping and self._poll():
                if self.source.caught_up:
                    self._wakeup.wait(_EAGER_S if time.monotonic() < self._eager_until else _IDLE_S)
                    self._wakeup.clear()

    def _poll(self) -> bool:
        result: list[Event] | Exception
        self.reading_since = time.monotonic()
        try:
            result = self.source.poll()
        except Exception as error:
            result = error
        self.reading_since = 0.0
        self.polls += 1
        if result or self.polls == 1:
            self.taken.clear()
            try:
                self._loop.call_soon_threadsafe(self._deliver, self, result, context=self._context)
            except RuntimeError:  # The loop has closed.
                return False
            # So that a big file cannot pile up events faster than they are folded.
            while not self.stopping and not self.taken.wait(0.5):
                pass
        return not isinstance(result, Exception)
