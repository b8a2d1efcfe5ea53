"""The probe's test jobs, through its CUDA code on a simulated GPU: each must give what it gives on the CPU."""

import subprocess
import sys

import pytest

from harness import JOBS, marked_line, rows, serious
from lag import device_steps, lagging, needs_compiler
from probe.test_job_styles import STYLES, replay
from probe.test_origins import FAULTS, ORIGINS, the_error

pytestmark = [needs_compiler, pytest.mark.long]


def mostly_slow(cases, *quick):
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def place(finding):
    return [finding[name] for name in ("step", "phase", "module", "op", "weights_harmed")]


@pytest.mark.parametrize("options", [(), ("--no-triton",)], ids=["triton", "torch"])
def test_summaries_from_the_device_equal_the_cpus(jobs, options):
    on_cpu = jobs.recorded("styles.py", "plain", 12, every=1)
    late = lagging(jobs, "styles.py", "plain", 12, *options, every=1)
    assert late.losses() == on_cpu.losses()
    assert bool(device_steps(late)[11]["kernels"].get("summaries")) == (not options)
    expected = {row["tensor"]: row for row in rows("tensors", on_cpu.recording)}
    found = {row["tensor"]: row for row in rows("tensors", late.recording)}
    assert found.keys() == expected.keys()
    for name, row in found.items():
        for field in ("step", "min", "max", "mean", "std"):
            assert row[field] == pytest.approx(expected[name][field], abs=1e-12), (name, field)


# The simulated clock belongs to the main thread.
@pytest.mark.parametrize(
    "case", mostly_slow([case for case in STYLES if case != "in_a_thread"], "accumulating")
)
def test_every_style_of_job_shows_its_tensors_and_its_steps(jobs, case):
    job = lagging(jobs, "styles.py", case, 4, "--runs-ahead", every=1)
    assert job.stderr.read_text() == ""
    run = replay(job)
    assert set(run.tensors.names()) >= STYLES[case]
    assert run.findings.of() == []
    assert run.rank(0).latest.step == 3


# On a GPU only a hunt can tell a bad gradient that spares the weights from one that the job has mended.
FOUND_BY_DEFAULT = [case for case in ORIGINS if case != "bad_gradient_under_a_sign_optimizer"]


@pytest.mark.parametrize("case", mostly_slow(FOUND_BY_DEFAULT, "division_by_zero", "root_of_zero"))
def test_the_default_finding_names_the_same_module_and_op_as_on_a_cpu(jobs, case):
    late = lagging(jobs, FAULTS, case, 15, "--runs-ahead", "--op-us", 2000)
    assert place(the_error(late)) == place(the_error(jobs.recorded(FAULTS, case, 15)))


@pytest.mark.parametrize("case", mostly_slow(["forward_fault", "backward_fault"], "forward_fault"))
def test_a_fault_deep_in_a_model_that_is_seldom_hooked_gets_its_module(jobs, case):
    found = the_error(lagging(jobs, "deep.py", case, 15, "--runs-ahead", "--op-us", 350))
    assert found["phase"] == case.removesuffix("_fault")
    assert ("exp in 10 made" if case == "forward_fault" else "between 10.norm and 9.down") in found["message"]
    assert found["step"] <= 12 <= found["last_step"]


@pytest.mark.parametrize("case", mostly_slow(ORIGINS, "masked_row", "root_of_zero"))
def test_a_hunt_names_the_same_op_and_line_as_on_a_cpu(jobs, case):
    step, phase, module, op, marked, harmed = ORIGINS[case]
    found = the_error(lagging(jobs, FAULTS, case, step + 2, "--runs-ahead", "--op-us", 2000, hunt=True))
    assert [*place(found), found["exact"]] == [step, phase, module, op, harmed, True]
    assert not marked or found["source"] == marked_line(FAULTS, marked)


@pytest.mark.slow
def test_a_hunts_script_has_the_weights_as_they_were_before_the_update_overwrote_them(jobs):
    found = the_error(
        lagging(jobs, FAULTS, "half_overflow", 14, "--runs-ahead", "--op-us", 20_000, hunt=True)
    )
    script = subprocess.run([sys.executable, found["repro"]], capture_output=True, text=True, check=True)
    assert "same as in the job" in script.stdout


@pytest.mark.slow
def test_a_hunt_finds_a_bad_loss_that_the_job_itself_skips(jobs):
    found = the_error(lagging(jobs, FAULTS, "skips_bad_losses", 15, "--runs-ahead", hunt=True))
    assert (found["step"], found["module"], found["weights_harmed"]) == (12, "blocks.1", False)


def test_a_fault_that_recurs_is_then_hunted(jobs):
    (found,) = serious(lagging(jobs, JOBS / "faults.py", "ignored_targets", 40, hunt_on_fault=True).recording)
    assert (found["step"], found["op"], found["exact"]) == (12, "aten.nll_loss_forward.default", True)
