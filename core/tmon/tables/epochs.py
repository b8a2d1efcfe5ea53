"""The objective by epoch, with several runs side by side."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from itertools import product

from ..events import Metric
from ..store.metrics import SPLITS, EpochRow, MetricStore, digits
from .table import Column, Row, Table

_KALDI_COMPANIONS = ("counts", "posterior", "xent", "l2")
FIELDS = ("run", "epoch", "step", "split", "metric", "value", "source")


def values_table(store: MetricStore, by_step: bool, metric: str | None = None) -> Table:
    """One row for each value, as JSON and CSV give them."""
    values = [value for value in store.rows(by_step) if metric in (None, value.metric)]
    return Table(
        (), range(len(values)), lambda i: {**vars(values[i]), "source": values[i].source or None}, FIELDS
    )


def short_names(runs: Sequence[str]) -> dict[str, str]:
    """What is left of each once the start and the end that all share are cut, at a separator."""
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


def epochs_table(store: MetricStore, metric: str, by_step: bool, empty: str = "") -> Table:
    entries = store.table(metric, by_step)
    runs = list(dict.fromkeys(entry.run for entry in entries))
    # Runs count steps differently, so they share a row by epoch alone where they have epochs.
    stepwise = by_step or any(entry.epoch is None for entry in entries)
    places: dict[tuple[float, float], dict[str, EpochRow]] = {}
    for order, entry in enumerate(entries):
        step = order if entry.step is None else entry.step
        epoch = -1 if entry.epoch is None else entry.epoch
        places.setdefault((epoch, step if by_step or entry.epoch is None else -1), {})[entry.run] = entry

    # Kaldi's objective comes with figures that belong beside it.
    companions = {
        name: {(entry.epoch, entry.step): entry for entry in store.table(name, by_step)}
        for name in (_KALDI_COMPANIONS if metric == "objf" and len(runs) == 1 else ())
        if name in store.metrics()
    }

    def row(place: tuple[float, float]) -> Row:
        here = places[place]
        first = next(iter(here.values()))
        found: Row = {"epoch": first.epoch, "step": first.step, "entries": here}
        for run, entry in here.items():
            prefix = f"{run} " if len(runs) > 1 else ""
            for split in SPLITS:
                value = getattr(entry, split)
                found[prefix + split], found[f"{prefix}{split} metric"] = value and value.value, value
            found |= {f"{prefix}gap": entry.gap, f"{prefix}change": entry.change, f"{prefix}best": entry.best}
        for name, split in product(companions, SPLITS[:2]):
            value = getattr(companions[name].get((first.epoch, first.step)), split, None)
            found[f"{split} {name}"], found[f"{split} {name} metric"] = value and value.value, value
        return found | {"tone": "best" if any(entry.best for entry in here.values()) else ""}

    columns = [Column("EPOCH", "epoch", 5, right=True)] if any(e.epoch is not None for e in entries) else []
    if any(entry.step is not None for entry in entries) and (stepwise or len(runs) == 1):
        columns.append(Column("STEP", "step", 8, right=True))
    for run, name in short_names(runs).items():
        own = [entry for entry in entries if entry.run == run]
        columns += _columns(own, f"{run} " if len(runs) > 1 else "", name if len(runs) > 1 else "")
    for spare, (name, split) in enumerate(product(companions, SPLITS[:2]), 2):
        field = f"{split} {name}"
        text = _value(f"{field} metric", 4)
        columns.append(Column(field.upper(), field, max(10, len(field)), text, True, optional=spare // 2))
    return Table(
        columns,
        sorted(places),
        row,
        [c.field for c in columns],
        lambda place: f"{place[0]} {place[1]}",
        empty,
    )


def _columns(entries: list[EpochRow], prefix: str, name: str) -> list[Column]:
    columns = []
    splits = [split for split in SPLITS if any(getattr(entry, split) for entry in entries)]
    for split in splits:
        precision = digits(value.value for entry in entries[-2000:] if (value := getattr(entry, split)))
        title = f"{name if len(name) < 19 else '…' + name[-17:]} {split}" if name else split.upper()
        spare = 1 if name and split != splits[-1] and "valid" in splits and split != "valid" else 0
        text = _value(f"{prefix}{split} metric", precision)
        columns.append(
            Column(title, prefix + split, max(precision + 6, len(title)), text, right=True, optional=spare)
        )
    for kind, spare in (("gap", 3), ("change", 2)):
        if any(getattr(entry, kind) is not None for entry in entries):
            columns.append(
                Column(
                    kind.upper(), prefix + kind, 10, _signed(prefix + kind), True, optional=spare * bool(name)
                )
            )
    return [
        *columns,
        Column("", f"{prefix}best", 6, lambda row: "< best" if row.get(f"{prefix}best") else ""),
    ]


def _value(field: str, precision: int) -> Callable[[Row], str]:
    def text(row: Row) -> str:
        metric: Metric | None = row.get(field)
        if metric is None:
            return "-"
        if metric.value is None:  # Pending, missing, failed or not applicable.
            return metric.text.partition(":")[0].lower()[:14]
        return f"{metric.value:#.{precision}g}".rstrip(".")

    return text


def _signed(field: str) -> Callable[[Row], str]:
    return lambda row: "" if row.get(field) is None else f"{row[field]:+.3g}"
