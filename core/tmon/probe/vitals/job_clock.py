"""Times stretches of the job's work, on the device that does it."""

from __future__ import annotations

from itertools import accumulate, pairwise
from time import perf_counter

from torch import Tensor

from ..kernels import Stopwatch
from ..torch_api.guard import Guard

# A device whose time for a stretch is this close to the host's was only keeping up with the host.
_IN_STEP = 0.2


class JobClock:
    """Marks made from inside the probe's hooks. Each span runs from one mark to the next.

    On a GPU a span is the device's time, so a host that waits while work is still queued adds nothing to it.
    """

    __slots__ = ("_guard", "_ours", "_times", "_watch")

    def __init__(self, guard: Guard, like: Tensor | None) -> None:
        watch = None if like is None else Stopwatch(like)
        self._watch = watch if watch is not None and watch.on_device else None
        self._guard = guard
        self._times: list[float] = []
        self._ours: list[float] = []  # The probe's time so far.

    def __len__(self) -> int:
        return len(self._times)

    @property
    def on_device(self) -> bool:
        return self._watch is not None

    def mark(self) -> None:
        """Raises Skipped while a CUDA graph is being captured."""
        if self._watch is not None:
            self._watch.mark()
        self._times.append(perf_counter())
        self._ours.append(self._guard.spent_s())

    def hand_over(self, following: JobClock) -> None:
        """Makes its last mark the first of a new clock for the same device."""
        following._times, following._ours = self._times[-1:], self._ours[-1:]
        if self._watch is not None and following._watch is not None:
            self._watch.hand_over(following._watch)

    def ready(self) -> bool:
        return self._watch is None or self._watch.ready()

    def spans(self) -> list[float]:
        """In seconds, once it is `ready`."""
        times, watch = self._times, self._watch
        if watch is not None:
            # A mark on a side stream may be passed before an earlier one on the main stream.
            times = list(accumulate([watch.seconds(0, at) for at in range(1, len(times))], max, initial=0.0))
        return [last - first for first, last in pairwise(times)]

    def probes_spans(self) -> list[float]:
        """The host's time in the probe's hooks, for each span."""
        return [last - first for first, last in pairwise(self._ours)]

    def jobs_spans(self) -> list[float]:
        """The spans, less the time by which the probe's hooks lengthened them."""
        spans = zip(self.spans(), self.probes_spans(), pairwise(self._times))
        return [
            max(0.0, span - ours) if abs(span - (last - first)) <= _IN_STEP * span else span
            for span, ours, (first, last) in spans
        ]
