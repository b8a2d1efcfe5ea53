"""Rules skip the quiet rows of a long log, and find just what they would find on every row."""

import math
import random

import pytest

from fixtures.file_runs import Folded, read_text
from tmon.events import BATCH, MetricColumn
from tmon.rules.base import Rule
from tmon.rules.engine import _judges_logs
from tmon.rules.log_table import LogTable
from tmon.rules.registry import built_in_rules

ROWS = 6000


def long_log(seed):
    """A noisy run with faults of every size at random places, logged in one of several ways."""
    rng = random.Random(seed)
    noise = rng.choice([0.01, 0.1, 0.4])
    floor = rng.choice([0.001, 1.0])
    stride = rng.choice([1, 10])
    every = {name: rng.choice([1, 1, 1, 3]) for name in ("loss", "grad_norm", "lr")}
    diverges_at, lr_falls_at = (rng.randrange(ROWS // 2, ROWS * 3 // 2) for _ in range(2))
    last_lr = rng.choice([0.0, 1e-9, 1e-6])
    columns = {name: {} for name in every}
    for row in range(1, ROWS + 1):
        loss = floor + 4 * math.exp(-row / 300) + (20 if row > diverges_at else 0)
        values = {"loss": loss * rng.lognormvariate(0, noise), "grad_norm": rng.lognormvariate(0, noise)}
        for name in values:
            if rng.random() < 0.001:
                values[name] *= rng.choice([1.5, 2.5, 4, 8, 12, 40, 2000, math.nan])
        values["lr"] = last_lr if row > lr_falls_at else 1e-3 / (1 + row / 1000)
        for name, value in values.items():
            if row % every[name] == 0:
                columns[name][row * stride] = value
    return columns | rng.choice([{}, {}, {}, {"reward": {1: 0.5}}])


def findings_of(columns):
    events = []
    for name, values in columns.items():
        blanks = [""] * len(values)
        steps = list(values)
        figures = list(values.values())
        events.append(
            MetricColumn(
                "log", "train", name, BATCH, [None] * len(steps), steps, None, figures, blanks, blanks
            )
        )
    return Folded(events).findings()


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5, 6])
def test_skipping_rows_changes_no_finding(monkeypatch, seed):
    columns = long_log(seed)
    found = findings_of(columns)
    for rule in filter(_judges_logs, built_in_rules()):
        monkeypatch.setattr(rule, "skip_rows", Rule.skip_rows)
    assert found
    assert repr(found) == repr(findings_of(columns))  # A NaN is not equal to itself.


def test_few_rows_of_a_healthy_log_are_made_and_a_late_spike_is_still_found(tmp_path, monkeypatch):
    made = []
    make_row = LogTable.row
    monkeypatch.setattr(LogTable, "row", lambda table, at: made.append(at) or make_row(table, at))
    rng = random.Random(0)
    losses = [1 + 4 / (1 + step / 3000) + rng.gauss(0, 0.05) for step in range(30_000)]
    losses[20_000] = 30
    text = "".join(f"step {i} loss {loss:.4f} lr 1e-3 grad_norm 1.0\n" for i, loss in enumerate(losses))
    assert [(each.rule, each.step) for each in read_text(tmp_path, text).findings()] == [
        ("loss_spike", 20_000)
    ]
    assert len(made) < 5000
