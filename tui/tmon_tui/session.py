"""What the user is looking at, and all that the screens can ask of the job."""

from __future__ import annotations

import bisect
import dataclasses
import os
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from tmon.alerts import Alerts
from tmon.common.errors import TmonError
from tmon.common.wording import duration
from tmon.events import (
    DiagnosticsRead,
    Done,
    Finding,
    Hello,
    ModelOutline,
    Progress,
    Reset,
    Sample,
    TensorsRead,
    Unread,
)
from tmon.feed import watch_syntax
from tmon.feed.request import Task, Watchpoint
from tmon.readers.recordings.source import Recording
from tmon.report.finding_groups import grouped
from tmon.report.tables.findings import with_run_names
from tmon.rules.engine import config_of, judged_run
from tmon.run.monitor import Monitor
from tmon.run.run import Run
from tmon.run.source import Source
from tmon.run.tensor_set import OneOfSeveral, TensorSet

if TYPE_CHECKING:
    from tmon.readers.live.job import LiveJob


class Session:
    """The state that all screens share: the Run, and the rank, the file and the step that the user has chosen."""

    def __init__(
        self,
        run: Run,
        sources: Sequence[Source],
        title: str,
        job: LiveJob | None = None,
        alerts: Alerts | None = None,
    ) -> None:
        self.alerts = alerts
        self.title = title
        self.job = job
        self.rank: int | None = None  # None merges them.
        self.step: int | None = None  # Where in a recording; None is its end.
        self.log_scale: bool | None = None  # None takes a log scale only for values that are far apart.
        self.clock: Callable[[], float] = time.time
        self.monitor = Monitor(run, sources)
        self._past: Monitor | None = None  # The recording up to `step`.
        self._shown = run
        self._file = 0
        self._findings: tuple[Hashable, list[Finding]] = None, []
        self._errors: set[Hashable] = set()
        self._errors_version: Hashable = None
        self._caught_up = False
        self._tasks: dict[str, Callable[[Done], None]] = {}
        self._on_change: Callable[[], None] = lambda: None

    def start(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.monitor.start(self._changed)

    def stop(self) -> None:
        for monitor in filter(None, (self._past, self.monitor)):
            monitor.stop()
        if self.alerts is not None:
            self.alerts.close()

    def _changed(self) -> None:
        if self.alerts is not None:
            self.alerts.look(self.monitor.run)
        if self._past is not None and self._past.caught_up:
            self._shown = self._past.run
        for key in [key for key in self._tasks if key in self.monitor.run.done]:
            on_done = self._tasks[key]
            self.withdraw(key)
            on_done(self.monitor.run.done[key])
        self._on_change()

    @property
    def run(self) -> Run:
        return self.monitor.frozen_run if self.monitor.frozen_run and self._past is None else self._shown

    @property
    def frozen(self) -> bool:
        return self.monitor.frozen

    @property
    def seeking(self) -> bool:
        return self._past is not None and self._shown is not self._past.run

    def troubles(self) -> list[str]:
        """Returns a sentence for each problem of the viewer itself: a read that hangs, or an alert that failed."""
        hung = [f"Reading {name} has hung for {duration(seconds)}." for name, seconds in self.monitor.hung()]
        return [*hung, *(self.alerts.troubles if self.alerts else ())]

    # ---- Files and time ----

    @property
    def now(self) -> float | None:
        """The time that ages are counted to. None while the view stands still."""
        return None if self.frozen or self.step is not None else self.clock()

    @property
    def files(self) -> list[str]:
        """The files of tensors that can be stepped through, in the order given."""
        order = {source.name: at for at, source in enumerate(self.monitor.sources)}
        names = self.run.tensors.files if self.job is None else ()
        return sorted(names, key=lambda name: order.get(name, len(order)))

    @property
    def file(self) -> str | None:
        files = self.files
        return files[min(self._file, len(files) - 1)] if files else next(iter(self.run.tensors.files), None)

    @property
    def tensors(self) -> TensorSet:
        """The tensors on screen. A job's own come before any in its logs."""
        store = self.run.tensors
        files = self.files
        if store or self.file is None:
            return store.of_rank(self.rank)
        shown = store.files[self.file]
        return shown if len(files) < 2 else OneOfSeveral(shown, [store.files[name] for name in files])

    @property
    def tensors_version(self) -> Hashable:
        return self.run.version(Sample, ModelOutline, Unread, DiagnosticsRead, TensorsRead)

    def knows(self, tensor: str | None) -> bool:
        return tensor is not None and self.tensors.get(tensor) is not None

    def findings(self) -> list[Finding]:
        """The findings on screen, in the order of their groups."""
        sources = len(self.files), self.run.metrics.run_count
        made_from = id(self.run), self.run.version(Finding, Hello), self.rank, self.file, sources
        if made_from != self._findings[0]:
            self._findings = made_from, [f for group in grouped(self._own_findings()) for f in group.findings]
        return self._findings[1]

    def has_new_error(self) -> bool:
        """True once for each error that comes after the sources have been read to their ends."""
        run = self.monitor.run
        if run.version(Finding) == self._errors_version and self._caught_up:
            return False
        errors = {finding.key for finding in run.findings.of() if finding.severity == "error"}
        new = self._caught_up and not errors <= self._errors
        self._errors |= errors
        self._errors_version = run.version(Finding)
        self._caught_up |= self.job is not None or (self.monitor.caught_up and run.loading is None)
        return new

    def _own_findings(self) -> list[Finding]:
        """The findings of the source on screen. With several files of tensors, each gets a trend through them all."""
        findings = self.run.findings.of(self.rank)
        files = self.files
        if len(files) < 2:
            return with_run_names(findings, self.run.metrics.runs())
        shares = {
            finding.key: finding.count / finding.total
            for finding in findings
            if finding.count and finding.total
        }
        return [
            dataclasses.replace(
                f, trend=tuple(shares.get((file, *f.key[1:]), 0.0) for file in files) if f.total else ()
            )
            for f in findings
            if f.run == self.file or f.run not in files
        ]

    @property
    def _recording(self) -> Recording | None:
        return next((s for s in self.monitor.sources if isinstance(s, Recording) and s.primary), None)

    @property
    def can_travel(self) -> bool:
        return self._recording is not None or len(self.files) > 1

    def travel(self, stops: int) -> None:
        """Moves through the files, or through a recording's sampled steps and those of its findings."""
        run = self.monitor.run
        if self._recording is None:
            self._file = max(0, min(self._file + (1 if stops > 0 else -1), len(self.files) - 1))
            return
        process = run.rank(None)
        steps = {
            *map(int, run.tensors.sampled_steps.steps),
            *(f.step for f in run.findings.of() if f.step is not None),
        }
        last = process.latest.step if process and process.latest else max(steps, default=0)
        places = sorted(step for step in steps if step < last)
        stops = stops if abs(stops) == 1 else stops * max(10, len(places)) // 100
        at = max(0, (len(places) if self.step is None else bisect.bisect_left(places, self.step)) + stops)
        self._seek(places[at] if at < len(places) else None)

    def _seek(self, step: int | None) -> None:
        assert self._recording is not None
        if self._past is not None:
            self._past.stop()
        self.step = step
        self._past = None
        whole = self.monitor.run
        if step is None:
            self._shown = whole
        else:
            self._past = Monitor(
                judged_run(config_of(whole), only=whole.selection.globs), [self._recording.at(step)]
            )
            self._past.start(self._changed)

    def next_rank(self) -> None:
        ranks = sorted(self.run.ranks.keys() | {step.rank for step in self.run.traces.steps})
        if len(ranks) < 2:
            raise TmonError("There is only one rank.")
        self.rank = next((rank for rank in ranks if self.rank is None or rank > self.rank), None)

    # ---- Requests ----

    @property
    def has_probe(self) -> bool:
        return self.job is not None and self.job.refusal is None and not self.job.over

    @property
    def has_ops(self) -> bool:
        return self.has_probe or bool(self.run.traces.steps)

    def _ask(self, awaited: bool = True, **changes: Any) -> None:
        """Changes what is requested of the job. If the user waits for the answer, polls more often for a while."""
        if self.job is None or not self.has_probe:
            raise TmonError("This works only while tmon is attached to a running job.")
        self.job.request = dataclasses.replace(self.job.request, **changes)
        if awaited:
            self.monitor.hurry()

    @property
    def hunting(self) -> bool:
        return self.job is not None and self.job.request.hunt

    def toggle_hunt(self) -> None:
        self._ask(hunt=not self.hunting)

    def select(self, name: str | None, offset: int = 0) -> None:
        self.tensors.select(name, offset)
        if self.has_probe:
            self._ask(selected=name, offset=offset)

    def attend_to(self, tensors: Sequence[str], profile: bool, batch: bool) -> None:
        """Tells the probe what is on screen, if that has changed. A frozen view shows nothing new."""
        if self.job is not None and self.has_probe:
            request = dataclasses.replace(
                self.job.request,
                visible=() if self.frozen else tuple(sorted(tensors)),
                profile=profile and not self.frozen,
                batch=batch and not self.frozen,
            )
            if request != self.job.request:
                self.job.request = request

    def start_task(self, task: Task, on_done: Callable[[Done], None], awaited: bool = True) -> None:
        self._ask(awaited, tasks=(*(self.job.request.tasks if self.job else ()), task))
        self._tasks[task.id] = on_done

    def withdraw(self, key: str) -> None:
        self._tasks.pop(key, None)
        if self.job is not None:
            tasks = tuple(task for task in self.job.request.tasks if task.id != key)
            self.job.request = dataclasses.replace(self.job.request, tasks=tasks)

    def watch(self, text: str) -> None:
        watch_syntax.parse(text)
        if self.job is not None:
            self._ask(watchpoints=(*self.job.request.watchpoints, Watchpoint(text)))
        run = self.monitor.run
        # A recording's samples and steps have gone by, so it is read again.
        for source in [source for source in self.monitor.sources if isinstance(source, Recording)]:
            run.fold([Reset(source.name), Progress(source.name, 0, 1)])
            self.monitor.replace(source, source.at(None))
        run.add_watchpoint(Watchpoint(text))
        if self._past is not None:
            self._seek(None)

    def save_recording(self) -> str:
        if self.job is None:
            raise TmonError("This is already on disk.")
        path = new_path("recording")
        self.job.save(path)
        return path


def new_path(what: str, suffix: str = "") -> str:
    """A path in the current folder that is not in use."""
    stem = os.path.abspath(f"tmon-{what}-{time.strftime('%Y%m%d-%H%M%S')}")
    paths = (f"{stem}{f'-{n}' if n > 1 else ''}{suffix}" for n in range(1, 1000))
    return next(path for path in paths if not os.path.lexists(path))
