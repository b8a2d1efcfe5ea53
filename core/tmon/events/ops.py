"""Traced ops, and the comparison of two dumps."""

from __future__ import annotations

from typing import NamedTuple

from .base import Event, ProbeEvent
from .declaring import value_class


class Layout(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: str
    stride: tuple[int, ...]
    device: str


class Op(NamedTuple):
    """One op of a traced step. A tuple, since a step has thousands and the job pays for each."""

    number: int
    phase: str
    op: str  # As `aten.addmm.default`.
    module: str | None
    source: str | None  # For a backward op, the line of the forward op that it differentiates.
    args: str  # The arguments that are not tensors.
    inputs: list[Layout]
    outputs: list[Layout]
    forward: int | None  # For a backward op, the number of its forward op.
    summaries: list[list[float] | None]  # Packed, one for each output, if they were asked for.
    files: list[str | None]  # In a dump, where each output is kept.
    seconds: float | None = None  # The device's time on a GPU, and otherwise the host's.
    new_bytes: int | None = None  # Of the memory that it returned: none for a view or a change in place.


@value_class
class Trace(ProbeEvent):
    """Consecutive ops of one step. The step's trace is whole once a part with `last` has come."""

    step: int
    epoch: int | None
    rank: int
    ops: list[Op]
    position: int = 0  # How many of the step's ops came in earlier parts.
    last: bool = True


@value_class
class Difference:
    """One op, in two dumps."""

    step: int
    index: int
    op: str
    module: str | None
    status: str  # equal, differs, only_a or only_b
    max_diff: float | None = None
    num_different: int | None = None
    phase: str = ""
    source: str | None = None
    rank: int = 0
    remark: str = ""
    file_a: str | None = None
    file_b: str | None = None


@value_class
class Compared(Event):
    """More of the comparison of two dumps, in execution order."""

    differences: list[Difference]
