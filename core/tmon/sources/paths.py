"""The source for each path that a user gives."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..errors import TmonError
from ..formats import kaldi, text
from .base import Source
from .directory import Directory
from .files import OneFile
from .kaldi import KaldiSource


def open_paths(paths: Sequence[str]) -> list[Source]:
    """Files, directories, pipes, and "-" for standard input. Each is a run, named as it was given."""
    sources: list[Source] = []
    try:
        for path in dict.fromkeys(paths):
            sources.append(_open(path))
    except TmonError:
        for source in sources:
            source.close()
        raise
    return sources


def _open(path: str) -> Source:
    if path == "-" or not os.path.isdir(path):
        return OneFile(path)
    try:
        os.scandir(path).close()
    except OSError as error:
        raise text.cannot_read(path, error) from None
    return KaldiSource(path) if kaldi.is_experiment(path) else Directory(path)
