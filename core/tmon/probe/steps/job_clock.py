"""Times stretches of the job's work, on the device that does it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from ..budget.accounts import HOOK_S
from ..hooks.guard import Guard
from ..kernels import Skipped, capturing
from ..kernels.marker import Marker, marker_for
from .column import Seconds, at_least_zero
from .routine import Entry

# A device whose time for a stretch is this close to the host's was only keeping up with the host.
_IN_STEP = 0.2
# What a hook that marks costs the job outside the probe's own count of its time.
UNSEEN_S = 2.5 * HOOK_S


class JobClock:
    """Marks made from inside the probe's hooks. Each span runs from one mark to the next.

    On a GPU a span is the device's time, so a host that waits while work is still queued adds nothing to it.
    `like` is a tensor on the job's device, or None for the CPU.
    """

    __slots__ = ("_guard", "marker", "marks")

    def __init__(self, guard: Guard, like: Tensor | None) -> None:
        self.marker = None if like is None else marker_for(like.device)
        self.marks: list[Entry] = []
        self._guard = guard

    def mark(self) -> None:
        """Raises Skipped while a CUDA graph is being captured."""
        on_device = None if self.marker is None else self.marker.mark()
        if self.marker is not None and on_device is None:
            raise Skipped("a CUDA graph is being captured")
        self.marks.append((self._guard.began, self._guard.ended_s, on_device, None))

    def ready(self) -> bool:
        # Even asking about an event would invalidate a capture.
        return self.marker is None or (not capturing() and have_passed(self.marks))

    def read(self) -> tuple[float, list[float]]:
        """Call it once, when it is `ready`."""
        return spans_of(self.marks, self.marker)

    def probes_spans(self) -> list[float]:
        """The host's time in the probe's hooks, for each span."""
        return [last[1] - first[1] for first, last in pairwise(self.marks)]

    def short_spans(self) -> list[float]:
        """The spans, for marks so close together that the hooks which make them can leave a device idle."""
        spans = self.read()[1] if self.marks else []
        if self.marker is None:
            return [max(span - UNSEEN_S, span / 4) for span in spans]
        corrected = []
        for span, (first, last) in zip(spans, pairwise(self.marks)):
            kept_up = abs(span - (last[0] - first[0])) <= _IN_STEP * span
            corrected.append(max(span - (last[1] - first[1]) - UNSEEN_S, 0.0) if kept_up else span)
        return corrected


def have_passed(marks: Sequence[Entry]) -> bool:
    """Whether a device has passed all of these marks, which may be on several streams."""
    return all(Marker.passed(mark[2]) for mark in reversed(marks))


def spans_of(marks: Sequence[tuple[Any, ...]], marker: Marker | None) -> tuple[Seconds, list[Seconds]]:
    """Returns the seconds from the first mark to the last, and the spans. The host's are without the probe."""
    if marker is None:
        jobs_clock = [mark[0] - mark[1] for mark in marks]
        return marks[-1][0] - marks[0][0], [
            at_least_zero(last - first) for first, last in pairwise(jobs_clock)
        ]
    start = marks[0][2]
    # A mark on a side stream may be passed before an earlier one on the main stream.
    times = list(accumulate([marker.seconds(start, mark[2]) for mark in marks[1:]], max, initial=0.0))
    marker.release(*(mark[2] for mark in marks[1:-1]))  # The first and the last belong to other steps too.
    return times[-1], [last - first for first, last in pairwise(times)]
