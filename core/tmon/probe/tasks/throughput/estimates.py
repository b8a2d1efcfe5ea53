"""Works out the FLOPs of a step from the shapes of its inputs, once a few steps have been counted.

A linear layer's or a convolution's cost is proportional to the size of an input. Attention's is proportional to the
product of two lengths. So a step's FLOPs are a weighted sum of a few such terms, and counted steps give the weights.
The fit is a recursive least-squares one, which also says how well the counts so far determine each estimate.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from operator import mul
from typing import NamedTuple

from ...steps.records import ELEMENTS, ROWS, StepSize

_MAX_INPUTS = 6
_MAX_SAMPLES = 24
_MAX_CACHED = 1024
_MAX_CONFIRMATIONS = 8
# How far counts may stray from the formula, as strides and data make them. The first level that fits is taken.
_NOISE_LEVELS = (0.0001, 0.001, 0.005)
_SURPRISE = 3.5  # Standard deviations.
_MAX_DEVIATION = 0.01  # An estimate whose standard deviation is a larger share of it is not given.
_TOLERANCE = 0.02
_DEPTH_SLACK = 1.05  # A graph that is this much larger or smaller than any counted one is of a changed model.

Terms = dict[Hashable, float]


class Flops(NamedTuple):
    """The FLOPs of one step."""

    total: int
    useful: int  # Without recomputation.


class _Sample(NamedTuple):
    """A step that has been counted."""

    terms: Terms
    depth: float
    flops: Flops


def _depth_of(size: StepSize) -> float:
    """Returns the number of nodes for each micro-batch."""
    return size.nodes / max(1, len(size.inputs))


def _terms_of(size: StepSize) -> Terms:
    """Returns each term's value, summed over the micro-batches. Its key names the inputs that it is made of."""
    terms: Terms = defaultdict(float)
    terms["targets"] = size.targets
    for sizes in size.inputs:
        rows = max(1, sizes[ROWS])
        elements = sizes[ELEMENTS : ELEMENTS + _MAX_INPUTS]
        terms["rows"] += rows
        terms["depth"] += elements[0] * _depth_of(size)
        for first, count in enumerate(elements):
            terms[first] += count
            for second in range(first + 1):
                terms[first, second] += count * elements[second] / rows
    return {key: value for key, value in terms.items() if value}


def _dot(first: Iterable[float], second: Iterable[float]) -> float:
    return float(sum(map(mul, first, second)))


class _Formula:
    """The weights of the terms. It does not change once it is made, so any thread may use it."""

    def __init__(self, samples: Sequence[_Sample], noise: float) -> None:
        self._noise = noise
        self._least_depth = min(sample.depth for sample in samples) / _DEPTH_SLACK
        self._greatest_depth = max(sample.depth for sample in samples) * _DEPTH_SLACK
        # Each term is scaled so that, with a weight of 1, it alone would explain the first step that has it.
        self._scales = {
            key: flops.total / terms[key] for terms, _, flops in reversed(samples) for key in terms
        }
        count = len(self._scales)
        self._weights = [[0.0] * count for _ in Flops._fields]
        self._covariance = [[float(row == column) for column in range(count)] for row in range(count)]
        self._cache: dict[StepSize, Flops | None] = {}
        self.fits = all(self._learn(terms, flops) for terms, _, flops in samples)

    def _vector(self, terms: Terms) -> list[float]:
        return [terms.get(key, 0.0) * scale for key, scale in self._scales.items()]

    def _learn(self, terms: Terms, flops: Flops) -> bool:
        """Returns False if the count contradicts the earlier ones."""
        vector = self._vector(terms)
        gains = [_dot(row, vector) for row in self._covariance]
        variance = _dot(gains, vector) + (self._noise * flops.total) ** 2
        for weights, count in zip(self._weights, flops):
            error = count - _dot(weights, vector)
            if error * error > _SURPRISE**2 * variance:
                return False
            weights[:] = [weight + gain * error / variance for weight, gain in zip(weights, gains)]
        for row, gain in zip(self._covariance, gains):
            row[:] = [value - gain * other / variance for value, other in zip(row, gains)]
        return True

    def estimate(self, size: StepSize) -> Flops | None:
        if size not in self._cache:
            if len(self._cache) >= _MAX_CACHED:
                self._cache = {}
            self._cache[size] = self._work_out(size)
        return self._cache.get(size)

    def _work_out(self, size: StepSize) -> Flops | None:
        if not self._least_depth <= _depth_of(size) <= self._greatest_depth:
            return None
        terms = _terms_of(size)
        if not terms or not terms.keys() <= self._scales.keys():
            return None
        vector = self._vector(terms)
        flops = Flops(*(round(_dot(weights, vector)) for weights in self._weights))
        variance = _dot([_dot(row, vector) for row in self._covariance], vector)
        variance += (self._noise * flops.total) ** 2
        return flops if flops.useful > 0 and variance <= (_MAX_DEVIATION * flops.total) ** 2 else None


class Estimates:
    """Gives estimates only from a formula that has predicted a count, and that no count has contradicted since."""

    def __init__(self) -> None:
        self.is_settled = False  # The latest count was predicted.
        self._samples: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)
        self._latest: _Formula | None = None
        self._trusted: _Formula | None = None
        self._confirmations = 0  # In a row.
        # A job whose FLOPs depend on its data may match a formula by chance, so each failure raises the bar.
        self._needed = 1

    def estimate(self, size: StepSize) -> Flops | None:
        formula = self._trusted
        return None if formula is None else formula.estimate(size)

    def learn(self, size: StepSize, flops: Flops) -> None:
        predicted = None if self._latest is None else self._latest.estimate(size)
        if predicted is None:
            self._confirmations = 0
        elif abs(predicted.total - flops.total) <= _TOLERANCE * flops.total:
            self._confirmations += 1
        else:
            self._confirmations = 0
            self._needed = min(self._needed + 1, _MAX_CONFIRMATIONS)
            self._trusted = None
        self._samples.append(_Sample(_terms_of(size), _depth_of(size), flops))
        self._latest = self._fit()
        self.is_settled = self._confirmations >= self._needed
        if self.is_settled:
            self._trusted = self._latest

    def _fit(self) -> _Formula:
        for noise in _NOISE_LEVELS:
            formula = _Formula(self._samples, noise)
            if formula.fits:
                return formula
        # The model has changed, or the shapes do not explain its FLOPs. The earlier counts are of no use.
        self._samples = deque([self._samples[-1]], maxlen=_MAX_SAMPLES)
        self._trusted = None
        return _Formula(self._samples, _NOISE_LEVELS[0])
