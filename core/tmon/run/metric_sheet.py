"""One metric of one run, with its splits side by side and its best row marked."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, repeat
from typing import Any

from ..events import Metric
from .implausible_losses import has_isolated_zero, without_placeholders
from .metric_history import Track

SPLITS = ("train", "valid", "test")
_FAR_BEHIND = 3


@dataclass(frozen=True)
class EpochRow:
    """One epoch or step of a sheet."""

    run: str
    epoch: int | None
    step: int | None
    train: Metric | None
    valid: Metric | None
    test: Metric | None
    gap: float | None  # valid - train
    change: float | None  # Of the split that the run is judged by, since its last value.
    best: bool


class Sheet(Sequence[EpochRow]):
    """One metric of one run, with a row for each epoch or step, and a column for each split.

    A row is made only when it is asked for.
    """

    def __init__(
        self,
        run: str,
        tracks: dict[str, Track],
        higher_is_better: bool | None,
        ending: Metric | None = None,
        is_logged_loss: bool = False,
    ) -> None:
        """`ending` is where the train value of a run of one epoch ended. The gap is taken from it."""
        self.ending = ending
        self.run = run
        self.higher_is_better = higher_is_better
        self._tracks = tracks
        # In a log with steps and no epochs, rows are keyed by the step alone, which saves a tuple for each.
        plain = all(each.epochs[-1] == -math.inf and None not in each.steps for each in tracks.values())
        keys = {split: track.steps if plain else places_of(track) for split, track in tracks.items()}
        self._keys, self._positions = align(keys)
        self._plain = plain
        self.values = {split: self._column(split, track.values) for split, track in tracks.items()}
        self.epochs: list[int | None] = [None] * len(self)
        if not plain:
            self.epochs = [None if place[0] == -math.inf else int(place[0]) for place in self._keys]
        self.steps: list[int | None] = list(self._keys) if plain else self._last_steps()
        self._measured: Mapping[str, Sequence[float | None]] = self.values
        if is_logged_loss:
            self._measured = {split: without_placeholders(values) for split, values in self.values.items()}
        self.placeholders = [
            split for split, values in self.values.items() if values is not self._measured[split]
        ]
        self.judged = judged_split(self._measured)
        # Many scripts log training by step and validation by epoch, and a TensorBoard file calls both a step.
        both = plain and "train" in tracks and "valid" in tracks
        self.counts_differ = both and counts_rounds(tracks["valid"], tracks["train"].steps[-1] or 0)
        self.best = best_of(self._measured.get(self.judged, []), higher_is_better)
        self.best_may_be_placeholder = is_logged_loss and has_isolated_zero(
            self._measured.get(self.judged, ())
        )

    def __len__(self) -> int:
        return len(self._keys)

    @cached_property
    def places(self) -> Sequence[tuple[float, ...]]:
        return list(zip(repeat(-math.inf), self._keys)) if self._plain else self._keys

    def __getitem__(self, i: Any) -> Any:
        if isinstance(i, slice):
            return [self[at] for at in range(len(self))[i]]
        i = range(len(self))[i]
        train, valid, test = (self.cell(split, i) for split in SPLITS)
        figures = self.gaps[i], self.changes[i], i == self.best
        return EpochRow(self.run, self.epochs[i], self.steps[i], train, valid, test, *figures)

    def cell(self, split: str, i: int) -> Metric | None:
        at = self._positions[split][i] if split in self._tracks else None
        return None if at is None else self._tracks[split].metric(at)

    def recent(self, split: str, count: int) -> Sequence[float | None]:
        return self._tracks[split].values[-count:]

    def has_gaps(self, split: str) -> bool:
        """Whether some of its values were expected and are absent."""
        return None in self._tracks[split].values

    @cached_property
    def gaps(self) -> list[float | None]:
        if "train" not in self.values or "valid" not in self.values or self.counts_differ:
            return [None] * len(self)
        trained = self._measured["train"]
        if self.ending is not None:
            trained = [None if value is None else self.ending.value for value in trained]
        pairs = zip(trained, self._measured["valid"])
        return [None if train is None or valid is None else valid - train for train, valid in pairs]

    @cached_property
    def changes(self) -> list[float | None]:
        changes: list[float | None] = []
        previous = None
        for value in self._measured.get(self.judged, ()):
            changes.append(None if value is None or previous is None else value - previous)
            previous = previous if value is None else value
        return changes

    def _last_steps(self) -> list[int | None]:
        steps: list[int | None] = [None] * len(self)
        for split, track in self._tracks.items():
            own = self._column(split, track.steps)
            steps = [a if b is None or (a is not None and a > b) else b for a, b in zip(steps, own)]
        return steps

    def _column(self, split: str, items: Sequence[Any]) -> list[Any]:
        return pick(items, self._positions[split])


def counts_rounds(track: Track, last_step: int) -> bool:
    """Whether its steps are 1, 2, 3 and so on, far behind a training that is at `last_step`: epochs, most likely."""
    first = track.steps[0]
    count = len(track.steps)
    consecutive = first is not None and first < 2 and track.steps[-1] == first + count - 1
    return consecutive and count > 1 and last_step > _FAR_BEHIND * count


def places_of(track: Track) -> list[tuple[float, ...]]:
    """Returns a unique key for each value. Values that share a place are told apart by how many of them follow."""
    places: list[tuple[float, ...]] = list(zip(track.epochs, track.withins))
    if None in track.steps and len(set(places)) < len(places):
        left = Counter(places)
        for i, place in enumerate(places):
            left[place] -= 1
            if left[place]:  # Just before the last of them, which keeps the place.
                places[i] = place[0], math.nextafter(place[1], -math.inf), -left[place]
    return places


def align(lists: dict[str, Sequence[Any]]) -> tuple[Sequence[Any], dict[str, Sequence[int | None]]]:
    """The union of some sorted lists; and for each list, where in it each item of the union is."""
    longest = max(lists.values(), key=len, default=[])
    others = {item for each in lists.values() if each is not longest and each != longest for item in each}
    extra = sorted(item for item in others if not _holds(longest, item))
    # A validation adds a few rows to very many, so the longest list is copied in slices.
    cuts = [bisect_left(longest, item) for item in extra]
    union: list[Any] = []
    own: list[int | None] = []  # The positions in the longest list.
    start = 0
    for cut, item in zip(cuts, extra):
        union += longest[start:cut]
        union.append(item)
        own += range(start, cut)
        own.append(None)
        start = cut
    union += longest[start:]
    if extra:
        own += range(start, len(longest))
    positions: dict[str, Sequence[int | None]] = {}
    for name, each in lists.items():
        if len(each) == len(union):
            positions[name] = range(len(each))
        elif each is longest:
            positions[name] = own
        else:
            found: list[int | None] = [None] * len(union)
            for at, item in enumerate(each):
                found[bisect_left(union, item)] = at
            positions[name] = found
    return union, positions


def _holds(ordered: Sequence[Any], item: Any) -> bool:
    at = bisect_left(ordered, item)
    return at < len(ordered) and ordered[at] == item


def pick(items: Sequence[Any], positions: Sequence[int | None]) -> list[Any]:
    """Returns the items at these positions, and None for a position that is None."""
    if isinstance(positions, range):
        return list(items[positions.start : positions.stop])
    return [None if at is None else items[at] for at in positions]


def digits(values: Iterable[float | None], least: int = 4, most: int = 8) -> int:
    """How many significant digits tell each of these values from the next."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    needed = least
    for a, b in pairwise(finite):
        while needed < most and f"{a:.{needed}g}" == f"{b:.{needed}g}" and f"{a:.{most}g}" != f"{b:.{most}g}":
            needed += 1
    return needed


def judged_split(columns: Mapping[str, Sequence[float | None]]) -> str:
    """Returns the split that says which epoch is best.

    A single test at the end does not. Repeated tests do, since some scripts call their validation a test.
    """
    counts = {split: len(values) - values.count(None) for split, values in columns.items()}
    choices = ("valid", "test", "train") if counts.get("test", 0) > 1 else ("valid", "train", "test")
    return next((split for split in choices if counts.get(split)), next(iter(columns), "train"))


def best_of(values: Sequence[float | None], higher_is_better: bool | None) -> int | None:
    """Where the first of the best finite values is."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    if not finite or higher_is_better is None:
        return None
    return values.index(max(finite) if higher_is_better else min(finite))
