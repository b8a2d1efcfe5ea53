"""A job's model, and summaries of its tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from .base import Event, ProbeEvent, RankState
from .declaring import value_class

if TYPE_CHECKING:
    from ..run.tensor_set import TensorSet


@value_class
class ModelOutline(RankState):
    """What is being trained."""

    rank: int
    type: str  # The class of the main model, inside any wrappers.
    parameters: int  # Elements, of the whole model and not of this rank's shard.
    trained: int
    dtype: str  # That of most of the elements.
    # Of all models, in the order in which they run, and then those that only hold tensors.
    modules: list[str]


class RangeCount(NamedTuple):
    """How many of a tensor's values lie in a closed range."""

    low: float
    high: float
    inside: float


class Change(NamedTuple):
    """A tensor against an earlier copy of itself."""

    rtol: float
    atol: float
    abs_difference_sum: float
    abs_previous_sum: float
    finite_pairs: float
    changed: float  # The number of elements that differ by more than the tolerances.

    @property
    def ratio(self) -> float | None:
        if not self.finite_pairs:
            return None
        return self.abs_difference_sum / (self.abs_previous_sum + 1e-9 * self.finite_pairs)


@dataclass
class TensorExtras:
    """What was measured of one tensor besides its summary. What was not is None."""

    channel_dim: int | None = None
    channel_count: int | None = None
    # Of a rectifier's output. Bit i of this little-endian number is set if channel i is all zeros.
    zero_channels: bytes | None = None
    # Of a tanh's or a sigmoid's output: how many values lie where its slope is at least 0.4% of its peak.
    unsaturated: float | None = None
    ends_model: bool | None = None  # That sigmoid is the model's last layer.
    # Of a module that declares limits: those by name, and the statistics that they are about as float32 arrays.
    limits: dict[str, float] | None = None
    channels: dict[str, bytes] | None = None
    whitening: float | None = None
    # For watchpoints.
    ranges: list[RangeCount] | None = None
    changes: list[Change] | None = None
    missing: str | None = None  # Why a range or a change that was asked for is absent.
    # Of a parameter.
    update_ratio: float | None = None  # Of a few thousand of its values, across this step's update.
    lr: float | None = None  # Its learning rate, where that is not the sample's. NaN if it is not known.
    without_optimizer: bool | None = None


@value_class
class Sample(ProbeEvent):
    """Summaries of tensors on one step, in columns. `rows` holds them packed, one after another."""

    rank: int
    step: int
    time: float
    training: bool
    names: list[str]
    types: list[str]
    shapes: list[tuple[int, ...]]
    dtypes: list[str]
    remarks: list[str]  # `shard`, `2 calls`, `compiled`, or empty.
    rows: bytes
    # By name, for the few tensors that have any. It is None in validation, and in recordings of formats 1 and 2.
    extras: dict[str, TensorExtras] | None = None
    lr: float | None = None  # The learning rate of most parameters. None if it is not known.
    skipped: bool = False  # The step's update was skipped, as by a loss scaler.
    completes: bool = False  # With these, every tensor has been sampled once more.


@value_class
class Unread(RankState):
    """Tensors that exist and that the probe cannot read. No names withdraws the event of this reason."""

    rank: int
    reason: str  # Completes "... could not be read: ".
    names: list[str]

    @property
    def part(self) -> str:
        return self.reason


@value_class
class Detail(ProbeEvent):
    """A closer look at the tensor that a viewer has selected."""

    rank: int
    step: int
    name: str
    histogram: list[int]
    channel_dim: int | None
    channels: dict[str, list[float]]
    offset: int
    values: list[float]


@value_class
class TensorsRead(Event):
    """The tensors of a file, such as a checkpoint, as far as it has been read. It replaces the run's last."""

    run: str
    tensors: TensorSet
