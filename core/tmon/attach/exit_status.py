"""The exit status of a process that is not our child."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
from pathlib import Path

import psutil

_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_PIDFD_INFO = struct.Struct("Q52xi")  # Which fields are wanted or given, and the exit status.


class ExitStatus:
    """Reads how a process ended. It must be created while the process is alive.

    Before Linux 6.15, the status can be read only until the process's parent collects it.
    """

    def __init__(self, process: psutil.Process | None, pidfd: int | None = None) -> None:
        self._process = process
        self._pidfd = pidfd
        if process is not None and pidfd is None:
            with contextlib.suppress(AttributeError, OSError):
                self._pidfd = os.pidfd_open(process.pid)

    def code(self) -> int | None:
        """The exit code of a process that has ended. It is negative for a signal."""
        for read in (self._of_the_zombie, self._of_the_pidfd):
            with contextlib.suppress(OSError, psutil.Error, ValueError):
                if (status := read()) is not None:
                    return os.waitstatus_to_exitcode(status)
        return None

    def _of_the_zombie(self) -> int | None:
        if self._process is None:
            return None
        if os.geteuid() not in (0, self._process.uids().effective):  # /proc would say 0.
            return None
        status = int(Path(f"/proc/{self._process.pid}/stat").read_bytes().split()[-1])
        return status if self._process.is_running() else None

    def _of_the_pidfd(self) -> int | None:
        if self._pidfd is None:
            return None
        answer = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        given, status = _PIDFD_INFO.unpack(answer)
        return int(status) if given & _PIDFD_INFO_EXIT else None

    def close(self) -> None:
        pidfd = self._pidfd
        self._pidfd = None
        if pidfd is not None:
            os.close(pidfd)
