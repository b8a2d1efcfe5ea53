"""A directory of recordings, followed as its files grow and as new ranks and launches add theirs."""

from __future__ import annotations

import dataclasses
import time
from pathlib import Path

from ..events import (
    Ended,
    Event,
    Finding,
    Hello,
    Launch,
    Metric,
    Note,
    Progress,
    Sample,
    Status,
    Steps,
    Trace,
    Unreadable,
)
from ..feed import codec
from ..feed.recording import has_format, payload_of
from ..names import natural_key
from .attribution import attributed
from .base import Source

_POLL_S = 0.05
_LOOK_EVERY_S = 2.0
_LONGEST_LINE = 64 << 20


def recording_files(path: Path) -> list[Path]:
    files = sorted(path.glob("*.jsonl"), key=lambda file: natural_key(file.name)) if path.is_dir() else [path]
    return [file for file in files if has_format(file)]


@dataclasses.dataclass
class _File:
    path: Path
    offset: int = 0
    line: int = 0
    size: int = 0
    rank: int = 0
    torn: bool = False  # Its last line has no end yet.
    passed: bool = False  # It has gone beyond the step that is being looked at.

    @property
    def behind(self) -> bool:
        return self.offset < self.size and not self.torn and not self.passed


class Recording(Source):
    """`until` stops it at a step. Only a `primary` one shows its tensors and ops, since those have no run."""

    def __init__(self, path: str, primary: bool = True, until: int | None = None) -> None:
        self.name = path
        self.primary = primary
        self._until = until
        self._files: dict[Path, _File] = {}
        self._look_at = 0.0
        self._lead: int | None = None
        self._loading = True

    def at(self, step: int) -> Recording:
        return Recording(self.name, self.primary, step)

    def poll(self) -> list[Event]:
        deadline = time.monotonic() + _POLL_S
        if self.caught_up:
            self._look()
        events: list[Event] = [Launch(self.name, primary=self.primary)]
        # In the order of their names, so that of two launches of a rank the later one wins.
        for file in self._files.values():
            if file.behind and time.monotonic() < deadline:
                events += self._read(file, deadline)
        files = self._files.values()
        self.caught_up = not any(file.behind for file in files)
        if self._loading:
            self._loading = not self.caught_up
            total = sum(file.size for file in files)
            events.append(
                Progress(self.name, total if self.caught_up else sum(f.offset for f in files), total)
            )
        return events if events[1:] else []

    def _look(self) -> None:
        if time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + _LOOK_EVERY_S
            root = Path(self.name)
            if not root.is_dir() or set(root.glob("*.jsonl")) != self._files.keys():
                self._files = {path: self._files.get(path) or _File(path) for path in recording_files(root)}
        for file in self._files.values():
            size = file.path.stat().st_size if file.path.exists() else 0
            file.size, file.torn = size, file.torn and size == file.size

    def _read(self, file: _File, deadline: float) -> list[Event]:
        events: list[Event] = []
        with file.path.open("rb") as stream:
            stream.seek(file.offset)
            while file.behind and time.monotonic() < deadline:
                line = stream.readline(_LONGEST_LINE)
                if not line.endswith(b"\n") and len(line) < _LONGEST_LINE:
                    file.torn = True
                    break
                file.offset, file.line = file.offset + len(line), file.line + 1
                if file.line > 1 and line.strip():
                    events += self._take(file, line)
        return events

    def _take(self, file: _File, line: bytes) -> list[Event]:
        try:
            event = codec.decode(payload_of(line))
        except ValueError as error:
            return [self._gap(file, file.line, str(error))]
        if isinstance(event, Hello | Sample | Steps | Status):
            file.rank = event.rank
        self._lead = file.rank if self._lead is None else min(self._lead, file.rank)
        kept = event if self._until is None else self._as_of(file, event, self._until)
        if kept is None or not (self.primary or isinstance(kept, Finding | Metric | Note)):
            return []
        return list(filter(None, [attributed(kept, self.name, file.rank, file.rank == self._lead)]))

    def _as_of(self, file: _File, event: Event, until: int) -> Event | None:
        if isinstance(event, Steps):
            # Steps are written in batches, a little after the samples and findings of the same steps.
            file.passed = bool(event.steps) and event.steps[0].step > until + 2000
            return dataclasses.replace(event, steps=[step for step in event.steps if step.step <= until])
        if isinstance(event, Finding):
            first = event.step is not None and event.step == event.last_step
            later = (event.step or 0) > until or (
                not first and (event.last_step or 0) > until and event.count is not None
            )
            return None if later or event.message.startswith("Cleared") else event
        if isinstance(event, Sample | Trace | Metric | Status):
            return event if (event.step or 0) <= until else None
        return None if isinstance(event, Ended) else event

    def _gap(self, file: _File, line: int, why: str) -> Unreadable:
        return Unreadable(
            self.name, f"{file.path}:{line}", f"A gap in the recording: this record is damaged ({why})."
        )

    def finish(self) -> list[Event]:
        return [
            self._gap(file, file.line + 1, "it is cut short") for file in self._files.values() if file.torn
        ]
