"""Compares two runs step by step."""

from __future__ import annotations

import math
import re
import statistics
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from itertools import islice, pairwise
from typing import NamedTuple

from ..common import metric_names as names
from ..events import Step
from .launches import LaunchStore
from .logged_curves import LoggedCurves
from .metric_history import Track
from .run import Run

COST_TOLERANCE = 0.05  # Two runs of one job seldom agree more closely in their time or memory.

_FIGURES = ("loss", "lr", "grad_norm", "scale", "skipped", "samples", "tokens", "trained_tokens")
_FIGURES_OF_OTHERS = ("loss", "lr", "grad_norm")
_COSTS = (
    *("seconds", "data_s", "forward_s", "backward_s", "optimizer_s", "other_s", "generate_s", "gc_s", "mfu"),
    *("memory_bytes", "device_memory_bytes", "device_reserved_bytes", "device_peak_bytes"),
)
_LOGGED_COST = re.compile(
    r"time|timing|elapsed|speed|throughput|flo(?:s|ps)|mfu|mem|perf/|per[_ ]s|/s(?:ec)?\b"
    r"|(?<![a-z])(?:dt|ms|sec|seconds|[fitw]ps|ups|eta|wall|[gm]i?b|data)(?![a-z])"
)
_SAMPLED_FOR_DIGITS = 200
_MIN_DISTINCT = 5


class Kind(Enum):
    """What a difference is in. Only a figure decides whether two runs differ."""

    FIGURE = "figure"
    COST = "cost"
    SETTING = "setting"


class Position(NamedTuple):
    """Where a value was measured. Values at equal positions are compared."""

    round: int  # A process that counts its steps from the start again, as for another fold, begins a new one.
    epoch: float  # -inf where the steps count on through the epochs.
    within: float  # The step; or in a log without steps, the share of the epoch, or inf for its end.
    repeat: int  # Among the lines that share the rest.
    rank: int
    is_step: bool


Values = dict[Position, float]


@dataclass
class RunValues:
    """What one run has measured, by field."""

    is_recording: bool
    figures: dict[str, Values] = field(default_factory=dict)
    costs: dict[str, Values] = field(default_factory=dict)


@dataclass(frozen=True)
class FieldChange:
    """How one field differs between two runs."""

    field: str
    kind: Kind
    status: str  # equal, differs, only_a, only_b, or unpaired where no step has it in both.
    a: float | str | None = None  # A figure's first differing value, a cost's median, or a setting.
    b: float | str | None = None
    position: Position | None = None  # Of the first difference.
    compared: int | None = None
    num_different: int | None = None


def values_of(run: Run, name: str) -> RunValues:
    """Returns the values of a Run that holds only the recording or the logs called `name`."""
    found = RunValues(is_recording=bool(run.ranks))
    if found.is_recording:  # This fixes the order of the fields.
        found.figures = {"loss": {}, "lr": {}, "grad_norm": {}}
        found.costs = {cost: {} for cost in _COSTS}
    for launch in run.launches:
        _add_launch(found, launch)
    curves = LoggedCurves(run.metrics, name)
    known = {
        "loss": curves.loss(),
        "lr": curves.learning_rate(),
        "grad_norm": curves.grad_norm(),
        "loss_scale": curves.loss_scale(),
    }
    taken = set()
    for own, track in known.items():
        if track and track.values:
            found.figures[own] = _placed(track)
            taken.add(("train", track.metric(0).metric))
    for (split, metric), history in run.metrics.histories(name).items():
        # A recording's train values are in its steps already.
        if (split, metric) not in taken and not (found.is_recording and split == "train"):
            is_cost = _LOGGED_COST.search(metric) and not names.is_objective(metric)
            (found.costs if is_cost else found.figures)[f"{split} {metric}"] = _placed(history.by_step())
    return found


def _add_launch(found: RunValues, launch: LaunchStore) -> None:
    """Adds a launch's steps. They replace those of earlier launches from their first step on."""
    first = min(
        (rank.first_step for rank in launch.ranks.values() if rank.first_step is not None), default=None
    )
    if first is None:
        return
    for fields in (found.figures, found.costs):
        for name, values in fields.items():
            fields[name] = {at: value for at, value in values.items() if at.within < first}
    for number, rank in launch.ranks.items():
        for count, log in enumerate(rank.logs):
            for step in log:
                position = Position(count, -math.inf, step.step, 0, number, True)
                _add_step(found, step, position)


def _add_step(found: RunValues, step: Step, position: Position) -> None:
    for fields, wanted in ((found.figures, _FIGURES), (found.costs, _COSTS)):
        for name in wanted:
            if (value := getattr(step, name, None)) is not None:
                fields.setdefault("loss_scale" if name == "scale" else name, {})[position] = value
    for other in step.others:
        for name in _FIGURES_OF_OTHERS:
            if (value := getattr(other, name)) is not None:
                found.figures.setdefault(f"{other.name} {name}", {})[position] = value


def _placed(track: Track) -> Values:
    steps = [step for step in track.steps if step is not None]
    counts_on = len(steps) == len(track.steps) and all(before < after for before, after in pairwise(steps))
    repeats: Counter[tuple[float, float]] = Counter()
    values = {}
    for epoch, within, step, value in zip(track.epochs, track.withins, track.steps, track.values):
        place = -math.inf if counts_on else epoch, within
        if value is not None:
            values[Position(0, *place, repeats[place], 0, step is not None)] = value
        repeats[place] += 1
    return values


def compare(a: RunValues, b: RunValues, eps: float | None) -> list[FieldChange]:
    """Returns a change for each figure, and then for each cost. `eps` is a relative tolerance."""
    changes = []
    for kind, ours, theirs in ((Kind.FIGURE, a.figures, b.figures), (Kind.COST, a.costs, b.costs)):
        for name in {**ours, **theirs}:
            x = ours.get(name, {})
            y = theirs.get(name, {})
            x = _on_steps_of(y, x)
            y = _on_steps_of(x, y)
            shared = [at for at in x if at in y]
            if kind is Kind.COST and x and y:
                changes.append(_compare_cost(name, x, y, shared))
            elif shared:
                is_exact = a.is_recording and b.is_recording
                changes.append(_compare_figure(name, x, y, shared, _equality(x, y, eps, is_exact)))
            elif x or y:
                changes.append(
                    FieldChange(name, kind, "unpaired" if x and y else "only_a" if x else "only_b")
                )
    return changes


def _on_steps_of(other: Values, own: Values) -> Values:
    """Gives values without steps, as a console has, the steps of another run that has just as many."""
    lacks_steps = not any(at.is_step for at in own) and all(at.is_step for at in other)
    return dict(zip(other, own.values())) if lacks_steps and len(own) == len(other) else own


def _compare_figure(
    name: str, a: Values, b: Values, shared: Sequence[Position], are_close: Callable[[float, float], bool]
) -> FieldChange:
    def differs(at: Position) -> bool:
        x = a[at]
        y = b[at]
        if x == y or (math.isnan(x) and math.isnan(y)):
            return False
        return not (math.isfinite(x) and math.isfinite(y) and are_close(x, y))

    different = list(filter(differs, shared))
    if not different:
        return FieldChange(name, Kind.FIGURE, "equal", compared=len(shared), num_different=0)
    first = min(different)
    return FieldChange(name, Kind.FIGURE, "differs", a[first], b[first], first, len(shared), len(different))


def _compare_cost(name: str, a: Values, b: Values, shared: Sequence[Position]) -> FieldChange:
    """Compares medians, which leave warm-up and validation out. They are of the shared steps, if there are any."""
    x, y = (_median(map(side.__getitem__, shared or side)) for side in (a, b))
    status = "equal" if math.isclose(x, y, rel_tol=COST_TOLERANCE) else "differs"
    return FieldChange(name, Kind.COST, status, x, y, compared=len(shared))


def _median(values: Iterable[float]) -> float:
    return statistics.median([value for value in values if not math.isnan(value)] or [math.nan])


def _equality(a: Values, b: Values, eps: float | None, is_exact: bool) -> Callable[[float, float], bool]:
    """Returns the test for two unequal numbers: whether the tolerance, or a log's rounding, explains the gap."""
    samples = [_sample(a), _sample(b)]
    in_float32 = [list(array("f", sample)) == sample for sample in samples]
    relative = eps or 0.0
    if is_exact:
        return lambda x, y: math.isclose(x, y, rel_tol=relative)
    if in_float32[0] != in_float32[1]:
        relative = max(relative, 2.0**-23)
    roundings = [_Rounding.of(sample) for sample in samples]

    def are_close(x: float, y: float) -> bool:
        rounding = max(roundings[0].error(x), roundings[1].error(y))
        return abs(x - y) <= rounding + relative * max(abs(x), abs(y))

    return are_close


def _sample(values: Values) -> list[float]:
    spread = islice(values.values(), 0, None, len(values) // _SAMPLED_FOR_DIGITS + 1)
    return [float(value) for value in spread if math.isfinite(value) and value]


class _Rounding(NamedTuple):
    """The most decimals and significant digits that a log prints of a metric."""

    decimals: int
    digits: int

    @classmethod
    def of(cls, sample: Sequence[float]) -> _Rounding:
        """Short numbers show rounding only if they are many: a learning rate of 0.1 is exact."""
        written = [Decimal(repr(value)).normalize().as_tuple() for value in sample]
        digits = max((len(each.digits) for each in written), default=0)
        if len(set(sample)) < _MIN_DISTINCT:
            return cls(300, max(digits, 4))
        return cls(max(3, *(-int(each.exponent) for each in written)), max(digits, 3))

    def error(self, value: float) -> float:
        """Returns how far from the true number a printed one can be."""
        place = math.floor(math.log10(abs(value))) - self.digits + 1 if value else -300
        return 0.5001 * 10.0 ** max(place, -self.decimals)
