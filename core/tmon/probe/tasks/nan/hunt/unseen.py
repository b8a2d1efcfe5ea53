"""The origins of values that no traced op made. Each says what is known, and blames no op that only read them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from .....events.numerics import BadValues, Cause, Origin
from ....job import ranks
from ....job.autograd_nodes import COMPILED_FUNCTION
from ....job.models import Site
from ...trace.listener import Call
from .origin_op import origin_at, place_of

# It may wait for the device, so it is called only for a value that has done harm.
Counts = Callable[[], BadValues | None]


def in_batch(module: str, counts: Counts) -> Origin:
    return Origin(Cause.IN_BATCH, "data", counts(), module=module, tensor=f"{module}.input", exact=True)


def in_held_tensor(name: str, user: Call, counts: Counts) -> Origin:
    """Describes a parameter or a buffer that was bad before the step."""
    return dataclasses.replace(origin_at(user, Cause.GIVEN, counts()), names=(name,))


def from_kernel(allocation: Call, function: str | None, counts: Counts) -> Origin:
    """Describes memory from `empty` that a Triton kernel or an extension has filled."""
    origin = origin_at(allocation, Cause.KERNEL, counts())
    return dataclasses.replace(origin, op=None, forward_op=None, exact=False, function=function)


def from_function(function: str, site: Site | None, counts: Counts) -> Origin:
    """Describes a value that a custom Function returned."""
    module = site.name if site else None
    return Origin(
        Cause.KERNEL,
        "forward",
        counts(),
        module=module,
        tensor=module and f"{module}.output",
        function=function,
        compiled=function == COMPILED_FUNCTION,
    )


def uninitialised(allocation: Call, changed: Callable[[], bool], counts: Counts) -> Origin:
    """Describes memory from `empty` that was not finite to begin with."""
    if changed():
        return from_kernel(allocation, None, counts)
    return dataclasses.replace(origin_at(allocation, Cause.UNINITIALISED, counts()), exact=False)


def received(collective: Call, counts: Counts) -> Origin:
    """Describes the result of a collective to which this rank gave finite values, or values that were not read."""
    spread = ranks.rank_and_world()[1] > 1
    return Origin(Cause.COLLECTIVE, collective.phase, counts(), spread=spread, near=(place_of(collective),))


def found_bad(find_maker: Callable[[], Call | None], user: Call | None, counts: Counts) -> Origin | None:
    """Describes a tensor from before the step, or one that was changed in place where no op is seen."""
    if user is None or user.phase in ("backward", "optimizer"):
        return None
    maker = find_maker()
    if maker is not None and maker.module is not None and not maker.schema.only_passes_on:
        module = maker.module if maker.module == user.module else None
        tensor = module and f"{module}.output"
        near = place_of(maker), place_of(user)
        return Origin(Cause.KERNEL_IN_PLACE, "forward", counts(), module=module, tensor=tensor, near=near)
    return dataclasses.replace(origin_at(user, Cause.GIVEN, counts()), phase="data")
