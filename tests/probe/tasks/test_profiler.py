"""`tmon trace`, on real jobs. tests/report/test_profiler_traces.py reads CUDA's traces without a GPU."""

import gzip
import json
import os

import pytest
import torch

from harness import DEVICE, JOBS, TMON, marked_line, rows, wait_for
from tmon.probe.tasks.profiler import kineto
from tmon_tui.cli import main

pytestmark = pytest.mark.long
SCRIPT = JOBS / "profiled.py"
ENDLESS = "--steps", 10**9


def live(jobs, case):
    return jobs.live(case, SCRIPT.name)


def trace(job, output, *options):
    return main(["trace", str(job.pid), "--output", str(output), *map(str, options)])


def state_of(job):
    path = job.folder / "state"
    return path.exists() and path.read_text()


def names_in(path, phase="X"):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        events = [event for event in json.load(file)["traceEvents"] if event["ph"] == phase]
    return [event["name"] if phase == "X" else event["args"].get("name") for event in events]


def test_a_trace_names_modules_ops_and_lines_and_leaves_the_job_as_it_was(jobs, tmp_path):
    job = live(jobs, "tells-its-state")
    for output in (tmp_path / "new" / "trace.json", tmp_path / "again.json.gz"):
        found = rows("trace", job.pid, "--output", output, "--steps", 2)
        names = names_in(output)
        for name in ("0", "1.linear", "1.linear (backward)", 'naïve "head"', "<top-level> (backward)"):
            assert names.count(name) == 2
        assert sum(name.startswith("step ") for name in names) == 2
        assert [row["calls"] for row in found if row["name"] == "aten::addmm"] == [3]
        waits = {(row["name"], row["source"]): row for row in found if row["kind"] == "wait"}
        assert waits[".item()", marked_line(SCRIPT, "item")]["calls"] == 1
        assert waits["bool(tensor)", marked_line(SCRIPT, "bool")]["calls"] == 2
        if DEVICE == "cuda":
            assert any(row["kind"] == "kernel" and row["module"] for row in found)
        else:
            assert waits[".tolist()", marked_line(SCRIPT, "tolist")]["seconds"] is None
            assert len(waits) == 5  # With `picky.cpu()` and the driver's, but not Adam's or the dataset's.
        assert state_of(job.steps()) == "off"
    losses = job.finish().losses()
    assert losses == jobs.unwatched(SCRIPT.name, "plain", len(losses))
    assert job.stderr.read_text() == ""


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("already-profiled", "already being profiled"),
        ("warming-up", "already being profiled"),
        ("lacks-a-profiler", "AttributeError"),
    ],
)
def test_a_job_that_cannot_be_profiled_is_refused(jobs, tmp_path, capsys, case, reason):
    job = live(jobs, case)
    assert trace(job, tmp_path / "trace.json") == 2
    assert reason in capsys.readouterr().err
    assert not (tmp_path / "trace.json").exists()
    assert "ERROR" not in job.steps().stderr.read_text()


@pytest.mark.parametrize(
    ("case", "reason"), [("own-profiler", "a profiler of its own"), ("ends", "job ended")]
)
def test_a_trace_that_is_cut_short_keeps_its_whole_steps(jobs, tmp_path, capsys, case, reason):
    job = live(jobs, case)
    assert trace(job, tmp_path / "trace.json", *ENDLESS) == 0
    printed = capsys.readouterr()
    assert reason in printed.err
    assert "as the mean of 2." in printed.out
    assert marked_line(SCRIPT, "item") in printed.out
    if case == "own-profiler":
        job.steps(3)
    job.finish()


def test_a_child_that_is_forked_meanwhile_or_later_exits_quietly(jobs, tmp_path):
    job = live(jobs, "forks")
    assert trace(job, tmp_path / "trace.json", "--steps", 5) == 0
    assert job.steps().finish().stderr.read_text() == ""


@pytest.mark.parametrize("case", ["tells-its-state", "stops-training"])
def test_the_profiler_stops_when_the_viewer_is_killed(jobs, case):
    job = live(jobs, case)
    viewer = jobs.spawn(*TMON, "trace", job.pid, "--output", "trace.json", *ENDLESS)
    wait_for(lambda: state_of(job) == "on")
    viewer.kill()
    wait_for(lambda: state_of(job) == "off")
    assert job.stderr.read_text() == ""


def test_one_file_holds_every_rank(jobs, tmp_path):
    job = live(jobs, "two-ranks")
    found = rows("trace", job.pid, "--output", tmp_path / "trace.json")
    assert [row["rank"] for row in found if row["name"] == "aten::addmm"] == [0, 1]
    assert names_in(tmp_path / "trace.json").count("1.linear") == 6
    processes = " ".join(filter(None, names_in(tmp_path / "trace.json", "M")))
    assert "rank 0 " in processes and "rank 1 " in processes


def test_an_output_that_cannot_be_written_is_an_error_and_loses_nothing(jobs, tmp_path, capsys):
    job = live(jobs, "plain")
    kept = tmp_path / "kept.json"
    kept.write_text("mine")
    outputs = {kept: "exists", kept / "x": "not a folder", tmp_path: "not the name", "/dev/full": "No space"}
    for output, reason in outputs.items():
        assert trace(job, output) == 2
        assert reason in capsys.readouterr().err
    assert kept.read_text() == "mine"
    job.finish()


@pytest.mark.parametrize(
    ("cuda", "variable", "has_graph", "stays"),
    [
        ("12.4", None, False, False),
        ("12.4", None, True, True),
        ("12.10", None, True, False),
        ("12.8", "0", False, True),
        ("12.4", "1", True, False),
        (None, None, True, False),
    ],
)
def test_cupti_is_torn_down_only_where_that_is_safe(monkeypatch, cuda, variable, has_graph, stays):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {}))
    monkeypatch.setattr(os, "environ", {"TEARDOWN_CUPTI": variable} if variable else {})
    graphs = [torch.cuda.CUDAGraph()] if has_graph else []
    assert bool(kineto.why_cupti_would_stay()) == stays, graphs
