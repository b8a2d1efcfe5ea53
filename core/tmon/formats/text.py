"""Bytes to clean text, and the limits on what tmon reads."""

from __future__ import annotations

import re

from ..errors import TmonError

MAX_LINE_BYTES = 16 * 2**20  # A whole JSON history may stand on one line.
MAX_JSON_BYTES = 256 * 2**20
MAX_JSON_DEPTH = 64
SNIFF_BYTES = 8192

_ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def decode(data: bytes) -> str:
    """Without colours, and with one kind of line end. A lone carriage return, a bar's redraw, stays."""
    text = data.decode("utf-8-sig", "replace")
    if "\x1b" in text:
        text = _ANSI.sub("", text)
    return text.replace("\r\n", "\n") if "\r" in text else text


def label(path: str) -> str:
    """What messages call a path."""
    return "standard input" if path == "-" else path


def refuse_binary(head: bytes, path: str) -> None:
    if b"\0" in head[:SNIFF_BYTES]:
        raise TmonError(
            f"{label(path)} is binary, not UTF-8 text.",
            hint="Give a log or a diagnostics file. Pipe a compressed one through zcat, and a UTF-16 one "
            "through `iconv -f utf-16`, with - as the path.",
        )


def line_too_long(path: str) -> TmonError:
    return TmonError(
        f"{label(path)} has a line longer than tmon's limit of {MAX_LINE_BYTES >> 20} MiB.",
        hint="Check that it is a log.",
    )


def empty(path: str) -> TmonError:
    return TmonError(
        f"{label(path)} is empty.", hint="Check the path, or wait until the job has written to it."
    )


def cannot_read(path: str, error: OSError) -> TmonError:
    if isinstance(error, FileNotFoundError):
        return TmonError(f"{path} does not exist.", hint="Check the path.")
    hint = "Ask its owner for read access." if isinstance(error, PermissionError) else "Check the path."
    return TmonError(f"Cannot read {label(path)}: {error.strerror}.", hint=hint)
