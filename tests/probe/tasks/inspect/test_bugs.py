"""Each form of a silent bug gets one warning, and the healthy jobs that look like it get none."""

import pytest

from harness import JOBS, marked_line, rows, serious, slow, tmon

LOOP, LOSS = "loop_bugs.py", "loss_bugs.py"


# The script, the case, its steps, its rule, and the mark on the line to blame.
BUGS = [
    (LOOP, "never_cleared", 80, "grads_not_cleared", "backward"),
    slow(LOOP, "cleared_on_every_other_step", 20, "grads_not_cleared", "backward"),
    slow(LOOP, "not_cleared_from_step_60", 160, "grads_not_cleared", "backward"),
    slow(LOOP, "not_cleared_by_hand", 20, "grads_not_cleared", None),
    slow(LOOP, "critic_not_cleared", 20, "grads_not_cleared", None),
    (LOOP, "never_steps", 160, "no_update", "never_steps"),
    slow(LOOP, "stops_stepping", 180, "no_update", None),
    slow(LOOP, "generator_never_steps", 160, "no_update", None),
    slow(LOOP, "updates_copies_by_hand", 160, "no_update", None),
    (LOOP, "cleared_before_the_update", 30, "no_update", "cleared"),
    slow(LOOP, "zeroed_before_the_update", 30, "no_update", "cleared"),
    (LOOP, "detached_encoder", 20, "no_gradient", "detached_encoder"),
    slow(LOOP, "detached_branch", 20, "no_gradient", "detached_branch"),
    slow(LOOP, "encoder_under_no_grad", 20, "no_gradient", "encoder_under_no_grad"),
    (LOOP, "reentrant_checkpoint", 20, "no_gradient", "reentrant_checkpoint"),
    slow(LOOP, "loss_made_anew", 20, "no_gradient", None),
    (LOOP, "optimizer_of_a_copy", 60, "no_gradient", None),
    (LOOP, "stuck_in_eval", 40, "eval_mode", None),
    slow(LOOP, "stuck_in_eval_with_only_dropout", 40, "eval_mode", None),
    slow(LOOP, "stuck_in_eval_on_a_deep_model", 40, "eval_mode", None),
    (LOOP, "validated_in_train_mode", 45, "train_mode", None),
    slow(LOOP, "validated_in_train_mode_on_a_deep_model", 45, "train_mode", None),
    (LOOP, "scaled_norm_clipped", 10, "scaled_clipping", "scaled_norm"),
    slow(LOOP, "scaled_values_clipped", 10, "scaled_clipping", None),
    slow(LOOP, "unscaled_too_late", 10, "scaled_clipping", None),
    (LOOP, "decays_on_every_batch", 120, "lr_schedule", "schedule"),
    slow(LOOP, "milestones_on_every_batch", 140, "lr_schedule", "schedule"),
    (LOOP, "cosine_on_every_batch", 40, "lr_schedule", "schedule"),
    slow(LOOP, "chained_decay_on_every_batch", 40, "lr_schedule", "schedule"),
    slow(LOOP, "schedule_runs_out", 120, "lr_schedule", "schedule"),
    slow(LOOP, "warm_up_never_stepped", 70, "lr_schedule", None),
    (LOSS, "softmax_through_views", 10, "loss_input", "softmax_through_views"),
    slow(LOSS, "softmax_with_soft_targets", 10, "loss_input", None),
    slow(LOSS, "softmax_under_a_scaler", 10, "loss_input", None),
    slow(LOSS, "sigmoid_into_a_module", 10, "loss_input", None),
    (LOSS, "logits_into_nll", 100, "loss_input", "logits_into_nll"),
    slow(LOSS, "probabilities_into_nll", 10, "loss_input", None),
    slow(LOSS, "log_softmax_over_the_batch", 10, "loss_input", None),
    slow(LOSS, "logits_into_ctc", 10, "loss_input", None),
    (LOSS, "column_against_a_row", 10, "loss_broadcast", "column_against_a_row"),
    slow(LOSS, "row_against_a_column", 10, "loss_broadcast", None),
    (LOSS, "output_as_the_target", 10, "loss_broadcast", None),
    slow(LOSS, "broadcast_under_autocast", 10, "loss_broadcast", None),
    (LOSS, "same_order_again", 20, "repeated_data", "loader"),
    (LOSS, "workers_share_a_seed", 20, "repeated_data", "stream"),
    (LOSS, "shuffled_labels", 600, "not_learning", None),
    slow(LOSS, "shuffled_labels_accumulated", 600, "not_learning", None),
]

LOOK_ALIKES = [
    (LOOP, "accumulation", 20),
    (LOOP, "cleared_through_data", 20),
    slow(LOOP, "cleared_in_place", 20),
    slow(LOOP, "loss_network_that_no_optimizer_holds", 60),
    (LOOP, "long_accumulation", 320),
    slow(LOOP, "by_hand_beside_an_optimizer", 160),
    (LOOP, "gradients_of_the_input", 160),
    slow(LOOP, "importance_after_training", 180),
    slow(LOOP, "module_that_does_not_run", 20),
    (LOOP, "experts_and_dropped_layers", 160),
    slow(LOOP, "frozen_layers", 20),
    slow(LOOP, "teacher_that_follows_by_average", 20),
    (LOOP, "frozen_norms", 45),
    slow(LOOP, "nothing_that_modes_change", 45),
    slow(LOOP, "teacher_in_train_mode", 45),
    (LOOP, "samples_of_a_gan", 200),
    slow(LOOP, "one_recalibration", 45),
    slow(LOOP, "monte_carlo_dropout", 45),
    slow(LOOP, "unscaled_first", 10),
    (LOOP, "threshold_times_the_scale", 10),
    (LOOP, "warm_up_and_decay_to_zero", 200),
    slow(LOOP, "cosine_that_the_job_stops_stepping", 60),
    slow(LOOP, "fine_tuned_by_a_new_optimizer", 100),
    slow(LOOP, "cyclic", 250),
    slow(LOOP, "warm_restarts", 150),
    slow(LOOP, "cosine_over_a_single_long_epoch", 200),
    slow(LOOP, "decays_on_every_epoch", 200),
    slow(LOSS, "soft_targets", 10),
    (LOSS, "log_of_a_mixture", 10),
    slow(LOSS, "log_softmax_twice", 10),
    slow(LOSS, "log_softmax_through_views", 10),
    slow(LOSS, "focal", 10),
    slow(LOSS, "scalar_target", 10),
    slow(LOSS, "scalar_as_the_input", 10),
    slow(LOSS, "target_for_each_example", 10),
    (LOSS, "pairwise_by_hand", 10),
    slow(LOSS, "workers_with_own_seeds", 20),
    slow(LOSS, "full_batch", 30),
    slow(LOSS, "no_shuffling", 30),
    (LOSS, "validation_in_one_order", 40),
    slow(LOSS, "long_warm_up", 500),
    slow(LOSS, "falls_slowly", 600),
    slow(LOSS, "rewards_grow", 200),
    slow(LOSS, "rewards_of_a_gaussian_grow", 200),
    slow(LOSS, "episodes_grow_longer", 80),
    slow(LOSS, "values_grow", 200),
    slow(LOSS, "large_first_gradients", 40),
    (LOSS, "adapter_that_starts_at_zero", 100),
    (LOSS, "converged_lbfgs", 100),
]


@pytest.mark.parametrize(("script", "case", "steps", "rule", "mark"), BUGS)
def test_a_bug_gets_one_warning_with_its_line(jobs, script, case, steps, rule, mark):
    (found,) = serious(jobs.recorded(script, case, steps).recording)
    assert (found["rule"], found["severity"]) == (rule, "warning")
    if mark:
        assert found["source"] == marked_line(JOBS / script, mark)
    elif rule != "not_learning":
        assert found["source"].startswith(str(JOBS))


@pytest.mark.parametrize(("script", "case", "steps"), LOOK_ALIKES)
def test_a_healthy_job_that_looks_like_a_bug_raises_nothing(jobs, script, case, steps):
    assert rows("violations", jobs.recorded(script, case, steps).recording) == []


@pytest.mark.parametrize(
    ("case", "rule"), [("unused_output", "no_gradient"), ("eval_from_the_start", "eval_mode")]
)
def test_what_may_well_be_meant_is_only_information(jobs, case, rule):
    (found,) = rows("violations", jobs.recorded(LOOP, case, 45).recording)
    assert (found["rule"], found["severity"]) == (rule, "info")


@pytest.mark.parametrize(
    ("case", "severity"), [("policy_wears_as_it_trains", "info"), ("policy_worn_from_the_start", "warning")]
)
def test_units_that_a_policy_loses_as_it_trains_are_only_information(jobs, case, severity):
    found = rows("violations", jobs.recorded(LOSS, case, 70, every=1).recording)
    assert {(row["rule"], row["severity"]) for row in found} >= {
        ("dead_units", severity),
        ("saturated", severity),
    }
    assert {row["severity"] for row in found} == {severity}


def test_a_first_group_that_is_frozen_is_no_fault_of_the_schedule(jobs):
    found = rows("violations", jobs.recorded(LOOP, "first_group_frozen", 80).recording)
    assert "lr_schedule" not in {row["rule"] for row in found}


def test_the_parameters_that_are_not_cleared_are_named(jobs):
    (found,) = serious(jobs.recorded(LOOP, "head_not_cleared", 10).recording)
    assert "The gradients of 2.weight and 2.bias that" in found["message"]


def test_a_recheck_clears_a_bug_that_has_gone(jobs):
    found = rows("violations", jobs.recorded(LOOP, "not_cleared_until_step_60", 160).recording)
    assert [row["severity"] for row in found if row["rule"] == "grads_not_cleared"] == ["info"]


@pytest.mark.parametrize(
    "case",
    [
        "rate_that_grows_too_high",
        "rate_far_too_high",
        slow("regression_diverges"),
        "weighted_regression_diverges",
    ],
)
def test_a_rate_that_is_far_too_high_is_the_one_cause(jobs, case):
    found = serious(jobs.recorded(LOSS, case, 300).recording)
    assert found[0]["rule"] == "diverging"
    assert "learning rate" in found[0]["message"]
    assert {row["cause"] for row in found} == {"The run has diverged"}


@pytest.mark.parametrize(
    ("script", "case", "before", "steps", "rule"),
    [
        (LOOP, "stuck_in_eval", 25, 30, "eval_mode"),
        slow(LOOP, "never_cleared", 5, 20, "grads_not_cleared"),
        slow(LOOP, "never_steps", 5, 160, "no_update"),
        slow(LOOP, "reentrant_checkpoint", 5, 20, "no_gradient"),
        slow(LOOP, "scaled_norm_clipped", 5, 10, "scaled_clipping"),
        slow(LOOP, "decays_on_every_batch", 120, 40, "lr_schedule"),
        slow(LOOP, "milestones_on_every_batch", 210, 20, "lr_schedule"),
        slow(LOSS, "logits_into_nll", 5, 10, "loss_input"),
        slow(LOSS, "order_never_set", 25, 20, "repeated_data"),
        slow(LOSS, "workers_share_a_seed", 5, 20, "repeated_data"),
        slow(LOSS, "far_above_chance", 100, 100, "diverging"),
    ],
)
def test_a_bug_is_found_after_a_late_attach(jobs, script, case, before, steps, rule):
    job = jobs.live(case, script, pause=0.002).steps(before)
    assert rule in {row["rule"] for row in serious(job.pid, "--steps", steps)}


@pytest.mark.parametrize(("script", "case"), [(LOSS, "logits_into_nll"), slow(LOOP, "detached_encoder")])
def test_the_checks_change_no_number(jobs, script, case):
    assert jobs.recorded(script, case, 15).losses() == jobs.unwatched(script, case, 15)


def test_a_rate_100_times_too_high_is_named_though_the_loss_comes_back(jobs):
    (found,) = serious(jobs.recorded(LOSS, "rate_100_times_too_high", 30).recording)
    assert (found["rule"], found["step"]) == ("update_too_large", 0)
    assert "learning rate (0.1)" in found["message"]


def test_batches_that_cannot_be_read_do_not_count_as_compared(jobs):
    job = jobs.recorded(LOSS, "workers_with_opaque_batches", 20)
    assert "workers are not compared" in tmon("violations", job.recording).stderr
