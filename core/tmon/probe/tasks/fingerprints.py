"""Takes checksums of the parameters that must be the same on every rank, so that a rule can compare the ranks."""

from __future__ import annotations

import functools
import zlib
from typing import Any

import torch
from torch import nn

from ...events import Fingerprint
from ..budget.accounts import Account, power_of_two
from ..hooks.internals import quiet
from ..job.checksums import Checksums
from ..steps.records import LoopStep
from ..steps.task import Context, Task
from .inspect.shared_clock import SharedClock

_MIN_PERIOD = 25
# After the first few, they are spaced to fit the budget, and to add only some bytes a step to a recording.
_FIRST_FINGERPRINTS = 4
_CHECKSUMS_PER_STEP = 2


def periods_for(context: Context, account: Account, taken: int, checksums: int) -> list[int]:
    """Returns the periods of the steps to fingerprint, after so many fingerprints of so many checksums each.

    Every rank's own period is the shortest times a power of two, so that they all meet on the longest.
    """
    least = 1 if taken < _FIRST_FINGERPRINTS else max(account.period, checksums // _CHECKSUMS_PER_STEP)
    own = _MIN_PERIOD * power_of_two(least / _MIN_PERIOD)
    return [own, *context.requests.orders.every]


class Fingerprints(Task):
    """Fingerprints the weights of DistributedDataParallel, on steps that all ranks agree on."""

    JOINS = False
    SENDS = (Fingerprint,)

    def __init__(self, context: Context, clock: SharedClock) -> None:
        super().__init__(context)
        self._clock = clock
        self.account = context.budget.open(every_step_share=0.1, periodic_share=0.1)
        self._taken = 0
        self._checksums = 0  # In the latest.

    def _periods(self) -> list[int]:
        return periods_for(self.context, self.account, self._taken, self._checksums)

    def due_in(self, clock: int) -> int | None:
        if not self._clock.wrappers():
            return None
        return min(self._clock.steps_until(period, clock) for period in self._periods())

    def end_step(self, step: LoopStep) -> None:
        shared = step.number if self.context.tracker.counted else self._clock.now
        if step.number is None or shared is None or step.continues or not step.turn.updates:
            return
        if all(shared % period for period in self._periods()):
            return
        clock = shared if self._clock.collectives is None else self._clock.collectives
        self.account.begin()
        self._taken += 1
        self._checksums = 0
        with self.account, quiet():
            for wrapper in self._clock.wrappers():
                self._take(step, step.number, clock, wrapper)

    def _take(self, step: LoopStep, number: int, clock: int, wrapper: Any) -> None:
        ignored = getattr(wrapper, "parameters_to_ignore", ())
        parameters = {
            name.replace("_orig_mod.", ""): parameter
            for name, parameter in wrapper.module.named_parameters()
            if type(parameter) is nn.Parameter and parameter.requires_grad and name not in ignored
        }
        checksums = Checksums(list(parameters.values()))
        names = list(parameters)
        self._checksums += len(names)
        group = torch.distributed.get_process_group_ranks(wrapper.process_group)
        shapes = [tuple(parameter.shape) for parameter in wrapper.module.parameters()]
        identity = zlib.crc32(repr((group, names, shapes)).encode())
        send = functools.partial(self._send, number, clock, f"{identity:08x}", names, checksums)
        self.context.pending.add(step, [checksums.batch], send, self.account)

    def _send(self, number: int, clock: int, group: str, names: list[str], checksums: Checksums) -> None:
        sums = [value or 0 for value in checksums.values()]
        publisher = self.context.publisher
        publisher.put(Fingerprint(publisher.rank, number, clock, group, names, sums))
