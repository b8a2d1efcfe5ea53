"""Writes one process's file of a recording."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import time
from collections.abc import Hashable
from pathlib import Path

from ..events import (
    Done,
    Ended,
    EpochsWithdrawn,
    Event,
    FactsMissing,
    Hello,
    Metric,
    Note,
    Status,
    Step,
    Steps,
)
from . import blocks, codec, logged_values
from .own_file import OwnFile
from .privacy import without_content
from .recording import FORMAT, HEAD_BYTES, RULE_OPTIONS, VERSION, line_of, safe_name
from .request import Request
from .retention import state_key
from .thinning import TENSOR_ALLOWANCES, Allowance, Thinning

_MAX_BLOCK_BYTES = 1 << 20  # Before compression. A larger event gets a plain line.
_MAX_BLOCK_STEPS = 1000  # As many as the probe puts in one event, whose packed form a block can then keep.
_OPEN_BLOCK_MEMBERS_BYTES = 96  # Room for all but `data`.
# Compressing samples takes the job's CPU time, so under `--every 1` most get plain lines.
_COMPRESSED_TENSORS = 4 << 20, 50_000
_THINNED = "This recording outgrew its allowance. It holds every step, but only some of the later {}."
_THINNED_WORDS = {"Sample": "tensor samples", "Trace": "op traces", "Metric": "logged values"}


def stopped_recording(error: OSError) -> str:
    return f"The recording stopped: {error.strerror}. The job goes on."


class Recorder:
    """Takes events with `add`, and writes them with `flush`, after which they survive SIGKILL.

    The options of the `request` that are for rules are recorded too.
    With `promises_last_word` the job itself writes the file, so one that just stops means that the job has died.
    """

    def __init__(
        self, directory: str, hello: Hello, request: Request | None = None, promises_last_word: bool = False
    ) -> None:
        os.makedirs(directory, exist_ok=True)
        parts = f"rank{hello.rank}", time.strftime("%Y%m%d-%H%M%S"), safe_name(hello.host), hello.pid
        self.path = Path(directory, f"{'-'.join(map(str, parts))}-{os.urandom(2).hex()}.jsonl").absolute()
        # No file object, which Python would close before the last word is written.
        self._file = OwnFile(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        self._rank = hello.rank
        self._keeps_batches = request is not None and request.keep_batches
        self._thinning = Thinning()
        self._said_lost: set[str] = set()
        self._compression = Allowance(*_COMPRESSED_TENSORS)
        self._ended = False
        self._closed = False
        self._block = _OpenBlock(1)
        self._tensors: list[bytes] = []  # The events that describe tensors, which get a block of their own.
        self._tensors_bytes = 0
        header = {"format": FORMAT, "version": VERSION, "promises_last_word": promises_last_word}
        self._header = codec.dumps(header) + b"\n"
        self._second_line_bytes = HEAD_BYTES - len(self._header)
        self._size = 0  # Of the file.
        self._written_data = 1, b""  # The number and the data of the block in the second line.
        self._lines = [self._header, self._second_line(), line_of(codec.encode(hello))]
        if request is not None and (request.watchpoints or request.ignores or request.settings):
            options = {name: getattr(request, name) for name in ("watchpoints", "ignores", "settings")}
            self._lines.append(line_of(codec.dumps({RULE_OPTIONS: options})))

    @property
    def fd(self) -> int:
        """It changes if the job closes the descriptor."""
        return self._file.fd

    def add(self, payload: bytes, event: Event) -> None:
        if not self._keeps_batches and (stripped := without_content(event)) is not event:
            event = stripped
            payload = codec.encode(event)
        if isinstance(event, Steps):
            self._add_steps(event, payload)
        elif isinstance(event, Status):
            self._block.add(payload, key=Status)
        elif isinstance(event, Ended):
            self._ended = True
            self._release(everything=True)
            self._append_block()
            self._lines.append(line_of(payload))
        elif isinstance(event, Done | EpochsWithdrawn):  # They speak of the steps that came before.
            self._append_block()
            self._block.add(payload)
        elif self._thinning.is_first_of_its_kind(event):
            self._keep(event, payload)
            self._block.has_firsts = True
        elif self._thinning.keeps(event, payload):
            self._keep(event, payload)

    def _add_steps(self, event: Steps, payload: bytes) -> None:
        if not event.steps:
            return
        self._thinning.earn(event.steps[0].step, len(event.steps))
        if len(event.steps) <= _MAX_BLOCK_STEPS:
            if len(self._block.steps) + len(event.steps) > _MAX_BLOCK_STEPS:
                self._append_block()
            self._block.add_steps(event, payload)
            return
        for start in range(0, len(event.steps), _MAX_BLOCK_STEPS):
            self._append_block()
            self._block.add_steps(Steps(event.rank, event.steps[start : start + _MAX_BLOCK_STEPS]), None)

    def _keep(self, event: Event, payload: bytes) -> None:
        if type(event) in TENSOR_ALLOWANCES:
            self._keep_tensors(payload)
            return
        if self._block.bytes + len(payload) > _MAX_BLOCK_BYTES:
            self._append_block()
        if len(payload) > _MAX_BLOCK_BYTES:
            self._lines.append(line_of(payload))
            self._thinning.spend(len(payload))
        elif (row := logged_values.as_logged_value(event)) is not None:
            self._block.add_logged_value(row, len(payload))
        else:
            running = isinstance(event, Metric) and event.running
            self._block.add(payload, state_key(event) if running else None)

    def _keep_tensors(self, payload: bytes) -> None:
        """Tensors do not wait for the open block, so they overtake its steps, but never the first event of a kind."""
        if self._block.has_firsts:
            self._append_block()
        plain = len(payload) > _MAX_BLOCK_BYTES or not self._compression.has_room()
        if plain or self._tensors_bytes > _MAX_BLOCK_BYTES:
            self._append_tensors()
        if plain:
            self._lines.append(line_of(payload))
        else:
            self._compression.spend(len(payload))
            self._tensors.append(payload)
            self._tensors_bytes += len(payload)

    def _append_tensors(self) -> None:
        if self._tensors:
            self._lines.append(line_of(blocks.appended_block(0, blocks.compressed(self._tensors))))
            self._tensors = []
            self._tensors_bytes = 0

    def _append_block(self) -> None:
        self._append_tensors()
        if data := self._block.data():
            self._lines.append(line_of(blocks.appended_block(self._block.number, data)))
            self._thinning.spend(len(self._lines[-1]))
            self._block = _OpenBlock(self._block.number + 1)

    def _release(self, everything: bool) -> None:
        for event, payload in self._thinning.release(everything):
            self._keep(event, payload)
        for kind in self._thinning.lost.keys() - self._said_lost:
            self._said_lost.add(kind)
            self._block.add(codec.encode(FactsMissing(self._rank, (kind,))))
            if kind in _THINNED_WORDS:
                lost = " and ".join(
                    words for name, words in _THINNED_WORDS.items() if name in self._said_lost
                )
                self._block.add(codec.encode(Note("", "thinned", _THINNED.format(lost))))

    def flush(self) -> None:
        """Raises OSError, after which the file is closed."""
        self._release(everything=False)
        if not (self._lines or self._tensors or self._block.changed):
            return
        self._append_tensors()
        if len(self._block.data()) > self._second_line_bytes - _OPEN_BLOCK_MEMBERS_BYTES:
            self._append_block()
        try:
            self._write()
        except OSError:
            self._give_up()
            raise

    def _write(self) -> None:
        rest = memoryview(b"".join(self._lines))
        self._lines = []
        self._size += len(rest)
        while True:
            self._reopen_if_closed()
            try:
                while rest:
                    rest = rest[os.write(self.fd, rest) :]
                self._written_data = self._block.number, self._block.data()
                self._rewrite_second_line(stopped=False)
                self._block.changed = False
                return
            except OSError:
                if self._file.intact():  # Otherwise the job has closed it just now.
                    raise

    def _reopen_if_closed(self) -> None:
        if self._file.intact():
            return
        reopened = OwnFile(os.open(self.path, os.O_WRONLY | os.O_NONBLOCK))
        if reopened.identity != self._file.identity:
            reopened.close()
            raise OSError(errno.ESTALE, "its file has been replaced")
        self._file = reopened
        os.lseek(self.fd, 0, os.SEEK_END)

    def _second_line(self, stopped: bool = False) -> bytes:
        length = self._second_line_bytes - (len(line_of(b"{")) - 1)
        return line_of(blocks.open_block(*self._written_data, self._size, stopped, length))

    def _rewrite_second_line(self, stopped: bool) -> None:
        """The line lies within the file's first page, so a kill cannot tear it, and a full disk has room for it."""
        os.pwrite(self.fd, self._second_line(stopped), len(self._header))

    def _give_up(self) -> None:
        """Marks a file that will get no ending, or a reader would take the job for dead."""
        self._closed = True
        if self._file.intact():
            with contextlib.suppress(OSError):
                self._rewrite_second_line(stopped=True)
        self._file.close()

    def close(self) -> None:
        """Raises OSError."""
        if self._closed:
            return
        self._release(everything=True)
        self._append_block()
        self.flush()
        self._closed = True
        if self._ended:
            self._file.close()
        else:
            self._give_up()


class _OpenBlock:
    """The events that have not been appended yet. Its logged values, and then its steps, are packed at its end."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.bytes = 0
        self.changed = False  # Since the latest flush.
        self.has_firsts = False  # It holds an event that is the first of its kind.
        self.steps: list[Step] = []
        self._logged: list[logged_values.LoggedValue] = []
        self._rank = 0
        self._packed_steps: bytes | None = None
        self._payloads: dict[Hashable, bytes] = {}
        self._keys = itertools.count()
        self._data: bytes | None = b""

    def add(self, payload: bytes, key: Hashable = None) -> None:
        """An event with a key replaces the earlier one."""
        self.bytes += len(payload) - len(self._payloads.pop(key, b""))
        self._payloads[next(self._keys) if key is None else key] = payload
        self._data = None
        self.changed = True

    def add_logged_value(self, row: logged_values.LoggedValue, size: int) -> None:
        self.bytes += size
        self._logged.append(row)
        self._data = None
        self.changed = True

    def add_steps(self, event: Steps, payload: bytes | None) -> None:
        self._packed_steps = None if self.steps else payload
        self._rank = event.rank
        self.steps += event.steps
        self._data = None
        self.changed = True

    def data(self) -> bytes:
        """The events, compressed. Empty if there are none."""
        if self._data is None:
            if self.steps and self._packed_steps is None:
                self._packed_steps = codec.encode(Steps(self._rank, self.steps))
            logged = logged_values.encode(self._logged) if self._logged else None
            self._data = blocks.compressed(
                [*self._payloads.values(), *filter(None, [logged, self._packed_steps])]
            )
        return self._data
