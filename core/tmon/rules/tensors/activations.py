"""Rules on the outputs of modules: dead_units, saturated and near_overflow."""

from __future__ import annotations

from dataclasses import dataclass

from ...common.wording import number
from ...events.measurements import FLOAT_RANGES, Measurement
from .base import SampledTensors, TensorRule

_ALL_BUT_DEAD = 0.95
_MIN_CHANNELS = 4
_MIN_VALUES_PER_CHANNEL = 256
_MAX_LISTED_CHANNELS = 1024
# Each unit of a pretrained transformer's wide rectifier fires for few tokens, so narrow data leaves many at zero.
_WIDE_CHANNELS = 1024
_SPARSE_SHARE = 0.1


@dataclass
class _ZeroChannels:
    """The channels that have been zero on every sample since `first`."""

    first: int
    bits: int
    total: int
    samples: int = 0
    values: int = 0  # For each channel, in those samples.


class DeadUnits(TensorRule):
    """Many channels of a rectifier are zero on every batch, and so pass no gradient."""

    name = "dead_units"
    # Healthy rectifiers lose up to a third of their units, and a rare unit can sit out a few batches.
    settings = {"share": 0.4, "samples": 4}

    def __init__(self) -> None:
        super().__init__()
        self._zeros: dict[str, _ZeroChannels] = {}
        self._began_sparse: dict[str, bool] = {}

    def has_doubts(self) -> bool:
        return any(self.finding(name) is None for name in self._zeros)

    def on_sample(self, tensors: SampledTensors) -> None:
        for output in tensors.outputs:
            extras = output.extras
            if extras.zero_channels is not None and extras.channel_count:
                bits = int.from_bytes(extras.zero_channels, "little")
                self._judge(output, bits, extras.channel_count, tensors.step)

    def _judge(self, output: Measurement, bits: int, total: int, step: int) -> None:
        # Only an output that was sparse on its first sample is excused, and not one that training has made so.
        is_sparse = _is_sparse(output, bits.bit_count(), total)
        if self._began_sparse.setdefault(output.name, is_sparse) and bits.bit_count() < _ALL_BUT_DEAD * total:
            self._zeros.pop(output.name, None)
            self.clear(output.name)
            return
        dead = self._zeros.get(output.name)
        if dead is None or dead.total != total or bits.bit_count() > 1.25 * dead.bits.bit_count():
            dead = _ZeroChannels(step, bits, total)
            self._zeros[output.name] = dead
        dead.bits &= bits
        dead.samples += 1
        dead.values += output.summary.total // total
        if dead.bits.bit_count() < self.settings["share"] * total or total < _MIN_CHANNELS:
            del self._zeros[output.name]
            self.clear(output.name)
        elif dead.samples >= self.settings["samples"] and dead.values >= _MIN_VALUES_PER_CHANNEL:
            self._report(output, dead)

    def _report(self, output: Measurement, dead: _ZeroChannels) -> None:
        channels = [channel for channel in range(dead.bits.bit_length()) if dead.bits >> channel & 1]
        share = len(channels) / dead.total
        cause = "A large negative bias or too high a learning rate does this."
        severity, advice = self.severity_and_advice(dead.first, cause, total=share >= _ALL_BUT_DEAD)
        self.report(
            f"{len(channels)} of {dead.total} channels of {output.name} have been zero on every batch sampled "
            f"since step {dead.first:,},",
            "so they pass no gradient.",
            advice,
            severity=severity,
            tensor=output.name,
            first=dead.first,
            dim=output.extras.channel_dim,
            count=len(channels),
            total=dead.total,
            channels=tuple(channels[:_MAX_LISTED_CHANNELS]),
            size=1 + share,
            point=share,
        )


def _is_sparse(output: Measurement, zero_channels: int, total: int) -> bool:
    """Whether the output is wide, and even its channels that do fire are nearly always zero."""
    live_values = output.summary.total * (total - zero_channels) / total
    non_zero = output.summary.total - output.summary.zero
    return total >= _WIDE_CHANNELS and non_zero < _SPARSE_SHARE * live_values


class Saturated(TensorRule):
    """Most values of a tanh or a sigmoid lie at its ends, where almost no gradient passes."""

    name = "saturated"
    settings = {"share": 0.75, "samples": 3}

    def on_sample(self, tensors: SampledTensors) -> None:
        for output in tensors.outputs:
            # A model that ends in a sigmoid is meant to grow sure of its answers.
            extras = output.extras
            if extras.unsaturated is not None and not extras.ends_model and output.summary.finite:
                self._judge(output, 1 - extras.unsaturated / output.summary.finite, tensors.step)

    def _judge(self, output: Measurement, share: float, step: int) -> None:
        first, samples = self.streak(output.name, step, share >= self.settings["share"])
        if not samples or samples < self.settings["samples"]:
            return
        cause = "Its input is too large: check the scale of the weights and data before it."
        severity, advice = self.severity_and_advice(first, cause)
        self.stop_suspecting(output.name)
        self.report(
            f"{share:.0%} of {output.name} sits at the ends of its {output.type.lower()}, where almost no gradient "
            f"passes, as most of it did on each sample since step {first:,}.",
            fix=advice,
            severity=severity,
            tensor=output.name,
            first=first,
            worst=share,
            limit=self.settings["share"],
            size=1 + share,
            point=share,
        )


class NearOverflow(TensorRule):
    """An output is close to the largest value that its dtype holds."""

    name = "near_overflow"
    settings = {"share": 0.5}  # Of that largest value.

    def on_sample(self, tensors: SampledTensors) -> None:
        for output in tensors.outputs:
            summary = output.summary
            is_checkable = output.dtype in FLOAT_RANGES and not summary.spoilt
            if not is_checkable or summary.min is None or summary.max is None:
                continue
            largest = FLOAT_RANGES[output.dtype].largest
            limit = self.settings["share"] * largest
            # Masks are filled with the dtype's lowest value, or a round number near it. So only values on both
            # sides of zero, or positive ones, show a real scale.
            worst = max(summary.max, -summary.min) if summary.max > limit / 8 else 0.0
            if worst < limit:
                self.clear(output.name)
                continue
            self.report(
                f"{output.name} reached {number(worst)} at step {tensors.step:,}, and {output.dtype} holds no more "
                f"than {number(largest)}:",
                "it is about to become Inf.",
                "Normalise it, or use a wider dtype there.",
                tensor=output.name,
                worst=worst,
                limit=largest,
                size=2 + worst / largest,
                point=worst / largest,
            )
