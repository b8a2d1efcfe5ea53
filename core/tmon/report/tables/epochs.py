"""The objective by epoch, with several runs side by side."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import product, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

from ...common.metric_names import is_main_objective
from ...common.wording import listed, number
from ...events import Metric
from ...events.files import WHOLE_RUN_LOSS, place_in_words
from ...run.metric_sheet import SPLITS, align, digits, pick
from ...run.metrics import MetricStore
from .table import Column, Row, Table, of_rows

if TYPE_CHECKING:
    from ...run.run import Run

_KALDI_COMPANIONS = ("counts", "posterior", "xent", "l2")
_BEST = "< best"
FIELDS = ("run", "epoch", "step", "split", "metric", "value", "source", "best")


def values_table(store: MetricStore, by_step: bool, metric: str | None = None) -> Table:
    """Returns one row for each value, as JSON and CSV give them. At most one row of each run is the best."""
    values = store.rows(by_step, metric)
    best = {}
    for run in store.runs():
        sheet = store.sheet(run, metric or store.metrics(run)[0], by_step)
        best[run] = None if sheet.best is None else sheet.cell(sheet.judged, sheet.best)

    def row(i: int) -> Row:
        value = values[i]
        return {**vars(value), "source": value.source or None, "best": value == best[value.run]}

    return Table((), range(len(values)), row, FIELDS)


def short_names(runs: Sequence[str]) -> dict[str, str]:
    """Returns each run's path without the leading and trailing parts that all the paths share."""
    if len(runs) < 2:
        return {run: os.path.basename(run.rstrip("/")) or run for run in runs}
    paths = [run.rstrip("/").split("/") for run in runs]
    while (
        all(len(path) > 1 for path in paths)
        and (end := next((e for e in (0, -1) if len({p[e] for p in paths}) == 1), None)) is not None
    ):
        for path in paths:
            del path[end]
    return {run: "/".join(path) for run, path in zip(runs, paths)}


def runs_table(run: Run, metric: str | None = None) -> Table:
    """Returns a row for each run, the best first, with its settings.

    Of a folder's runs, those are the ones that differ.
    """
    settings: dict[str, list[str]] = {}
    for (of, name), value in run.facts.items():
        if name != WHOLE_RUN_LOSS:
            settings.setdefault(of, []).append(f"{name}={value}")
    ranking = run.metrics.ranking(metric)
    names = short_names(list(ranking))
    precision = digits(best.value for best in ranking.values() if best)
    rows = {
        name: {
            "run": name,
            "name": names[name],
            "metric": f"{best.split} {best.metric}" if best else "",
            "best": best and best.value,
            "best metric": best,
            "at": place_in_words(best) if best else "",
            "settings": "  ".join(settings.get(name, ())),
            "caption": "  ".join([name, *settings.get(name, ())]),
            "tone": "best" if best and place == 0 else "",
        }
        for place, (name, best) in enumerate(ranking.items())
    }

    def width(field: str) -> int:
        return min(30, max((len(str(row[field])) for row in rows.values()), default=0))

    columns = [
        Column("RUN", "name", max(3, width("name")), is_name=True),
        Column("BEST", "best", precision + 6, lambda row: _text(row["best metric"], precision), right=True),
        Column("OF", "metric", max(2, width("metric")) + 1),
        Column("AT", "at", max(2, width("at")) + 1, optional=1),
        *([Column("SETTINGS", "settings", 10, grows=1)] if settings else []),
    ]
    return of_rows(columns, rows, ("run", "metric", "best", "at", "settings"))


def best_within_an_epoch(store: MetricStore, run: str, metric: str) -> str:
    """Returns a sentence, if the best validation is not the last of its epoch, so that the table by epoch lacks
    it.
    """
    best = store.best(run, metric)
    sheet = store.sheet(run, metric)
    if best is None or sheet.best is None or sheet.judged == "train":
        return ""
    if sheet.values[sheet.judged][sheet.best] == best.value:
        return ""
    return f"The best {best.split} {best.metric} of all is {best.value:g}, at {place_in_words(best)}."


def where_it_ended(store: MetricStore, runs: Sequence[str], metric: str) -> str:
    """Returns a sentence, if a run has only one epoch, whose mean is far from where training ended."""
    endings = {run: ending for run in runs if (ending := store.sheet(run, metric).ending)}
    if not endings:
        return ""
    if len(runs) > 1:
        return "The train value of a single epoch is its mean. Rank and GAP go by where it ended."
    gap = ", and GAP is taken from that" if "valid" in store.sheet(runs[0], metric).values else ""
    return f"TRAIN is the epoch's mean. It ended at {number(endings[runs[0]].value, 4)}{gap}."


def unknown_validation(store: MetricStore, run: str, metric: str) -> str:
    """Returns a sentence, if training picks the best row although there is validation under other names."""
    validated = [name for split, name in store.histories(run) if split == "valid"]
    if not validated or metric in validated or store.sheet(run, metric).judged != "train":
        return ""
    return f"The best row is by the train {metric}. Validation gives only {listed(validated)}."


def guessed_loss(store: MetricStore, run: str, metric: str) -> str:
    """Returns a sentence, if the default metric is only the first of several losses."""
    rivals = store.rival_losses(run, metric)
    if not rivals:
        return ""
    return f"No loss is named as the total. The best row is by {metric}, which only comes before {listed(rivals, 3)}."


def values_without_epoch(store: MetricStore, run: str, metric: str) -> str:
    """Returns a sentence, if the table by epoch lacks the first epoch's train values because they name none."""
    histories = store.histories(run)
    train = histories.get(("train", metric))
    if train is None or train.all_have_epochs:
        return ""
    firsts = {history.by_epoch().epochs[0] for history in histories.values()} - {-math.inf}
    if train.by_epoch().epochs[0] <= min(firsts, default=math.inf):
        return ""
    return f"The first values of the train {metric} name no epoch, so the table lacks them."


def implausible_values(store: MetricStore, runs: Sequence[str], metric: str) -> list[str]:
    """Returns a sentence for each kind of value that probably says nothing of how good the model is."""
    splits = dict.fromkeys(split for run in runs for split in store.sheet(run, metric).placeholders)
    sentences = [
        f"A {split} {metric} of exactly 0 is taken as not measured, and is never the best."
        for split in splits
    ]
    if any(store.sheet(run, metric).best_may_be_placeholder for run in runs):
        sentences.append(
            f"The best {metric} is exactly 0 and no other value is near that, so it may not have been measured."
        )
    policy_losses = (name for run in runs for name in store.metrics(run) if store.is_policy_loss(run, name))
    if name := next(filter(is_main_objective, policy_losses), None):
        sentences.append(
            f"The train {name} scatters about 0, as in reinforcement learning, so it picks no best row."
        )
    return sentences


def unlike_counts(store: MetricStore, runs: Sequence[str], metric: str) -> str:
    """Returns a sentence, if a row's train and validation values are probably not from the same moment."""
    differ = any(store.sheet(run, metric).counts_differ for run in runs)
    return "Validation's steps seem to be epochs, unlike training's, so there is no GAP." if differ else ""


def epochs_table(
    store: MetricStore, metric: str, by_step: bool, empty: str = "", runs: Sequence[str] | None = None
) -> Table:
    grid = EpochGrid(store, metric, by_step, store.runs() if runs is None else runs)
    columns = [each.column for each in grid.columns]
    fields = [column.field for column in columns]
    places = grid.places if by_step else grid.judged_places()
    return Table(columns, places, grid.row, fields, lambda place: f"{place[0]} {place[1]}", empty)


class _GridColumn(NamedTuple):
    """A column of the table, and a quick way to all its cells."""

    column: Column
    cells: Callable[[], Sequence[str]]


class EpochGrid:
    """The sheets of some runs, lined up. A long log has a row for each line, so it works a column at a time."""

    def __init__(self, store: MetricStore, metric: str, by_step: bool, runs: Sequence[str]) -> None:
        self._sheets = {run: sheet for run in runs if (sheet := store.sheet(run, metric, by_step))}
        self._several = len(self._sheets) > 1
        # Rows within an epoch that have no step can be told apart only by how far into it they are.
        self._shows_fractions = by_step and all(
            each.steps.count(None) == len(each) for each in self._sheets.values()
        )
        self._positions: dict[str, Sequence[int | None]] = {
            run: range(len(s)) for run, s in self._sheets.items()
        }
        self._shared_places: Sequence[tuple[float, ...]] = ()
        if self._several:
            self._shared_places, self._positions = align(
                {run: each.places for run, each in self._sheets.items()}
            )
        # Kaldi's objective comes with figures that belong beside it.
        self._companions = {
            name: store.sheet(run, name, by_step)
            for run, name in product(self._sheets, _KALDI_COMPANIONS)
            if metric == "objf" and not self._several and name in store.metrics(run)
        }
        self.columns = [*self._place_columns(by_step), *self._run_columns(), *self._companion_columns()]

    @property
    def places(self) -> Sequence[tuple[float, ...]]:
        return self._shared_places or next((sheet.places for sheet in self._sheets.values()), ())

    def lines(self) -> list[str]:
        """Returns the grid as text, under the titles."""
        columns = [[each.column.title, *each.cells()] for each in self.columns]
        aligns = ("" if each.column.right else "-" for each in self.columns)
        layout = "  ".join(f"%{side}{max(map(len, cells))}s" for side, cells in zip(aligns, columns))
        return list(map(str.rstrip, map(layout.__mod__, zip(*columns))))

    def judged_places(self) -> Sequence[tuple[float, ...]]:
        """Returns the places of the rows.

        Several runs leave out the steps at which none was judged, for lack of room on a screen.
        """
        if not self._several:
            return self.places
        columns = [
            pick(sheet.values[sheet.judged], self._positions[run]) for run, sheet in self._sheets.items()
        ]
        return [
            place
            for place, *values in zip(self.places, *columns)
            if place[0] != -math.inf or values.count(None) < len(values)
        ]

    def row(self, place: tuple[float, ...]) -> Row:
        i = self._index[place]
        here = {run: self._sheets[run][at[i]] for run, at in self._positions.items() if at[i] is not None}
        first = next(iter(here.values()))
        found: Row = {"epoch": first.epoch, "step": first.step, "entries": here, "place": place}
        for run, entry in here.items():
            prefix = self._prefix(run)
            for split in SPLITS:
                value = getattr(entry, split)
                found[prefix + split] = value and value.value
                found[f"{prefix}{split} metric"] = value
            found |= {f"{prefix}gap": entry.gap, f"{prefix}change": entry.change, f"{prefix}best": entry.best}
        for (name, sheet), split in product(self._companions.items(), SPLITS[:2]):
            at = self._companion_index[name].get(place)
            value = None if at is None else sheet.cell(split, at)
            found[f"{split} {name}"] = value and value.value
            found[f"{split} {name} metric"] = value
        return found | {"tone": "best" if any(entry.best for entry in here.values()) else ""}

    @cached_property
    def _index(self) -> dict[tuple[float, ...], int]:
        return dict(zip(self.places, range(len(self.places))))

    @cached_property
    def _companion_index(self) -> dict[str, dict[tuple[float, ...], int]]:
        return {name: dict(zip(each.places, range(len(each)))) for name, each in self._companions.items()}

    def _prefix(self, run: str) -> str:
        return f"{run} " if self._several else ""

    def _place_columns(self, by_step: bool) -> Iterator[_GridColumn]:
        sheets = self._sheets.values()
        if any(sheet.epochs[-1] is not None for sheet in sheets):
            text = (lambda row: _fractional_epoch(row["place"])) if self._shows_fractions else None
            column = Column("EPOCH", "epoch", 7 if text else 5, text, right=True)
            yield _GridColumn(column, lambda: self._place_cells("epochs"))
        # Runs count steps differently, so a row that they share by epoch has no step.
        stepwise = by_step or any(sheet.epochs[0] is None for sheet in sheets)
        if any(sheet.steps.count(None) < len(sheet) for sheet in sheets) and (stepwise or not self._several):
            yield _GridColumn(Column("STEP", "step", 8, right=True), lambda: self._place_cells("steps"))

    def _place_cells(self, axis: str) -> list[str]:
        if axis == "epochs" and self._shows_fractions:
            return list(map(_fractional_epoch, self.places))
        first, *others = (pick(getattr(self._sheets[run], axis), at) for run, at in self._positions.items())
        for other in others:
            first = [b if a is None else a for a, b in zip(first, other)]
        return _formatted(first, "%d", "-")

    def _run_columns(self) -> Iterator[_GridColumn]:
        for run, short in short_names(list(self._sheets)).items():
            sheet = self._sheets[run]
            name = "" if not self._several else short if len(short) < 19 else "…" + short[-17:]
            for split in sheet.values:
                spare = self._several and split != sheet.judged and "valid" in sheet.values
                yield self._value_column(run, split, f"{name} {split}" if name else split.upper(), int(spare))
            for kind, figures, spare_rank in (("gap", sheet.gaps, 3), ("change", sheet.changes, 2)):
                if figures.count(None) < len(figures):
                    yield self._signed_column(run, kind, figures, spare_rank if self._several else 0)
            yield self._best_column(run)

    def _value_column(self, run: str, split: str, title: str, spare: int) -> _GridColumn:
        sheet = self._sheets[run]
        field = self._prefix(run) + split
        precision = digits(sheet.recent(split, 2000))

        def text(row: Row) -> str:
            return _text(row.get(f"{field} metric"), precision)

        def cells() -> list[str]:
            if sheet.has_gaps(split):
                return [text(self.row(place)) for place in self.places]
            found = _formatted(pick(sheet.values[split], self._positions[run]), f"%#.{precision}g", "-")
            return list(map(str.rstrip, found, repeat(".")))

        width = max(precision + 6, len(title))
        return _GridColumn(Column(title, field, width, text, right=True, optional=spare), cells)

    def _signed_column(self, run: str, kind: str, figures: list[float | None], spare: int) -> _GridColumn:
        field = self._prefix(run) + kind

        def text(row: Row) -> str:
            return "" if row.get(field) is None else f"{row[field]:+.3g}".replace("+nan", "nan")

        def cells() -> list[str]:
            found = _formatted(pick(figures, self._positions[run]), "%+.3g", "")
            return [cell.replace("+nan", "nan") for cell in found] if "+nan" in found else found

        return _GridColumn(Column(kind.upper(), field, 10, text, right=True, optional=spare), cells)

    def _best_column(self, run: str) -> _GridColumn:
        field = f"{self._prefix(run)}best"
        best = self._sheets[run].best

        def cells() -> list[str]:
            marks = [""] * len(self._positions[run])
            if best is not None:
                marks[self._positions[run].index(best)] = _BEST
            return marks

        return _GridColumn(Column("", field, len(_BEST), lambda row: _BEST if row.get(field) else ""), cells)

    def _companion_columns(self) -> Iterator[_GridColumn]:
        for spare, (name, split) in enumerate(product(self._companions, SPLITS[:2]), 2):
            yield self._companion_column(f"{split} {name}", spare // 2)

    def _companion_column(self, field: str, spare: int) -> _GridColumn:
        def text(row: Row) -> str:
            return _text(row.get(f"{field} metric"), 4)

        column = Column(field.upper(), field, max(10, len(field)), text, right=True, optional=spare)
        return _GridColumn(column, lambda: [text(self.row(place)) for place in self.places])


def _fractional_epoch(place: tuple[float, ...]) -> str:
    epoch, within = place[:2]
    return "-" if epoch == -math.inf else f"{max(0, epoch - 1 + min(within, 1)):.6g}"


def _formatted(values: list[Any], layout: str, absent: str) -> list[str]:
    if None not in values:  # One call is much quicker than one for each.
        return ("\n".join(repeat(layout, len(values))) % tuple(values)).split("\n") if values else []
    return [absent if value is None else layout % value for value in values]


def _text(metric: Metric | None, precision: int) -> str:
    if metric is None:
        return "-"
    if metric.value is None:
        return metric.absence or "-"
    return f"{metric.value:#.{precision}g}".rstrip(".")
