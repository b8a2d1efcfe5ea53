"""The probe on a simulated GPU, where the host runs ahead and results come late."""

import pytest

from harness import rows, serious
from lag import device_steps, lagging, needs_compiler

pytestmark = needs_compiler


def test_the_device_queues_the_jobs_work_and_leaves_its_numbers_alone(jobs):
    job = lagging(jobs, "styles.py", "plain", 4, "--op-us", 1000, watched=False)
    assert job.losses() == jobs.unwatched("styles.py", "plain", 4)
    for step in device_steps(job)[1:4]:
        assert step["job_launches"] > 20
        assert step["seconds"] == pytest.approx(step["job_launches"] * 1e-3 + step["idle_s"], abs=1e-3)
        assert step["probe_launches"] == step["probe_waits"] == 0


@pytest.mark.parametrize("options", [(), ("--no-triton",)], ids=["triton", "torch"])
def test_summaries_from_the_device_equal_the_cpus(jobs, options):
    on_cpu, late = (
        jobs.recorded("styles.py", "plain", 12, every=1),
        lagging(jobs, "styles.py", "plain", 12, *options, every=1),
    )
    assert late.losses() == on_cpu.losses()
    assert all(step["probe_launches"] for step in device_steps(late)[:12])
    expected = {row["tensor"]: row for row in rows("tensors", on_cpu.recording)}
    found = {row["tensor"]: row for row in rows("tensors", late.recording)}
    assert found.keys() == expected.keys()
    for name, row in found.items():
        for field in ("step", "min", "max", "mean", "std"):
            assert row[field] == pytest.approx(expected[name][field], abs=1e-12), (name, field)


@pytest.mark.parametrize(
    ("case", "step", "phase"),
    [("division_by_zero", 12, "forward"), ("root_of_zero", 12, "backward"), ("zero_eps", 0, "optimizer")],
)
def test_a_late_finding_carries_the_right_step_and_phase(jobs, case, step, phase):
    job = lagging(jobs, "faults.py", case, 20, "--runs-ahead", every=1)
    assert [(row["step"], row["phase"]) for row in serious(job.recording)] == [(step, phase)]
    assert rows("tensors", job.recording)[0]["step"] == 19


def test_a_late_fault_that_recurs_is_then_hunted(jobs):
    (found,) = serious(lagging(jobs, "faults.py", "ignored_targets", 50).recording)
    assert (found["step"], found["op"], found["exact"]) == (12, "aten.nll_loss_forward.default", True)
