"""The hooks on DataLoaders: when the training thread waits for one, and what it gets."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Any

from torch.utils.data import DataLoader

from ..hooks import frames, loaders
from ..hooks.patches import wrapper_of
from .batches import samples_in
from .log import IRREGULAR
from .routine import Point
from .schedule import Schedule
from .task import Context, Task

_MAX_ITERATORS = 16
_MAX_DATASETS = 64


@dataclass(slots=True)
class LoaderWait:
    """One call of a DataLoader: for a batch, or to begin or end a pass."""

    dataset: int  # Its id, which tells the training loader from the validation loader.
    iterator: weakref.ref[Any] | None = None
    workers: int = 0
    expected: bool = True  # No loader can hide it: the pass is beginning or ending.
    gave_batch: bool = False
    samples: int | None = None
    batched: bool = False  # The loader makes the batches.
    batch_size: int | None = None
    span: int = -1  # On the step's clock.


class Loaders:
    """Calls `on_begin` and `on_end` around each outermost call on the training thread."""

    def __init__(
        self, context: Context, on_begin: Callable[[LoaderWait], None], on_end: Callable[[], None]
    ) -> None:
        self.waiting: LoaderWait | None = None  # Any thread may read it.
        self.worker_pids: set[int] = set()  # Of every loader. Whoever finds one gone discards it.
        # The latest that has taken a batch, besides the one that trains.
        self.other_thread: int | None = None
        self._context = context
        self._on_begin = on_begin
        self._on_end = on_end
        self.schedule: Schedule | None = None  # Its tasks are told of each batch.
        self._depth = 0
        self._regular: dict[int, LoaderWait] = {}  # By the iterator's id.
        self._latest: weakref.ref[Any] | None = None
        self._single_batches: dict[int, int] = {}  # By dataset: passes in a row left after one batch.
        # By dataset: a loader, and the line that made it.
        self._origins: dict[int, tuple[weakref.ref[Any], str | None]] = {}

    def start(self) -> None:
        hooks = self._context.hooks
        guard = self._context.guard
        end = guard(self._end)
        hooks.around(DataLoader, "__iter__", guard(self._before_pass), end, end)
        construct: Any = wrapper_of(DataLoader.__init__, None, guard(self._note_origin), None)
        construct.__signature__ = inspect.signature(DataLoader.__init__)  # Trainers read it to copy a loader.
        hooks.patch(DataLoader, "__init__", construct)
        log = self._context.log
        before = log.hook(Point.LOAD, self._read_load, self._replay_load, self._before_batch)
        after = log.hook(Point.LOADED, self._read_batch, self._replay_batch, self._after_batch)
        hooks.around(loaders.ITERATOR, "__next__", before, after, end)

    def _note_origin(self, args: tuple[Any, ...], *_: object) -> None:
        """Notes the line that has made a loader. A trainer may make a copy of it, which keeps the first one's line."""
        dataset = id(vars(args[0]).get("dataset"))
        known = self._origins.get(dataset)
        if known is None or known[0]() is None:
            if len(self._origins) > _MAX_DATASETS:
                self._origins.clear()
            self._origins[dataset] = weakref.ref(args[0]), frames.own_line()

    def origin_of(self, dataset: int) -> str | None:
        """Returns the `file:line` that made this dataset's loader, if the probe was there by then."""
        known = self._origins.get(dataset)
        return None if known is None else known[1]

    # ---- On logged steps ----

    def _read_load(self, args: tuple[Any, ...], _: object) -> object:
        """Only an iterator that has given a regular batch on an attended step is regular."""
        known = self._regular.get(id(args[0]))
        if known is None or known.iterator is None or known.iterator() is not args[0]:
            return IRREGULAR
        self._context.log.held.append(known)
        return None

    def _read_batch(self, args: tuple[Any, ...], _: object, batch: object) -> int | None:
        known = self._regular[id(args[0])]
        return samples_in(batch, known.batch_size) if known.batched else None

    def _replay_load(self, _: None) -> None:
        known = self._context.log.held.pop(0)
        self._depth = 1
        self._begin(LoaderWait(known.dataset, known.iterator, known.workers, expected=False))

    def _replay_batch(self, samples: int | None) -> None:
        assert self.waiting is not None
        self.waiting.gave_batch = True
        self.waiting.samples = samples
        self._end()

    # ---- On attended steps ----

    def _is_outermost(self) -> bool:
        if self._context.tracker.thread != get_ident():
            return False
        self._context.log.attend()
        self._depth += 1
        return self._depth == 1

    def _before_pass(self, args: tuple[Any, ...], _: object) -> None:
        if self._is_outermost():
            dataset = id(vars(args[0]).get("dataset"))
            self._begin(LoaderWait(dataset, expected=not self.starts_anew(dataset)))

    def _before_batch(self, args: tuple[Any, ...], _: object) -> None:
        if self._context.tracker.thread not in (None, get_ident()):
            self.other_thread = get_ident()
        if not self._is_outermost():
            return
        iterator = args[0]
        dataset, workers, yielded = loaders.progress_of(iterator)
        if self._latest is None or self._latest() is not iterator:
            self._latest = weakref.ref(iterator)
            self.worker_pids.update(loaders.worker_pids(iterator))
        expected = yielded < max(1, workers) and not self.starts_anew(dataset)
        if not yielded:
            if len(self._single_batches) > _MAX_DATASETS:
                self._single_batches.clear()
            self._single_batches[dataset] = self._single_batches.get(dataset, 0) + 1
        else:
            self._single_batches.pop(dataset, None)
        self._begin(LoaderWait(dataset, self._latest, workers, expected))

    def starts_anew(self, dataset: int) -> bool:
        """Whether the job takes each batch from a new pass, as `next(iter(loader))` does."""
        return self._single_batches.get(dataset, 0) > 2

    def _begin(self, wait: LoaderWait) -> None:
        self.waiting = wait
        self._on_begin(wait)

    def _after_batch(self, args: tuple[Any, ...], _: object, batch: object) -> None:
        if self._context.tracker.thread == get_ident():
            self._context.log.attend()
        wait = self.waiting
        if wait is not None and self._depth == 1 and self._context.tracker.thread == get_ident():
            wait.batched, wait.batch_size = loaders.batching_of(args[0])
            wait.gave_batch = True
            wait.samples = samples_in(batch, wait.batch_size) if wait.batched else None
            if len(self._regular) > _MAX_ITERATORS:
                self._regular.clear()
            if not wait.expected:
                self._regular[id(args[0])] = wait
        self._end()
        if self.schedule is not None:
            self.schedule.tell(Task.after_batch, args[0], batch)

    def _end(self, *_: object) -> None:
        if self._context.tracker.thread != get_ident():
            return
        self._context.log.attend()
        if not self._depth:
            return
        self._depth -= 1
        wait = self.waiting
        if not self._depth and wait is not None:
            self.waiting = None
            wait.expected |= wait.iterator is not None and not wait.gave_batch
            self._on_end()

    def forget_calls(self) -> None:
        """Forgets any call under way.

        A job that trains is inside no loader, even if an interrupt hid the return from us.
        """
        self._depth = 0
        self.waiting = None
