import subprocess
import sys

import pytest

from harness import ENVIRONMENT, JOBS, marked_line, rows, serious, tmon

FAULTS = JOBS / "faults.py"

# Case: step, phase, module, op, the case whose line is marked, and whether the weights were harmed.
ORIGINS = {
    "log_of_negative": (12, "forward", "blocks.1", "aten.log.default", "log_of_negative", True),
    "division_by_zero": (12, "forward", "blocks.1", "aten.div.Tensor", "division_by_zero", True),
    "checkpointed": (12, "forward", "blocks.1.ratio", "aten.div.Tensor", "division_by_zero", True),
    "frozen_layers": (12, "forward", "blocks.1", "aten.div.Tensor", "division_by_zero", True),
    "masked_row": (12, "forward", "blocks.1", "aten._softmax.default", "masked_row", True),
    "half_overflow": (12, "forward", "blocks.0", "aten.addmm.default", None, True),
    "root_of_zero": (12, "backward", "blocks.1", "aten.div.Tensor", "root_of_zero", True),
    "bad_gradient_under_a_sign_optimizer": (
        12,
        "backward",
        "blocks.1",
        "aten.div.Tensor",
        "root_of_zero",
        False,
    ),
    "infinite_input": (12, "data", "<top-level>", None, None, True),
    "bad_target": (12, "data", None, "aten.mse_loss.default", None, True),
    "ignored_targets": (12, "forward", None, "aten.nll_loss_forward.default", "ignored_targets", False),
    "zero_eps": (0, "optimizer", "blocks", "aten.addcdiv_.default", None, True),
    "running_variance": (12, "forward", "blocks.1", "aten.native_batch_norm.default", None, False),
}


def the_error(job):
    (finding,) = [row for row in serious(job.recording) if row["severity"] == "error"]
    return finding


@pytest.mark.long
@pytest.mark.parametrize("case", ORIGINS)
def test_a_hunt_names_the_op_that_made_the_first_nan(jobs, case):
    step, phase, module, op, marked, harmed = ORIGINS[case]
    found = the_error(jobs.recorded(FAULTS, case, 20, hunt=True))
    assert (found["rule"], found["exact"], found["weights_harmed"]) == ("non_finite", True, harmed)
    assert (found["step"], found["phase"], found["module"], found["op"]) == (step, phase, module, op)
    assert not marked or found["source"] == marked_line(FAULTS, marked)


@pytest.mark.parametrize("case", ORIGINS)
def test_the_check_on_every_step_gives_the_step_the_phase_and_the_module(jobs, case):
    step, phase, module, _, _, harmed = ORIGINS[case]
    job = jobs.recorded(FAULTS, case, 20)
    found = the_error(job)
    assert (found["step"], found["phase"], found["weights_harmed"], found["exact"]) == (
        step,
        phase,
        harmed,
        False,
    )
    assert found["module"] == ("<top-level>" if case == "frozen_layers" else module)  # They save nothing.


def test_a_fault_that_recurs_is_hunted_on_request_and_stays_one_finding(jobs):
    found = the_error(jobs.recorded(FAULTS, "ignored_targets", 40, hunt_on_fault=True))
    assert (found["step"], found["last_step"], found["exact"]) == (12, 36, True)
    assert found["source"] == marked_line(FAULTS, "ignored_targets")
    assert "every label in the batch is ignored" in found["message"]


def test_a_hunt_finds_a_bad_loss_that_the_job_itself_skips(jobs):
    found = the_error(jobs.recorded(FAULTS, "skips_bad_losses", 20, hunt=True))
    assert (found["step"], found["module"], found["weights_harmed"]) == (12, "blocks.1", False)


@pytest.mark.parametrize("case", ["log_of_negative", "root_of_zero", "zero_eps"])
def test_the_script_that_a_hunt_saves_makes_the_same_bad_values(jobs, case):
    found = the_error(jobs.recorded(FAULTS, case, 14, hunt=True))
    output = subprocess.run(
        [sys.executable, found["repro"]], capture_output=True, text=True, check=True
    ).stdout
    assert "same as in the job" in output
    assert not output.endswith("\n0 NaN, 0 Inf\n")


@pytest.mark.parametrize("hunt", [False, True])
def test_a_collapsing_loss_scale_is_reported_with_its_cause(jobs, hunt):
    found = the_error(jobs.recorded(FAULTS, "collapsing_scale", 40, hunt=hunt, hunt_on_fault=not hunt))
    assert (found["rule"], found["step"], found["count"]) == ("scale_collapse", 12, 28)
    assert found["source"] == marked_line(FAULTS, "root_of_zero")


def test_the_logged_term_that_went_bad_is_named_and_terms_are_averaged_by_epoch(jobs):
    job = jobs.recorded(FAULTS, "named_term", 13)
    assert "its term margin" in the_error(job)["message"]
    seen = {row["epoch"]: row["value"] for row in rows("epochs", job.recording) if row["metric"] == "seen"}
    assert seen == {0: 2, 1: 7, 2: 11}


def test_attaching_to_a_job_that_has_already_diverged_blames_no_op(jobs):
    job = jobs.live("log_of_negative", "faults.py").steps(15)
    (found,) = rows("violations", job.pid, "--check", "--hunt", code=1)
    assert (found["phase"], found["op"], found["weights_harmed"]) == (None, None, True)
    assert "already non-finite" in found["message"]


def test_without_a_recording_tmon_run_prints_the_finding_on_standard_error(tmp_path):
    (tmp_path / "tmp").mkdir()
    environment = {**ENVIRONMENT, "TMPDIR": str(tmp_path / "tmp"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = sys.executable, FAULTS, "division_by_zero", "--steps", 14
    result = tmon("run", "--hunt", "--", *command, env=environment)
    assert [path for path in (tmp_path / "tmp").rglob("*") if path.is_file()] == []
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "cache").rglob("repro.py")] == [0o600]
    assert len(result.stdout.splitlines()) == 14
    assert result.stderr.startswith("tmon: error: Step 12: div in blocks.1 (faults.py:")


def test_a_nan_in_weights_that_no_optimizer_holds_is_found_when_they_are_sampled(jobs):
    found = the_error(jobs.recorded(FAULTS, "spoilt_average", 20, every=1))
    assert (found["step"], found["tensor"]) == (13, "average.head.bias.param_value")


def test_a_loss_for_each_example_is_checked_too(jobs):
    found = the_error(jobs.recorded(FAULTS, "loss_for_each_example", 20))
    assert (found["step"], found["weights_harmed"]) == (12, False)


def test_a_job_without_modules_can_be_hunted(jobs):
    found = the_error(jobs.recorded(FAULTS, "without_modules", 20, hunt=True))
    assert (found["step"], found["op"]) == (12, "aten.exp.default")
    assert found["source"] == marked_line(FAULTS, "without_modules")


@pytest.mark.parametrize(("hunt", "phase"), [(False, None), (True, "forward")])
def test_a_loss_that_was_never_seen_is_not_called_finite(jobs, hunt, phase):
    found = the_error(jobs.recorded(FAULTS, "without_backward", 20, hunt=hunt))
    assert (found["step"], found["phase"]) == (12, phase)
    assert "loss was finite" not in found["message"]
