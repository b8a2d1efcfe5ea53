"""Made-up logs in the layouts of well-known trainers. expected.json is model-labelled."""

import json
from pathlib import Path

import pytest

from fixtures.file_runs import read
from tmon.tables.epochs import values_table

FOLDER = Path(__file__).parents[1] / "fixtures" / "trainers"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_known_trainers_log_gives_its_values_and_its_best_row(name):
    expected, run = EXPECTED[name], read(FOLDER / name)
    axis = expected["by"]
    rows = list(values_table(run.store, by_step=axis == "step").rows())
    for place, split, value in expected["values"]:
        there = [row["value"] for row in rows if (row[axis], row["split"]) == (place, split)]
        assert pytest.approx(value, rel=1e-4) in there, (place, split)
    assert not [row for row in rows if row[axis] in expected.get("absent", ())]
    if "best" in expected:
        assert [row[axis] for row in rows if row["best"]] == [expected["best"]]
    assert (run.unreadable, run.findings()) == ([], [])
