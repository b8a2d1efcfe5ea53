"""The course of a regular step, and the record of a step that has only been logged."""

from __future__ import annotations

import enum
import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ..kernels.marker import Marker
from .records import Phase

MAX_QUEUED_ROWS = 100_000


class Point(enum.Enum):
    """A hook that a regular step passes."""

    LOAD = enum.auto()
    LOADED = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    BACKWARD_DONE = enum.auto()
    CLIPPING = enum.auto()
    UPDATE = enum.auto()
    UPDATED = enum.auto()


# What the training thread is doing after each point.
PHASE_AFTER = {
    Point.LOAD: Phase.DATA,
    Point.LOADED: Phase.DATA,
    Point.FORWARD: Phase.FORWARD,
    Point.BACKWARD: Phase.BACKWARD,
    Point.BACKWARD_DONE: Phase.OPTIMIZER,
    Point.CLIPPING: Phase.OPTIMIZER,
    Point.UPDATE: Phase.OPTIMIZER,
    Point.UPDATED: Phase.DATA,
}

# One pass of a hook: the host's time, the probe's own time until then, the mark on the device if there is one,
# and what the hook has read.
Entry = tuple[float, float, Any, Any]

# A step that has followed its routine to the end: its number, its epoch, the time of its end, its memory figures
# if they were read, and the number of nodes that autograd has made. The fields of its entries follow, of which the
# first is the end of the step before. It is one plain tuple, for the sake of the garbage collector.
LoggedStep = tuple[Any, ...]


@dataclass(slots=True)
class PhaseLabels:
    """Says which phase each span of a step belongs to."""

    phases: list[int] = field(default_factory=list)  # The one that begins at each mark.
    from_start: bool = True  # The first mark is the end of the step before.
    forward_known: bool = True  # The start of every forward pass was seen.
    updated: bool = False  # By an optimizer whose step we timed.
    generates: bool = False  # The job does, though perhaps not on this step.


@dataclass(slots=True)
class Routine:
    """The hooks that an attended step passed, in order. A later step that passes the same ones needs only a log."""

    points: tuple[Point, ...]
    labels: PhaseLabels
    batch_first: bool  # The first dimension of the model's input counts samples.
    key: Hashable  # Of the optimizer.
    optimizer: weakref.ref[Any]
    clipping: bool | None  # Whether the job's clipping measures only a shard. None if its norm is not ours.
    marker: Marker | None  # That of the job's GPU.
    # The steps that have followed it, until their rows are made.
    steps: deque[LoggedStep] = field(default_factory=lambda: deque(maxlen=MAX_QUEUED_ROWS))
    first_backward: int = field(init=False)  # The number of entries when a step first calls backward.

    def __post_init__(self) -> None:
        self.first_backward = self.points.index(Point.BACKWARD) + 1
