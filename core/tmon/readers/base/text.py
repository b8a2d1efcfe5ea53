"""Turns bytes into clean text, and words the errors for files that cannot be read."""

from __future__ import annotations

import os
import re

from ...common.errors import TmonError
from .binary_kinds import binary_kind
from .limits import MAX_LINE_BYTES, LimitError

KNOWN_SHAPES = (
    "TensorBoard files, W&B runs, MLflow's file store, notebooks, checkpoints, icefall diagnostics and train "
    "logs, Kaldi nnet3 directories, CSV with a header, JSON, JSON lines, and text with an epoch or step and "
    "`name value` pairs, such as `epoch 3 loss 0.25`"
)
SNIFF_BYTES = 8192
HEAD_BYTES = 4096
GZIP = b"\x1f\x8b"

# A crash on NFS leaves a run of NULs where text was lost. It is cut down to this.
HOLE = "\0" * 4
_MAX_STRAY_NULS = 4

_NULS = re.compile(b"\0+")
_CONTROL = re.compile(b"[\x01-\x06\x0e-\x1a\x1c-\x1f\xf8-\xff]")
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")
_DASH = re.compile("[\u2013\u2212]")
_ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def decode(data: bytes) -> str:
    """Turns bytes into text without colours, and with one kind of space, dash and line end.

    A lone carriage return stays.
    """
    text = data.decode("utf-8-sig", "replace")
    if "\x1b" in text:
        text = _ANSI.sub("", text)
    if not text.isascii():
        text = _DASH.sub("-", _ODD_SPACE.sub(" ", text))
    return text.replace("\r\n", "\n") if "\r" in text else text


def label(path: str) -> str:
    """Returns the name that messages use for a path."""
    return "standard input" if path == "-" else path


def head_of(path: str) -> bytes:
    """Returns the first bytes of a file. A pipe has none, since they could not be put back."""
    if path == "-" or not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(HEAD_BYTES)
    except OSError as error:
        raise cannot_read(path, error) from None


def refuse_binary(head: bytes, path: str) -> None:
    if kind := binary_kind(head):
        raise TmonError(f"{label(path)} is {kind[0]}, which tmon does not read as a log.", hint=kind[1])
    if _is_binary(head[:SNIFF_BYTES]):
        raise TmonError(
            f"{label(path)} is binary, not UTF-8 text.",
            hint="Give a log, a TensorBoard file or a checkpoint's path. Pipe a UTF-16 log through "
            "`iconv -f utf-16`, with - as the path.",
        )


def _is_binary(head: bytes) -> bool:
    """Whether NULs are part of the data. In text they are only the holes that a crash or a second writer left."""
    runs = _NULS.findall(head)
    if len(runs) <= _MAX_STRAY_NULS:
        return False
    return sum(len(run) < len(HOLE) for run in runs) > _MAX_STRAY_NULS or bool(_CONTROL.search(head))


def shorten_holes(data: bytes) -> bytes:
    return _NULS.sub(lambda run: run[0][: len(HOLE)], data) if b"\0" in data else data


def line_too_long(path: str) -> TmonError:
    fault = f"has a line longer than tmon's limit of {MAX_LINE_BYTES >> 20} MiB"
    return LimitError(fault, "Check that it is a log.", label(path))


def damaged_gzip(path: str, error: Exception) -> TmonError:
    return TmonError(f"{label(path)} is damaged gzip: {error}.", hint="Copy it again.")


def empty(path: str) -> TmonError:
    return TmonError(
        f"{label(path)} is empty.", hint="Check the path, or wait until the job has written to it."
    )


def cannot_read(path: str, error: OSError) -> TmonError:
    """Returns the message for any file or folder that the system would not hand over."""
    if isinstance(error, FileNotFoundError):
        return TmonError(f"{path} does not exist.", hint="Check the path.")
    hint = "Ask its owner for read access." if isinstance(error, PermissionError) else "Check the path."
    return TmonError(f"Cannot read {label(path)}: {error.strerror}.", hint=hint)
