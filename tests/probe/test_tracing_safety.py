"""Only the user starts op tracing. It survives whatever blocks the job has open, and leaves nothing behind."""

import re

import pytest
import torch

from harness import TMON, rows, serious, tmon, wait_for
from lag import needs_compiler
from tmon.feed.request import Request, Task
from tmon.probe.tasks.trace import places

pytestmark = pytest.mark.long
SCRIPT = "traced.py"
CASES = [
    pytest.param("steps_in_a_compiled_function", marks=pytest.mark.slow),
    "validates_in_blocks",
    "steps_in_blocks",
    pytest.param("exports_and_compiles", marks=pytest.mark.slow),
]


def assert_nearly_equal(losses, alone):
    assert list(map(float.fromhex, losses)) == pytest.approx(list(map(float.fromhex, alone)), rel=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_hunt_and_a_trace_survive_the_jobs_own_blocks(jobs, case):
    alone = jobs.unwatched(SCRIPT, case, 13)
    for request in ({"hunt": True}, {"tasks": (Task("trace", steps=12),)}):
        job = jobs.recorded(SCRIPT, case, 13, **request)
        assert_nearly_equal(job.losses(), alone)
        assert len(rows("steps", job.recording)) == 13
        assert [row for row in serious(job.recording) if row["severity"] == "error"] == []


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_hunt_may_end_inside_any_block(jobs, steps):
    job = jobs.fork(SCRIPT, "steps_in_blocks", "--steps", 10, request=Request(hunt=True, steps=steps)).wait()
    assert len(job.losses()) == 10


def test_by_default_a_fault_starts_no_hunt_and_the_finding_says_how_to_start_one(jobs):
    job = jobs.recorded(SCRIPT, "skips_a_bad_batch", 40)
    assert job.losses() == jobs.unwatched(SCRIPT, "skips_a_bad_batch", 40)
    (found,) = serious(job.recording)
    assert (found["step"], found["exact"]) == (5, False)
    assert "--hunt" in found["message"]


@pytest.mark.parametrize("case", ["sleeps_after_training", "computes_after_training"])
def test_the_dispatch_mode_goes_with_the_viewer_though_training_has_ended(jobs, case):
    job = jobs.live(case, SCRIPT)
    viewer = jobs.spawn(*TMON, "attach", job.pid, "--hunt")
    (job.folder / "stop_training").touch()
    wait_for(lambda: "trained" in job.stdout.read_text())
    viewer.kill()
    assert job.wait().stdout.read_text().endswith("no mode, profile function: None 1.0\n")


def test_only_their_owner_may_read_dumps_and_scripts(jobs, tmp_path):
    job = jobs.live("plain")
    folder = tmp_path / "private"
    tmon("ops", job.pid, "--mode", "reproduce", "--data", folder / "data", "--dump", folder / "dump")
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in (folder, *folder.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


@needs_compiler
@pytest.mark.slow
def test_the_ops_that_inductors_code_calls_pass_through_untouched(jobs):
    ops = rows("ops", jobs.live("compiled_by_inductor", SCRIPT).pid)
    products = [op["module"] for op in ops if op["op"].startswith(("aten.addmm", "aten.mm"))]
    assert products == ["2", "2", "2"]


def test_a_healthy_job_imports_nothing_of_tracing_or_of_the_search_for_an_origin(jobs):
    loaded = jobs.recorded(SCRIPT, "lists_the_probes_modules", 20).stdout.read_text()
    assert "tasks.nan.check" in loaded
    assert re.findall(r"tasks\.(?:trace|icefall|nan\.hunt|nan\.graph)\S*", loaded) == []


def test_the_search_for_inductors_frames_ends_at_the_nearest_module_or_backward():
    """It runs for every op, and a trainer's stack is deep. A function of Inductor's stands for the rest of it."""
    found = []

    def search(*_):
        found.append(places.in_inductor_call())

    def from_inductor(function):
        exec(compile("function()", f"{places._INDUCTOR}output_code.py", "exec"), {"function": function})

    module = torch.nn.Identity()
    module.forward = lambda: (search(), from_inductor(search))
    loss = torch.zeros((), requires_grad=True)
    loss.register_hook(search)
    from_inductor(module)
    from_inductor(loss.backward)
    assert found == [False, True, False]
