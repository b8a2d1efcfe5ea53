"""The rows that `tmon.open` gives. Their keys are the fields of the commands' JSON. Unknown is None."""

from __future__ import annotations

from typing import Any, TypedDict


class FindingRow(TypedDict):
    """A finding, as `tmon violations` gives it."""

    rule: str
    severity: str
    tensor: str | None
    step: int | None
    last_step: int | None
    rank: int | None
    run: str
    launch: int
    message: str
    seen: str | None
    effect: str | None
    fix: str | None
    cause: str | None
    dim: int | None
    count: int | None
    total: int | None
    worst: float | None
    limit: float | None
    phase: str | None
    op: str | None
    module: str | None
    source: str | None
    exact: bool | None
    repro: str | None
    weights_harmed: bool | None
    micro_batch: int | None
    row: int | None
    examples: list[dict[str, Any]] | None


class OtherUpdateRow(TypedDict):
    """The figures of a further optimizer."""

    name: str
    loss: float | None
    lr: float | None
    grad_norm: float | None


class StepRow(TypedDict):
    """A step, as `tmon steps` gives it."""

    step: int
    rank: int
    launch: int
    epoch: int | None
    time: float
    loss: float | None
    lr: float | None
    grad_norm: float | None
    loss_scale: float | None
    skipped: bool
    others: list[OtherUpdateRow]
    samples: int | None
    tokens: int | None
    trained_tokens: int | None
    flops: int | None
    mfu: float | None
    seconds: float | None
    data_s: float | None
    generate_s: float | None
    forward_s: float | None
    backward_s: float | None
    optimizer_s: float | None
    other_s: float | None
    gc_s: float | None
    memory_bytes: int | None
    device_memory_bytes: int | None
    device_reserved_bytes: int | None
    device_peak_bytes: int | None


class SpeedRow(TypedDict):
    """A cause of the mean step's time, as `tmon speed` gives it."""

    cause: str
    seconds: float
    share: float
    source: str | None
    advice: str
    rank: int
    steps: int


class TensorRow(TypedDict):
    """A tensor, as `tmon tensors` gives it."""

    tensor: str
    step: int | None
    rank: int | None
    shape: list[int | str] | None
    dtype: str | None
    type: str | None
    split: str | None
    remark: str | None
    count: int | None
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    abs_mean: float | None
    zero: int | None
    negative: int | None
    positive: int | None
    nan: int | None
    neg_inf: int | None
    pos_inf: int | None


class MetricRow(TypedDict):
    """A metric's value, as `tmon epochs` gives it."""

    run: str
    epoch: int | None
    step: int | None
    split: str
    metric: str
    value: float | None
    source: str | None
    best: bool


class LayoutRow(TypedDict):
    """An input or an output of an op."""

    shape: list[int]
    dtype: str
    stride: list[int]
    device: str


class OpRow(TypedDict):
    """An op, as `tmon ops` gives it."""

    step: int
    epoch: int | None
    rank: int
    index: int
    phase: str
    op: str
    module: str | None
    source: str | None
    args: str
    inputs: list[LayoutRow]
    outputs: list[LayoutRow]
    seconds: float | None
    new_bytes: int | None


class BatchRow(TypedDict):
    """An example, as `tmon batch` gives it."""

    step: int
    rank: int
    micro_batch: int
    row: int
    tokens: int | None
    trained_tokens: int | None
    padding: int | None
    loss: float | None
    text: str | None
    trained_text: str | None
    inputs: list[dict[str, Any]]
    label: str | None
    reward: float | None
    advantage: float | None


class ProfileRow(TypedDict):
    """A module's cost, as `tmon profile` gives it."""

    module: str
    type: str
    calls: float
    forward_s: float | None
    backward_s: float | None
    self_s: float | None
    share: float | None
    output_bytes: int | None
    saved_bytes: int | None
    parameters: int
    trainable: int


class MemoryRow(TypedDict):
    """A part of the peak of memory, as `tmon memory` gives it."""

    rank: int
    step: int
    device: str
    phase: str
    kind: str
    module: str | None
    bytes: int
    share: float
    tensors: int
    shape: list[int] | None
    dtype: str | None
    node: str | None
