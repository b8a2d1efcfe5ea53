"""The curves of a logged metric, for each run and split."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress, groupby

from tmon.report.tables.epochs import short_names
from tmon.run.metric_sheet import Sheet
from tmon.run.metrics import MetricStore
from tmon.run.series import NoisySeries

from .charts import MOST_CURVES, Curve, noisy, told_apart

_MIN_TO_SMOOTH = 30
_MIN_EPOCHS = 3  # With fewer, as in most fine-tuning, a chart is by step.


def curves_of(
    store: MetricStore, runs: Sequence[str], metric: str, by_step: bool, split: str | None = None
) -> tuple[list[Curve], str]:
    """The curves, and what their x axis counts.

    Of several runs, the first few, each in `split`, or else in the split that it is judged by.
    """
    runs = runs[:MOST_CURVES]
    sheets = {run: sheet for run in runs if (sheet := store.sheet(run, metric, by_step))}
    if not sheets:
        return [], ""
    few = max(map(len, sheets.values())) < _MIN_EPOCHS
    if not by_step and (few or any(None in sheet.epochs for sheet in sheets.values())):
        return curves_of(store, runs, metric, True, split)
    axes = {run: _axis(sheet, by_step) for run, sheet in sheets.items()}
    first, (xs, x_name) = next(iter(axes.items()))
    if len(runs) == 1:
        series = {own: _series(xs, values) for own, values in sheets[first].values.items()}
        curves = told_apart([Curve(own, each.points()) for own, each in series.items()])
        if len(series.get("train", ())) >= _MIN_TO_SMOOTH:
            curves[:1] = noisy(series["train"], "train")
        return curves, x_name
    if len({name for _, name in axes.values()}) > 1:
        axes = {run: (_percentages(own), "% of run") for run, (own, _) in axes.items()}
    names = short_names(store.runs())
    splits = {run: split or sheet.judged for run, sheet in sheets.items()}
    curves = []
    for run in runs:  # One that cannot be drawn still takes its colour, so that charts agree.
        if run in sheets and splits[run] in sheets[run].values:
            each = _series(axes[run][0], sheets[run].values[splits[run]])
            points = (each.smoothed() if len(each) >= _MIN_TO_SMOOTH else []) or each.points()
            name = names[run] if len(set(splits.values())) == 1 else f"{names[run]} {splits[run]}"
            curves.append(Curve(name, points))
        else:
            curves.append(Curve("", ()))
    return told_apart(curves), axes[first][1]


def counts_on(steps: Sequence[int | None]) -> bool:
    """Whether every value of a log has a step, and the steps go on through the epochs without starting again."""
    known = [step for step in steps if step is not None]
    stands_still = (
        len(known) > 1 and known[0] == known[-1]
    )  # As a validation's does, at each epoch's last batch.
    return len(known) == len(steps) and known == sorted(known) and not stands_still


def _percentages(xs: Sequence[float]) -> list[float]:
    """Places a run's values by how far along it they are, for runs that count steps and epochs differently."""
    return [100 * x / (xs[-1] or 1) for x in xs]


def _axis(sheet: Sheet, by_step: bool) -> tuple[Sequence[float], str]:
    """Steps where they count on through the epochs. Otherwise epochs, with an epoch's rows spread over it."""
    steps = [step for step in sheet.steps if step is not None]
    epochs = [epoch for epoch in sheet.epochs if epoch is not None]
    if by_step and counts_on(sheet.steps):
        return steps, "step"
    if len(epochs) < len(sheet):
        return range(1, len(sheet) + 1), "logged value"
    sizes = [(epoch, len(list(rows))) for epoch, rows in groupby(epochs)]
    return [epoch - 1 + row / size for epoch, size in sizes for row in range(1, size + 1)], "epoch"


def _series(xs: Sequence[float], values: Sequence[float | None]) -> NoisySeries:
    known = [value is not None for value in values]
    return NoisySeries.of(list(compress(xs, known)), [value for value in values if value is not None])
