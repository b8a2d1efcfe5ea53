"""The one reader: it polls sources and folds their events into a Run, for the screens, the commands and `tmon.open`."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..common.errors import TmonError
from ..events import Event, Note
from .run import Run
from .source import Source, backlog

IDLE_S = 0.2
# At first, and after a request, when someone is waiting for an answer.
_EAGER_S = 0.02
_EAGER_FOR_S = 1.0
_FIRST_RETRY_S = 0.5
_LAST_RETRY_S = 10.0
_HUNG_S = 5.0
_ERROR = "error"  # The topic of the note on a source that cannot be read just now.


class Reader:
    """Reads what is there now with `read_backlog`, or follows the sources as they go on.

    To follow, each source is polled in a thread of its own, since a read can hang. The Run is touched only by
    the thread that calls `fold_waiting`. A source that fails gets a note, and is tried again.
    """

    def __init__(self, run: Run, sources: Sequence[Source], idle_s: float = IDLE_S) -> None:
        self.run = run
        self.sources = list(sources)
        run.metrics.list_in_order(source.name for source in sources)
        self._idle_s = idle_s
        self._pollers: list[_Poller] = []
        self._waiting: queue.SimpleQueue[tuple[_Poller, _Polled]] = queue.SimpleQueue()
        self._wake: Callable[[], None] = lambda: None

    def read_backlog(
        self, on_progress: Callable[[], None] = lambda: None, within_s: float = math.inf
    ) -> None:
        """Reads each source to its present end, on this thread, and closes it. Raises what a source raises."""
        deadline = time.monotonic() + within_s
        with contextlib.ExitStack() as stack:
            for source in [stack.enter_context(contextlib.closing(source)) for source in self.sources]:
                for events in backlog(source):
                    self.run.fold(events)
                    on_progress()
                    if not source.caught_up and time.monotonic() > deadline:
                        break
        self.run.settle()

    def follow(self, tick_s: float = IDLE_S) -> Iterator[None]:
        """Yields after each change, and at least every `tick_s`. Call `stop` afterwards."""
        self.start_polling()
        while True:
            self.fold_waiting(tick_s)
            yield

    def start_polling(self, wake: Callable[[], None] = lambda: None) -> None:
        """`wake` is called, on a polling thread, whenever `fold_waiting` has something to fold."""
        self._wake = wake
        self._pollers = list(map(self._start, self.sources))

    def _start(self, source: Source) -> _Poller:
        def hand_over(poller: _Poller, polled: _Polled) -> None:
            self._waiting.put((poller, polled))
            self._wake()

        poller = _Poller(source, self._idle_s, hand_over)
        poller.start()
        return poller

    def replace(self, old: Source, new: Source) -> None:
        """Puts a new source in the place of another. Nothing more of the old one is folded."""
        at = self.sources.index(old)
        self._pollers[at].stop()
        self.sources[at] = new
        self._pollers[at] = self._start(new)

    def fold_waiting(self, timeout_s: float = 0.0) -> None:
        with contextlib.suppress(queue.Empty):
            self._fold(*self._waiting.get(timeout=timeout_s))
            for _ in range(self._waiting.qsize()):
                self._fold(*self._waiting.get_nowait())

    def _fold(self, poller: _Poller, polled: _Polled) -> None:
        if poller.stopping:
            return
        try:
            self.run.fold(polled.events)
            poller.folded = polled
            if self.caught_up or (polled.caught_up and self.hung()):
                self.run.settle(following=not all(each.folded.over for each in self._pollers))
                self._pass_on_wishes()
        finally:
            poller.taken.set()

    def _pass_on_wishes(self) -> None:
        wishes = self.run.judge.wishes()
        for source in self.sources:
            source.wishes = wishes

    @property
    def caught_up(self) -> bool:
        """Whether the Run holds all that the sources had when they were last polled."""
        return all(poller.folded.caught_up for poller in self._pollers)

    def is_over(self, source: Source) -> bool:
        """Whether the Run holds all that it will ever give."""
        return any(poller.source is source and poller.folded.over for poller in self._pollers)

    @property
    def errors(self) -> list[Exception]:
        """The errors of the sources whose latest poll failed."""
        return [poller.folded.error for poller in self._pollers if poller.folded.error is not None]

    def hurry(self) -> None:
        """Polls at once, and more often for a while, since someone is waiting for an answer."""
        for poller in self._pollers:
            poller.hurry()

    def hung(self) -> list[tuple[str, float]]:
        """The sources whose read has not returned, and for how long."""
        since = ((poller.source.name, poller.reading_since) for poller in self._pollers)
        waits = [(name, time.monotonic() - began) for name, began in since if began]
        return [(name, seconds) for name, seconds in waits if seconds > _HUNG_S]

    def finish(self, within_s: float = 2.0) -> None:
        """Folds what the sources hold now, with what they have held back in case it was half written."""
        deadline = time.monotonic() + within_s
        for poller in self._pollers:
            poller.finishing = True
            poller.hurry()
        while time.monotonic() < deadline and any(poller.is_alive() for poller in self._pollers):
            self.fold_waiting(_EAGER_S)
        self.run.settle()

    def stop(self) -> None:
        """Waits a moment for each source to be closed, and not for one that hangs."""
        for poller in self._pollers:
            poller.stop()
        deadline = time.monotonic() + 1.0
        for poller in self._pollers:
            poller.join(max(0.0, deadline - time.monotonic()))


@dataclass(frozen=True)
class _Polled:
    """What one poll gave, and how the source stood after it."""

    events: Sequence[Event] = ()
    caught_up: bool = False
    over: bool = False
    error: Exception | None = None


class _Poller(threading.Thread):
    """Polls one source. It is a daemon thread, so that a read that hangs on NFS cannot keep tmon from quitting."""

    def __init__(self, source: Source, idle_s: float, hand_over: Callable[[_Poller, _Polled], None]) -> None:
        super().__init__(name=f"poll {source.name}", daemon=True)
        self.source = source
        self.folded = _Polled()  # The latest that the Run holds.
        self.taken = threading.Event()
        self.stopping = False
        self.finishing = False
        self.reading_since = 0.0
        self._idle_s = idle_s
        self._hand_over = hand_over
        self._wakeup = threading.Event()
        self._eager_until = time.monotonic() + _EAGER_FOR_S

    def hurry(self) -> None:
        self._eager_until = time.monotonic() + _EAGER_FOR_S
        self._wakeup.set()

    def stop(self) -> None:
        self.stopping = True
        self.taken.set()
        self._wakeup.set()

    def run(self) -> None:
        retry_s = _FIRST_RETRY_S
        with contextlib.closing(self.source):
            while not self.stopping:
                finishing = self.finishing
                polled = self._poll(finishing)
                if polled != _Polled((), self.folded.caught_up, self.folded.over):
                    self._deliver(polled)
                if finishing and polled.caught_up:
                    return
                if polled.caught_up and not self.stopping:
                    eager = time.monotonic() < self._eager_until
                    idle_s = min(_EAGER_S, self._idle_s) if eager else self._idle_s
                    self._wakeup.wait(retry_s if polled.error else idle_s)
                    self._wakeup.clear()
                retry_s = min(2 * retry_s, _LAST_RETRY_S) if polled.error else _FIRST_RETRY_S

    def _poll(self, finishing: bool) -> _Polled:
        source = self.source
        self.reading_since = time.monotonic()
        try:
            events = source.poll()
            if finishing and source.caught_up:
                with contextlib.suppress(
                    TmonError
                ):  # It raises if the source was empty, which is known by now.
                    events = events + source.finish()
        except Exception as error:
            text = str(error) if isinstance(error, TmonError) else f"Reading {source.name} failed: {error}"
            return _Polled((Note(source.name, _ERROR, text),), caught_up=True, error=error)
        finally:
            self.reading_since = 0.0
        mended = [Note(source.name, _ERROR, "")] if self.folded.error else []
        return _Polled((*mended, *events), source.caught_up, source.over)

    def _deliver(self, polled: _Polled) -> None:
        """Waits until it is folded, so that a big file cannot pile up events faster than that."""
        self.taken.clear()
        self._hand_over(self, polled)
        while not self.stopping and not self.taken.wait(0.5):
            pass
