"""A recording: the feed's events as checksummed JSON lines, in one appended file for each rank and launch."""

from __future__ import annotations

import json
import os
import time
import zlib
from pathlib import Path

from ..errors import TmonError
from . import codec

FORMAT = "tmon-recording"
VERSION = 1

# Bytes that each kind of event may take at once, and then per second. All other kinds are always kept.
_ALLOWANCES = {
    "sample": (64 << 20, 2000),
    "trace": (32 << 20, 200),
    "detail": (4 << 20, 50),
    "steps": (32 << 20, 600),
    "status": (1 << 20, 50),
    "fingerprint": (16 << 20, 200),
    "update": (16 << 20, 500),
}
_PREFIX_BYTES = len(b'{"crc":"00000000",')


class Recorder:
    def __init__(self, directory: str, rank: int, host: str, pid: int) -> None:
        os.makedirs(directory, exist_ok=True)
        stamp = time.strftime("%Y%m%d-%H%M%S")
        safe_host = "".join(letter if letter.isalnum() else "-" for letter in host)
        self.path = Path(directory, f"rank{rank}-{stamp}-{safe_host}-{pid}-{os.urandom(2).hex()}.jsonl")
        # Unbuffered, so that a forked child holds no copy of unwritten lines.
        self._file = open(self.path, "xb", buffering=0)  # noqa: SIM115
        self._lines = [codec.dumps({"format": FORMAT, "version": VERSION, "time": time.time()}) + b"\n"]
        self._credit = {kind: float(burst) for kind, (burst, _) in _ALLOWANCES.items()}
        self._refilled = time.monotonic()

    def add(self, payload: bytes, update: bool = False) -> bool:
        """False if it was thinned out. An `update` repeats a finding or a metric with newer figures."""
        kind = "update" if update else codec.kind_of(payload)
        if kind in self._credit:
            if self._credit[kind] <= 0:
                return False
            self._credit[kind] -= len(payload)
        self.keep(payload)
        return True

    def keep(self, payload: bytes) -> None:
        self._lines.append(b'{"crc":"%08x",%b\n' % (zlib.crc32(payload), payload[1:]))

    def flush(self) -> None:
        now = time.monotonic()
        for kind, (burst, rate) in _ALLOWANCES.items():
            self._credit[kind] = min(burst, self._credit[kind] + rate * (now - self._refilled))
        self._refilled = now
        rest, self._lines = memoryview(b"".join(self._lines)), []
        while rest:
            rest = rest[self._file.write(rest) :]

    def close(self) -> None:
        self._file.close()


def payload_of(line: bytes) -> bytes:
    """Raises ValueError for a torn or corrupt line."""
    payload = b"{" + line[_PREFIX_BYTES:].rstrip(b"\r\n")
    if line[:_PREFIX_BYTES] != b'{"crc":"%08x",' % zlib.crc32(payload):
        raise ValueError("its checksum does not match")
    return payload


def is_recording(path: Path) -> bool:
    """Raises TmonError for the recording of a newer tmon."""
    if path.suffix != ".jsonl" or not path.is_file():
        return False
    with path.open("rb") as file:
        first, second = file.readline(4096), file.readline(64)
    try:
        header = json.loads(first)
    except ValueError:
        return second.startswith(b'{"crc":"')  # Only the header is damaged.
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        return False
    if header.get("version") != VERSION:
        raise TmonError(
            f"{path} is a recording of format version {header.get('version')}; this tmon reads version {VERSION}.",
            hint="Upgrade tmon.",
        )
    return True
