"""A sample that is being taken. It knows which modules are due, and makes an entry for each of their tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Parameter

from ...budget.accounts import Account
from ...hooks.internals import quiet
from ...job.models import Site
from ...job.parameters import placements_of
from ...kernels import Skipped
from .allowance import Allowance
from .closer_looks import CloserLooks
from .collection import MOST_CALLS, Collection, Entry

UNREADABLE = "tmon cannot read this kind of tensor"


class OpenSample:
    """The state that the samplers of outputs, parameters and the batch share during one step."""

    def __init__(self, collection: Collection, looks: CloserLooks, account: Account) -> None:
        self.collection = collection
        self.looks = looks
        self.account = account
        self.due: set[str] | None = None  # The modules that get entries. None for all.
        self.concerned: set[str] | None = None  # Those, and any whose tensors are copied for the next step.
        self.left_out: dict[str, None] = {}  # Modules that were due, and did not fit.
        self.allowance: Allowance | None = None  # None for a sample that is taken whatever it costs.
        self.ended = False  # Nothing more is measured.
        self.failed = False  # What was measured is dropped.
        self.scale: Tensor | None = None  # The loss scale that the gradients to come are multiplied by.
        self.scale_slot: int | None = None

    def is_due(self, module: str) -> bool:
        return (self.due is None or module in self.due) and module not in self.left_out

    def fail(self) -> None:
        self.ended = True
        self.failed = True

    def admit(self, module: str, outputs: list[Tensor] | None = None) -> None:
        """Leaves the module out if it does not fit the allowance."""
        if self.allowance is not None and self.is_due(module) and not self.allowance.admits(module, outputs):
            self.left_out[module] = None

    def measure(
        self,
        name: str,
        kind: str,
        site: Site,
        tensor: Tensor,
        remark: str,
        label: nn.Module | str | None = None,
        slot: int | None = None,
    ) -> Entry | None:
        """Summarises a tensor, and returns its entry, or None if it is not due.

        `label` is the module or its description, for diagnostics. `slot` is given if the batch has its summary already.
        """
        collection = self.collection
        entry = None
        scale = self.scale if kind in ("grad", "param_grad") else None
        if (self.due is None or site.name in self.due) and site.name not in self.left_out:
            entry = collection.entries.get(name)
            if entry is not None and entry.calls >= MOST_CALLS:
                return None
            slot = collection.batch.summary(tensor) if slot is None else slot
            if entry is None:
                entry = collection.add(name, kind, site.type, tensor, remark, slot)
                entry.scale = None if scale is None else self.scale_slot
            else:
                entry.later_slots += (slot,)
        if self.looks.any_wanted and self.looks.wants(name):
            if remark != "sparse":
                unscaled = tensor if scale is None else tensor.float() / scale.to(tensor.device)
                self.looks.look(name, site, entry, unscaled, label)
            elif entry is not None:
                entry.ensure_extras().missing = "it is sparse"
        return entry


def measuring(method: Callable[..., None]) -> Callable[..., None]:
    """Decorates a method of something that has a `sample`, to run quietly and on the sample's account.

    Running out of memory, or a graph capture, costs only that sample. Any other exception is passed on, and also
    drops the sample: one from a signal handler can leave a measurement half queued.
    """

    @functools.wraps(method)
    def attempt(self: Any, *args: Any) -> None:
        sample: OpenSample = self.sample
        if sample.ended:
            return
        began = perf_counter()
        try:
            with quiet():
                method(self, *args)
        except (Skipped, torch.cuda.OutOfMemoryError):
            sample.fail()
        except BaseException:
            sample.fail()
            raise
        sample.account.charge(perf_counter() - began)

    return attempt


def remark_on(value: object, compiled: bool = False) -> str:
    """Returns the word that is shown beside a tensor which is a shard, a partial sum or from compiled code."""
    placements = () if type(value) is Tensor or type(value) is Parameter else placements_of(value)
    if placements and not all(placement.is_replicate() for placement in placements):
        return "partial" if any(placement.is_partial() for placement in placements) else "shard"
    return "compiled" if compiled else ""
