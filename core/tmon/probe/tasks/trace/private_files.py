"""Makes the folders and files of dumps and scripts. They hold the job's data, so only their owner may read them."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

import torch

_SCRIPT_PREFIX = "tmon-repro-"
_KEEP_CACHED_SCRIPTS_S = 7 * 24 * 3600


def make_folder(path: Path) -> None:
    """Makes a folder and any missing parents. Those that exist keep their permissions."""
    if not path.parent.exists():
        make_folder(path.parent)
    path.mkdir(0o700, exist_ok=True)


def make_script_folder(parent: str | None) -> str:
    """Makes a new folder for one script, in `parent` or else in the temporary folder."""
    if parent is not None:
        make_folder(Path(parent))
    return tempfile.mkdtemp(prefix=_SCRIPT_PREFIX, dir=parent)


def script_cache() -> str:
    """Returns the user's folder for the scripts of hunts that have no recording, and removes old ones from it."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tmon", "scripts")
    if not folder.is_absolute():
        raise OSError("there is no home folder, so a script needs --record")
    for script in folder.glob(f"{_SCRIPT_PREFIX}*"):
        with contextlib.suppress(OSError):  # Another rank may be removing it too.
            if script.stat().st_mtime < time.time() - _KEEP_CACHED_SCRIPTS_S:
                shutil.rmtree(script)
    return str(folder)


def create(path: Path, buffering: int = -1) -> BinaryIO:
    """Opens a new file for writing, and fails if it exists."""
    return open(path, "xb", buffering, opener=lambda name, flags: os.open(name, flags, 0o600))


def save(value: object, path: Path) -> None:
    """Saves a value. torch's own writer turns a full disk into a RuntimeError, and can abort in its destructor."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    try:
        with create(path) as file:
            file.write(buffer.getbuffer())
    except FileExistsError:
        raise
    except OSError:
        path.unlink(missing_ok=True)
        raise
