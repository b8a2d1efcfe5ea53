"""One process's file of a recording, read as it grows."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO

from ...events import Ended, Ending, Event, Gap, Hello, Sample, Status, Steps
from ...feed import codec, verdict
from ...feed.blocks import Block
from ...feed.process_identity import is_running
from ...feed.recording import HEAD_BYTES, RULE_OPTIONS, payload_of, read_header
from ...feed.request import Request
from ..base.limits import refusing
from .lines import LineDecoder, is_rule_options

_LONGEST_LINE = 64 << 20
_HELLO_WITHIN_LINES = 200
# A heartbeat is written every second. This allows for clocks that differ, and for NFS's caches.
SILENT_S = 120.0
_EXIT_CODE_WITHIN_S = 10.0
_FIRST_VERSION_WITH_BLOCKS = 3


class RecordedFile:
    """Yields a file's events in the current format, and infers the ending of a file that just stops.

    From format 3 on, events are packed into blocks. The open block is rewritten in the second line until it is
    full, and is then appended.
    """

    def __init__(self, path: Path, run: str) -> None:
        self.path = path
        self.launch = 1
        self.offset = 0
        self.size = 0
        self.passed = False  # It has gone beyond the step that is being looked at.
        self.version = self._version()
        self._run = run
        self._line = 0
        self._torn = False  # Its last line has no end yet.
        self._ended: Ended | None = None
        self._running: bool | None = None
        self._last_written_at = 0.0  # By the job's clock, or by ours once we have seen the file change.
        self._has_grown = False
        self._decoder = LineDecoder(self.version)
        self._head = b""  # The first two lines.
        self._open_block: Block | None = None  # The second line, if it is sound.
        self._open_block_unread = False
        self._gaps: list[Gap] = []  # Those that have yet to be given.
        self.hello: Hello | None = None
        self.request = Request()  # Only its options for rules are recorded.
        self._read_opening()
        self.rank = self.hello.rank if self.hello else 0
        self.verdict_path = path.with_name(verdict.file_name(self.hello)) if self.hello else None
        self._verdict = verdict.VerdictReader()
        self._verdict_version: tuple[int, int] | None = None

    def _version(self) -> int:
        header = read_header(self.path)
        if header:
            return int(header["version"])
        with self.path.open("rb") as file:  # The header is damaged.
            start = file.read(1 << 16)
        if b'","block":' in start:
            return _FIRST_VERSION_WITH_BLOCKS
        return 1 if b'":null' in start.replace(b'\\":null', b"") else 2  # Format 1 wrote its nulls out.

    def _read_opening(self) -> None:
        """Finds the hello, and the options for rules, which are on the line after it."""
        with self.path.open("rb") as file:
            for line in islice(iter(lambda: file.readline(_LONGEST_LINE), b""), _HELLO_WITHIN_LINES):
                after_hello = self.hello is not None
                with contextlib.suppress(ValueError):
                    payload = payload_of(line)
                    if is_rule_options(payload):
                        self.request = codec.loads(Request, payload, itemgetter(RULE_OPTIONS))
                    elif codec.kind_of(payload) == "hello" and not after_hello:
                        self.hello = codec.loads(Hello, payload)
                if after_hello:
                    return

    @property
    def _has_blocks(self) -> bool:
        return self.version >= _FIRST_VERSION_WITH_BLOCKS

    @property
    def _has_lines(self) -> bool:
        return self.offset < self.size and not self._torn

    @property
    def _open_block_is_next(self) -> bool:
        """Its events come after the lines that preceded it, and before a last word that was written later."""
        if self._open_block is None or not self._open_block_unread:
            return False
        no_more_lines = self._running is False and not self._has_lines
        return self.offset >= self._open_block.size or no_more_lines

    @property
    def behind(self) -> bool:
        """Whether there is more to read now."""
        return (self._has_lines or self._open_block_is_next or bool(self._gaps)) and not self.passed

    @property
    def over(self) -> bool:
        """Whether nothing more is expected."""
        ended = self._ended
        if ended is None or self.behind:
            return False
        awaits_code = ended.cause in (Ending.EXITED, Ending.RAISED) and ended.code is None
        return not awaits_code or self._running is False or time.time() - ended.time > _EXIT_CODE_WITHIN_S

    def look(self) -> None:
        """Looks at the process, the open block and the size, in the order opposite to that of the writing.

        So a process that has ended has written all, and the lines that precede the open block are there.
        """
        if self.hello is not None and self._running is not False:
            self._running = is_running(self.hello.pid, self.hello.process)
        head = self._head
        try:
            if self._has_blocks:
                self._look_at_head()
            size = self.path.stat().st_size
        except FileNotFoundError:
            size = 0
        if self.size > 0 and (size > self.size or head != self._head):
            self._last_written_at = time.time()
            self._has_grown = True
        self._torn = self._torn and size == self.size
        self.size = size

    def _look_at_head(self) -> None:
        head = self._read_head()
        if head == self._head or len(head) < HEAD_BYTES:
            return
        try:
            self._open_block = codec.loads(Block, payload_of(head.partition(b"\n")[2]))
            self._open_block_unread = True
        except ValueError as error:
            if head != self._read_head():  # It was being rewritten.
                return
            self._gaps.append(self._damage(2, str(error)))
        self._head = head

    def _read_head(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(HEAD_BYTES)

    def read(self, deadline: float) -> Iterator[Event]:
        """Yields the new events until the deadline. After an OSError, the next call goes on from the same line."""
        with self.path.open("rb") as stream, refusing(str(self.path)):
            stream.seek(self.offset)
            while self.behind and time.monotonic() < deadline:
                if self._gaps:
                    yield self._gaps.pop()
                elif self._open_block_is_next:
                    yield from self._read_open_block()
                else:
                    yield from self._read_line(stream)

    def _read_open_block(self) -> list[Event]:
        assert self._open_block is not None
        self._open_block_unread = False
        try:
            return self._noted(self._decoder.open_events(self._open_block))
        except ValueError as error:
            return [self._damage(2, str(error))]

    def _read_line(self, stream: BinaryIO) -> list[Event]:
        line = stream.readline(_LONGEST_LINE)
        if not line.endswith(b"\n") and len(line) < _LONGEST_LINE:
            self._torn = True
            return []
        self.offset += len(line)
        self._line += 1
        is_open_block = self._has_blocks and self._line == 2 and b'"event":"hello"' not in line[:40]
        if is_open_block or not line.strip():
            return []
        if self._line == 1:
            whole = line.rstrip().endswith(b"}") and b'"crc":' not in line
            return [] if whole else [self._damage(1, "it runs into the next")]
        try:
            return self._noted(self._decoder.events(payload_of(line)))
        except ValueError as error:
            return [self._damage(self._line, str(error))]

    def _noted(self, events: list[Event]) -> list[Event]:
        """Notes what the events say of the process, and returns them."""
        for event in events:
            if isinstance(event, Hello | Sample | Steps | Status):
                self.rank = event.rank
                if self._ended is not None and self._ended.cause in (Ending.SILENT, Ending.UNRECORDED):
                    self._ended = None
                if not self._has_grown:
                    self._last_written_at = max(self._last_written_at, _time_of(event))
            elif isinstance(event, Ended):
                self._ended = event.after(self._ended)
        return events

    def listeners_news(self) -> list[Event]:
        """What has changed in the listener's file on this process, once this one has been read to its end."""
        if self.verdict_path is None or self.behind or not self.verdict_path.is_file():
            return []
        with self.verdict_path.open("rb") as file:
            status = os.fstat(file.fileno())
            if self._verdict_version == (status.st_ino, status.st_mtime_ns):
                return []
            data = file.read(_LONGEST_LINE)
        self._verdict_version = status.st_ino, status.st_mtime_ns
        try:
            return self._verdict.changes(data)
        except ValueError as error:
            return [Gap(self._run, str(self.verdict_path), f"The listener's findings are damaged ({error}).")]

    def inferred_ending(self) -> list[Event]:
        """Returns an Ended, once, for a file that has been read to its end and in which none will be written."""
        stopped = self._open_block is not None and self._open_block.stopped
        silent = self._running is None and time.time() - self._last_written_at > SILENT_S
        if self._ended is not None or self.behind or not self._last_written_at:
            return []
        if not (stopped or silent or self._running is False):
            return []
        # Read again, since a job that could not write took its promise back in format 2.
        promised = (read_header(self.path) or {}).get("promises_last_word")
        if promised and not (stopped or self._lacks_its_end):
            self._ended = Ended(
                self.rank, self._last_written_at, Ending.SILENT if silent else Ending.VANISHED
            )
        else:
            self._ended = Ended(self.rank, self._last_written_at, Ending.UNRECORDED)
        return [self._ended]

    @property
    def _lacks_its_end(self) -> bool:
        if not self._has_blocks:
            return self._torn
        return self._torn or self._open_block is None or self.size < self._open_block.size

    def finish(self) -> list[Event]:
        """Reports a missing end, for a reader that will not come back.

        A job that is running is only in the middle of a line.
        """
        unrecorded = self._ended is not None and self._ended.cause is Ending.UNRECORDED
        if self.passed or not (unrecorded or (self._lacks_its_end and not self._running)):
            return []
        return [Gap(self._run, f"{self.path}:{self._line + 1}", "The recording is cut short here.")]

    def _damage(self, line: int, why: str) -> Gap:
        text = f"A gap in the recording: this record is damaged ({why})."
        return Gap(self._run, f"{self.path}:{line}", text)


def _time_of(event: Hello | Sample | Steps | Status) -> float:
    if isinstance(event, Steps):
        return event.steps[-1].time if event.steps else 0.0
    return event.started if isinstance(event, Hello) else event.time
