"""Rules on parameters that do not learn: not_in_optimizer, weight_stuck and vanishing_grad."""

from __future__ import annotations

import statistics

from ...common.wording import listed, number
from ...events import Sample, WeightMovement
from ...events.measurements import FLOAT_RANGES, Measurement
from ...events.summary import Summary
from ..optimizer.updates_lost import UpdatesLost, small_updates_add_up
from .base import SampledTensors, TensorRule

# A gradient this far below the model's typical one is rounding noise, as that of a bias before BatchNorm.
_NOISE_RATIO = 1e-3
_TINY_GRADIENT = 1e-8
_TINY_GAIN = 1e-3
_MAX_DETAILS = 50
_STEPS_TO_MOVEMENT = 32  # About how long the probe takes to send its first WeightMovement.
_USUAL_FOR_NORMS = "That is usual for the weight of a norm, and the rest of the model learns."


class NotInOptimizer(TensorRule):
    """A parameter gets gradients, but no optimizer holds it and it does not change."""

    name = "not_in_optimizer"
    settings = {"samples": 2}

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, Summary] = {}  # When each last had a gradient.
        self._trains = False  # Some weight does. Otherwise the gradients may be wanted for the input alone.

    def on_sample(self, tensors: SampledTensors) -> None:
        for name, value, grad in tensors.parameters:
            if grad is None:
                continue
            earlier = self._values.get(name)
            self._values[name] = value.summary
            if earlier is None:
                if value.lr is None:
                    self.suspect(value.name)
                continue
            still = value.summary == earlier
            self._trains |= not still or (value.lr or 0.0) > 0
            # Something else may update it: a hand-written rule, or an optimizer that holds a master copy.
            first, samples = self.streak(value.name, tensors.step, still and value.lr is None)
            if not samples:
                self.withdraw(name)
                self.stop_suspecting(value.name)
            elif samples >= self.settings["samples"] and grad.summary.abs_mean and self._trains:
                self.stop_suspecting(value.name)
                self.report(
                    f"{name} gets gradients, but no optimizer holds it and it has not changed since step {first:,}.",
                    fix="Was it made, or replaced, after the optimizer?",
                    tensor=name,
                    first=first,
                    size=3,
                    explains=("not_learning",),
                )


class WeightStuck(TensorRule):
    """A weight does not change, though it has gradients and a learning rate."""

    name = "weight_stuck"
    settings = {"samples": 3, "steps": 10}
    uses = (WeightMovement,)  # So that it is reviewed when updates_lost has judged.

    def __init__(self) -> None:
        super().__init__()
        # Each weight as it was when it last had a gradient, so that an update followed.
        self._earlier: dict[str, Measurement] = {}
        self._peak_lrs: dict[str, float] = {}
        self._grads: dict[str, float | None] = {}  # The latest mean absolute gradients.
        self._typical_grad = 0.0
        self._others_move = False  # Some weight that is not a norm's has been seen to change.

    @property
    def _is_explained(self) -> bool:
        """Whether updates_lost holds, which is the one finding on all the weights."""
        updates_lost = self.peer(UpdatesLost)
        return updates_lost is not None and updates_lost.holds

    def on_fact(self, fact: Sample | WeightMovement) -> None:
        if isinstance(fact, Sample):
            super().on_fact(fact)

    def review(self) -> None:
        if self._is_explained:
            self.withdraw_all()

    def on_sample(self, tensors: SampledTensors) -> None:
        for name, value, grad in tensors.parameters:
            self._grads[name] = None if grad is None else grad.summary.abs_mean
            if grad is None:
                continue
            earlier = self._earlier.get(name)
            self._earlier[name] = value
            if earlier is not None and value.lr is not None:
                self._judge(name, value, earlier, value.lr, tensors.step)
            self._peak_lrs[name] = max(self._peak_lrs.get(name, 0.0), value.lr or 0.0)
        if tensors.sample.completes:
            self._typical_grad = statistics.median(list(filter(None, self._grads.values())) or [0.0])

    def _judge(self, name: str, value: Measurement, earlier: Measurement, lr: float, step: int) -> None:
        still = value.summary == earlier.summary
        if not still and not _is_norm_weight(value):
            self._others_move = True
        grad = self._grads[name] or 0.0
        warming_up = earlier.lr is not None and lr > earlier.lr
        has_decayed = lr <= self._peak_lrs[name] / 100
        is_noise = grad <= self._typical_grad * _NOISE_RATIO
        if still and (warming_up or has_decayed or is_noise):
            return
        first, samples = self.streak(value.name, step, still and lr > 0)
        if not samples or samples < self.settings["samples"] or step - first < self.settings["steps"]:
            return
        self.stop_suspecting(value.name)
        if self._is_explained:
            return
        fix = _cause_of_stillness(value, lr, grad)
        is_usual = self._others_move and _is_norm_weight(value) and _rounds_away(value, lr, grad)
        if not is_usual and self._may_yet_move(value, lr, grad, step - first):
            self.withdraw(value.name)
            return
        self.report(
            f"{value.name} has not changed since step {first:,}, though it has gradients ({number(grad, 2)}) and "
            f"a learning rate of {number(lr)}.",
            fix=f"{fix} {_USUAL_FOR_NORMS}" if is_usual else fix,
            severity="info" if is_usual else "warning",
            tensor=value.name,
            first=first,
            size=2.5,
        )

    def _may_yet_move(self, value: Measurement, lr: float, grad: float, steps: int) -> bool:
        """A 16-bit weight moves only now and then if its optimizer rounds stochastically, or compensates."""
        if "16" not in value.dtype or not _rounds_away(value, lr, grad):
            return False
        movement = self.latest(WeightMovement)
        if movement is None:
            return steps < _STEPS_TO_MOVEMENT
        return not movement.rounds_to_nearest and small_updates_add_up(movement)


def _is_norm_weight(value: Measurement) -> bool:
    """Whether it is a vector of a normalisation layer, or one of gains near 1, as in a norm written by hand."""
    is_vector = len([size for size in value.shape if size > 1]) <= 1
    return is_vector and ("norm" in value.type.lower() or 0.5 <= (value.summary.mean or 0.0) <= 2)


def _spacing_of(value: Measurement) -> float:
    dtype = FLOAT_RANGES.get(value.dtype)
    return (value.summary.abs_mean or 0.0) * dtype.spacing if dtype else 0.0


def _rounds_away(value: Measurement, lr: float, grad: float) -> bool:
    """An update is about lr under Adam, and lr x gradient under SGD."""
    return lr * min(1.0, grad) < _spacing_of(value)


def _cause_of_stillness(value: Measurement, lr: float, grad: float) -> str:
    if not _rounds_away(value, lr, grad):
        return "Is its gradient cleared before the update, or its value put back after it?"
    fix = "keep the weights in float32" if "16" in value.dtype else "the learning rate is too low for it"
    limit = f"the spacing of {value.dtype} at its size ({number(_spacing_of(value), 2)})"
    return f"Its updates are below {limit} and round away: {fix}."


class VanishingGrad(TensorRule):
    """The gradients of some layers have all but vanished, beside those of the strongest layer."""

    name = "vanishing_grad"
    # A tiny gradient has vanished if it is below `ratio` of the strongest, or `fall` of its own peak ratio.
    settings = {"ratio": 1e-7, "fall": 1e-5, "samples": 4, "steps": 20}

    def __init__(self) -> None:
        super().__init__()
        self._grads: dict[str, float | None] = {}  # The latest mean absolute gradients.
        self._peak_ratios: dict[str, float] = {}
        self._vanished: set[str] = set()  # At the latest comparison.
        # For each gain that is still tiny, the prefix of the block around it.
        self._gated_blocks: dict[str, str] = {}
        self._reported: str | None = None  # The tensor that the finding is under.

    def on_sample(self, tensors: SampledTensors) -> None:
        for name, value, grad in tensors.parameters:
            if len(value.shape) > 1:  # Some vectors have no gradient by construction.
                self._grads[name] = None if grad is None else grad.summary.abs_mean
            elif grad is not None:
                self._follow_gain(name, value, grad)
        # Sampling all of a big model takes long, so a new sample of a vanished gradient counts too.
        has_new_look = any(each.name in self._vanished for each in tensors.parameters)
        if (tensors.sample.completes or has_new_look) and not tensors.sample.skipped:
            self._compare_layers({name: grad for name, grad in self._grads.items() if grad}, tensors.step)

    def _follow_gain(self, name: str, value: Measurement, grad: Measurement) -> None:
        """A residual branch may end in a gain that starts near 0, as a ResNet's last norm and LayerScale do.

        The branch's gradients are then tiny by design, and grow as the gain learns.
        """
        block = name.rpartition(".")[0].rpartition(".")[0]
        is_tiny_gain = (value.summary.abs_mean or 0.0) < _TINY_GAIN and "bias" not in name.rpartition(".")[2]
        if block and is_tiny_gain and (grad.summary.abs_mean or 0.0) >= _TINY_GRADIENT:
            self._gated_blocks[name] = f"{block}."
        else:
            self._gated_blocks.pop(name, None)

    def _compare_layers(self, grads: dict[str, float], step: int) -> None:
        largest = max(grads.values(), default=0.0)
        gated = tuple(set(self._gated_blocks.values()))
        vanished = {}
        for name, grad in grads.items():
            ratio = grad / largest
            peak = max(self._peak_ratios.get(name, 0.0), ratio)
            self._peak_ratios[name] = peak
            limit = max(self.settings["ratio"], peak * self.settings["fall"])
            if grad < _TINY_GRADIENT and ratio < limit and not name.startswith(gated):
                vanished[name] = grad
        self._vanished = set(vanished)
        first, samples = self.streak(None, step, bool(vanished))
        if not vanished:
            self.clear(self._reported)
            return
        if samples < self.settings["samples"] or step - first < self.settings["steps"]:
            return
        worst = min(vanished, key=vanished.__getitem__)
        if self._reported is None or self.finding(self._reported) is None:
            self._reported = f"{worst}.param_grad"
        severity, advice = self.severity_and_advice(
            first, "Look for saturation or a tiny scale between them."
        )
        self.report(
            f"The gradient of {listed(vanished)} had all but vanished on each sample since step {first:,}: "
            f"{number(vanished[worst], 2)} at {worst}, against {number(largest, 2)} in the strongest layer.",
            fix=advice,
            severity=severity,
            tensor=self._reported,
            first=first,
            count=len(vanished),
            total=len(grads),
            worst=vanished[worst],
            size=2,
            details=tuple(f"{name}: {number(grad)}" for name, grad in list(vanished.items())[:_MAX_DETAILS]),
        )
