"""The curves of a metric, for each run and split."""

from __future__ import annotations

from tmon.series import Series
from tmon.store.metrics import SPLITS, MetricStore
from tmon.tables.epochs import short_names

from .charts import Curve


def curves_of(store: MetricStore, metric: str, by_step: bool) -> tuple[list[Curve], str]:
    """And what their x axis counts. Of several runs, only the split that each is judged by."""
    rows = store.table(metric, by_step)
    names = short_names(list(dict.fromkeys(row.run for row in rows)))
    by_epoch = not by_step and all(row.epoch is not None for row in rows)
    curves = []
    for run, name in names.items():
        own = [row for row in rows if row.run == run]
        steps = [row.step for row in own]
        # Some trainers count steps from the start of each epoch.
        counted_on = None not in steps and steps == sorted(steps, key=lambda step: step or 0)
        found = {}
        for split in SPLITS:
            series = Series(2048)
            for position, row in enumerate(own):
                cell = getattr(row, split)
                if cell is not None and cell.value is not None:
                    series.add(
                        (row.epoch if by_epoch else row.step if counted_on else position) or 0, cell.value
                    )
            if len(series):
                found[split] = list(zip(series.steps, series.values))
        shown = list(found) if len(names) == 1 else ["valid"] if "valid" in found else list(found)[:1]
        curves += [Curve(split if len(names) == 1 else f"{name} {split}", found[split]) for split in shown]
    return curves, "epoch" if by_epoch else "step" if rows and counted_on else "logged value"
