"""A statistic of the repeated blocks, against their parts or against time, as ratios to what is usual."""

from __future__ import annotations

import math
import re
import statistics
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise, zip_longest
from typing import NamedTuple

from ...events import ExpertLoad
from ...run.series import Point
from ...run.tensor_set import TensorSet
from .blocks import BlockPart, places_of
from .layers import alike, module_class

_NEAREST_PEERS = 7
_MIN_PEERS = 3  # Of two figures, nothing says which is the odd one.
_ALWAYS_NEAR_STEPS = 10
# A cell counts as usual within this many times the typical gap between neighbouring blocks, on a log scale.
_SCATTER_GAPS = 3
_MAX_SCATTER = 3.0  # A cell that differs by this factor is always marked.
_MIN_GAPS = 5


class _Figure(NamedTuple):
    """A tensor's statistic, and the step that it is from."""

    value: float
    step: float


class HeatCell(NamedTuple):
    """One tensor's statistic, and the usual value that it is compared with."""

    tensor: str
    value: float
    usual: float
    step: float | None = None  # When it was sampled.
    scatter: float = 1.0  # The factor by which this part differs between blocks anyway.

    @property
    def ratio(self) -> float:
        """The value's magnitude over the usual one.

        NaN if it is not finite, and Inf if what is usual is 0 and this is not.
        """
        if not math.isfinite(self.value):
            return math.nan
        if not self.usual:
            return math.inf if self.value else 1.0
        return abs(self.value) / self.usual

    @property
    def oddness(self) -> float:
        """How many factors of ten it is from what is usual, either way. What is not finite is oddest."""
        ratio = self.ratio
        return math.inf if math.isnan(ratio) else abs(math.log10(min(max(ratio, 1e-300), 1e300)))


@dataclass(frozen=True)
class HeatMap:
    """A column for each block, and a row for each part or moment. A cell is None where nothing is known."""

    blocks: list[str]
    labels: list[str]
    rows: list[list[HeatCell | None]]

    @cached_property
    def oddness_by_row(self) -> list[float]:
        return [max((cell.oddness for cell in row if cell), default=0.0) for row in self.rows]

    def oddest(self) -> tuple[int, int] | None:
        """The row and the column of the cell that is furthest from what is usual; the last such row."""
        cells = ((c.oddness, y, x) for y, row in enumerate(self.rows) for x, c in enumerate(row) if c)
        found = max(cells, default=None)
        return None if found is None else found[1:]


def against_parts(tensors: TensorSet, among: Sequence[str], stat: str) -> HeatMap:
    """Compares each tensor with the median of the same part in the other blocks of its list."""
    places = places_of(tuple(tensors.names()))
    passed_on = tensors.passed_on()
    groups: dict[tuple[str, str, str], dict[str, _Figure]] = {}
    for name in among:
        place = places.get(name)
        if place is None or (name in passed_on and "." in place.part):  # A block's own output always shows.
            continue
        tensor = tensors.get(name)
        value = math.nan if tensor and tensor.spoilt else getattr(tensor, stat, None)
        if tensor is not None and value is not None:
            group = groups.setdefault((place.part, place.stack, module_class(tensor)), {})
            group[name] = _Figure(value, tensor.step or 0)
    if all(len(group) == 1 for group in groups.values()):  # No list repeats, so modules of a class are alike.
        lone = groups
        groups = {}
        for (part, _, kind), group in lone.items():
            groups.setdefault((part, "", kind), {}).update(group)
    cells: dict[str, dict[str, HeatCell]] = {}
    for (part, _, _), group in groups.items():
        if len(group) == 1:
            continue
        compared = [
            cell for peers in _by_stage(group, places) for cell in _against_each_other(tensors, peers, stat)
        ]
        scatter = _scatter(compared)
        for cell in compared:
            cells.setdefault(part, {})[places[cell.tensor].block] = cell._replace(scatter=scatter)
    used = {block for row in cells.values() for block in row}
    blocks = [block for block in dict.fromkeys(place.block for place in places.values()) if block in used]
    # In the order of the block that has most parts: a first block may lack the gradients of frozen inputs.
    fullest = max(blocks, key=lambda block: sum(block in row for row in cells.values()), default="")
    order = {
        places[name].part: at
        for at, name in enumerate(among)
        if name in places and places[name].block == fullest
    }
    parts = sorted(cells, key=lambda part: order.get(part, len(among)))
    return HeatMap(blocks, parts, [[cells[part].get(block) for block in blocks] for part in parts])


def _by_stage(group: dict[str, _Figure], places: dict[str, BlockPart]) -> list[dict[str, _Figure]]:
    """Splits a part's figures by stage, if every stage has enough blocks to be compared among themselves."""
    stages: dict[str, dict[str, _Figure]] = {}
    for name, figure in group.items():
        stages.setdefault(places[name].stage, {})[name] = figure
    if min(map(len, stages.values())) < _MIN_PEERS:
        return [group]
    return list(stages.values())


def _scatter(cells: Sequence[HeatCell]) -> float:
    """Returns the factor within which a difference between these blocks is ordinary.

    It comes from the median gap between neighbours, which one odd block, a jump or a slow trend does not widen.
    """
    logs = [math.log(cell.ratio) for cell in cells if 0 < cell.ratio < math.inf]
    gaps = [abs(after - before) for before, after in pairwise(logs)]
    if len(gaps) < _MIN_GAPS:
        return 1.0
    return math.exp(min(_SCATTER_GAPS * statistics.median(gaps), math.log(_MAX_SCATTER)))


def _against_each_other(tensors: TensorSet, group: dict[str, _Figure], stat: str) -> Iterator[HeatCell]:
    """A block that was sampled long after the others, as one on screen is, shows its sample from their time."""
    usual = cache(partial(_usual, group.values()))
    common_step = statistics.median_low(figure.step for figure in group.values())
    for name, (value, step) in group.items():
        if usual(step) is None and math.isfinite(value) and (points := tensors.history(name, stat)):
            step, value = _nearest(points, common_step)
        if cell := _cell(name, value, usual(step), step):
            yield cell


def _cell(name: str, value: float, usual: float | None, step: float) -> HeatCell | None:
    """Returns None for a finite number that has nothing to be compared with."""
    return None if usual is None and math.isfinite(value) else HeatCell(name, value, usual or 0.0, step)


def _usual(figures: Collection[_Figure], step: float) -> float | None:
    """The median magnitude of the figures that were sampled nearest to a step. None if too few are near it.

    A big model is sampled a few blocks at a time. Against older samples, what has grown in all blocks since then
    would look like a fault of the blocks that were sampled last.
    """
    near = [figure for figure in figures if _are_near(figure.step, step)]
    if len(near) < min(_MIN_PEERS, len(figures)):
        return None
    finite = [figure for figure in near if math.isfinite(figure.value)]
    reach = max(sorted(abs(figure.step - step) for figure in finite)[:_NEAREST_PEERS], default=0)
    return statistics.median([abs(f.value) for f in finite if abs(f.step - step) <= reach] or [0.0])


def _are_near(a: float, b: float) -> bool:
    """Within a factor of two, since a model changes fastest while it is young."""
    return abs(a - b) <= max(_ALWAYS_NEAR_STEPS, min(a, b))


def _nearest(points: Sequence[Point], step: float) -> Point:
    at = bisect_right(points, step, key=lambda point: point[0])
    return min(points[max(0, at - 1) : at + 1], key=lambda point: abs(point[0] - step))


def of_experts(loads: Sequence[ExpertLoad]) -> HeatMap:
    """Compares each expert's share of the tokens with an even share. Layers are columns, and experts are rows.

    The loads of several ranks are added up.
    """
    totals: dict[str, Counter[int]] = {}
    for layer in (layer for load in loads for layer in load.layers):
        totals.setdefault(layer.module, Counter()).update(dict(enumerate(layer.counts)))
    step = max((load.step for load in loads), default=None)
    columns = [
        [HeatCell(module, count / (counts.total() or 1), 1 / len(counts), step) for count in counts.values()]
        for module, counts in totals.items()
    ]
    rows: list[list[HeatCell | None]] = list(map(list, zip_longest(*columns)))
    # A column is named after the repeated block that holds the layer, unless a block holds several.
    blocks = [re.sub(r"(?<=\d)\.\D*$", "", module) for module in totals]
    names = blocks if len(set(blocks)) == len(blocks) else list(totals)
    return HeatMap(names, [f"expert {at}" for at in range(len(rows))], rows)


def starts_at_zero(tensors: TensorSet, name: str, among: Sequence[str], stat: str) -> bool:
    """Whether a part begins as zeros, as LoRA's B does.

    Such tensors all grow a thousandfold, so their first samples are no measure.
    """
    histories = (tensors.history(peer, stat) for peer in alike(tensors, name, among))
    return any(points and not points[0][1] for points in histories)


def against_time(
    tensors: TensorSet, name: str, among: Sequence[str], stat: str, moments: int, by_peers: bool = False
) -> HeatMap:
    """Compares each tensor that is like `name` with its own first sample that was not 0.

    With `by_peers`, each is compared with the others as they were then. A cell shows the oddest sample since the row
    before, or failing that the latest one, unless that is from long before.
    """
    places = places_of(tuple(tensors.names()))
    histories = {
        peer: points for peer in alike(tensors, name, among) if (points := tensors.history(peer, stat))
    }
    steps = sorted({step for points in histories.values() for step, _ in points})
    if len(steps) > moments:
        spacing = (steps[-1] - steps[0]) / max(1, moments - 1)
        steps = list(dict.fromkeys(round(steps[-1] - spacing * i) for i in reversed(range(moments))))

    @cache
    def of_peers(step: float) -> float | None:
        nearest = (_nearest(points, step) for points in histories.values())
        return _usual([_Figure(value, at) for at, value in nearest], step)

    columns = []
    for peer, points in histories.items():
        usual = next((abs(value) for _, value in points if value and math.isfinite(value)), 0.0)
        cells = [_cell(peer, value, of_peers(step) if by_peers else usual, step) for step, value in points]
        ends = [bisect_right(points, step, key=lambda point: point[0]) for step in steps]
        column = []
        for step, start, end in zip(steps, [0, *ends], ends):
            stands = end and start == end and _are_near(points[end - 1][0], step)
            stretch = filter(None, reversed(cells[end - 1 if stands else start : end]))
            column.append(max(stretch, key=lambda cell: cell.oddness, default=None))
        columns.append(column)
    blocks = [places[peer].block if peer in places else peer for peer in histories]
    labels = [f"{tensors.history_axis} {step:,.0f}" for step in steps]
    return HeatMap(blocks, labels, list(map(list, zip(*columns))))
