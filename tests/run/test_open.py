"""`tmon.open`, and `--only` on what is stored."""

import json
import math
import os
import typing

import pytest

import tmon
from harness import ROOT, rows
from harness import tmon as command
from recordings import record, step
from tmon.api import OpenedRun
from tmon.events import Example, Examples, ModuleCost, PeakMemory, Profile, Steps
from tmon.events.batches import Occasion
from tmon.events.peak import PeakPart
from tmon.feed.codec import strict

RECORDING = ROOT / "tests" / "fixtures" / "recording-v1"
DUMP = RECORDING.with_name("dump-v1")
DIAGNOSTICS = ROOT / "tui" / "tmon_tui" / "examples" / "diagnostics.out"
COMMANDS = {
    "findings": "violations",
    "steps": "steps",
    "tensors": "tensors",
    "epochs": "epochs",
    "ops": "ops",
    "batch": "batch",
    "profile": "profile",
    "memory": "memory",
}
MEASUREMENTS = {
    "batch": Examples(0, 1, Occasion.LATEST, 1, (Example(0, 0, tokens=5),)),
    "profile": Profile(0, 1, 3, [ModuleCost("head", "Linear", 1.0, 0.1, 0.2, 0.3, 8, 8, 4, 4)]),
    "memory": PeakMemory(
        0, 1, "cpu", "forward", None, None, [PeakPart("weights", None, 16, 1, (4,), "float32", None)], None
    ),
}


@pytest.mark.parametrize("method", COMMANDS)
def test_each_table_is_the_commands_json_with_the_keys_that_its_type_declares(method, tmp_path):
    source = RECORDING
    if method in MEASUREMENTS:
        source = tmp_path
        record(source, MEASUREMENTS[method], Steps(0, [step(1)]))
    found = getattr(tmon.open(source), method)()
    assert json.loads(json.dumps(strict(found))) == rows(COMMANDS[method], source) != []
    (row_type,) = typing.get_args(typing.get_type_hints(getattr(OpenedRun, method))["return"])
    assert found[0].keys() == typing.get_type_hints(row_type).keys()


def test_non_finite_numbers_are_floats_and_a_table_that_is_not_there_is_empty(tmp_path):
    (tmp_path / "log.csv").write_text("epoch,train_loss\n1,0.5\n2,inf\n")
    run = tmon.open(str(tmp_path / "log.csv"))
    assert [row["value"] for row in run.epochs()] == [0.5, math.inf]
    assert (run.steps(), run.tensors(), run.ops()) == ([], [], [])
    assert (run.batch(), run.profile(), run.memory()) == ([], [], [])
    assert math.isnan(tmon.open(RECORDING).steps()[-1]["loss"])


def test_a_pid_is_watched_for_its_steps_and_traced_only_when_asked(jobs):
    job = jobs.live("steps", "endings.py")
    run = tmon.open(job.pid, steps=3, watch="run: loss > 0")
    assert len(run.steps()) >= 3
    assert {row["loss"].hex() for row in run.steps()} <= set(job.steps().losses())
    assert "run: loss > 0" in {row["rule"] for row in run.findings()}
    assert "aten.addmm.default" in {row["op"] for row in run.ops()}
    assert run.batch()[0]["row"] == 0
    assert "Linear" in {row["type"] for row in run.profile()}
    assert "weights" in {row["kind"] for row in run.memory()}


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("no/such/path", {}, "no/such/path"),
        (4_194_305, {}, "no process"),
        (os.getpid(), {}, "its own steps"),
        (RECORDING, {"steps": 3}, "running job"),
        (RECORDING, {"watch": "nonsense"}, "nonsense"),
    ],
    ids=range(5),
)
def test_what_cannot_be_opened_raises_an_error_that_says_why(source, options, words):
    with pytest.raises(tmon.TmonError, match=words):
        tmon.open(source, **options)


@pytest.mark.parametrize("source", [RECORDING, DIAGNOSTICS])
def test_only_keeps_the_tensors_of_a_module_and_of_those_inside_it(source):
    expected = [row for row in rows("tensors", source) if row["tensor"].startswith("layers.1.")]
    assert rows("tensors", source, "--only", "layers.1") == expected != []
    assert len(tmon.open(source, only="layers.1").tensors()) == len(expected)
    assert "No module matches" in command("tensors", source, "--only", "nothing", code=2).stderr


def test_only_keeps_a_modules_ops_and_findings_and_every_nan():
    assert (
        rows("ops", DUMP, "--only", "down")
        == [op for op in rows("ops", DUMP) if op["module"] == "down"]
        != []
    )
    found = rows("violations", RECORDING, "--only", "layers.2", "--check", code=1)
    assert found[1:]
    assert all(row["rule"] == "non_finite" or row["tensor"].startswith("layers.2.") for row in found)
