"""Finds the line on which a DataLoader spends its time, from samples of a stack."""

from __future__ import annotations

from collections import Counter

from ..events import LoadingLine, StackFrame
from .meaning import Frames, users_frame

_MIN_SAMPLES = 10
_LOADER_FILES = ("/utils/data/dataloader.py", "/utils/data/_utils/worker.py")


def is_in_loader(frames: Frames) -> bool:
    return any(frame.file.endswith(_LOADER_FILES) for frame in frames)


class LoadingLines:
    """Counts how often samples of a stack find each line inside a DataLoader."""

    def __init__(self) -> None:
        self.samples = 0  # Those that were inside the loader.
        self._lines: Counter[StackFrame] = Counter()

    def add(self, frames: Frames, samples: int = 1) -> None:
        """Counts a stack. Only the frames inside the loader matter, since the job's own lie above those."""
        ends = [at for at, frame in enumerate(frames) if frame.file.endswith(_LOADER_FILES)]
        inside = frames[: ends[0]] if ends else ()
        fetching = any(frame.file.endswith("/_utils/fetch.py") for frame in inside)
        line = users_frame(inside) or (inside[0] if fetching else None)
        if line is not None:
            self._lines[line] += samples
            self.samples += samples

    def commonest(self, rank: int, from_outside: bool = False) -> LoadingLine | None:
        """Returns the commonest line, once there are enough samples to tell."""
        if self.samples < _MIN_SAMPLES:
            return None
        line, count = self._lines.most_common(1)[0]
        return LoadingLine(rank, line, count / self.samples, from_outside)
