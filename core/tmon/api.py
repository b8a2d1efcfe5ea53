"""`tmon.open`: what the text commands print, as lists of dicts."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from .common.errors import TmonError
from .common.wording import listed
from .events import PeakMemory, Profile
from .feed.request import Request, Task
from .readers.registry import open_sources
from .report import verdict
from .report.rows import (
    BatchRow,
    FindingRow,
    MemoryRow,
    MetricRow,
    OpRow,
    ProfileRow,
    SpeedRow,
    StepRow,
    TensorRow,
)
from .report.speed.causes import mean_step
from .report.tables import ops
from .report.tables.batch import batch_table, batches_of
from .report.tables.epochs import values_table
from .report.tables.findings import findings_table
from .report.tables.peak import peak_table
from .report.tables.profile import profile_table
from .report.tables.speed import speed_table
from .report.tables.steps import steps_table
from .report.tables.table import Row
from .report.tables.tensors import printed_tensors
from .rules.config import RuleConfig
from .rules.engine import judged_run
from .run.reader import Reader
from .run.run import Run

_STEPS_TO_PEAK = 2  # The second step also holds what the first has left behind.


class OpenedRun:
    """A source as it was when it was opened. A table that it does not have is an empty list."""

    def __init__(
        self,
        source: int | str | os.PathLike[str],
        steps: int | None,
        only: str | Sequence[str],
        config: RuleConfig,
        timeout_s: float,
    ) -> None:
        self._source = source if isinstance(source, int) else os.fspath(source)
        named_by_digits = isinstance(source, str) and source.isascii() and source.isdigit()
        self._pid = int(self._source) if isinstance(source, int) or named_by_digits else None
        self._steps = steps or 1
        self._timeout_s = timeout_s
        self._only = several(only)
        self._watched_again: dict[str, Run] = {}  # By the method that asked.
        if steps is not None and (self._pid is None or steps < 1):
            raise TmonError(
                "`steps` is how many steps of a running job to watch.", "Give a pid, and 1 or more."
            )
        self._run = judged_run(config, only=self._only if self._pid is None else ())
        if self._pid is None:
            Reader(self._run, open_sources([str(self._source)])).read_backlog()
        else:
            self._watch(
                self._run,
                Request(every=1, only=self._only, watchpoints=config.watchpoints, steps=self._steps),
            )

    def __repr__(self) -> str:
        return f"<tmon run {self._source!r}: {verdict.tally(self._run) or 'no error or warning'}>"

    def _watch(self, run: Run, request: Request, task: Task | None = None) -> None:
        from .readers.live.watching import watch

        if self._pid == os.getpid():
            raise TmonError("A job cannot wait for its own steps.", "Open it from another process.")
        assert self._pid is not None
        is_first = run is self._run
        answers = watch(
            run,
            self._pid,
            request,
            self._timeout_s,
            task.id if task else None,
            logs=is_first,
            findings_suffice=is_first,
        )
        for _, done in answers:
            if done.error:
                raise TmonError(done.error)
        if not answers:
            watched = max((rank.steps for rank in run.ranks.values()), default=0)
            warnings.warn(f"Process {self._pid} took only {watched} of {self._steps} steps.", stacklevel=4)

    def findings(self) -> list[FindingRow]:
        """Worst first."""
        return _plain(findings_table(self._run.findings.of()).records())

    def steps(self) -> list[StepRow]:
        """A row for each step and rank, in order."""
        return _plain(steps_table(self._run).records())

    def speed(self, rank: int | None = None) -> list[SpeedRow]:
        """The causes of the mean step's time, the largest first. They are the lowest rank's, unless told which."""
        return _plain(speed_table(mean_step(self._run, rank)).records())

    def tensors(self) -> list[TensorRow]:
        """The latest summary of each tensor, a row for each rank."""
        return _plain(printed_tensors(self._run).records())

    def epochs(self, metric: str | None = None, by_step: bool = False) -> list[MetricRow]:
        """A row for each value of every metric, or of one."""
        names = self._run.metrics.metrics()
        chosen = metric and next((name for name in names if name.lower() == metric.lower()), None)
        if metric and not chosen:
            raise TmonError(f"No metric is called {metric}.", f"There are: {listed(names, 20) or 'none'}.")
        return _plain(values_table(self._run.metrics, by_step, chosen).records())

    def ops(self, rank: int | None = None) -> list[OpRow]:
        """The traced ops of the lowest rank, unless told which.

        A running job is attached to again on the first call, and not before: tracing can move its last bits.
        """
        run = self._measured("ops", task=Task("trace", self._steps))
        steps = run.traces.of(rank)
        rows = (ops.op_row(step, op) for step in steps for op in step.ops)
        return _plain({name: row.get(name) for name in ops.FIELDS} for row in rows)

    def batch(self, rank: int | None = None) -> list[BatchRow]:
        """A row for each example of the latest step whose batch was kept."""
        return _plain(batch_table(batches_of(self._measured("batch", batch=True), rank)).records())

    def profile(self, rank: int | None = None) -> list[ProfileRow]:
        """The time and memory of each module, on the lowest rank unless told which."""
        profiles = self._measured("profile", profile=True).states(Profile, rank)
        return _plain(profile_table(next(iter(profiles), None)).records())

    def memory(self, rank: int | None = None) -> list[MemoryRow]:
        """What is alive at a step's peak of memory, the largest part first, for each rank."""
        run = self._measured("memory", task=Task("peak", max(self._steps, _STEPS_TO_PEAK)))
        return _plain(peak_table(run.states(PeakMemory, rank)).records())

    def _measured(self, name: str, task: Task | None = None, **wanted: Any) -> Run:
        """Returns a Run with a measurement that a job makes only when it is asked, and asks for it the first time."""
        if self._pid is None:
            return self._run
        if name not in self._watched_again:
            run = Run()
            tasks = (task,) if task else ()
            steps = task.steps if task else self._steps
            self._watch(run, Request(only=self._only, steps=steps, tasks=tasks, **wanted), task)
            self._watched_again[name] = run
        return self._watched_again[name]

    def caveats(self) -> list[str]:
        """What the commands say on standard error: all that was left out or not checked, and how the job ended."""
        return verdict.caveats(self._run)


def several(texts: str | Sequence[str]) -> tuple[str, ...]:
    """An option that takes one text or path, or many, as a tuple."""
    return tuple(map(os.fspath, [texts] if isinstance(texts, str | os.PathLike) else texts))


def _plain(rows: Iterable[Row]) -> list[Any]:
    return list(map(_as_in_json, rows))


def _as_in_json(value: object) -> object:
    if isinstance(value, dict):
        return {name: _as_in_json(item) for name, item in value.items()}
    return list(map(_as_in_json, value)) if isinstance(value, list | tuple) else value
