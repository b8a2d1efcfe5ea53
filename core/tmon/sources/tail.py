"""The bytes of a growing file or a pipe, in whole lines."""

from __future__ import annotations

import os
import select
import stat

from ..errors import TmonError
from ..formats import text

_MARK_BYTES = 256


class Rewritten(Exception):
    """What was read from a file is no longer in it."""


class Tail:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            # Without O_NONBLOCK, opening a FIFO waits for a writer.
            self._fd = os.dup(0) if path == "-" else os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            status = os.fstat(self._fd)
        except OSError as error:
            raise text.cannot_read(path, error) from None
        if os.isatty(self._fd):
            self.close()
            raise TmonError(
                f"{text.label(path)} is a terminal.", hint="Pipe a log into tmon, or give a path."
            )
        self.regular = stat.S_ISREG(status.st_mode)
        self.identity = status.st_dev, status.st_ino
        self.size = status.st_size
        self.modified = status.st_mtime if self.regular else None
        self.ended = False  # A pipe's writer has gone.
        self.offset = 0
        self.unfinished = bytearray()  # The last line, while it has no end.
        self._head = self._last = b""

    def read(self, size: int, wait: bool = False) -> bytes | None:
        """Whole lines, which may be none. None when there is nothing new."""
        try:
            data = self._read_file(size) if self.regular else self._read_pipe(size, wait)
        except OSError as error:
            raise text.cannot_read(self.path, error) from None
        if not data:
            return None
        if self.offset < text.SNIFF_BYTES:
            text.refuse_binary(data[: text.SNIFF_BYTES - self.offset], self.path)
        self.offset += len(data)
        self._head += data[: _MARK_BYTES - len(self._head)]
        self._last = (self._last + data[-_MARK_BYTES:])[-_MARK_BYTES:]
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if not end:
            self.unfinished += data
            if len(self.unfinished) > text.MAX_LINE_BYTES:
                raise text.line_too_long(self.path)
            return b""
        lines, self.unfinished = bytes(self.unfinished) + data[:end], bytearray(data[end:])
        return lines

    def peek(self, offset: int, size: int) -> bytes:
        """Any part of a regular file."""
        try:
            return os.pread(self._fd, size, offset)
        except OSError as error:
            raise text.cannot_read(self.path, error) from None

    def successor(self) -> str | None:
        """Once another file has this one's path, whether this one was "rotated" or "replaced"."""
        if not self.regular or self.path == "-":
            return None
        try:
            status = os.stat(self.path)
            if (status.st_dev, status.st_ino) == self.identity or not stat.S_ISREG(status.st_mode):
                return None
            return "rotated" if os.fstat(self._fd).st_nlink else "replaced"
        except OSError:  # Between the rename and the new file, or gone for good.
            return None

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def _read_file(self, size: int) -> bytes:
        status = os.fstat(self._fd)
        self.size, self.modified = status.st_size, status.st_mtime
        # The size alone would miss a file that was truncated and has since outgrown its old self.
        data = os.pread(self._fd, len(self._last) + size, self.offset - len(self._last))
        if not data.startswith(self._last) or os.pread(self._fd, len(self._head), 0) != self._head:
            raise Rewritten
        return data[len(self._last) :]

    def _read_pipe(self, size: int, wait: bool) -> bytes:
        ready = select.poll()
        ready.register(self._fd, select.POLLIN)
        if self.ended or not ready.poll(None if wait else 0):
            return b""
        data = os.read(self._fd, size)
        self.ended = not data
        return data
