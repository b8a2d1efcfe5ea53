"""A text file that is followed as it grows."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from ...common.errors import TmonError
from ...events import Event
from ...events.files import LEFT_OUT
from ...feed.recording import starts_recording
from ..base import limits, text
from ..base.followed_file import FollowedFile, RunFiles
from ..base.log_survey import Form
from ..base.tail import Rewritten, Tail
from ..icefall.diagnostics_text import DiagnosticsText, skim
from .train_log import TrainLog

_CHUNK_BYTES = 2**18
_SKIM_BYTES = 2**20
_SKIM_OVERLAP_BYTES = 2**14  # So that no tensor is lost at a cut.
_SKIM_FROM_BYTES = 4 * 2**20
# A buffered writer leaves half a line in a file for as long as its buffer takes to fill again.
ABANDONED_S = 600.0


class LogFile(FollowedFile):
    """Text of any kind: a printed log, a table, JSON or icefall's diagnostics."""

    def __init__(
        self, path: str, state: RunFiles, tensors: DiagnosticsText, claim: Callable[[str, str, str], bool]
    ) -> None:
        """`tensors` gathers the run's diagnostics. `claim` is offered each line, as by TrainLog."""
        super().__init__(path, state)
        self._log = TrainLog(state.run, text.label(path), claim)
        self._tensors = tensors
        self._blank = True
        self._has_tensors = False
        self._line = 1
        self._cut_line = False  # A line without an end was taken as whole.
        self._skimmed = False

    @property
    def recognised(self) -> bool:
        return self._log.recognised or self._has_tensors

    @property
    def only_ends(self) -> bool:
        return self._log.recognised and not (self._log.has_numbers or self._has_tensors)

    @property
    def form(self) -> Form:
        if self._log.is_document or self.path.endswith("trainer_state.json"):  # Also on one line.
            return Form.DOCUMENT
        return Form.TEXT if self._log.is_text or self.only_ends else Form.ROWS

    @property
    def trial(self) -> bool:
        return self._log.icefall.trial

    @property
    def supervised(self) -> bool:
        return self._log.trainer.profile.supervised

    def notes(self) -> dict[str, str]:
        cut = ""
        if self.tail.cut_short:
            cut = f"{text.label(self.path)} is gzip that is cut short. Its end is missing."
        return {**self._log.notes(), LEFT_OUT: cut}

    def problem(self) -> TmonError:
        name = text.label(self.path)
        if self._blank and not self.tail.unfinished:
            return text.empty(self.path)
        if self._log.json_error:
            return TmonError(
                f"{name} is JSON that is cut short or malformed: {self._log.json_error}.",
                hint="If it is being written, try again.",
            )
        if self._log.first_garbled:
            return TmonError(
                f"None of the numbers in {name} could be read. The first line that looks like data is line "
                f"{self._log.first_garbled:,}.",
                hint="A row needs a cell for each column, and a number a point for its decimals.",
            )
        if unplaced := self._log.unplaced_problem():
            return unplaced
        if self._log.has_only_a_header:
            return TmonError(
                f"{name} has a header and no rows.", hint="Wait until the job has logged an epoch."
            )
        return TmonError(
            f"{name} holds no training numbers in a shape that tmon knows. {self._log.unread_note}".strip(),
            hint=f"It reads {text.KNOWN_SHAPES}.",
        )

    def _read_all(self, final: bool) -> Iterator[Event | None]:
        with limits.refusing(text.label(self.path)):
            yield from self._read_to_end(final)

    def _read_to_end(self, final: bool) -> Iterator[Event | None]:
        if not self._skimmed and self.tail.size > _SKIM_FROM_BYTES and self.tail.is_plain:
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
            if successor == "replaced" or (successor and (self._has_tensors or self._log.is_document)):
                raise Rewritten
            yield from self._read_unfinished(final or self.tail.ended or bool(successor))
            if not successor:
                break
            rotated = self.tail
            self.tail = Tail(self.path)
            rotated.close()
            self.identities.add(self.tail.identity)
            self._line = 1
        if final or self.tail.ended:
            yield from self._log.finish()

    def _read_unfinished(self, final: bool) -> Iterator[Event]:
        line = bytes(self.tail.unfinished)
        if not line or self.tail.cut_short:
            return
        if not final and not self._log.completes_json(text.decode(line)):
            if self.tail.modified is None or time.time() - self.tail.modified < ABANDONED_S:
                return
            self._cut_line = True
        self.tail.unfinished.clear()
        yield from self._feed(line + b"\n")
        self._line -= 1

    def _feed(self, data: bytes) -> Iterator[Event]:
        if self._blank and starts_recording(data):  # As a log, it would seem to have no findings.
            raise TmonError(
                f"{text.label(self.path)} is a recording, which tmon reads only from plain .jsonl files.",
                hint="Unpack it or save it as rank0.jsonl, and give that file or its folder.",
            )
        lines = text.decode(data)
        if "module=" in lines and "\n" not in lines and lines.count("\r") > 1:  # Saved with CR for line ends.
            lines = lines.replace("\r", "\n")
        number = self._line
        self._line = self._line + lines.count("\n")
        self._blank = self._blank and not lines.strip()
        if "module=" in lines:
            tensors = self._tensors
            before = tensors.blocks
            # A chunk that ends between the two bytes of a CRLF has a whole last line all the same.
            if lines.endswith("\r"):
                lines += "\n"
            yield from tensors.feed(lines, text.label(self.path), number, self._log.feed)
            self._has_tensors |= tensors.blocks > before
        else:
            yield from self._log.feed(lines, number)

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
