"""The connection of a viewer, or of the listener, to the probe of one process."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import psutil

from ..feed.channel import LISTENER_SLOT, ViewerEnd, feed_path
from ..feed.request import Request
from . import process as proc
from .exit_status import ExitStatus
from .refusal import Refusal, refusal_for_limits, refusal_for_user

if TYPE_CHECKING:
    from .injection import Injection

_WAKE_AFTER_S = 0.4
_SLEEPER_GRACE_S = 20.0
_RETRY_AFTER_S = 5.0
_MAX_INJECTIONS = 4
_SLEEPER_AFTER_TORCH_S = 10.0


class Connection:
    """Sends a request to one process's probe, and reads its feed. A subclass says how the feed is found."""

    waiting_for = "its next step"

    def __init__(self, pid: int, process: psutil.Process | None, pidfd: int | None = None) -> None:
        self.pid = pid
        self.end: ViewerEnd | None = None
        self.refusal: Refusal | None = None
        self.gone = False
        self.closed_by_probe = False
        self.exit_status = ExitStatus(process, pidfd)
        self._process = process  # None if it had ended before we heard of it.
        self._sent: Request | None = None

    def poll(self, request: Request | None) -> list[bytes]:
        """Connects if need be, and returns the new events. With no request it only listens."""
        self.gone = self._process is None or not proc.is_alive(self._process)
        if self.end is None:
            self.end = self._find_feed()
        payloads: list[bytes] = []
        while self.end is not None:
            # This is checked before the read, so that the read gets all that a closed feed holds.
            self.closed_by_probe = self.end.closed
            if request is not None and request != self._sent:
                self.end.send(request)
                self._sent = request
            payloads += self.end.read()
            successor = None if self.closed_by_probe else self._find_successor(self.end)
            if successor is None:
                break
            self.end.close()
            self.end = successor
            self._sent = None
        return payloads

    def _find_feed(self) -> ViewerEnd | None:
        raise NotImplementedError

    def _find_successor(self, end: ViewerEnd) -> ViewerEnd | None:
        """Returns the new feed that the probe makes if the job closes its descriptors, or None."""
        raise NotImplementedError

    def close(self) -> None:
        self.exit_status.close()
        if self.end is not None:
            self.end.close()
            self.end = None


class HandedConnection(Connection):
    """The listener's connection. The probe hands its feed over through a socket."""

    def __init__(self, pid: int, receive: Callable[[], None], pidfd: int | None = None) -> None:
        """`receive` calls `take` for each feed that has been sent."""
        self._receive = receive
        process = None
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
        super().__init__(pid, process, pidfd)
        self._handed: deque[ViewerEnd] = deque()

    def take(self, fd: int) -> None:
        self._handed.append(ViewerEnd(fd, LISTENER_SLOT, from_start=True))

    def _find_feed(self) -> ViewerEnd | None:
        if self.gone:  # It may have sent one just before.
            self._receive()
        return self._handed.popleft() if self._handed else None

    def _find_successor(self, end: ViewerEnd) -> ViewerEnd | None:
        return self._find_feed()


class ViewerConnection(Connection):
    """A viewer's connection. It finds the process's probe, or injects one."""

    def __init__(self, process: psutil.Process) -> None:
        super().__init__(process.pid, process)
        self.process = process
        self.waiting_for = "it to import torch"
        self._torch_seen_at: float | None = None
        self._injected_at: list[float] = []
        self._injection: Injection | None = None  # The one that is under way.

    def _find_feed(self) -> ViewerEnd | None:
        if not self.gone and self.refusal is None:
            try:
                self._connect()
            except PermissionError:
                self.refusal = refusal_for_user(self.process)
            except Refusal as refusal:
                # If an earlier injection succeeded, its probe may still start.
                self.refusal = None if len(self._injected_at) > 1 else refusal
            except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                self.gone = True
        if self.end is not None:
            self.waiting_for = Connection.waiting_for
        else:
            self.waiting_for = "its main thread to wake" if self._injected_at else "it to import torch"
        return self.end

    def _find_successor(self, end: ViewerEnd) -> ViewerEnd | None:
        with contextlib.suppress(OSError):
            if not self.gone and end.forsaken:
                return ViewerEnd.connect(self.pid, successor=True)
        return None

    def _connect(self) -> None:
        if feed_path(self.process.pid) is not None:
            refusal = None if self._injected_at else refusal_for_limits(self.process)
            if refusal is not None:
                raise refusal
            self.end = ViewerEnd.connect(self.process.pid)
        if self.end is not None:
            self._stop_injecting()
        elif self._injection is not None or self._may_inject():
            self._inject()

    def _inject(self) -> None:
        from .injection import Injection

        if self._injection is None and self._is_injection_due():
            is_retry = bool(self._injected_at)
            self._injected_at.append(time.monotonic())
            self._injection = Injection(self.process, wake=is_retry)
        if self._injection is not None and self._injection.finished():
            self._injection = None
            self._injected_at[-1] = time.monotonic()

    def _is_injection_due(self) -> bool:
        """An injection is repeated if no probe starts. The main thread may be asleep, or an old probe just leaving."""
        attempts = len(self._injected_at)
        if not attempts:
            return True
        wait_s = _WAKE_AFTER_S if attempts == 1 else _RETRY_AFTER_S
        return attempts < _MAX_INJECTIONS and time.monotonic() - self._injected_at[-1] > wait_s

    def _stop_injecting(self) -> None:
        injection = self._injection
        self._injection = None
        if injection is not None:
            injection.close()

    def _may_inject(self) -> bool:
        if proc.has_torch(self.process.pid) is False:
            return False
        self._torch_seen_at = self._torch_seen_at or time.monotonic()
        # Under `tmon run` a probe comes by itself once torch has been imported, unless Python ran with -I.
        young = time.time() - self.process.create_time() < _SLEEPER_GRACE_S
        just_imported = time.monotonic() - self._torch_seen_at < _SLEEPER_AFTER_TORCH_S
        return not (young and just_imported and proc.started_by_tmon(self.process))

    def close(self) -> None:
        self._stop_injecting()
        super().close()
