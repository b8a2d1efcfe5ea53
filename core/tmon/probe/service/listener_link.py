"""Starts the listener and hands it the feed. Neither waits for it."""

from __future__ import annotations

import contextlib
import os

from ...feed import handover
from ...feed.channel import ProbeEnd, feed_path
from ...feed.request import Request


def ensure_listener(request: Request) -> None:
    """Starts the listener on a host that `tmon run` has reached only through a launcher such as `srun`.

    A process whose parent has a probe leaves that to its parent.
    """
    if request.listener is None:
        return
    with contextlib.suppress(OSError):
        if feed_path(os.getppid()) is not None:
            return
    handover.start_listener(request)


class ListenerLink:
    """Hands each feed of this process to the listener, once."""

    def __init__(self, channel: ProbeEnd) -> None:
        self._channel = channel
        self._handed: object = None

    def hand_over(self, standing: Request | None) -> None:
        if standing is None or standing.listener is None or self._handed == self._channel.identity:
            return
        self._handed = self._channel.identity
        # Without a listener the job goes on, and a recording has the facts.
        with contextlib.suppress(OSError), self._channel.listeners_lease() as fd:
            handover.hand_over(standing.listener, fd)
