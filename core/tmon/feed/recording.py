"""A recording: the feed's events as checksummed JSON lines, in one appended file for each rank and launch."""

from __future__ import annotations

import json
import math
import os
import time
import zlib
from collections.abc import Hashable
from pathlib import Path

from ..errors import TmonError
from ..events import Ended, Event, Finding, Hello, Metric, Note, Sample, Steps, Trace
from . import codec

FORMAT = "tmon-recording"
VERSION = 1

# Bytes that each kind of event may take at once, and then per second. All other kinds are always kept.
_ALLOWANCES = {
    "sample": (64 << 20, 2000),
    "trace": (32 << 20, 200),
    "detail": (4 << 20, 50),
    "steps": (32 << 20, 600),
    "non-finite steps": (1 << 20, 50),
    "status": (4 << 20, 100),
    "fingerprint": (16 << 20, 200),
    "update": (16 << 20, 500),
}
_THINNED = "This recording outgrew its allowance, so it holds only some of its later steps and samples."
_PREFIX_BYTES = len(b'{"crc":"00000000",')


class Recorder:
    def __init__(self, directory: str, hello: Hello) -> None:
        os.makedirs(directory, exist_ok=True)
        host = "".join(letter if letter.isalnum() else "-" for letter in hello.host)
        name = f"rank{hello.rank}-{time.strftime('%Y%m%d-%H%M%S')}-{host}-{hello.pid}-{os.urandom(2).hex()}"
        # Unbuffered, so that a forked child holds no copy of unwritten lines.
        self._file = open(Path(directory, f"{name}.jsonl"), "xb", buffering=0)  # noqa: SIM115
        self._lines = [header_line(FORMAT, VERSION)]
        self._credit = {kind: float(burst) for kind, (burst, _) in _ALLOWANCES.items()}
        self._refilled = time.monotonic()
        self._seen: set[Hashable] = set()
        self._step: tuple[int, bool] | None = None  # The latest sample's, and whether it is being kept.
        self._held_back: dict[Hashable, bytes] = {}  # The newest of what was thinned, for the end.

    def add(self, payload: bytes, event: Event) -> None:
        kind, key = _class_of(event)
        if key is not None and kind == "update" and key not in self._seen:
            self._seen.add(key)
            kind = ""
        kept = self._credit.get(kind, 1) > 0
        if isinstance(event, Sample | Trace):  # A step's parts are kept or dropped together.
            if self._step is None or self._step[0] != hash((kind, event.step)):
                self._step = hash((kind, event.step)), kept
            kept = self._step[1]
        if isinstance(event, Ended):
            self._keep_held_back()
        if kept:
            if kind in self._credit:
                self._credit[kind] -= len(payload)
            self._held_back.pop(key, None)
            self.keep(payload)
        elif key is not None:
            self._held_back[key] = payload
        if not kept and "thinned" not in self._seen:
            self._seen.add("thinned")
            self.keep(codec.encode(Note("", "thinned", _THINNED)))

    def keep(self, payload: bytes) -> None:
        self._lines.append(line_of(payload))

    def _keep_held_back(self) -> None:
        self._lines += map(line_of, self._held_back.values())
        self._held_back.clear()

    def flush(self) -> None:
        now = time.monotonic()
        if not self._lines and now - self._refilled < 1:
            return
        for kind, (burst, rate) in _ALLOWANCES.items():
            self._credit[kind] = min(burst, self._credit[kind] + rate * (now - self._refilled))
        self._refilled = now
        rest, self._lines = memoryview(b"".join(self._lines)), []
        while rest:
            rest = rest[self._file.write(rest) :]

    def close(self) -> None:
        with self._file:
            self._keep_held_back()
            self.flush()


def _class_of(event: Event) -> tuple[str, Hashable | None]:
    """Its allowance, and what it supersedes. The first word of a finding or a metric is never thinned."""
    if isinstance(event, Finding):
        return "update", (event.key, event.severity, event.exact, bool(event.message))
    if isinstance(event, Metric):
        return (
            ("steps", None)
            if event.epoch is None
            else ("update", (event.source, event.epoch, event.split, event.metric))
        )
    if isinstance(event, Steps):
        finite = all(step.loss is None or math.isfinite(step.loss) for step in event.steps)
        return "steps" if finite else "non-finite steps", "steps"
    if isinstance(event, Sample):
        return "sample", (event.training, *event.names[:1])
    return type(event).__name__.lower(), None


def header_line(name: str, version: int) -> bytes:
    return codec.dumps({"format": name, "version": version}) + b"\n"


def line_of(payload: bytes) -> bytes:
    return b'{"crc":"%08x",%b\n' % (zlib.crc32(payload), payload[1:])


def payload_of(line: bytes) -> bytes:
    """Raises ValueError for a torn or corrupt line."""
    payload = b"{" + line[_PREFIX_BYTES:].rstrip(b"\r\n")
    if line[:_PREFIX_BYTES] != b'{"crc":"%08x",' % zlib.crc32(payload):
        raise ValueError("its checksum does not match")
    return payload


def has_format(path: Path, name: str = FORMAT, version: int = VERSION) -> bool:
    """Raises TmonError for what a newer tmon wrote."""
    if path.suffix != ".jsonl" or not path.is_file():
        return False
    with path.open("rb") as file:
        first, second = file.readline(4096), file.readline(64)
    try:
        header = json.loads(first)
    except (ValueError, RecursionError):
        return second.startswith(b'{"crc":"')  # Only the header is damaged.
    if not isinstance(header, dict) or header.get("format") != name:
        return False
    if header.get("version") != version:
        raise TmonError(
            f"{path} has format version {header.get('version')}, and this tmon reads version {version}.",
            hint="Upgrade tmon.",
        )
    return True
