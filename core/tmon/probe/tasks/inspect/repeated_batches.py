"""Follows the job's DataLoaders: whether their workers give equal batches, and how each pass is shuffled."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.data import DistributedSampler, IterableDataset

from ....events import Outcome, SamplerOrder, Subject, WorkerBatches
from ...hooks import frames, loaders
from ...hooks.internals import quiet
from ...hooks.structure import items_in
from ...kernels import readable
from ...steps.records import LoopStep
from ...steps.task import Context
from .inspection import Inspection
from .rechecks import RECHECK_STEPS, Rechecks

_BATCHES_PER_WORKER = 4
_MIN_BATCHES = 12
_MAX_VALUES = 512  # Of one tensor.
_MAX_DEPTH = 4
_MAX_DATASETS = 64
_MAX_PASSES = 4  # Over one dataset at a time.
_TRAINING_STEPS = RECHECK_STEPS  # A pass that gives batches to this many steps is not a validation's.
_MAX_STEPS_FOR_A_PASS = 12
_MAX_AWAITED_PASSES = 8  # A job may make a new dataset for each short pass.


@dataclass(slots=True)
class _Pass:
    """One pass of an iterator over a dataset."""

    seed: int | None  # Of its shuffle, if a DistributedSampler makes that.
    first_batch: int  # The number of the first that was seen, counted from 1.
    first_step: int
    batch: int = 0  # The number of the latest.
    step: int | None = None  # The latest that drew from it.
    steps: int = 0  # How many inspected steps have drawn from it.


@dataclass(slots=True)
class _Dataset:
    """What is known of the passes over one dataset."""

    itself: weakref.ref[Any] | None
    passes: dict[Hashable, _Pass] = field(default_factory=dict)
    trained_seed: int | None = None  # Of the last pass that was trained on.
    hashes: list[int] = field(default_factory=list)  # Of the workers' batches.
    workers_compared: bool = False
    order_compared: bool = False


class RepeatedBatches(Inspection):
    """Compares the workers once, and inspects the start of the next pass if a DistributedSampler shuffles.

    `after_batch` may be called on a thread that prefetches.
    """

    SUBJECT = Subject.LOADERS
    SENDS = (WorkerBatches, SamplerOrder)
    MAX_STEPS = 256

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._datasets: dict[int, _Dataset] = {}  # By their ids.
        self.training_datasets: dict[int, str] = {}  # The classes of those that workers load, by id.
        self._next_pass_at: int | None = None  # The step on which it is expected to begin.
        self._awaited_passes = 0
        self._has_unreadable_batches = False
        self._needs_more = False  # Some pass that this step drew from is yet to be described.

    def due_in(self, clock: int) -> int | None:
        steps = super().due_in(clock)
        if steps is None or self._next_pass_at is None or self._awaited_passes >= _MAX_AWAITED_PASSES:
            return steps
        return min(steps, max(0, self._next_pass_at - clock))

    def begin_inspection(self) -> None:
        if self._next_pass_at is not None and self._next_pass_at <= self.step_number:
            self._awaited_passes += 1
        self._next_pass_at = None
        for dataset in list(self._datasets.values()):
            dataset.hashes = []

    def end_inspected_step(self, step: LoopStep) -> None:
        if self._needs_more:
            self._needs_more = False
            self.extend()

    def conclude(self) -> Outcome:
        if self._has_unreadable_batches:
            return Outcome.UNSEEN
        return Outcome.COMPLETE if self._datasets else Outcome.ABSENT

    def after_batch(self, iterator: Any, batch: object) -> None:
        if not self.running:
            return
        dataset = self._dataset_of(iterator)
        _, workers, yielded = loaders.progress_of(iterator)
        sampler = _shuffling_sampler(iterator)
        current = self._pass_of(dataset, iterator, sampler, yielded)
        if workers > 1 and not dataset.workers_compared:
            self._add_hash(dataset, iterator, batch, begins_a_pass=not current.batch)
        current.batch = yielded
        if current.step != self.step_number:
            current.step = self.step_number
            current.steps += 1
            if workers:
                self._note_training(iterator, current)
            if sampler is not None:
                self._follow_order(dataset, current, iterator, sampler)

    def _dataset_of(self, iterator: Any) -> _Dataset:
        itself = loaders.dataset_of(iterator)
        known = self._datasets.get(id(itself))
        if known is None or (known.itself is not None and known.itself() is not itself):
            if len(self._datasets) >= _MAX_DATASETS:
                del self._datasets[next(iter(self._datasets))]
            known = _Dataset(weakref.ref(itself) if type(itself).__weakrefoffset__ else None)
            self._datasets[id(itself)] = known
        return known

    def _pass_of(
        self, dataset: _Dataset, iterator: Any, sampler: DistributedSampler[Any] | None, yielded: int
    ) -> _Pass:
        """Returns the pass that a batch belongs to, which may be a new one.

        A new iterator may have an old one's id, and one with persistent workers serves many passes.
        """
        key = id(iterator), vars(iterator).get("_base_seed")
        seed = None if sampler is None else sampler.seed + sampler.epoch
        known = dataset.passes.pop(key, None)
        if known is None or yielded <= known.batch or seed != known.seed:
            known = _Pass(seed, yielded, self.step_number)
        dataset.passes[key] = known
        if len(dataset.passes) > _MAX_PASSES:
            del dataset.passes[next(iter(dataset.passes))]
        return known

    # ---- Workers ----

    def _note_training(self, iterator: Any, current: _Pass) -> None:
        if current.steps >= _TRAINING_STEPS and len(self.training_datasets) < _MAX_DATASETS:
            dataset = loaders.dataset_of(iterator)
            self.training_datasets[id(dataset)] = type(dataset).__name__

    def _add_hash(self, dataset: _Dataset, iterator: Any, batch: object, begins_a_pass: bool) -> None:
        workers = loaders.progress_of(iterator)[1]
        if begins_a_pass and dataset.hashes:  # A short pass is described by what there was.
            self._compare_workers(dataset, iterator, workers)
            return
        with self.account, quiet():
            found = _hash_of(batch)
        if found is None:
            dataset.workers_compared = True
            self._has_unreadable_batches = True
            return
        dataset.hashes.append(found)
        if len(dataset.hashes) >= max(_MIN_BATCHES, _BATCHES_PER_WORKER * workers):
            self._compare_workers(dataset, iterator, workers)
        else:
            self._needs_more = True

    def _compare_workers(self, dataset: _Dataset, iterator: Any, workers: int) -> None:
        hashes = dataset.hashes
        dataset.hashes = []
        dataset.workers_compared = True
        copies = [each for at, each in enumerate(hashes) if each in hashes[max(0, at - workers + 1) : at]]
        if not copies:
            return
        kind = type(loaders.dataset_of(iterator))
        iterable = issubclass(kind, IterableDataset)
        source = frames.definition_of(getattr(kind, "__iter__" if iterable else "__getitem__", None))
        fact = WorkerBatches(
            self.rank,
            self.step_number,
            kind.__name__,
            iterable,
            workers,
            batches=len(hashes),
            copies=len(copies),
            most_equal=max(map(hashes.count, hashes)),
            source=source or frames.own_line(),
        )
        self.send(fact)

    # ---- The order of a pass ----

    def _follow_order(
        self, dataset: _Dataset, current: _Pass, iterator: Any, sampler: DistributedSampler[Any]
    ) -> None:
        if current.steps < _TRAINING_STEPS:
            if self.steps < _MAX_STEPS_FOR_A_PASS:
                self._needs_more = True
            return
        if current.steps == _TRAINING_STEPS:
            assert current.seed is not None
            fact = SamplerOrder(
                self.rank,
                self.step_number,
                type(loaders.dataset_of(iterator)).__name__,
                current.seed,
                dataset.trained_seed,
                sampler.epoch,
                self.context.epochs.epoch,
                self.rechecks.attached_late,
                frames.own_line(),
            )
            self.send(fact)
            dataset.trained_seed = current.seed
            dataset.order_compared = fact.previous_seed is not None
        self._next_pass_at = (
            None if dataset.order_compared else self._step_after_pass(current, iterator, sampler)
        )

    def _step_after_pass(self, current: _Pass, iterator: Any, sampler: DistributedSampler[Any]) -> int:
        """Returns the step after the last of this pass, if the job goes on drawing batches as it has."""
        batches = math.ceil(sampler.num_samples / (loaders.batching_of(iterator)[1] or 1))
        batches_drawn = max(1, current.batch - current.first_batch)
        steps_per_batch = (self.step_number - current.first_step) / batches_drawn
        return self.step_number + max(1, math.ceil((batches - current.batch + 1) * steps_per_batch))


def _shuffling_sampler(iterator: Any) -> DistributedSampler[Any] | None:
    """The iterator's DistributedSampler, if it shuffles. None for a subclass that makes its own order."""
    index_sampler = vars(iterator).get("_index_sampler")
    sampler = frames.attributes(index_sampler).get("sampler", index_sampler)
    plain = isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__
    return sampler if plain and sampler.shuffle else None


def _hash_of(value: Any, depth: int = 0) -> int | None:
    """Returns a hash of a batch, from a few hundred values of each tensor. None if some of it cannot be read."""
    if isinstance(value, Tensor):
        tensor = readable(value)
        if tensor is None or not tensor.is_cpu:
            return None
        stride = tensor.numel() // _MAX_VALUES | 1  # An odd stride does not keep to a few columns.
        return hash(tuple(tensor.reshape(-1)[::stride].tolist()))
    if value is None or isinstance(value, str | bytes | int | float):
        return hash(value)
    if type(value).__module__ == "numpy" and hasattr(value, "ravel"):
        sample = value.ravel()[:: value.size // _MAX_VALUES | 1]
        # The bytes of an array of objects are only their addresses.
        return _hash_of(sample.tolist(), depth + 1) if sample.dtype.hasobject else hash(sample.tobytes())
    items = items_in(value) or list(frames.attributes(value).items())
    if depth >= _MAX_DEPTH or not (items or isinstance(value, list | tuple | dict)):
        return None
    hashes = tuple(_hash_of(item, depth + 1) for _, item in items)
    return None if None in hashes else hash(hashes)
