"""One run of torch's profiler, with the ranges and notes that tmon adds to its trace."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ....feed import request, trace_marks
from ...hooks import internals
from ...hooks.patches import Patch, wrapper_of
from ...job.models import Site
from ...kernels import capturing
from ...steps.task import Context, ModuleWatch
from .kineto import Kineto, profiler_starts
from .lines import LineSampler, ReadMarks
from .ranges import Ranges

# The profiler keeps its events in the job's memory, so a trace that meets a long validation must be cut short.
_MAX_MODULE_CALLS = 50_000
_LONGEST_S = 300.0


class Session:
    """A trace that is being recorded. The constructor raises `Refusal` if it would not be safe to record one."""

    def __init__(
        self,
        context: Context,
        task: request.Task,
        like: Tensor | None,
        end_if_due: Callable[[], None],
        hand_over: Callable[..., None],
    ) -> None:
        """`like` is a tensor on the job's GPU. `hand_over` is called before the job starts a profiler of its own."""
        self.task = task
        self.thread = threading.get_ident()
        self.cut_short: str | None = None  # Why it ends before its last step.
        self.stopped = threading.Event()
        self._kineto = Kineto(None if like is None else like.device)
        self._end_if_due = end_if_due
        self._tears_down = True
        self._module_calls = 0
        self._began_s = time.monotonic()
        self._notes = trace_marks.Notes()
        self._ranges = Ranges()
        self._reads = ReadMarks(context.guard, self._ranges)
        self._sampler = LineSampler()
        self._patches = [
            *(_wrapped(owner, name, hand_over, None) for owner, name in profiler_starts()),
            _wrapped(internals.quiet, "__enter__", self._before_own_work, None),
            _wrapped(internals.quiet, "__exit__", None, self._after_own_work),
        ]

    def start(self, step: int) -> None:
        self._kineto.start()
        self._switch_marks(on=True)
        self._sampler.start(self.thread)
        self._notes.first_step = step
        self._notes.bounds_ns.append(time.time_ns())

    def _switch_marks(self, on: bool) -> None:
        self._reads.switch(on)
        for patch in self._patches:
            patch.switch(on)

    # ---- Ranges ----

    def module_watch(self) -> ModuleWatch:
        return ModuleWatch(None, self._after_module, self._before_module)

    def _before_module(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._module_calls += 1
        if self._module_calls > _MAX_MODULE_CALLS:
            self.cut_off(f"The trace reached its limit of {_MAX_MODULE_CALLS:,} module calls.")
        if self.is_due_to_end:
            self._end_if_due()
        elif site.model is not None or not self._ranges.has_open:
            # A module that no model holds counts as its caller's own code.
            self._ranges.open(site, trace_marks.MODULE, site.name)

    def _after_module(self, site: Site, module: nn.Module, output: object) -> None:
        self._ranges.close(site)

    def _before_own_work(self, *_: object) -> None:
        self._ranges.open(internals.quiet, trace_marks.OWN, "tmon")

    def _after_own_work(self, *_: object) -> None:
        self._ranges.close(internals.quiet)

    # ---- Ending ----

    def end_step(self) -> None:
        if not self.is_due_to_end:
            self._notes.bounds_ns.append(time.time_ns())

    @property
    def is_due_to_end(self) -> bool:
        return self.cut_short is not None or len(self._notes.bounds_ns) > self.task.steps

    def cut_off(self, reason: str, tears_down: bool = True) -> None:
        """Gives the session a reason to end. Any thread may call it."""
        self._tears_down = self._tears_down and tears_down
        if not self.is_due_to_end:
            self.cut_short = reason

    def limit_time(self) -> None:
        if time.monotonic() > self._began_s + _LONGEST_S:
            self.cut_off(f"The trace reached its limit of {_LONGEST_S:.0f} s.")

    def can_stop_here(self) -> bool:
        """Inside backward it cannot, since autograd puts the thread's profiler back after each node."""
        return self.thread == threading.get_ident() and internals.graph_task_id() < 0 and not capturing()

    def stop(self, saves: bool) -> str | None:
        """Stops the profiler. Returns the path of the trace, if it `saves` one."""
        try:
            self._switch_marks(on=False)
            self._ranges.close_all()
            self._notes.samples_ns = self._sampler.stop()
        finally:
            self._kineto.stop({trace_marks.NOTES_KEY: self._notes.encoded()}, self._tears_down)
            self.stopped.set()
        return self._kineto.save(self.task.path) if saves else None

    def abandon(self) -> None:
        """Takes out our marks where the profiler cannot be stopped: in a forked child, or without its thread."""
        self._switch_marks(on=False)
        self._sampler.cancel()
        self._kineto.abandon()


def _wrapped(
    owner: object, name: str, before: Callable[..., None] | None, after: Callable[..., None] | None
) -> Patch:
    return Patch(owner, name, wrapper_of(getattr(owner, name), before, after, None))
