"""All that is known of what is being looked at, folded from the events of every source."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from .. import events as ev
from ..feed.request import Ignore, Watchpoint
from .diagnostics import DiagnosticsIndex, DiagnosticsTensors
from .findings import FindingStore
from .judge import Judge
from .launches import LaunchStore
from .metrics import MetricStore
from .ranks import Rank
from .selection import Selection
from .tensors import TensorStore
from .traces import TraceStore

_MAX_UNREADABLE = 1000
_MAX_DONE = 64
_CONTENT = (
    ev.Finding,
    ev.Metric,
    ev.Hello,
    ev.Link,
    ev.Trace,
    ev.Compared,
    ev.DiagnosticsRead,
    ev.TensorsRead,
)

S = TypeVar("S", bound=ev.RankState | ev.RankFact)


class Run:
    """The stores of all that the sources have given. Its `judge` runs the rules on each event.

    `most_steps` bounds the table of steps, for a viewer that stays for weeks. `only` selects modules.
    """

    def __init__(
        self,
        ignores: Sequence[Ignore] = (),
        most_traced_steps: int | None = None,
        most_steps: int | None = None,
        only: Sequence[str] = (),
    ) -> None:
        self.judge = Judge()
        self.selection = Selection(only)
        self.tensors = TensorStore()
        self.other_tensors: dict[str, TensorStore] = {}  # Of the recordings that are not on the screens.
        self.findings = FindingStore(ignores)
        self.traces = TraceStore(most_traced_steps, self.selection)
        self.metrics = MetricStore()
        self.diagnostics: dict[str, DiagnosticsIndex] = {}
        self.differences: list[ev.Difference] | None = None
        self.facts: dict[tuple[str, str], str] = {}
        self.notes: dict[tuple[str, str], str] = {}
        self.unreadable: list[ev.Unreadable] = []
        self.unreadable_counts: Counter[str] = Counter()
        self.progress: dict[str, ev.Progress] = {}
        self.done: dict[str, ev.Done] = {}
        self.jobs: dict[str, ev.JobState] = {}
        self.link: ev.Link | None = None
        self.load: ev.Load | None = None
        # How often each kind of event has changed something, so that a table is rebuilt only when it must be.
        self.versions: Counter[type] = Counter()
        self._most_steps = most_steps
        self._most_traced_steps = most_traced_steps
        self._launches: dict[ev.Launch, LaunchStore] = {}
        # The launch on the screens, and the one that the next events are from.
        self._shown = LaunchStore(ev.Launch(""), most_steps)
        self._sender = self._shown
        self._log_notes: set[tuple[str, str]] = set()  # The keys of the `notes` on a job's logs.

    def fold(self, events: Iterable[ev.Event]) -> None:
        """Takes in events.

        A probe's events are of the launch on the screens, until a Launch among them names another.
        """
        self._sender = self._shown
        for event in filter(None, map(self.selection.of_event, events)) if self.selection else events:
            if self._take(event) is not False:
                self.versions.update(type(event).__mro__[:-2])
        self.judge.after_fold()

    def report(self, findings: Iterable[ev.Finding]) -> None:
        """Adds what the rules have found."""
        self.versions[ev.Finding] += sum(map(self.findings.add, filter(self.selection.of_event, findings)))

    def settle(self, following: bool = False) -> None:
        """Runs the rules that need whole sources. Call it when the sources have been read to their ends.

        With `following`, they will be polled again.
        """
        self.judge.settle(following)

    def add_watchpoint(self, watchpoint: Watchpoint) -> None:
        """Adds a watchpoint. It applies to all that files have given, and to a job's samples and steps from now on."""
        self.judge.add_watchpoint(watchpoint)
        self.settle(following=True)

    @property
    def is_empty(self) -> bool:
        return not any(self.versions[kind] for kind in _CONTENT)

    def version(self, *kinds: type[ev.Event]) -> tuple[int, ...]:
        """Returns a value that changes whenever an event of one of these kinds has changed the Run."""
        return tuple(self.versions[kind] for kind in (*kinds, ev.Reset))

    @property
    def loading(self) -> float | None:
        """The share that has been read, while there is more."""
        done = sum(progress.done_bytes for progress in self.progress.values())
        total = sum(progress.total_bytes for progress in self.progress.values())
        return done / total if done < total else None

    @property
    def launches(self) -> list[LaunchStore]:
        """The launches of the job on the screens, oldest first. `ranks` and `states` are the last one's."""
        run = self._shown.launch.run
        return [store for launch, store in self._launches.items() if launch.run == run] or [self._shown]

    @property
    def ranks(self) -> dict[int, Rank]:
        return self._shown.ranks

    @property
    def world(self) -> int:
        """How many ranks the job has, seen here or not."""
        return self._shown.world

    def ranks_by_job(self) -> dict[str, dict[int, Rank]]:
        """Returns the ranks of each job's latest launch, also for the recordings that are not on the screens."""
        return {launch.run: store.ranks for launch, store in self._launches.items() if store.ranks}

    def rank(self, number: int | None) -> Rank | None:
        """Returns the rank of this number, or the lowest rank for None."""
        return self.ranks.get(min(self.ranks, default=0) if number is None else number)

    def states(self, kind: type[S], rank: int | None = None) -> list[S]:
        """The latest events of this kind: of one rank, or of all with the lowest first."""
        found = [state for state in self._shown.of_kind(kind) if rank in (None, state.rank)]
        return sorted(found, key=lambda state: state.rank)

    def _take(self, event: ev.Event) -> bool | None:
        """Folds in one event. False if it changed nothing."""
        match event:
            case ev.Finding() if event.stored:
                self.judge.on_stored_finding(event)
                return False
            case ev.Finding():
                return self.findings.add(event)
            case ev.Metric():
                # With no epochs to average over, the watched loss is taken from each step instead.
                if (event.source, event.epoch) == (ev.WATCHED, None):
                    return False
                self.metrics.add(event)
                if event.from_file or event.run != self._sender.launch.run:
                    self.judge.on_file_event(event.run, event)
                else:
                    self.judge.on_job_event(self._sender, event)
            case ev.MetricUpdate():
                self.metrics.apply(event)
                self.versions[ev.Metric] += 1
                self.judge.on_file_event(event.run, event)
            case ev.Launch():
                self._switch_sender(event)
            case ev.Done():
                self.done = dict([*self.done.items(), (event.id, event)][-_MAX_DONE:])
                self.judge.on_job_event(self._sender, event)
            case ev.JobState():
                self.jobs[event.run] = event
            case ev.Link():
                self.link = event
            case ev.Load():
                self.load = event
            case ev.ProbeEvent() if not isinstance(event, ev.Note):
                return self._take_from_rank(event, self._sender)
            case _:
                self._take_from_files(event)
                run = getattr(event, "run", None)
                if run is not None and not isinstance(event, ev.Progress | ev.Reset):
                    self.judge.on_file_event(run, event)
        return None

    def _switch_sender(self, launch: ev.Launch) -> None:
        if launch not in self._launches:
            self._launches[launch] = LaunchStore(launch, self._most_steps)
            self.findings.count_launch(launch)
            if launch.primary:
                self._put_on_screens(self._launches[launch])
        self._sender = self._launches[launch]

    def _put_on_screens(self, store: LaunchStore) -> None:
        if self._shown.ranks:
            files = self.tensors.files
            self.tensors = TensorStore()
            self.traces = TraceStore(self._most_traced_steps, self.selection)
            self.tensors.files.update(files)
            self.versions[ev.Reset] += 1
        self._shown = store

    def _take_from_rank(self, event: ev.ProbeEvent, store: LaunchStore) -> bool:
        """Folds in an event of a probe. False if it changed nothing on the screens."""
        pooled: list[ev.Step] = []
        match event:
            case ev.Steps():
                pooled = store.add_steps(event.rank, event.steps)
                self._take_losses(store, event.rank, event.steps)
            case ev.EpochsWithdrawn():
                rank = store.rank(event.rank)
                rank.withdraw_epochs()
                if event.rank == min(store.ranks):
                    self.metrics.forget_probed(store.launch.run, only_by_epoch=True)
                    self.versions.update((ev.Metric, ev.Steps))
                    self._take_losses(store, event.rank, (step for log in rank.logs for step in log))
            case ev.Hello():
                store.add_hello(event)
                self.findings.several_ranks |= len(store.ranks) > 1
            case ev.Status():
                store.rank(event.rank).set_status(event)
            case ev.Ended():
                rank = store.rank(event.rank)
                rank.ended = event.after(rank.ended)
            case ev.RankState() | ev.RankFact():
                store.states[type(event)][event.rank, event.part] = event
        changed = store is self._shown and self._show(event)
        if isinstance(event, ev.Sample) and not store.launch.primary:
            self.other_tensors.setdefault(store.launch.run, TensorStore()).add(event)
        self.judge.on_job_event(store, event)
        if pooled:
            self.judge.on_job_event(store, ev.PooledNorms(pooled))
        return changed

    def _take_losses(self, store: LaunchStore, rank: int, steps: Iterable[ev.Step]) -> None:
        """The lowest rank's steps that have no epoch are the run's curve of the loss."""
        if rank != min(store.ranks):
            return
        self.metrics.watch_losses(store.launch.run, store.ranks[rank].curves.of("loss"))
        losses = {step.step: step.loss for step in steps if step.epoch is None and step.loss is not None}
        if losses:
            self.metrics.add_watched_losses(store.launch.run, losses)
            self.versions[ev.Metric] += 1

    def _show(self, event: ev.ProbeEvent) -> bool:
        """Keeps the tensors and ops of the launch on the screens. False if that changed nothing."""
        match event:
            case ev.Sample():
                self.tensors.add(event)
            case ev.Trace():
                return self.traces.add(event)
            case ev.Detail():
                self.tensors.details[event.rank] = event
            case ev.ModelOutline() | ev.Unread():
                self.tensors.describe(event)
        return True

    def _take_from_files(self, event: ev.Event) -> None:
        match event:
            case ev.DiagnosticsRead():
                self.diagnostics[event.run] = event.index
                self.tensors.files[event.run] = self.selection.of_tensors(DiagnosticsTensors(event.index))
            case ev.TensorsRead():
                self.tensors.files[event.run] = self.selection.of_tensors(event.tensors)
            case ev.Compared():
                self.differences = [*(self.differences or ()), *event.differences]
            case ev.Fact():
                self.facts[event.run, event.name] = event.value
            case ev.Note() if event.text:
                self.notes[event.run, event.topic] = event.text
                if event.from_file:
                    self._log_notes.add((event.run, event.topic))
            case ev.Note():
                self.notes.pop((event.run, event.topic), None)
            case ev.Unreadable():
                self.unreadable_counts[event.run] += 1
                if len(self.unreadable) < _MAX_UNREADABLE:
                    self.unreadable.append(event)
            case ev.Progress():
                self.progress[event.run] = event
            case ev.Reset():
                self._forget(event.run, event.beside_job)

    def _forget(self, run: str, beside_job: bool) -> None:
        """Drops a run whose files will be read again. With `beside_job`, what its probe has sent is kept."""
        self.findings.forget(run, only_from_files=beside_job)
        self.judge.forget(run, beside_job)
        self.metrics.forget(run)
        if not beside_job:
            self._forget_launches(run)
        self.diagnostics.pop(run, None)
        self.other_tensors.pop(run, None)
        self.tensors.files.pop(run, None)
        self.unreadable_counts.pop(run, None)
        self.unreadable = [line for line in self.unreadable if line.run != run]
        self.facts = {key: value for key, value in self.facts.items() if key[0] != run}
        for key in [key for key in self.notes if key[0] == run]:
            if not beside_job or key in self._log_notes:
                del self.notes[key]

    def _forget_launches(self, run: str) -> None:
        for launch in [launch for launch in self._launches if launch.run == run]:
            self.metrics.forget_probed(run)
            if self._launches.pop(launch) is self._shown:
                self._put_on_screens(LaunchStore(ev.Launch(""), self._most_steps))
