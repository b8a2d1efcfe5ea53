"""Measures how many 16-bit weights the updates move, from a copy of a few thousand of them."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ....events import WeightMovement
from ...hooks.frames import own_line
from ...hooks.internals import quiet
from ...job.parameters import gradient_of
from ...job.updates import Update
from ...kernels import Batch, parked_at_fork, readable
from ...steps.records import LoopStep
from ...steps.task import Context, Task
from ..inspect.rechecks import steps_until_multiple

_DTYPES = (torch.bfloat16, torch.float16)
_PLACES = 16
_ELEMENTS_PER_PLACE = 512
_MIN_SPAN_STEPS = 32
_FIRST_SPANS = 4  # These are measured whatever the budget.
_PERIOD_WITHOUT_16_BITS = 1024
_MAX_TRIES = 4  # Steps in a row, until the primary optimizer is known and makes an update.
# An element is coarse if no single update can move it, which holds if eps times its size exceeds this many
# learning rates. Adam's update stays below 4 of them, and a value's spacing is at least eps / 2 of its size.
_COARSE_LEARNING_RATES = 16


class _Trained(NamedTuple):
    """A parameter that an optimizer holds, and its learning rate. It must not be kept."""

    parameter: Tensor
    lr: Any


@dataclass(eq=False)
class _Copy:
    """A copy of the sampled elements, from the step on which a span of steps began."""

    step: int
    key: object  # Of the optimizer.
    parameters: list[int]  # Their ids.
    values: Tensor
    has_gradient: Tensor


class Movement(Task):
    """Compares the sample with its copy just before an update, and takes the next copy.

    It reads only what the optimizer holds, so a job with float32 master weights is never measured.
    """

    JOINS = False
    SENDS = (WeightMovement,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._account = context.budget.open(periodic_share=0.03)
        self._copy: _Copy | None = None
        self._primary: object = None
        self._read_at: int | None = None
        self._has_16_bits = True
        self._spans = 0
        self._tries = 0

    def due_in(self, clock: int) -> int:
        if self._read_at is None or clock < self._read_at:
            return 0
        period = _MIN_SPAN_STEPS if self._has_16_bits else _PERIOD_WITHOUT_16_BITS
        if self._spans >= _FIRST_SPANS:
            period = max(period, self._account.period)
        # The next multiple of the period, unless that would make a short span.
        return steps_until_multiple(period, after=self._read_at + _MIN_SPAN_STEPS // 2, clock=clock)

    def end_step(self, step: LoopStep) -> None:
        self._primary = step.primary
        self._tries += 1
        if self._read_at != step.clock and self._tries >= _MAX_TRIES:  # No optimizer makes the updates.
            self._read_at = step.clock
            self._has_16_bits = False
        if self._read_at == step.clock:
            self._tries = 0

    def before_update(self, step: LoopStep, update: Update) -> None:
        if update.key != self._primary or update.skipped or self._read_at == step.clock:
            return
        self._read_at = step.clock
        self._account.begin()
        with self._account, quiet():
            sample = _sample_of(update)
            self._has_16_bits = bool(sample)
            earlier = self._copy
            self._copy = _copy_of(sample, step.clock, update.key)
            if earlier is not None and self._copy is not None and _are_alike(earlier, self._copy):
                self._compare(step, update, earlier, self._copy.values, [each.lr for each in sample])

    def _compare(
        self, step: LoopStep, update: Update, earlier: _Copy, values: Tensor, rates: list[Any]
    ) -> None:
        lr = max((each for each in rates if isinstance(each, int | float)), default=rates[0])
        if isinstance(lr, Tensor):
            lr = lr.to(values.device, non_blocking=True).reshape(())
        counted = earlier.has_gradient
        moved = counted & (values != earlier.values)
        spacing = values.float().abs() * torch.finfo(values.dtype).eps
        coarse = counted & (spacing > _COARSE_LEARNING_RATES * lr)
        batch = Batch()
        slot = batch.elements(torch.stack([counted, moved, coarse, coarse & moved]).sum(1), 0, 4)
        batch.seal()
        dtype = str(values.dtype).removeprefix("torch.")
        is_from_torch = all(type(each).__module__.startswith("torch.optim.") for each in update.optimizers)
        steps = step.clock - earlier.step
        source = own_line()
        publisher = self.context.publisher

        def send() -> None:
            number = step.number or 0
            elements, moved, coarse, coarse_moved = map(int, batch.values(slot))
            fact = WeightMovement(
                publisher.rank,
                number,
                number - steps,
                dtype,
                elements,
                moved,
                coarse,
                coarse_moved,
                is_from_torch,
                source,
            )
            publisher.put(fact)

        self.context.pending.add(step, [batch], send, self._account)
        self._spans += 1

    def stop(self) -> bool:
        self._copy = None
        return True


def _sample_of(update: Update) -> list[_Trained]:
    """Picks tensors at even places among the trained elements. It is empty unless most are 16-bit."""
    trained = [
        _Trained(parameter, lr)
        for group in update.groups
        if isinstance(lr := group.get("lr"), Tensor) or (isinstance(lr, int | float) and lr > 0)
        for parameter in group["params"]
        if parameter.requires_grad and not is_lazy(parameter)
    ]
    ends = list(accumulate(each.parameter.numel() for each in trained))
    if not ends or not ends[-1]:
        return []
    places = [trained[bisect_right(ends, ends[-1] * (2 * at + 1) // (2 * _PLACES))] for at in range(_PLACES)]
    of_16_bits = [each for each in places if each.parameter.dtype in _DTYPES]
    if len(of_16_bits) <= _PLACES // 2:
        return []
    first = of_16_bits[0].parameter
    return [
        each
        for each in of_16_bits
        if (each.parameter.dtype, each.parameter.device) == (first.dtype, first.device)
    ]


def _copy_of(sample: list[_Trained], step: int, key: object) -> _Copy | None:
    parameters = []
    values = []
    grads = []
    for offset, (parameter, _) in enumerate(sample):
        value = readable(parameter)
        grad = readable(gradient_of(parameter))
        if value is None or not value.numel() or not _is_dense(value):
            continue
        parameters.append(id(parameter))
        values.append(_elements_of(value, offset))
        if grad is not None and _layout_of(grad) == _layout_of(value):
            grads.append(_elements_of(grad, offset))
        else:
            grads.append(torch.zeros_like(values[-1]))
    if not values:
        return None
    return parked_at_fork(_Copy(step, key, parameters, torch.cat(values), torch.cat(grads) != 0))


def _layout_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.device


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def _elements_of(tensor: Tensor, offset: int) -> Tensor:
    """Returns a view of elements from all along a dense tensor. An odd stride does not keep to a few columns."""
    stride = (tensor.numel() // _ELEMENTS_PER_PLACE) | 1
    return tensor.as_strided((tensor.numel(),), (1,))[offset % stride :: stride]


def _are_alike(earlier: _Copy, later: _Copy) -> bool:
    def traits(copy: _Copy) -> tuple[object, ...]:
        return copy.key, copy.parameters, copy.values.shape, copy.values.dtype, copy.values.device

    return earlier.step < later.step and traits(earlier) == traits(later)
