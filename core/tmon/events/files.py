"""What logs and other files hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .base import Event, ProbeEvent

if TYPE_CHECKING:
    from ..store.diagnostics import DiagnosticsIndex

# The source of the loss that the probe works out by itself. A loss that the job logs takes its place.
WATCHED = "watched"


@dataclass(frozen=True)
class Metric(ProbeEvent):
    """One logged number. A later one for the same run, epoch, step, split and metric replaces it."""

    run: str
    epoch: int | None
    step: int | None
    split: str  # train, valid or test
    metric: str
    value: float | None  # None where it was expected and is absent; `text` then says why.
    source: str = ""  # `file:line`
    text: str = ""  # The line that it was read from, or how it was worked out.


@dataclass(frozen=True)
class Fact(Event):
    """A setting or property of a run, such as Kaldi's num-jobs."""

    run: str
    name: str
    value: str


@dataclass(frozen=True)
class Unreadable(Event):
    """A line that looks like data and could not be read."""

    run: str
    source: str  # `file:line`
    text: str


@dataclass(frozen=True)
class Progress(Event):
    run: str
    done_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Reset(Event):
    """The run's files were truncated or replaced: all that came from them is void, and is sent again."""

    run: str


@dataclass(frozen=True)
class DiagnosticsRead(Event):
    """The tensors of an icefall diagnostics file, as far as it has been read."""

    run: str
    index: DiagnosticsIndex
