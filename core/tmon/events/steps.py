"""A job's progress."""

from __future__ import annotations

from typing import NamedTuple

from .base import Event, ProbeEvent
from .declaring import value_class

PHASES = ("data", "forward", "backward", "optimizer")


@value_class
class Status(ProbeEvent):
    """The probe's heartbeat."""

    rank: int
    time: float
    step: int | None
    activity: str  # One of PHASES, or `validation`.
    idle_s: float  # Since the job last called a module, backward or an optimizer.
    cost: float | None  # All of the probe's work, as a share of the job's own time.
    check_cost: float | None  # The part of that which is spent on every step.
    budget: float
    period: int  # Steps until every tensor has been refreshed.
    backend: str
    tracing: str  # Why ops are being traced; empty when they are not.
    allowance: float | None = None  # The budget with the starting credit, as a share of this job's time.
    check_period: int = 1  # Steps between checks of all gradients and weights. The loss is checked on each.
    total_steps: int | None = None  # The number of the job's last step, where its trainer says so.
    compiling: bool = False


class OtherUpdate(NamedTuple):
    """The figures of an optimizer that has a loss of its own, beside the one whose turns are the steps."""

    name: str
    loss: float | None
    lr: float | None
    grad_norm: float | None


class Step(NamedTuple):
    """One turn of the training loop. What was not measured on this very step is None.

    This is the only declaration of a step's fields: the feed, recordings and `StepLog` derive theirs from it.
    Durations, which are `seconds` and the fields that end in `_s`, leave the job rounded to microseconds.
    """

    step: int
    time: float
    seconds: float | None = None
    epoch: int | None = None
    loss: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    scale: float | None = None
    skipped: bool = False
    others: tuple[OtherUpdate, ...] = ()
    # Of sharded gradients: this rank's share of the squared norm. The shares of all ranks add up to it.
    grad_square_share: float | None = None
    # From the step's start. Ranks wait for each other in backward, and some in forward too.
    before_forward_s: float | None = None
    before_backward_s: float | None = None
    # The phases, which add up to `seconds`.
    data_s: float | None = None
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    other_s: float | None = None
    samples: int | None = None  # In this rank's batches.
    memory_bytes: int | None = None  # On the host, with the DataLoader's workers.
    device_memory_bytes: int | None = None
    device_reserved_bytes: int | None = None
    device_peak_bytes: int | None = None
    input_size: int | None = None  # Elements in the first input of each micro-batch.
    epoch_wait_s: float | None = None  # The part of `data_s` that begins or ends a pass over a loader.
    # The part of `other_s` that is neither validation nor tmon's own. None on a step whose ops were traced.
    loop_s: float | None = None
    held_bytes: int | None = None  # `memory_bytes` without mapped files, and with swap.
    workers_bytes: int | None = None  # The part of that which DataLoader workers hold.
    tokens: int | None = None  # In this rank's batches, without padding.
    trained_tokens: int | None = None  # The targets that reach the loss.
    generate_s: float | None = None  # One more phase. None until the job has been seen to generate.
    # The part of `other_s` from a validation's start to the next training pass.
    validation_s: float | None = None
    # These two are the host's times, and lie within the phases.
    gc_s: float | None = None
    compile_s: float | None = None
    flops: int | None = None  # Of this rank's matrix products, forward and backward, with recomputation.
    mfu: float | None = None  # Their share of the GPU's peak over `seconds`, without recomputation.


@value_class
class EpochsWithdrawn(ProbeEvent):
    """The variable that was taken for the epoch has started again, so it counts the rounds of an inner loop.

    The steps that came before this event have no epoch, and the probe's metrics by epoch are void.
    """

    rank: int


@value_class
class Steps(ProbeEvent):
    """A later Step with the same number replaces the earlier one."""

    rank: int
    steps: list[Step]


@value_class
class PooledNorms(Event):
    """Steps whose gradient norm has become known, now that every rank has given its share of it."""

    steps: list[Step]
