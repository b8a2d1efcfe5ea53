"""Finds a random generator that gives the same numbers in several of a DataLoader's workers."""

from __future__ import annotations

import itertools
import threading
from dataclasses import dataclass, field

from ....events.randomness import WorkerDraws
from ...hooks import frames
from ...steps.task import Context, Task
from .repeated_batches import RepeatedBatches
from .worker_states import FirstFetches, WorkerNote, WorkerNotes

_PASSES = 2  # How many passes over each dataset are compared.
_MAX_NOTES = 64  # Of one dataset.
_MAX_DATASETS = 16
# Workers are left alone once so many have been heard from, as when a job makes new datasets again and again.
_MAX_WORKERS = 256


@dataclass(slots=True)
class _Dataset:
    """The notes of the workers over one dataset."""

    notes: list[WorkerNote] = field(default_factory=list)
    compared: int = 0  # How many of the notes have been compared.

    @property
    def is_complete(self) -> bool:
        return self.compared >= min(_MAX_NOTES, _PASSES * self.notes[0].workers)


class SharedDraws(Task):
    """Compares, on the probe's thread, the notes that the workers write. It needs no training step."""

    JOINS = False
    SENDS = (WorkerDraws,)

    def __init__(self, context: Context, batches: RepeatedBatches) -> None:
        super().__init__(context)
        self._batches = batches
        self._notes = WorkerNotes()
        self._datasets: dict[int, _Dataset] = {}  # By their ids.
        self._workers_heard = 0
        self._wants_notes = True
        self._lock = threading.Lock()

    def abandon(self) -> None:
        """Runs in each forked child. One that was forked inside `__iter__` may be a DataLoader's worker."""
        if self._wants_notes and any(each.f_code.co_name == "__iter__" for each in frames.stack()):
            FirstFetches(self._notes.write)

    def at_exit(self, error: BaseException | None) -> None:
        self.tend()

    def tend(self) -> None:
        if self._wants_notes and self._lock.acquire(blocking=False):
            try:
                self._read_notes()
            finally:
                self._lock.release()

    def _read_notes(self) -> None:
        for note in self._notes.read_new():
            self._workers_heard += 1
            if note.dataset in self._datasets or len(self._datasets) < _MAX_DATASETS:
                notes = self._datasets.setdefault(note.dataset, _Dataset()).notes
                if len(notes) < _MAX_NOTES:
                    notes.append(note)
        trained_on = []
        for identity, dataset in self._datasets.items():
            name = self._batches.training_datasets.get(identity)
            if name is not None:  # A validation may well draw the same numbers on purpose.
                trained_on.append(dataset)
                if dataset.compared < len(dataset.notes):
                    dataset.compared = len(dataset.notes)
                    self._compare(name, dataset.notes)
        is_complete = bool(trained_on) and all(each.is_complete for each in trained_on)
        self._wants_notes = not is_complete and self._workers_heard < _MAX_WORKERS

    def _compare(self, name: str, notes: list[WorkerNote]) -> None:
        # For each generator with equal states in two workers, whether those workers belonged to the same pass.
        alike: dict[tuple[str, str | None], set[bool]] = {}
        for one, other in itertools.combinations(notes, 2):
            # A job that seeds torch anew, as for each fold, gives a worker the same seed again on purpose.
            is_a_rerun = one.base_seed == other.base_seed and one.worker == other.worker
            if one.examples != other.examples and not is_a_rerun:
                for path, states, source in one.generators:
                    if any(each[1] == states for each in other.generators):
                        alike.setdefault((path, source), set()).add(one.base_seed == other.base_seed)
        publisher = self.context.publisher
        step = self.context.tracker.next_number or 0
        for (path, source), of_one_pass in alike.items():
            fact = WorkerDraws(
                publisher.rank,
                step,
                name,
                path,
                notes[0].workers,
                across_workers=True in of_one_pass,
                across_passes=False in of_one_pass,
                source=source,
            )
            publisher.put(fact)
