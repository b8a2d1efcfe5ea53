"""A real job on a budget in which next to nothing fits. What is left out is said, and no fault is lost."""

import pytest

from harness import rows, serious, tmon

THINNED, STARVED = "thinned.py", {"budget_pct": 0.001}


def test_the_thinned_checks_are_named_and_a_norm_is_shown_only_where_it_was_measured(jobs):
    job = jobs.recorded(THINNED, "healthy", 60, **STARVED)
    assert job.losses() == jobs.unwatched(THINNED, "healthy", 60)
    found = rows("steps", job.recording)
    assert [row["loss"] for row in found] == list(map(float.fromhex, job.losses()))
    assert found[0]["grad_norm"] > 0
    assert [row["grad_norm"] for row in found[30:]].count(None) > 25
    assert "NaN (beyond the loss, every" in " ".join(tmon("violations", job.recording).stdout.split())


def test_the_jobs_own_clipping_gives_the_norm_on_every_step(jobs):
    job = jobs.recorded(THINNED, "clipping", 60, **STARVED)
    truth = list(map(float, (job.folder / "norms").read_text().split()))
    assert [row["grad_norm"] for row in rows("steps", job.recording)] == pytest.approx(truth)


def test_a_norm_of_only_some_parameters_is_not_taken_for_the_whole(jobs):
    job = jobs.recorded(THINNED, "clipping_a_part", 60, **STARVED)
    partial = set(map(float, (job.folder / "norms").read_text().split()))
    assert not partial & {row["grad_norm"] for row in rows("steps", job.recording)}


def test_a_nan_in_the_loss_is_still_found_on_its_step_and_in_its_module(jobs):
    (found,) = serious(jobs.recorded(THINNED, "bad_forward", 45, **STARVED).recording)
    assert (found["rule"], found["step"], found["phase"], found["module"]) == (
        "non_finite",
        37,
        "forward",
        "body.2",
    )


@pytest.mark.parametrize("case", ["bad_gradient", "bad_gradient_off_the_path"])
def test_any_other_nan_is_found_with_a_span_that_holds_its_step(jobs, case):
    (found,) = serious(jobs.recorded(THINNED, case, 45, **STARVED).recording)
    assert (found["rule"], found["weights_harmed"]) == ("non_finite", True)
    assert found["step"] <= 37 <= found["last_step"]


def test_the_last_step_that_was_asked_for_is_checked_in_full(jobs):
    (found,) = serious(jobs.recorded(THINNED, "bad_gradient_off_the_path", 60, steps=41, **STARVED).recording)
    assert (found["step"] <= 37, found["last_step"]) == (True, 40)


def test_a_suspect_is_sampled_out_of_turn_so_a_big_model_gets_its_finding_early(jobs):
    job = jobs.recorded(THINNED, "dead_in_a_deep_model", 60, budget_pct=4)
    assert [(row["rule"], row["tensor"]) for row in serious(job.recording)] == [("dead_units", "0.1.output")]
