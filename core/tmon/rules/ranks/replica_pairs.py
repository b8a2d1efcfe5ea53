"""Works out which parameters two ranks replicate, where no wrapper says so, and which of those have drifted.

Unequal weights alone show nothing. Shards, experts, ensembles and local SGD all have them on purpose.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...events import ParameterPrints

_MAX_STEPS = 512
_MAX_RANKS = 8  # Each rank is compared with so many others.
# Distances between two ranks' first few values of a matrix, relative to their size.
# That of unrelated values is about 1.4.
_NEAR = 0.2
_RELATED = 0.7
_PARALLEL = 1e-4
_MIN_VALUES = 8


class Evidence(enum.Enum):
    """Why parameters that differ should be equal."""

    WERE_EQUAL = enum.auto()
    SHARED_GRADIENTS = enum.auto()
    OUTSIDE_FSDP = enum.auto()
    PERHAPS_IGNORED = enum.auto()


class Drift(NamedTuple):
    """Replicas that differ between two ranks."""

    ranks: tuple[int, int]
    evidence: Evidence
    names: list[str]


class _Comparison:
    """The parameters of two ranks on one step, as sets of names."""

    def __init__(self, one: ParameterPrints, other: ParameterPrints) -> None:
        names = one.names
        self.matrices = {names[at] for at in one.matrices}
        self.different = {name for name, a, b in zip(names, one.sums, other.sums) if a != b}
        self.equal = set(names) - self.different
        self.with_gradients: set[str] = set()
        self.equal_gradients: set[str] = set()
        for sums, other_sums in zip(one.gradient_sums, other.gradient_sums):
            both = [(name, a, b) for name, a, b in zip(names, sums, other_sums) if a and b]
            self.with_gradients.update(name for name, _, _ in both)
            self.equal_gradients.update(name for name, a, b in both if a == b)
        self.has_same_batch = one.batch is not None and one.batch == other.batch
        self.has_other_batches = None not in (one.batch, other.batch) and one.batch != other.batch
        self.weight_distances: dict[str, float] = {}
        self.gradient_angles: dict[str, float] = {}  # A scale, as from clipping, does not change these.
        for name in one.glimpses.keys() & other.glimpses.keys():
            glimpses = one.glimpses[name], other.glimpses[name]
            self.weight_distances[name] = _distance(*(each.weights for each in glimpses))
            if all(sum(map(bool, each.gradient)) >= _MIN_VALUES for each in glimpses):
                self.gradient_angles[name] = _distance(*(_direction(each.gradient) for each in glimpses))

    def weights_within(self, distance: float) -> set[str]:
        return {name for name, each in self.weight_distances.items() if each <= distance}

    def gradients_within(self, angle: float) -> set[str]:
        return {name for name, each in self.gradient_angles.items() if each <= angle}

    @property
    def shows_shards(self) -> bool:
        """On one batch, shards have unrelated weights, or equal weights and different gradients."""
        unrelated = self.weight_distances.keys() - self.weights_within(_RELATED)
        return bool(unrelated or (self.equal & self.with_gradients) - self.equal_gradients)


@dataclass
class _Pair:
    """What is known of two ranks."""

    has_shards: bool  # They split one model. Otherwise they may train two with other settings, as in a sweep.
    replicas: set[str] = field(default_factory=set)  # These have had equal weights and gradients.
    were_alike: bool = False  # Some matrix has had equal or related weights.


class ReplicaPairs:
    """Compares the ranks that have the same parameters' names, on the steps that they have in common."""

    def __init__(self) -> None:
        self.has_compared = False
        self.is_undecided = False  # Weights differ, and without the batches nothing shows whether they may.
        self._prints: dict[tuple[int, int], list[ParameterPrints]] = {}  # By their names' hash and step.
        self._pairs: dict[tuple[int, int, int], _Pair] = {}  # By that hash and the two ranks.

    def add(self, prints: ParameterPrints) -> list[Drift]:
        model = hash(tuple(prints.names))
        others = self._prints.setdefault((model, prints.step), [])
        drifts = [self._compare(model, other, prints) for other in others if other.rank != prints.rank]
        if len(others) < _MAX_RANKS:
            others.append(prints)
        if len(self._prints) > _MAX_STEPS:
            # Recordings are read a rank at a time, so every other step is dropped, and not the oldest.
            self._prints = dict(list(self._prints.items())[::2])
        return [drift for drift in drifts if drift is not None]

    def _compare(self, model: int, one: ParameterPrints, other: ParameterPrints) -> Drift | None:
        self.has_compared = True
        now = _Comparison(one, other)
        ranks = min(one.rank, other.rank), max(one.rank, other.rank)
        pair = self._pairs.setdefault((model, *ranks), _Pair(one.has_shards or now.shows_shards))
        pair.replicas |= now.equal & now.equal_gradients
        if now.equal & now.matrices or now.weights_within(_RELATED):
            pair.were_alike = True
        if other.rank in one.fsdp_ranks:
            is_certain = pair.were_alike or not one.may_be_ignored
            evidence = Evidence.OUTSIDE_FSDP if is_certain else Evidence.PERHAPS_IGNORED
            drifted = now.different
        else:
            evidence, drifted = _drifted(pair, now)
            if not (now.has_same_batch or now.has_other_batches or drifted):
                self.is_undecided |= bool((now.different & now.equal_gradients) - pair.replicas)
        names = [name for name in one.names if name in drifted]
        return Drift(ranks, evidence, names) if names else None


def _drifted(pair: _Pair, now: _Comparison) -> tuple[Evidence, set[str]]:
    """Replicas count only while the ranks still share their gradients or split one model on one batch."""
    splits_one_model = now.has_same_batch and pair.has_shards
    known = pair.replicas if splits_one_model else pair.replicas & now.equal_gradients
    if known & now.different:
        return Evidence.WERE_EQUAL, known & now.different
    # A bias that is added before a sum over the ranks gets equal gradients too, so these are only matrices.
    shared: set[str] = set()
    if now.has_other_batches:
        shared = now.matrices & now.equal_gradients
        parallel = now.gradients_within(_PARALLEL)
        if parallel == now.gradient_angles.keys():
            shared |= parallel
    elif splits_one_model:
        shared = now.weights_within(_NEAR) & now.gradients_within(_NEAR)
    return Evidence.SHARED_GRADIENTS, shared & now.different


def _distance(one: Sequence[float], other: Sequence[float]) -> float:
    """Returns the distance between two vectors over the length of the longer. It is infinite if it is unknown."""
    length = max(math.hypot(*one), math.hypot(*other))
    if len(one) != len(other) or not math.isfinite(length):
        return math.inf
    return math.dist(one, other) / length if length else 0.0


def _direction(values: Sequence[float]) -> list[float]:
    length = math.hypot(*values)
    return [value / length for value in values]
