"""The task that gathers what the rules on speed need besides the step rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from time import monotonic

from ....events import Compiled, Loader, LoadingLine, Step, Workload
from ...budget.accounts import power_of_two
from ...hooks import internals, loaders
from ...hooks.compilations import CompilationLog
from ...steps.loaders import Loaders
from ...steps.phases import StepTimes
from ...steps.records import LoopStep, Phase
from ...steps.task import Context, Task
from .cores import HostLoad, thread_times, usable_cores
from .loader_line import LineSearch, first_line_of

_SHARE = 0.05  # Of the budget.
_MIN_PERIOD = 8
# The time between two runs begins at the first of these, and grows to the second.
_FIRST_GAP_S = 0.2
_LAST_GAP_S = 1.5
_FIRST_SEARCH_GAP_S = 20.0
_LAST_SEARCH_GAP_S = 600.0
_MIN_WAIT_S = 0.003  # For each step.
_WAITS_OVER_S = 0.1


class Speed(Task):
    """Reads the training thread's counters on a few steps. All else is done on the probe's thread."""

    JOINS = False
    SENDS = (Compiled, Loader, LoadingLine, Workload)

    def __init__(self, context: Context, loader_hooks: Loaders) -> None:
        super().__init__(context)
        self._loader_hooks = loader_hooks
        self._compilations = CompilationLog()
        self._host = HostLoad()
        self._began = monotonic()
        self._runs = 0
        self._account = context.budget.open(periodic_share=_SHARE)
        self._loader: Loader | None = None
        self._waits = False  # The job has waited much for data on the latest steps.
        self._steps = 0
        self._wait_s = self._seconds = 0.0
        self._search = LineSearch()
        self._search_at = 0.0
        self._search_gap_s = _FIRST_SEARCH_GAP_S

    def due_in(self, clock: int) -> int:
        budget = self.context.budget
        gap_s = min(_FIRST_GAP_S + (monotonic() - self._began) / 20, _LAST_GAP_S)
        steps = max(_MIN_PERIOD, gap_s / (budget.step_s or gap_s), self._account.period)
        return -clock % min(power_of_two(steps), 1 << min(self._runs, 30))

    def end_step(self, step: LoopStep) -> None:
        self._runs += 1
        self._account.begin()
        with self._account:
            self._send_compilations()
            trained = [each for each in self.context.models.parameter_tensors() if each.requires_grad]
            counts = *thread_times(), internals.next_sequence_nr(), len(trained)
        self.context.pending.add(step, (), functools.partial(self._read, step, counts), self._account)

    def _read(self, step: LoopStep, counts: tuple[float, float, int, int]) -> None:
        publisher = self.context.publisher
        orders = self.context.requests.orders
        number = max(0, step.number or 0)
        publisher.put(
            Workload(publisher.rank, number, *counts, *self._host.shares, bool(orders.every), orders.budget)
        )
        times = step.find(StepTimes)
        if times is None or times.wait is None:
            return
        iterator = times.wait.iterator and times.wait.iterator()
        known_line = self._loader.first_line if self._loader else None
        first_line = known_line if iterator is None else first_line_of(loaders.dataset_of(iterator))
        starts_anew = self._loader_hooks.starts_anew(times.wait.dataset)
        persists = self._loader is not None and self._loader.persistent_workers
        if iterator is not None:
            persists = bool(vars(iterator).get("_persistent_workers"))
        source = self._loader_hooks.origin_of(times.wait.dataset)
        workers = times.wait.workers
        loader = Loader(publisher.rank, workers, usable_cores(), starts_anew, first_line, persists, source)
        if loader != self._loader:
            self._loader = loader
            publisher.put(loader)

    def on_rows(self, rows: Sequence[Step]) -> None:
        if self._loader is None or self._loader.workers:
            self._waits = False
            return
        self._steps += len(rows)
        self._wait_s += sum([row.data_s or 0.0 for row in rows])
        self._seconds += sum([row.seconds or 0.0 for row in rows])
        if self._seconds >= _WAITS_OVER_S:
            share = self.context.requests.orders.loader_wait_share
            self._waits = self._wait_s >= max(share * self._seconds, _MIN_WAIT_S * self._steps)
            self._steps = 0
            self._wait_s = self._seconds = 0.0

    def tend(self) -> None:
        self._send_compilations()
        self._host.tend()
        tracker = self.context.tracker
        trains = tracker.phase is not Phase.VALIDATION
        if self._waits and trains and tracker.thread is not None and monotonic() >= self._search_at:
            self._go_on_searching(tracker.thread)

    def _go_on_searching(self, thread: int) -> None:
        line = self._search.sample(thread, self.context.publisher.rank)
        if line is not None:
            self.context.publisher.put(line)
        if self._search.done:
            self._search = LineSearch()
            self._search_at = monotonic() + self._search_gap_s
            self._search_gap_s = min(2 * self._search_gap_s, _LAST_SEARCH_GAP_S)

    def at_exit(self, error: BaseException | None) -> None:
        self._send_compilations()

    def _send_compilations(self) -> None:
        publisher = self.context.publisher
        for compiled in self._compilations.take_new(publisher.rank) if publisher.introduced else ():
            publisher.put(compiled)
