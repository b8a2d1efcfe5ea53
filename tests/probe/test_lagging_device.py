"""What the probe costs a simulated GPU, where the host runs ahead and results come late, and what it survives."""

import statistics

import pytest

from harness import reads_real_clocks, rows, serious
from lag import device_steps, lagging, needs_compiler
from tmon.feed.request import Request, Task

pytestmark = needs_compiler

STEP_OF_100_MS = ("--op-us", 350)  # For deep.py's modules_101.


def test_the_device_queues_the_jobs_work_and_leaves_its_numbers_alone(jobs):
    job = lagging(jobs, "styles.py", "plain", 4, "--op-us", 1000, watched=False)
    assert job.losses() == jobs.unwatched("styles.py", "plain", 4)
    for step in device_steps(job)[1:4]:
        assert step["job_launches"] > 20
        assert step["seconds"] == pytest.approx(step["job_launches"] * 1e-3 + step["idle_s"], abs=1e-3)
        assert step["probe_launches"] == step["probe_waits"] == 0


@pytest.mark.parametrize(
    "options",
    [("--runs-ahead",), pytest.param(("--runs-ahead", "--no-triton"), marks=pytest.mark.slow)],
    ids=["triton", "torch"],
)
@reads_real_clocks
def test_by_default_the_device_is_hardly_idle_and_no_step_is_much_slower(jobs, options):
    """The device's clock counts CPU time and simulated waits, so a busy machine does not slow it."""
    plain = device_steps(lagging(jobs, "deep.py", "modules_101", 3, *STEP_OF_100_MS, *options, watched=False))
    steps = device_steps(lagging(jobs, "deep.py", "modules_101", 32, *STEP_OF_100_MS, *options))[:32]
    assert {step["job_launches"] for step in steps[1:]} == {plain[1]["job_launches"]}
    assert plain[2]["seconds"] == pytest.approx(0.1, rel=0.05)
    assert statistics.mean(step["idle_s"] for step in steps[8:]) - plain[2]["idle_s"] <= 0.001
    # The starting credit pays for a sample on most of those steps. So small a budget has none.
    thrifty = device_steps(
        lagging(jobs, "deep.py", "modules_101", 32, *STEP_OF_100_MS, *options, budget_pct=0.001)
    )
    assert statistics.median(step["probe_launches"] for step in thrifty) <= 20
    for at, step in enumerate(steps):
        # The first two steps have work that comes only once. How long the device idles for it depends on the host's
        # speed, so that is left to bench/simulated_gpu.py.
        idle_s = step["idle_s"] if at < 2 else 0.0
        assert step["seconds"] - idle_s <= 1.1 * plain[min(at, 2)]["seconds"], at


def test_gradients_are_read_once_a_step_however_many_micro_batches_it_has(jobs):
    steps = device_steps(lagging(jobs, "deep.py", "accumulating", 12, every=1))
    # Once for the gradients, and once for the weights.
    assert [step["kernels"]["squares"] for step in steps[9:12]] == [2, 2, 2]


def test_a_hunt_waits_at_most_once_for_each_256_ops_and_changes_no_loss(jobs):
    job = lagging(jobs, "deep.py", "modules_101", 5, *STEP_OF_100_MS, "--runs-ahead", hunt=True)
    assert job.losses() == jobs.unwatched("deep.py", "modules_101", 5)
    for step in device_steps(job)[1:5]:
        assert step["probe_launches"] > step["job_launches"]
        assert step["probe_waits"] - step["kernel_loads"] <= step["job_launches"] // 256


def test_a_hunt_on_a_full_device_keeps_no_tensor_and_still_names_the_op(jobs):
    (found,) = serious(lagging(jobs, "deep.py", "short_of_memory", 14, "--runs-ahead", hunt=True).recording)
    assert (found["step"], found["module"], found["op"], found["repro"]) == (
        12,
        "1",
        "aten.exp.default",
        None,
    )
    assert "made an Inf from finite inputs, the largest 100" in found["message"]


@pytest.mark.parametrize("device", [(), ("on_lagging_device.py",)], ids=["cpu", "lagging"])
def test_a_hunt_lets_go_of_the_tensors_of_a_harmless_nan(jobs, device):
    job = jobs.fork(
        *device,
        "deep.py",
        "hunted_without_a_collector",
        "--steps",
        6,
        request=Request(hunt=True),
        record=True,
    )
    assert set(map(float.fromhex, job.wait().losses())) == {0}
    assert serious(job.recording) == []


def failing(jobs, case, **request):
    arguments = "on_lagging_device.py", "--runs-ahead", "deep.py", case, "--steps", 8
    return jobs.fork(*arguments, request=Request(**request), record=True)


@pytest.mark.parametrize("hunt", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stream_that_is_stuck_does_not_keep_the_job_alive(jobs, hunt):
    job = failing(jobs, "stuck_behind_a_dead_peer", hunt=hunt).wait(code=1)
    assert device_steps(job)[-1]["probe_waited_s"] < 60
    assert [row["rule"] for row in serious(job.recording)] == ["job_failed"]


def test_a_device_side_assert_is_the_jobs_failure_and_not_the_probes(jobs, capsys):
    job = failing(jobs, "device_side_assert").wait(code=0)
    (found,) = serious(job.recording)
    assert (found["rule"], found["step"]) == ("job_failed", 4)
    assert "device-side assert" in found["message"]
    assert "fault of its own" not in capsys.readouterr().err


def test_a_trace_gives_each_op_the_devices_time_and_waits_only_as_it_ends(jobs):
    task = Task("trace", 3, summaries=True)
    job = lagging(jobs, "styles.py", "plain", 6, "--op-us", 5000, "--runs-ahead", tasks=(task,))
    ops = rows("ops", job.recording)
    assert len({op["step"] for op in ops}) == 3
    products = [op["seconds"] for op in ops if op["op"] == "aten.mm.default"]
    assert statistics.median(products) == pytest.approx(0.005, rel=0.05)
    assert {op["seconds"] for op in ops if op["op"] == "aten.t.default"} == {0}
    assert max(step["probe_waits"] for step in device_steps(job)) < 10
