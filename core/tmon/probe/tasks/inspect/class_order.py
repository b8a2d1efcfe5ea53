"""Measures how long the runs of one class are among a classifier's labels, if its DataLoader does not shuffle."""

from __future__ import annotations

import dataclasses
import functools
import heapq
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from ....events import ClassRuns, Subject
from ...hooks import loaders
from ...hooks.frames import own_line
from ...hooks.internals import quiet
from ...job.cross_entropies import saved
from ...job.loss_graph import Function, loss_graph
from ...kernels import Batch, readable
from ...steps.records import LoopStep
from ...steps.task import Backward, Context
from .inspection import Inspection
from .rechecks import Rechecks

_CLASSIFYING = Function.NLL, Function.BCE, Function.BCE_WITH_LOGITS
_MAX_BATCH_SIZE = 4096
_MIXED = 8  # Reading stops once there are more runs than this, and they are shorter than this on average.
_FOLLOWED_RUN = (
    32  # The inspection goes on until the current run has this many examples, and fills two batches.
)


@dataclasses.dataclass(slots=True)
class _Runs:
    """The runs of consecutive equal labels among those that have been read."""

    examples: int = 0
    changes: int = 0
    label: float | None = None  # Of the current run.
    length: int = 0  # Of the current run.
    longest: dict[float, int] = dataclasses.field(default_factory=dict)  # By label, for the top two only.

    def add(self, labels: Sequence[float]) -> None:
        for label in labels:
            if label != self.label:
                if self.label is not None:
                    self.changes += 1
                self.label = label
                self.length = 0
            self.length += 1
            self.longest[label] = max(self.longest.get(label, 0), self.length)
        self.examples += len(labels)
        self.longest = dict(heapq.nlargest(2, self.longest.items(), key=lambda item: item[1]))


class ClassOrder(Inspection):
    """Reads the targets of each inspected step's first loss, if there is one for each example of the batch."""

    SUBJECT = Subject.CLASS_ORDER
    SENDS = (ClassRuns,)

    def __init__(self, context: Context, rechecks: Rechecks) -> None:
        super().__init__(context, rechecks)
        self._loader: ClassRuns | None = None  # Describes the latest loader, unless that shuffles.
        self._fact: ClassRuns | None = None
        self._runs = _Runs()
        self._inspections = 0
        self._is_mixed = False  # The classes have been seen to mix, so the labels are read no more.

    def begin_inspection(self) -> None:
        self._inspections += 1
        self._loader = None
        self._runs.label = None  # The steps since the last inspection were not seen.

    def after_batch(self, iterator: Any, batch: object) -> None:
        size = loaders.batching_of(iterator)[1]
        if self._is_mixed or not size or size > _MAX_BATCH_SIZE or loaders.shuffles(iterator) is not False:
            self._loader = None
            return
        dataset = loaders.dataset_of(iterator)
        is_iterable = isinstance(dataset, IterableDataset)
        self._loader = ClassRuns(self.rank, 0, type(dataset).__name__, is_iterable, size, source=own_line())

    def before_backward(self, step: LoopStep, backward: Backward) -> None:
        loader = self._loader
        if loader is None or step.turn.backwards > 1:
            return
        with self.account, quiet():
            labels = self._labels_of(backward)
            if labels is None or labels.numel() != loader.batch_size:
                return
            batch = Batch()
            slot = batch.elements(labels, 0, loader.batch_size)
            batch.seal()
        count = functools.partial(self._count, loader, batch, slot, self.step_number)
        self.context.pending.add(None, [batch], count, self.account)

    def _labels_of(self, backward: Backward) -> Tensor | None:
        """Returns the targets of the classification loss.

        Returns None if there are several such losses, since one may rightly have a single class in each batch.
        """
        terms = [term for term in loss_graph(backward.losses).terms if term.function in _CLASSIFYING]
        return readable(saved(terms[0].node, "target", self.context.models)) if len(terms) == 1 else None

    def _count(self, loader: ClassRuns, batch: Batch, slot: int, number: int) -> None:
        fact = self._fact
        if fact is None or (fact.dataset, fact.batch_size) != (loader.dataset, loader.batch_size):
            fact = dataclasses.replace(loader, first_step=number)
            self._runs = _Runs()
        runs = self._runs
        runs.add([label for label in batch.values(slot) if label >= 0])  # The loss ignores the others.
        self._fact = dataclasses.replace(
            fact,
            step=number,
            examples=runs.examples,
            changes=runs.changes,
            longest_runs=tuple(runs.longest.values()),
        )
        self.send(self._fact)
        awaits_second_class = self._inspections == 1 and len(runs.longest) == 1
        if runs.changes > max(_MIXED, runs.examples // _MIXED):
            self._is_mixed = True
        elif awaits_second_class or 0 < runs.length < max(_FOLLOWED_RUN, 2 * loader.batch_size):
            self.extend()
