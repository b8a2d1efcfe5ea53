"""The task that measures, on a few steps, how long a GPU waits for the host and a rank for the others' gradients."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from itertools import accumulate
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ....events import PassWaits
from ...hooks.graphs import backward_is_compiled
from ...job.models import Site
from ...job.ranks import rank_and_world
from ...job.updates import Update
from ...kernels.marker import Marker
from ...steps.job_clock import JobClock
from ...steps.job_device import JobDevice
from ...steps.records import LoopStep
from ...steps.task import Backward, Context, Figures, ModelCall, ModuleWatch, Passes, Task

_SHARE = 0.03  # Of the budget.
_WARM_UP_STEPS = 2
_FIRST_RUNS = 4  # They are not held to the budget.
_MIN_PERIOD = 4
_MAX_POSTPONEMENTS = 2
_KEPT_STEPS = 16
_MAX_WATCHED_MODULES = 64
_MAX_MARKS = 1024
_MIN_SPAN_S = 3e-4  # Marks that were closer would slow the host enough to leave the GPU idle themselves.
# A GPU that is at most this far behind the host has caught up. The second holds for a long span. Both are
# less than a full queue of launches takes, behind which the host would be waiting for the GPU.
_CAUGHT_UP_S = 1e-3
_CAUGHT_UP_AFTER_LONG_S = 1e-2


class Part(enum.Enum):
    """What a span between two marks belongs to."""

    LOOP = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    EXCHANGE = enum.auto()  # From the end of the graph until backward returns.
    UPDATE = enum.auto()


class Note(NamedTuple):
    """What is noted with each mark."""

    part: Part  # Of the span that begins here.
    passed_by: float | None  # The host's time, if the GPU had then passed the mark before this one.


class Span(NamedTuple):
    """The time from one mark to the next, without the probe's own where that left the GPU idle."""

    part: Part
    seconds: float
    idle_s: float


class Waits(Task):
    """Marks the ends of the passes and some modules' calls. A job with one process and no GPU has nothing to wait for.

    DistributedDataParallel and FSDP wait for the exchange of gradients in a callback that they queue during
    backward. Ours is queued first, at the graph's root, so it marks where that wait begins.
    """

    JOINS = False
    SENDS = (PassWaits,)

    def __init__(self, context: Context, device: JobDevice) -> None:
        super().__init__(context)
        self._device = device
        self._account = context.budget.open(periodic_share=_SHARE)
        self._at_root = context.guard(self._queue_callback)
        self._at_end_of_graph = context.guard(functools.partial(self._mark, Part.EXCHANGE))
        self._clock: JobClock | None = None  # While a step is being measured.
        self._handle: Any = None
        self._first_clock: int | None = None
        self._postponements = 0
        self._runs = 0

    def due_in(self, clock: int) -> int | None:
        if self._device.like is None and rank_and_world()[1] == 1:
            return None
        if self._first_clock is None:
            self._first_clock = clock + _WARM_UP_STEPS
        if self._postponements or self._runs < _FIRST_RUNS:
            return max(0, self._first_clock - clock)
        return -clock % max(_MIN_PERIOD, self._account.period)

    def begin_step(self, step: LoopStep) -> None:
        passes = step.attached(Passes)
        # Another task's hooks on modules would slow the host. But some jobs have them on every step.
        if (passes.watches and self._postponements < _MAX_POSTPONEMENTS) or not step.whole:
            self._postponements += 1
            return
        self._postponements = 0
        self._runs += 1
        if self.context.requests.tracing:
            return
        self._account.begin()
        self._clock = JobClock(self.context.guard, self._device.like)
        if self._clock.marker is not None:
            passes.watches.append(ModuleWatch(self._modules_to_watch(), self._on_output, self._on_module))
            self._account.charge(self.context.budget.module_hooks_s)
        self._mark(Part.LOOP)

    def _modules_to_watch(self) -> set[str]:
        models = self.context.models
        names = list(models.run_order)
        roots = (models.sites.get(id(model.root())) for model in models.all)
        return {*names[:: 1 + len(names) // _MAX_WATCHED_MODULES], *(site.name for site in roots if site)}

    def _mark(self, part: Part) -> None:
        clock = self._clock
        if clock is None:
            return
        with self._account:
            mark = None if clock.marker is None else clock.marker.mark()
            now = perf_counter()
            is_capturing = clock.marker is not None and mark is None
            if is_capturing or len(clock.marks) >= _MAX_MARKS:
                self._clock = None
                return
            has_passed = mark is not None and bool(clock.marks) and Marker.passed(clock.marks[-1][2])
            note = Note(part, perf_counter() if has_passed else None)
            clock.marks.append((now, self.context.guard.spent_s(), mark, note))

    def _is_in(self, part: Part) -> bool:
        return self._clock is not None and self._clock.marks[-1][3].part is part

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        self._mark(Part.FORWARD)

    def _on_module(self, *_: object) -> None:
        if (
            self._clock
            and self._is_in(Part.FORWARD)
            and perf_counter() > self._clock.marks[-1][0] + _MIN_SPAN_S
        ):
            self._mark(Part.FORWARD)

    def _on_output(self, site: Site, *_: object) -> None:
        """A model's return is always marked, since jobs often wait for the GPU just after it, to read the loss."""
        if site.model is not None and site.model.is_root(site) and self._is_in(Part.FORWARD):
            self._mark(Part.FORWARD)
        else:
            self._on_module()

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        self._remove_hook()
        self._mark(Part.BACKWARD)
        root = backward.losses[0].grad_fn if backward.losses else None
        if self._clock and root is not None and rank_and_world()[1] > 1 and not backward_is_compiled():
            self._handle = root.register_prehook(self._at_root)

    def _queue_callback(self, _: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._at_end_of_graph)

    def _remove_hook(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    def after_backward(self, step: LoopStep) -> None:
        self._remove_hook()
        self._mark(Part.LOOP)

    def before_update(self, step: LoopStep, update: Update) -> None:
        self._mark(Part.UPDATE)

    def after_update(self, step: LoopStep, update: Update) -> None:
        self._mark(Part.LOOP)

    def end_step(self, step: LoopStep) -> None:
        self._remove_hook()
        self._mark(Part.LOOP)
        clock = self._clock
        self._clock = None
        if clock is not None and step.whole and not step.mixed:
            read = functools.partial(self._read, step, clock, self._runs % _KEPT_STEPS)
            self.context.pending.add(step, (clock,), read, self._account)

    def _read(self, step: LoopStep, clock: JobClock, slot: int) -> None:
        spans = clock.read()[1]
        figures = step.attached(Figures).values
        data_s = figures.get("data_s") or 0.0
        on_gpu = clock.marker is not None
        totals = _totals(spans_with_idle_time(clock.marks, spans))
        forward = totals[Part.FORWARD]
        backward = totals[Part.BACKWARD]
        loop = totals[Part.LOOP]
        # Otherwise the spans between the passes hold work that is not the loop's own.
        has_plain_loop = bool(forward.seconds) and not step.attached(Passes).validated
        loop_idle = _share(loop.idle_s - data_s, loop.seconds - data_s) if has_plain_loop else None
        fact = PassWaits(
            self.context.publisher.rank,
            max(0, step.number or 0),
            slot,
            exchange_s=round(totals[Part.EXCHANGE].seconds, 6),
            forward_idle=_share(forward.idle_s, forward.seconds) if on_gpu else None,
            backward_idle=_share(backward.idle_s, backward.seconds) if on_gpu else None,
            loop_idle=loop_idle if on_gpu else None,
        )
        self.context.publisher.put(fact)

    def stop(self) -> bool:
        self._remove_hook()
        self._clock = None
        return True


def spans_with_idle_time(marks: Sequence[tuple[float, float, Any, Note]], spans: list[float]) -> list[Span]:
    """Works out how much of each span a GPU spent waiting for the host.

    A span at whose end the GPU has caught up was set by the host, apart from the work that is still queued then.
    The two clocks are tied together by a mark that the GPU was seen to have passed soon after it was made.
    Without such a mark the GPU may have been behind throughout, so nothing counts as idle.
    """
    passed_at = list(accumulate(spans, initial=0.0))
    lags = [device_s - mark[0] for device_s, mark in zip(passed_at, marks)]
    offsets = [
        mark[3].passed_by - device_s for device_s, mark in zip(passed_at, marks[1:]) if mark[3].passed_by
    ]
    has_caught_up = bool(offsets) and min(lags) + min(offsets) <= _CAUGHT_UP_S
    least_lag = min(lags)
    found = []
    for first, last, seconds, lag in zip(marks, marks[1:], spans, lags[1:]):
        queued_s = lag - least_lag
        own_s = last[1] - first[1]
        is_idle = has_caught_up and queued_s <= max(_CAUGHT_UP_S, min(seconds / 4, _CAUGHT_UP_AFTER_LONG_S))
        if not is_idle:
            found.append(Span(first[3].part, seconds, 0.0))
            continue
        jobs_s = max(0.0, seconds - own_s)
        # Where the probe took most of the span, the GPU might not have caught up without it.
        found.append(Span(first[3].part, jobs_s, max(0.0, jobs_s - queued_s) if jobs_s > own_s else 0.0))
    return found


def _totals(spans: list[Span]) -> dict[Part, Span]:
    totals = {part: Span(part, 0.0, 0.0) for part in Part}
    for part, seconds, idle_s in spans:
        totals[part] = Span(part, totals[part].seconds + seconds, totals[part].idle_s + idle_s)
    return totals


def _share(part_s: float, whole_s: float) -> float | None:
    return round(min(1.0, max(0.0, part_s / whole_s)), 3) if whole_s > 0 else None
