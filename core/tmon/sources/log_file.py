"""One followed file, read into the state of its run."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator

from ..events import Event, Metric
from ..formats import text
from ..formats.train_log import TrainLog
from ..rules.files.icefall import IcefallRules
from ..rules.files.non_finite import NonFinite
from .diagnostics_text import Tensors, skim
from .tail import Rewritten, Tail

_CHUNK_BYTES = 2**17
_SKIM_BYTES = 2**20
_SKIM_OVERLAP_BYTES = 2**14  # So that no tensor is lost at a cut.
_SKIM_FROM_BYTES = 4 * 2**20
# A buffered writer leaves half a line in a file for as long as its buffer takes to fill again.
ABANDONED_S = 600.0


class RunState:
    """What the files of one run add up to."""

    def __init__(self, run: str) -> None:
        self.run = run
        self.non_finite = NonFinite(run)
        self.icefall = IcefallRules(run, self.non_finite)
        self.tensors = Tensors(run, self.non_finite)
        self._owners: dict[tuple[int, str, str], float] = {}

    def admit(self, metric: Metric, precedence: float) -> bool:
        """False where a file that takes precedence has given this epoch's value."""
        self.non_finite.see_metric(metric)
        if metric.epoch is not None:
            key = metric.epoch, metric.split, metric.metric
            if self._owners.get(key, precedence) > precedence:
                return False
            self._owners[key] = precedence
        if metric.metric == "grad_scale" and metric.value is not None:
            self.icefall.see_scale(metric.value)
            self.non_finite.see_scaled_batch()
        return True


class LogFile:
    def __init__(self, path: str, state: RunState, precedence: float = 0.0) -> None:
        self.path = path
        self.precedence = precedence
        self.tail = Tail(path)
        self.identities = {self.tail.identity}  # Of this file, and of those that were rotated away.
        self.log = TrainLog(state.run, text.label(path), state.icefall.see_line)
        self.blank = True
        self.has_tensors = False
        self._state = state
        self._line = 1
        self._cut_line = False  # A line without an end was taken as whole.
        self._work: Iterator[Event | None] | None = None
        self._skimmed = False

    @property
    def recognised(self) -> bool:
        return self.log.recognised or self.has_tensors

    def read(self, events: list[Event], deadline: float, final: bool = False) -> bool:
        """Whether it got to the end. Raises Rewritten."""
        while True:
            resumed = self._work is not None
            self._work = self._work or self._read_all(final)
            for event in self._work:
                precedence = -math.inf if self.log.icefall.trial else self.precedence
                if event and (not isinstance(event, Metric) or self._state.admit(event, precedence)):
                    events.append(event)
                if time.monotonic() > deadline:
                    return False
            self._work = None
            if not (resumed and final):
                return True

    def _read_all(self, final: bool) -> Iterator[Event | None]:
        """Yields None now and then, as a place to pause."""
        if not self._skimmed and self.tail.regular and self.tail.size > _SKIM_FROM_BYTES:
            yield from self._skim()
        self._skimmed = True
        while True:
            while (data := self.tail.read(_CHUNK_BYTES, wait=final)) is not None:
                if self._cut_line and (data or self.tail.unfinished)[:1] not in b"\r\n":
                    raise Rewritten
                self._cut_line = False
                yield from self._feed(data)
                yield None
            successor = self.tail.successor()
            if successor == "replaced" or (successor and (self.has_tensors or self.log.is_document)):
                raise Rewritten
            yield from self._read_unfinished(final or self.tail.ended or bool(successor))
            if not successor:
                break
            rotated, self.tail = self.tail, Tail(self.path)
            rotated.close()
            self.identities.add(self.tail.identity)
            self._line = 1
        if final or self.tail.ended:
            yield from self.log.finish()

    def _read_unfinished(self, final: bool) -> Iterator[Event]:
        line = bytes(self.tail.unfinished)
        if not line:
            return
        if not final and not self.log.completes_json(text.decode(line)):
            if self.tail.modified is None or time.time() - self.tail.modified < ABANDONED_S:
                return
            self._cut_line = True
        self.tail.unfinished.clear()
        yield from self._feed(line + b"\n")
        self._line -= 1

    def _feed(self, data: bytes) -> Iterator[Event]:
        lines = text.decode(data)
        number, self._line = self._line, self._line + lines.count("\n")
        self.blank = self.blank and not lines.strip()
        if "module=" in lines:
            tensors = self._state.tensors
            before = tensors.blocks
            # A chunk that ends between the two bytes of a CRLF has a whole last line all the same.
            yield from tensors.feed(
                lines + "\n" * lines.endswith("\r"), text.label(self.path), number, self.log.feed
            )
            self.has_tensors |= tensors.blocks > before
        else:
            yield from self.log.feed(lines, number)

    def _skim(self) -> Iterator[Event | None]:
        """Puts a large diagnostics file's violations on the screen before its tensors are read."""
        is_diagnostics = False
        for offset in range(0, self.tail.size, _SKIM_BYTES):
            data = self.tail.peek(offset, _SKIM_BYTES + _SKIM_OVERLAP_BYTES)
            is_diagnostics = is_diagnostics or b"module=" in data
            if not is_diagnostics:
                return
            yield from skim(self._state.run, text.decode(data), text.label(self.path))
            yield None
