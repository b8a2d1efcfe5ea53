"""Takes checksums of the model's inputs on data-parallel ranks, so that a rule can compare the ranks."""

from __future__ import annotations

import functools
import zlib

import torch.distributed as dist

from ....events import BatchPrints, Outcome, Subject
from ...frameworks.registry import data_parallel_group
from ...hooks.frames import own_line
from ...job import ranks
from ...job.checksums import Checksums
from ...steps.model_inputs import inputs_of
from ...steps.records import LoopStep
from ...steps.task import Context, ModelCall
from .inspection import Inspection
from .rechecks import RECHECK_STEPS, Rechecks
from .shared_clock import SharedClock

_FIRST_STEPS = 12
# Ranks may be attached to at different steps. So for a while, checksums are also taken on steps that all agree on.
_EARLY_STEPS = 512
_EARLY_PERIOD = 32
_SENT_CHECKSUMS = 12
_MAX_TENSORS = 8


class RankBatches(Inspection):
    """Takes one checksum of the first micro-batch's inputs on each inspected step.

    Tensor-parallel ranks rightly share their batches, so the fact names the rank's data-parallel group.
    """

    SUBJECT = Subject.RANK_BATCHES
    SENDS = (BatchPrints,)

    def __init__(self, context: Context, rechecks: Rechecks, clock: SharedClock) -> None:
        super().__init__(context, rechecks)
        self._clock = clock
        self._group: list[int] = []
        self._first_step: int | None = None
        self._wants_inputs = False
        self._checksums: dict[int, int] = {}  # By the shared clock.
        self._unsent = 0
        self._source: str | None = None

    def due_in(self, clock: int) -> int | None:
        steps = super().due_in(clock)
        if not steps or len(self._group) < 2 or clock > (self._first_step or 0) + _EARLY_STEPS:
            return steps
        return min(steps, self._clock.steps_until(_EARLY_PERIOD, clock))

    def begin_inspected_step(self, step: LoopStep) -> None:
        self._wants_inputs = _has_other_ranks() and len(self._group) != 1
        if self._first_step is None and step.whole:
            self._first_step = step.clock
            if _has_other_ranks():
                self.extend(_FIRST_STEPS - 1)

    def before_forward(self, step: LoopStep, call: ModelCall) -> None:
        if not self._wants_inputs or call.site.model is None or not call.site.model.parameters:
            return
        self._wants_inputs = False
        self._group = self._group or self._data_parallel_ranks(call)
        tensors = [each for _, each in inputs_of(call) if not each.requires_grad and each.numel()]
        if len(self._group) > 1 and tensors and self._clock.now is not None:
            self._source = self._source or own_line()
            checksums = self.checksums(tensors[:_MAX_TENSORS])
            self.once_read([checksums], functools.partial(self._add, self._clock.now, checksums))

    def _data_parallel_ranks(self, call: ModelCall) -> list[int]:
        models = self.context.models
        modules = [*models.replicated, *ranks.built, call.module, *models.engines]
        group = data_parallel_group(modules, models.parameter_tensors())
        return [] if group is None else list(dist.get_process_group_ranks(group))

    def _add(self, clock: int, checksums: Checksums) -> None:
        if all(value is None for value in checksums.values()):
            return
        self._checksums[clock] = zlib.crc32(repr(checksums.values()).encode())
        if len(self._checksums) > _SENT_CHECKSUMS:
            del self._checksums[next(iter(self._checksums))]
        self._unsent += 1
        if self._unsent >= RECHECK_STEPS:
            self._unsent = 0
            fact = BatchPrints(
                self.rank, self._group, [*self._checksums], [*self._checksums.values()], self._source
            )
            self.context.publisher.put(fact)

    def conclude(self) -> Outcome:
        if not _has_other_ranks() or len(self._group) == 1:
            return Outcome.ABSENT
        return Outcome.COMPLETE if self._checksums else Outcome.UNSEEN


def _has_other_ranks() -> bool:
    return ranks.is_distributed() and dist.get_world_size() > 1
