"""The probe's own thread: it reads requests, starts and stops the watcher, and does all the writing."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import math
import numbers
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

from ...common.masking import masked
from ...common.threads import HiddenThread
from ...events import Ended, Ending, StackAnswer
from ...feed.channel import LAST_WORD_AT, ProbeEnd
from ...feed.handover import inherited_request
from ...feed.request import Request
from ..hooks.collector import CollectionGuard
from ..job.objectives import Objectives, Term
from ..steps.requests import Requests
from . import identity, last_word
from .exit_watch import ExitWatch, is_own_failure
from .listener_link import ListenerLink, ensure_listener
from .own_stack import own_threads
from .publisher import Publisher

if TYPE_CHECKING:
    from .watcher import Watcher

_TICK_S = 0.2
_BUSY_TICK_S = 0.02  # While a viewer is expected, events are queued, or hooks wait to be removed.
_HURRY_S = 1.0  # How long the ticks stay short for hooks that cannot be removed yet.
_SETTLED_TICK_S = 0.5  # A tick costs about half a millisecond, since the job has emptied the caches by then.
_FIRST_VIEWER_S = 5.0
_EXIT_WAIT_S = 5.0
_HARD_EXIT_WAIT_S = 2.0

_lock = threading.Lock()
current: Agent | None = None


def start_injected() -> None:
    """Starts the probe for a viewer that has injected it. It leaves the job when the last viewer does."""
    # The job may be in the middle of importing torch, in another thread.
    while getattr(getattr(sys.modules.get("torch"), "__spec__", None), "_initializing", False):
        time.sleep(_BUSY_TICK_S)
    _start(None, sleeps=False)


def start_sleeping(request: Request | None) -> None:
    """Starts a probe that stays for the life of the job, and hooks in only while a request asks it to.

    Without a request, the one that `tmon run` left in the environment applies.
    """
    from ..job import ranks

    if request is None:
        request = inherited_request()
        ensure_listener(request)
    ranks.notice_construction()
    _start(request if request.asks_for_work else None, sleeps=True)


def start_late(request: Request) -> None:
    """Serves a request in a job that is already training, without a viewer."""
    _start(request, sleeps=True, from_start=False)


def _start(standing: Request | None, sleeps: bool, from_start: bool = True) -> None:
    global current
    with _lock:
        if current is None:
            current = Agent(standing, sleeps, from_start)
        elif sleeps:
            current.stay(standing)


class Agent:
    """Owns the channel. It starts a watcher while anyone asks for one, and removes it afterwards."""

    def __init__(self, standing: Request | None, sleeps: bool, from_start: bool) -> None:
        self.standing = standing  # What `tmon run` asked for, which needs no viewer.
        self.sleeps = sleeps  # It stays in the job while nobody is watching.
        self.objectives = Objectives()
        self.watcher: Watcher | None = None
        self._channel = ProbeEnd(sleeps)
        self._publisher = Publisher(self._channel.feed, standing)
        self._listener = ListenerLink(self._channel)
        self._exit_watch = ExitWatch(
            lambda: self._publisher.steps_ended,
            self._before_exit,
            self._before_hard_exit,
            self._on_thread_error,
        )
        self._finished: set[str] = set()  # The ids of requests that are no longer served.
        self._leave_after = time.monotonic() + _FIRST_VIEWER_S
        self._hurry_until = 0.0
        self._exiting = False
        if standing is not None:  # Now, since the job's first step may come before our thread's first turn.
            self._watch((standing,), from_start)
        self._collection_guard = CollectionGuard()
        self._thread = HiddenThread(self._run)
        atexit.register(self.at_exit)

    def stay(self, standing: Request | None) -> None:
        """Turns an injected probe into a sleeping one. A standing request that it already has is kept."""
        self.sleeps = True
        if self.standing is None:
            self.standing = standing
            self._publisher.standing = standing

    def _run(self) -> None:
        try:
            while not self._exiting and self._tick_on_intact_feed():
                self._rest(self._tick_s())
            if self._exiting:
                self._tend_feed()
                self._publisher.flush(everything=True)
        except Exception as error:
            if self._channel.intact():
                text = f"The probe stopped after a fault of its own: {masked(repr(error))}"
                self._publisher.fail(text, Ended(self._publisher.rank, time.time(), Ending.PROBE_FAULT))
        finally:
            self._leave()

    def _rest(self, seconds: float) -> None:
        """Waits for the next tick. A watcher may cut the wait into several, to sample the job's stack after each."""
        watcher = self.watcher
        if watcher is None or not watcher.live:
            self._publisher.wait(seconds)
            return
        began = time.thread_time()
        tick_at = time.monotonic() + seconds
        while seconds > 0:
            rest_s = min(seconds, watcher.longest_rest_s())
            due_at = time.time() + rest_s
            if self._publisher.wait(rest_s) or not watcher.live:
                break
            watcher.after_rest(due_at)
            seconds = tick_at - time.monotonic()
        watcher.add_background(time.thread_time() - began)

    def _tick_on_intact_feed(self) -> bool:
        self._tend_feed()
        try:
            return self._tick()
        except OSError:
            if self._channel.intact():
                raise
            return True  # The job has closed its descriptors during this tick.

    def _tend_feed(self) -> None:
        """Replaces a feed that the job has closed, and hands a new one to the listener."""
        if not self._channel.intact():
            self._channel.replace()
            if self.watcher is not None:
                last_word.set_file(last_word.FEED, self._channel.fd, LAST_WORD_AT)
        if self._publisher.introduced:
            self._listener.hand_over(self.standing)

    def _tick_s(self) -> float:
        if self._is_busy():
            return _BUSY_TICK_S
        return _SETTLED_TICK_S if self.watcher is not None and self.watcher.is_settled() else _TICK_S

    def _is_busy(self) -> bool:
        """Whether the next tick should come soon."""
        if self.watcher is not None and not self.watcher.live:  # Its hooks are waiting to be removed.
            return time.monotonic() < self._hurry_until
        self._hurry_until = time.monotonic() + _HURRY_S
        if self.watcher is None:
            return not self.sleeps  # An injected probe expects its viewer.
        return self._publisher.backlog

    def _tick(self) -> bool:
        """Reads the requests and sends the events. Returns False once an injected probe has nobody left to serve."""
        began = time.thread_time()
        viewers = self._answer_stacks(self._channel.requests())
        # The listener's request has the id of the standing one, and adds to it.
        by_id = {request.id: request for request in (self.standing, *viewers) if request}
        requests = tuple(request for request in by_id.values() if request.id not in self._finished)
        if viewers:
            self._leave_after = 0.0
        elif not self._channel.leased():
            self._channel.feed.forget_passing()

        watcher = self.watcher
        if watcher is not None and not requests:
            watcher.stop()
        if watcher is not None and watcher.live:
            watcher.offer(requests)
            watcher.tend()
        elif watcher is not None and watcher.wind_down(idle_only=True):
            self._retire(watcher, requests, viewers)
        elif watcher is None and requests:
            self._watch(requests, from_start=False)
        self._publisher.flush()
        if watcher is not None:
            watcher.add_background(time.thread_time() - began)
        return self.sleeps or self.watcher is not None or not self._may_leave()

    def _answer_stacks(self, requests: list[Request]) -> list[Request]:
        """Answers the requests for stacks, and returns the others. An answer goes to the feed, and is not recorded."""
        for request in requests:
            if request.stack:
                self._publisher.answer(StackAnswer(request.id, own_threads()), request.id)
        return [request for request in requests if not request.stack]

    def _watch(self, requests: tuple[Request, ...], from_start: bool) -> None:
        from ..hooks.internals import between_compilations
        from .watcher import Watcher

        with between_compilations() as free:
            if free:  # Otherwise on a later tick.
                in_force = Requests(self._finished, self._is_wanted)
                in_force.offer(requests)
                self.watcher = Watcher(self._publisher, self.objectives, in_force, from_start)
                self.objectives.resend()
                last_word.prepare_lines(0)
                last_word.set_file(last_word.FEED, self._channel.fd, LAST_WORD_AT)
                self._exit_watch.start()
                self.watcher.start()

    def release(self, request_id: str) -> None:
        """Stops serving a request, as if its viewer had left."""
        self._finished.add(request_id)
        self._publisher.wake()

    def _is_wanted(self) -> bool:
        standing = self.standing is not None and self.standing.id not in self._finished
        # A feed that the job has closed is replaced on the next tick.
        return standing or not self._channel.intact() or self._channel.leased()

    def _retire(self, watcher: Watcher, requests: tuple[Request, ...], viewers: list[Request]) -> None:
        if watcher.failed:  # Otherwise a new watcher would meet the same fault on every tick.
            self._finished.update(request.id for request in requests)
        watcher.send_rows()
        self._exit_watch.stop()
        cause = Ending.PROBE_FAULT if watcher.failed else Ending.RELEASED
        served = filter(None, (self.standing, *viewers))
        released = tuple(request.id for request in served if request.id in self._finished)
        self._publisher.end(Ended(self._publisher.rank, time.time(), cause, released=released))
        self.watcher = None

    def _may_leave(self) -> bool:
        global current
        with _lock:
            if time.monotonic() < self._leave_after or self.sleeps or not self._channel.bar_viewers():
                return False
            current = None
        return True

    def _leave(self) -> None:
        global current
        if self.watcher is not None:
            self.watcher.stop()
        if not self._exiting:  # Otherwise the files stay open for the last word.
            self._exit_watch.stop()
            self._publisher.close()
        self._channel.close(self._exiting)
        self._collection_guard.remove()
        atexit.unregister(self.at_exit)
        with _lock:
            if current is self:
                current = None

    def log(self, split: str, epoch: Any, metrics: dict[str, Any]) -> None:
        """Serves `tmon.log`."""
        epoch = int(float(epoch)) if isinstance(epoch, numbers.Real) and math.isfinite(epoch) else None
        watcher = self.watcher
        if watcher is not None and watcher.live:
            watcher.log(split, epoch, metrics)
            return
        # While nobody watches, plain numbers are kept, so that a viewer who comes late finds the earlier epochs.
        for name, value in metrics.items():
            if isinstance(value, numbers.Real):
                self.objectives.add(Term(split, name, epoch), None, float(value))

    def _before_exit(self) -> None:
        if self.watcher is not None:
            self.watcher.before_exit()

    def _before_hard_exit(self) -> None:
        """Sends all that is still queued, since `os._exit` runs no exit handler."""
        if self.watcher is not None and self.watcher.may_finish():
            self.watcher.before_exit()
            self.watcher.finish()
        self._stop_thread(_HARD_EXIT_WAIT_S)

    def _stop_thread(self, timeout_s: float) -> None:
        """Has the thread send what is left. A hung file system may cost the last lines, but not the exit."""
        self._exiting = True
        self._publisher.wake()
        self._thread.join(timeout_s)

    def _on_thread_error(self, error: Exception) -> None:
        if self.watcher is not None:
            self.watcher.on_thread_error(error)

    def at_exit(self) -> None:
        if self.watcher is not None:
            with contextlib.suppress(Exception):  # Memory may have run out. The job's own exit must go on.
                self._report_ending(self.watcher)
        self._stop_thread(_EXIT_WAIT_S)

    def _report_ending(self, watcher: Watcher) -> None:
        ended = self._exit_watch.ending()
        watcher.finish()
        if not self._publisher.introduced and is_own_failure(ended) and not identity.is_a_helper():
            self._publisher.introduce()  # It has failed before its first step.
        self._publisher.put(dataclasses.replace(ended, rank=self._publisher.rank))

    def after_fork(self) -> None:
        """Removes the probe from a forked child, which has none of its threads and must not write to its feed."""
        atexit.unregister(self.at_exit)
        self._collection_guard.remove()
        self._exit_watch.stop()
        last_word.set_file(last_word.RECORDING, None)
        if self.watcher is not None:
            self.watcher.abandon()
        self._channel.abandon()


def _after_fork() -> None:
    global current, _lock
    parent = current
    current = None
    _lock = threading.Lock()
    HiddenThread.idents.clear()
    if parent is None:
        return
    parent.after_fork()
    if parent.sleeps and _forked_by_a_launcher():
        from multiprocessing import util

        def restart(_: object) -> None:
            _start(parent.standing, sleeps=True)
            assert current is not None
            util.Finalize(None, current.at_exit, exitpriority=0)  # Such children skip atexit.

        util.register_after_fork(sys.modules[__name__], restart)


def _forked_by_a_launcher() -> bool:
    """Whether multiprocessing made this child for anything but a DataLoader or a pool."""
    import traceback

    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
    helpers = ("dataloader.py", "pool.py", "managers.py", "futures/process.py")
    by_multiprocessing = any(file.endswith("popen_fork.py") for file in files)
    return by_multiprocessing and not any(file.endswith(helpers) for file in files)


os.register_at_fork(after_in_child=_after_fork)
