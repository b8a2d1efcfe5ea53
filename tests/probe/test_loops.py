"""Every kind of training loop has its own step, loss, rate and gradient norm, however tmon joins it."""

import ast
import random

import pytest

from harness import JOBS, rows, serious

LOOPS = "loops.py"
HEALTHY = next(
    [name.id for name in node.value.elts]
    for node in ast.parse((JOBS / LOOPS).read_text()).body
    if isinstance(node, ast.Assign) and node.targets[0].id == "HEALTHY"
)
# Their optimizers keep no count of steps, so after a late attach tmon counts from the attach.
UNCOUNTED = {
    "fresh_optimizer_each_step",
    "closure",
    "second_pass_at_moved_weights",
    "second_pass_at_weights_moved_through_data",
    "by_hand",
    "loose_and_sparse",
}


def printed(job):
    lines = [line.split() for line in job.stdout.read_text().splitlines()]
    return [tuple(map(ast.literal_eval, words)) for words in lines]


def shown(job):
    return [(row["step"], row["loss"], row["lr"], row["grad_norm"]) for row in rows("steps", job.recording)]


def approximately(figures):
    return [tuple(value and pytest.approx(value, rel=1e-5, abs=1e-9) for value in row) for row in figures]


def tensors(job):
    return {row["tensor"]: row for row in rows("tensors", job.recording)}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_loop_watched_from_its_start_shows_its_own_figures_and_no_warning(jobs, case):
    job = jobs.recorded(LOOPS, case, 70)
    assert job.stderr.read_text() == ""
    assert shown(job) == approximately(printed(job))
    assert serious(job.recording) == []


@pytest.mark.long
@pytest.mark.parametrize("case", HEALTHY)
def test_a_loop_whose_steps_are_mostly_logged_shows_the_same_figures(jobs, case):
    job = jobs.recorded(LOOPS, case, 90, budget_pct=0.001)
    found = shown(job)
    # A logged step has a gradient norm only if the job clips.
    truth = [(*row[:3], own[3] and row[3]) for row, own in zip(printed(job), found)]
    assert len(found) == 90
    assert found == approximately(truth)
    assert serious(job.recording) == []


def check_late(jobs, case, at):
    job = jobs.joined_late(LOOPS, case, 50, at=at, every=1)
    assert job.stderr.read_text() == ""
    found = shown(job)
    assert len(found) >= 50 - at - 4
    truth = printed(job)[-len(found) :]
    if case in UNCOUNTED:
        truth = [(found[0][0] + i, *row[1:]) for i, row in enumerate(truth)]
    assert found == approximately(truth)
    assert serious(job.recording) == []
    sampled = max(row["step"] for row in tensors(job).values())
    assert sampled == found[-1][0]


@pytest.mark.long
@pytest.mark.parametrize("case", HEALTHY)
def test_a_loop_that_is_joined_late_shows_its_own_figures(jobs, case):
    check_late(jobs, case, at=random.Random(case).uniform(22, 28))


@pytest.mark.slow
@pytest.mark.parametrize("case", HEALTHY)
def test_it_does_not_matter_where_in_a_step_the_probe_arrives(jobs, case):
    for at in (22.02, 23.25, 24.5, 24.75, 25.97):
        check_late(jobs, case, at)


def test_an_optimizer_with_a_backward_of_its_own_has_its_own_figures_though_all_step_together(jobs):
    for row in rows("steps", jobs.recorded(LOOPS, "two_backwards_then_two_updates", 5).recording):
        (actor,) = row["others"]
        assert actor["loss"] == pytest.approx(9 * row["loss"], rel=0.2)
        assert actor["grad_norm"] == pytest.approx(9 * row["grad_norm"], rel=0.5)


def test_of_optimizers_that_one_line_steps_the_first_leads_when_the_probe_arrives_between_them(jobs):
    check_late(jobs, "one_scaler_two_optimizers", at=23.2)


@pytest.mark.parametrize("case", ["two_optimizers", "uneven_optimizers", "three_optimizers"])
def test_sampling_keeps_its_pace_for_every_model_however_optimizers_alternate(jobs, case):
    found = tensors(jobs.recorded(LOOPS, case, 300, budget_pct=20))
    for name in ("critic.head.weight.param_grad", "actor.head.weight.param_grad", "actor.embed.output"):
        assert found[name]["step"] > 230


def test_a_nan_that_an_optimizer_applies_inside_backward_is_reported_on_its_step_with_its_harm(jobs):
    (found,) = serious(jobs.recorded(LOOPS, "nan_in_backward", 55).recording)
    assert (found["rule"], found["step"], found["weights_harmed"]) == ("non_finite", 50, True)


def test_loose_tensors_and_sparse_gradients_are_in_the_tables(jobs):
    found = tensors(jobs.recorded(LOOPS, "loose_and_sparse", 5, every=1))
    assert {"log_temperature.param_value", "log_temperature.param_grad"} <= found.keys()
    sparse = found["0.weight.param_grad"]
    assert (sparse["shape"], sparse["remark"]) == ([50, 16], "sparse")
    assert 0 < sparse["zero"] < 50 * 16
    assert sparse["zero"] % 16 == 0


def test_a_sparse_gradient_is_summarised_as_the_dense_one_without_a_wait_for_its_device(jobs):
    found = tensors(jobs.recorded(LOOPS, "sparse_without_waiting", 3, every=1))
    for name, size in (("0.weight.param_grad", 6), ("1.weight.param_grad", 20)):
        row = found[name]
        assert (row["zero"], row["min"], row["max"]) == (size - 4, 0, 3)
        assert row["mean"] == pytest.approx(8 / size)


def test_an_epoch_variable_that_starts_again_is_not_the_runs_epoch(jobs):
    job = jobs.recorded(LOOPS, "inner_epochs", 20)
    assert {row["epoch"] for row in rows("steps", job.recording)} == {None}


def test_an_epochs_last_step_by_hand_belongs_to_that_epoch(jobs):
    job = jobs.recorded(LOOPS, "by_hand", 25)
    assert [row["epoch"] for row in rows("steps", job.recording)] == [1 + step // 10 for step in range(25)]


@pytest.mark.parametrize("at", [None, 5.3])
def test_the_trained_model_keeps_bare_names_inside_an_ema_wrapper(jobs, at):
    job = (
        jobs.joined_late(LOOPS, "averaged", 9, at=at, every=2)
        if at
        else jobs.recorded(LOOPS, "averaged", 9, every=2)
    )
    assert {"embed.output", "head.weight.param_grad", "ema_model.head.weight.param_value"} <= tensors(
        job
    ).keys()


@pytest.mark.parametrize("at", [5.02, 5.06, 5.1, 5.5])
def test_layers_are_in_run_order_after_a_late_attach(jobs, at):
    found = tensors(jobs.joined_late(LOOPS, "inner_epochs", 12, at=at))
    outputs = [name for name in found if name.endswith(".output") and not name.startswith("<")]
    assert outputs == ["embed.output", "act.output", "head.output"]


@pytest.mark.parametrize(("case", "at"), [("uneven_optimizers", 24.2), ("three_optimizers", 23.4)])
def test_a_request_for_two_steps_gets_two_samples_whichever_optimizer_is_seen_first(jobs, case, at):
    assert "critic.head.weight.param_grad" in tensors(
        jobs.joined_late(LOOPS, case, 34, at=at, every=1, steps=2)
    )


@pytest.mark.parametrize("at", [22.6, 22.8])
def test_an_optimizer_that_only_shares_a_backward_does_not_lead_for_being_seen_first(jobs, at):
    check_late(jobs, "sharing_with_one_that_keeps_no_count", at)
