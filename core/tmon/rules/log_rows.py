"""Lines up the curves of a logged run into rows, as a job would give them to the rules."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..events.files import Place
from ..run.logged_curves import LoggedCurves
from ..run.metric_history import Track
from .base import LogRow
from .log_table import LogTable


class _End(NamedTuple):
    """How far one curve has been given."""

    metric: str
    place: Place
    repeats: int  # The values at that place. Batches that a log does not number share theirs.
    total: int


class LogRows:
    """Follows the curves of one logged run, and gives the rows that are new."""

    def __init__(self) -> None:
        self._ends: dict[str, _End] = {}  # By the field of Step.
        self._latest: LogRow | None = None
        self._count = 0

    def continues(self, curves: LoggedCurves) -> bool:
        """Whether the curves still begin with just what has been given."""
        tracks = _tracks(curves)
        return all(
            name in tracks
            and tracks[name].metric(0).metric == end.metric
            and _resume(tracks[name], end) == end.total
            for name, end in self._ends.items()
        )

    def take_rows(self, curves: LoggedCurves, spare: int = 0) -> LogTable | None:
        """Returns the values that have not been given yet, except about the last `spare`.

        The values that share a place make one row.
        """
        tracks = _tracks(curves)
        longest = max(tracks.values(), key=lambda track: len(track.values), default=None)
        if longest is None or len(longest.values) <= spare:
            return None
        until = longest.place(-1 - spare) if spare else (math.inf, math.inf)
        stretches = {name: self._new_stretch(name, track, until) for name, track in tracks.items()}
        table = LogTable(tracks, _lined_up(tracks, stretches), self._count, self._latest)
        if table:
            self._count += len(table)
            self._latest = table.row(len(table) - 1)
        return table

    def _new_stretch(self, name: str, track: Track, until: Place) -> slice:
        """Returns the part of a track that is new, up to a place, and marks it as given."""
        start = _resume(track, self._ends[name]) if name in self._ends else 0
        stop = max(start, track.find(until, bisect_right))
        if stop > start:
            last = track.place(stop - 1)
            repeats = stop - track.find(last, bisect_left)
            self._ends[name] = _End(track.metric(0).metric, last, repeats, stop)
        return slice(start, stop)


def _lined_up(tracks: dict[str, Track], stretches: dict[str, slice]) -> dict[str, Sequence[int | None]]:
    """Returns, for each track, the index of its value in each row, or None where it has none."""
    parts = [
        (track.epochs[stretch], track.withins[stretch], track.steps[stretch])
        for track, stretch in zip(tracks.values(), stretches.values())
    ]
    has_summaries = None in parts[0][2] and any(track.steps[0] is not None for track in tracks.values())
    if parts.count(parts[0]) == len(parts) and not has_summaries:  # As in a table with no empty cell.
        return {name: range(stretch.start, stretch.stop) for name, stretch in stretches.items()}
    places = {name: dict(_row_places(track, stretches[name])) for name, track in tracks.items()}
    rows = sorted(set().union(*places.values()))
    return {name: list(map(indices.get, rows)) for name, indices in places.items()}


def _row_places(track: Track, stretch: slice) -> Iterator[tuple[tuple[float, float, int], int]]:
    """Yields each value's place with the count of the earlier values at that place, and its index."""
    is_numbered = track.steps[0] is not None
    previous = None
    repeats = 0
    for at, place in enumerate(zip(track.epochs[stretch], track.withins[stretch]), stretch.start):
        if is_numbered and track.steps[at] is None:
            continue  # An epoch's summary among the steps, which may be their sum.
        repeats = repeats + 1 if place == previous else 0
        previous = place
        yield (*place, repeats), at


def _tracks(curves: LoggedCurves) -> dict[str, Track]:
    """The curves, under the names of their fields in a Step."""
    loss = curves.loss()
    tracks = {
        "loss": loss,
        "grad_norm": curves.grad_norm(),
        "lr": curves.learning_rate(),
        "scale": curves.loss_scale(),
    }
    return {name: track for name, track in tracks.items() if track is not None and _lines_up(track, loss)}


def _lines_up(track: Track, loss: Track | None) -> bool:
    """Whether a curve can share rows with the loss. Lightning's CSV gives epochs to the loss and none to the rate."""
    return loss is None or loss.epochs[0] == -math.inf or track.epochs[-1] != -math.inf


def _resume(track: Track, end: _End) -> int:
    """The index after the last value that was given. It goes by the place, since thinning moves values."""
    return min(track.find(end.place, bisect_left) + end.repeats, track.find(end.place, bisect_right))
