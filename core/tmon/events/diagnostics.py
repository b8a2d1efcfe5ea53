"""What an icefall diagnostics file says about its tensors."""

from __future__ import annotations

from typing import NamedTuple

from .base import Event
from .declaring import value_class

BALANCER_LIMITS = ("min_positive", "max_positive", "min_abs", "max_abs")  # In the order that icefall prints.


@value_class
class StatLine:
    """One statistic along one dim. A `.scalar` line gives three, with no dim."""

    dim: int | None
    size: str
    stat: str
    values: tuple[float, ...]
    percentiles: bool
    mean: float | None
    rms: float | None
    norm: float | None
    source: str
    text: str


class FileTensor(NamedTuple):
    """What a file determines about a whole tensor. A NaN here is the file's own."""

    name: str
    type: str | None  # With its limits, as `Balancer[0.05,0.95,0.2,100.0]`.
    shape: tuple[str, ...]  # "?" for a dim that has no line.
    channel_dim: int | None
    channel_dim_guessed: bool
    non_finite: bool
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    abs_mean: float | None
    rms: float | None
    positive_share: float | None


@value_class
class TensorDescribed(Event):
    """All the lines of a tensor have been read."""

    run: str
    tensor: FileTensor
    source: str  # `file:line`


@value_class
class LimitDeclared(Event):
    """A limit that a tensor's module declares, with the lines that show whether it is kept."""

    run: str
    tensor: FileTensor
    name: str  # One of BALANCER_LIMITS, or `abs_limit`.
    limit: float
    dim: int
    lines: tuple[StatLine, ...]
    source: str  # `file:line`, or only the file while that is being skimmed.


@value_class
class NaNSkimmed(Event):
    """A quick search of a large file has turned up a NaN, before its tensors have been read."""

    run: str


@value_class
class TensorChange:
    """How one tensor differs between two diagnostics files, or two checkpoints."""

    tensor: str
    status: str  # equal, differs, only_a or only_b; in a checkpoint also unread
    # The statistic that changed most, with its mean in each file.
    stat: str | None = None
    dim: int | None = None
    a: float | None = None
    b: float | None = None
    ratio: float | None = None  # b / a
    # Over every number on the tensor's lines. One that only one file has counts as different.
    max_diff: float | None = None
    num_different: int | None = None
    change: float | None = None  # Of weights: the norm of the difference, over the larger of their norms.
    remark: str = ""
    tied_to: str | None = None  # The tensor of the same checkpoint that this one is only a copy of.
