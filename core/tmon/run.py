"""All that is known of what is being looked at, folded from the events of every source."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from . import events as ev
from .request import Ignore, Watchpoint
from .rules.viewer.ranks import RankComparison
from .rules.viewer.replay import Replay
from .store.findings import FindingStore
from .store.metrics import MetricStore
from .store.ranks import Rank
from .store.tensors import TensorStore
from .store.traces import TraceStore

if TYPE_CHECKING:
    from .store.diagnostics import DiagnosticsIndex

_MOST_UNREADABLE = 1000

S = TypeVar("S", bound=ev.RankState)


class Run:
    """`watchpoints` are judged here, on stored data. A live job's are judged by its probe."""

    def __init__(
        self,
        watchpoints: Sequence[Watchpoint] = (),
        ignores: Sequence[Ignore] = (),
        most_traced_steps: int | None = None,
    ) -> None:
        self.ignores = ignores
        self.ranks: dict[int, Rank] = {}
        self.tensors = TensorStore()
        self.findings = FindingStore(ignores)
        self.traces = TraceStore(most_traced_steps)
        self.metrics = MetricStore()
        self.comparison = RankComparison()
        self.diagnostics: dict[str, DiagnosticsIndex] = {}
        self.differences: list[ev.Difference] | None = None
        self.facts: dict[tuple[str, str], str] = {}
        self.notes: dict[tuple[str, str], str] = {}
        self.unreadable: list[ev.Unreadable] = []
        self.unreadable_counts: Counter[str] = Counter()
        self.progress: dict[str, ev.Progress] = {}
        self.done: dict[str, ev.Done] = {}
        self._states: dict[type, dict[tuple[int, Hashable], ev.RankState]] = defaultdict(dict)
        self.link: ev.Link | None = None
        self.load: ev.Load | None = None
        # How often each kind of event has changed something, so that a table is rebuilt only when it must be.
        self.versions: Counter[type] = Counter()
        self._replay = Replay(watchpoints)
        self._unjudged: set[str] = set()
        self._watched_runs: set[str] = set()
        self._logging_runs: set[str] = set()

    def fold(self, events: Iterable[ev.Event]) -> None:
        heard = False
        for event in events:
            if self._take(event) is not False:
                self.versions.update(type(event).__mro__[:-2])
            heard |= isinstance(event, ev.Status | ev.Ended)
        if heard and len(self.ranks) > 1:
            self.fold(list(self.comparison.on_status(self.ranks)))

    def settle(self) -> None:
        """For when the sources have been read to their ends, for now."""
        if self._replay.watchpoints and not self.loading:
            while self._unjudged:
                run = self._unjudged.pop()
                self._replay.on_diagnostics(run, self.diagnostics[run])
            self.fold(self._replay.take_findings())

    @property
    def watchpoints(self) -> tuple[Watchpoint, ...]:
        return self._replay.watchpoints

    def add_watchpoint(self, watchpoint: Watchpoint) -> None:
        """It applies to the diagnostics files, and to samples from now on."""
        self._replay.watchpoints += (watchpoint,)
        self._unjudged.update(self.diagnostics)
        self.settle()

    def version(self, *kinds: type[ev.Event]) -> tuple[int, ...]:
        return tuple(self.versions[kind] for kind in (*kinds, ev.Reset))

    @property
    def loading(self) -> float | None:
        """The share that has been read, while there is more."""
        done = sum(progress.done_bytes for progress in self.progress.values())
        total = sum(progress.total_bytes for progress in self.progress.values())
        return done / total if done < total else None

    @property
    def world(self) -> int:
        """How many ranks the job has, seen here or not."""
        return max((rank.hello.world for rank in self.ranks.values() if rank.hello), default=1)

    def rank(self, number: int | None) -> Rank | None:
        """The lowest, unless told which."""
        return self.ranks.get(min(self.ranks, default=0) if number is None else number)

    def states(self, kind: type[S], rank: int | None = None) -> list[S]:
        """The latest events of this kind: of one rank, or of all with the lowest first."""
        found = (state for state in self._states[kind].values() if isinstance(state, kind))
        return sorted((state for state in found if rank in (None, state.rank)), key=lambda state: state.rank)

    def _rank(self, number: int) -> Rank:
        if number not in self.ranks:
            self.ranks[number] = Rank()
            self.findings.several_ranks = len(self.ranks) > 1
        return self.ranks[number]

    def _take(self, event: ev.Event) -> bool | None:
        """False if it changed nothing."""
        match event:
            case ev.Finding():
                return self.findings.add(event)
            case ev.Metric():
                return self._take_metric(event)
            case ev.Sample():
                self.tensors.add(event)
                if self._replay.watchpoints and event.training:
                    self._replay.on_sample(event)
            case ev.Trace():
                return self.traces.add(event)
            case ev.Detail():
                self.tensors.details[event.rank] = event
            case ev.Steps():
                self._rank(event.rank).add(event.steps)
            case ev.Hello():
                rank = self._rank(event.rank)
                rank.hello, rank.ended, rank.heard = event, None, max(rank.heard, event.started)
            case ev.Status():
                rank = self._rank(event.rank)
                rank.status, rank.heard = event, max(rank.heard, event.time)
            case ev.Ended():
                self._rank(event.rank).ended = event
            case ev.Fingerprint():
                self.fold(filter(None, [self.comparison.on_fingerprint(event)]))
            case ev.Done():
                self.done = dict([*list(self.done.items())[-63:], (event.id, event)])
            case ev.RankState():
                self._states[type(event)][event.rank, event.part] = event
            case ev.Link():
                self.link = event
            case ev.Load():
                self.load = event
            case _:
                self._take_from_files(event)
        return None

    def _take_from_files(self, event: ev.Event) -> None:
        match event:
            case ev.DiagnosticsRead():
                self.diagnostics[event.run] = event.index
                self._unjudged.add(event.run)
            case ev.Compared():
                self.differences = [*(self.differences or ()), *event.differences]
            case ev.Fact():
                self.facts[event.run, event.name] = event.value
            case ev.Note() if event.text:
                self.notes[event.run, event.topic] = event.text
            case ev.Note():
                self.notes.pop((event.run, event.topic), None)
            case ev.Unreadable():
                self.unreadable_counts[event.run] += 1
                self.unreadable += [event] if len(self.unreadable) < _MOST_UNREADABLE else []
            case ev.Progress():
                self.progress[event.run] = event
            case ev.Reset():
                self._forget(event.run)

    def _take_metric(self, metric: ev.Metric) -> bool:
        """The loss that the probe watched stands in only until the job is seen to log its own."""
        if metric.source == ev.WATCHED:
            if metric.run in self._logging_runs or (self.link is not None and self._logging_runs):
                return False
            self._watched_runs.add(metric.run)
            metric = dataclasses.replace(metric, source="")
        elif (metric.split, metric.metric) == ("train", "loss") and metric.run not in self._logging_runs:
            self._logging_runs.add(metric.run)
            for run in self._watched_runs if self.link is not None else self._watched_runs & {metric.run}:
                self.metrics.forget(run, ("train", "loss"))
        self.metrics.add(metric)
        return True

    def _forget(self, run: str) -> None:
        self.findings.forget(run)
        self.metrics.forget(run)
        self.diagnostics.pop(run, None)
        self.unreadable_counts.pop(run, None)
        self._unjudged.discard(run)
        self.unreadable = [line for line in self.unreadable if line.run != run]
        self.facts = {key: value for key, value in self.facts.items() if key[0] != run}
        self.notes = {key: value for key, value in self.notes.items() if key[0] != run}
