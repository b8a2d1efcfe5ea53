"""Samples the training thread's stack while it loads batches itself. A viewer samples workers, from outside."""

from __future__ import annotations

import random
import time

from ....events import LoadingLine, StackFrame
from ....stacks.loading import LoadingLines
from ....stacks.meaning import users_frame
from ...hooks.calls import calls_of, frames_of

_ENOUGH_SAMPLES = 100
_MAX_BURSTS = 20
_BURST_S = 0.1
_GAP_S = 0.004


class LineSearch:
    """One search. It runs on the probe's thread, in bursts short enough not to hold up the feed."""

    def __init__(self) -> None:
        self._lines = LoadingLines()
        self._bursts = 0
        self._jitter = random.Random(0)

    @property
    def done(self) -> bool:
        return self._lines.samples >= _ENOUGH_SAMPLES or self._bursts >= _MAX_BURSTS

    def sample(self, thread: int, rank: int) -> LoadingLine | None:
        """Takes a burst of samples of this thread, and returns the commonest line so far."""
        self._bursts += 1
        deadline = time.monotonic() + _BURST_S
        while time.monotonic() < deadline:
            time.sleep(_GAP_S * self._jitter.uniform(0.5, 1.5))
            self._lines.add(frames_of(calls_of(thread)))
        return self._lines.commonest(rank)


def first_line_of(dataset: object) -> StackFrame | None:
    """Returns where a dataset's loading begins, for when no stack can be read."""
    while type(dataset).__module__.startswith("torch.") and "dataset" in getattr(dataset, "__dict__", ()):
        dataset = vars(dataset)["dataset"]  # A Subset.
    for name in ("__getitems__", "__iter__", "__getitem__"):
        code = getattr(getattr(type(dataset), name, None), "__code__", None)
        frame = code and users_frame([StackFrame(code.co_filename, code.co_firstlineno, code.co_name)])
        if frame:
            return frame
    return None
