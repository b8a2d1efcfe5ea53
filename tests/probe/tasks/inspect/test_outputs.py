"""Bugs that show in a loss's targets, in the model's outputs or in the order of calls, and their look-alikes."""

import pytest

from harness import JOBS, marked_line, rows, serious, slow, tmon

pytestmark = pytest.mark.long
SCRIPT = "output_bugs.py"


# The case, its steps, its rule, the mark on the line to blame, and some words of the message.
BUGS = [
    ("labels_of_minus_1", 10, "loss_target", "labels_of_minus_1", "reach -1,"),
    slow("masks_of_255_under_a_scaler", 10, "loss_target", None, "reach 255,"),
    slow("labels_of_2_for_a_compiled_model", 10, "loss_target", None, "reach 2,"),
    ("half_too_short_for_ctc", 12, "loss_target", "ctc", "50% of 256 utterances"),
    (
        "squared_error_by_hand",
        10,
        "loss_broadcast",
        "squared_error_by_hand",
        "32x1, and its target, to 32x32",
    ),
    slow("absolute_error_by_hand", 10, "loss_broadcast", None, "written by hand"),
    slow("log_loss_by_hand_under_a_scaler", 10, "loss_broadcast", None, "written by hand"),
    slow("overlap_by_hand", 10, "loss_broadcast", "overlap_by_hand", "32x32x2x2"),
    slow("hinge_by_hand", 10, "loss_broadcast", None, "written by hand"),
    slow("weights_in_a_column", 10, "loss_broadcast", None, "written by hand"),
    ("inputs_all_zero", 110, "constant_output", None, "the rows of <top-level>.input are already equal"),
    ("softmax_over_one_value", 110, "constant_output", "squashed", "equal from the module squash on"),
    slow("compiled_model_that_ignores_its_input", 110, "constant_output", None, "the same output"),
    slow("images_all_black", 110, "constant_output", None, "already equal"),
    ("clipped_before_backward", 8, "idle_clipping", "clip_norm", "before backward"),
    slow("clipped_before_each_backward", 8, "idle_clipping", "clip_norm", "before backward"),
    slow("clipped_after_the_update", 8, "idle_clipping", "clip_norm", "after the update"),
    ("values_clipped_after_the_update", 8, "idle_clipping", None, "after the update"),
    slow("clipped_for_a_spent_generator", 8, "idle_clipping", None, "an empty list"),
    slow("compiled_model_clipped_too_early", 8, "idle_clipping", "clip_norm", "clipped to 1 "),
    ("without_backward", 110, "no_update", "without_backward", "SGD has stepped 100 times"),
    slow("backward_stops", 150, "no_update", "without_backward", "with no backward"),
    ("trunk_through_a_helper", 20, "no_gradient", None, "trunk.0 and trunk.2 ran"),
    slow("trunk_through_lists", 20, "no_gradient", "listed", "cut from the graph"),
    ("lstm_given_the_batch_first", 10, "batch_dim", "sequences", "(8x5)"),
    slow("attention_given_the_batch_first", 10, "batch_dim", "sequences", "(8x16)"),
    slow("subsampled_frames_given_the_batch_first", 10, "batch_dim", "sequences", "(8x16)"),
    slow("attention_after_a_layer_that_takes_the_batch_first", 10, "batch_dim", "sequences", "(8x16)"),
    slow("last_state_without_a_loader", 10, "batch_dim", "sequences", "(12x5)"),
]

LOOK_ALIKES = [
    ("smoothed_labels", 10),
    ("ignored_labels", 10),
    ("a_few_too_short_for_ctc", 20),
    ("energy_distance", 10),
    slow("ranked_against_a_memory", 10),
    slow("nearest_target", 10),
    slow("pairs_with_weights", 10),
    slow("pairs_on_purpose", 10),
    slow("as_many_classes_as_examples", 10),
    ("head_that_starts_as_zeros", 140),
    ("blank_phase_of_ctc", 140),
    slow("branch_that_starts_as_zeros", 220),
    slow("one_example_repeated", 140),
    slow("targets_far_from_zero", 140),
    slow("outputs_used_in_turn", 30),
    ("norm_read_after_the_update", 8),
    slow("clipped_before_and_after_backward", 8),
    ("two_optimizers_clipped_in_turn", 8),
    slow("clipped_in_a_closure", 8),
    slow("gradients_put_there", 110),
    ("weights_moved_without_gradients", 110),
    slow("transposed_for_the_layer", 10),
    ("time_first_data", 10),
    ("equal_sizes", 10),
    slow("micro_batches_as_long_as_the_batch", 10),
    slow("windows_as_long_as_the_batch", 10),
]


@pytest.mark.parametrize(("case", "steps", "rule", "mark", "words"), BUGS)
def test_a_bug_gets_one_warning_with_its_line(jobs, case, steps, rule, mark, words):
    (found,) = serious(jobs.recorded(SCRIPT, case, steps).recording)
    assert (found["rule"], found["severity"]) == (rule, "warning")
    assert words in found["message"]
    assert found["source"].startswith(marked_line(JOBS / SCRIPT, mark) if mark else str(JOBS))


@pytest.mark.parametrize(("case", "steps"), LOOK_ALIKES)
def test_a_healthy_job_that_looks_like_a_bug_raises_nothing(jobs, case, steps):
    assert rows("violations", jobs.recorded(SCRIPT, case, steps).recording) == []


@pytest.mark.parametrize(
    ("case", "rule", "words"),
    [
        ("half_of_the_outputs_unused", "unused_outputs", "16 inspected steps: 2 and 3."),
        slow("channel_unused", "unused_outputs", "16 inspected steps: 0 and 2."),
        slow("trunk_that_is_only_logged", "no_gradient", "does not depend on the output"),
    ],
)
def test_what_may_well_be_meant_is_only_information(jobs, case, rule, words):
    (found,) = rows("violations", jobs.recorded(SCRIPT, case, 24).recording)
    assert (found["rule"], found["severity"]) == (rule, "info")
    assert words in found["message"]


@pytest.mark.parametrize(
    ("case", "remark"),
    [
        ("one_example_at_a_time", "The outputs are not compared"),
        slow("equal_sizes", "which dim is the batch"),
    ],
)
def test_the_all_clear_says_what_could_not_be_checked(jobs, case, remark):
    assert remark in " ".join(tmon("violations", jobs.recorded(SCRIPT, case, 10).recording).stderr.split())


@pytest.mark.parametrize(
    ("case", "steps", "rule"),
    [
        slow("overlap_by_hand", 12, "loss_broadcast"),
        slow("softmax_over_one_value", 120, "constant_output"),
        slow("clipped_before_backward", 12, "idle_clipping"),
        ("without_backward", 120, "no_update"),
        slow("trunk_through_a_helper", 20, "no_gradient"),
        slow("lstm_given_the_batch_first", 12, "batch_dim"),
    ],
)
def test_a_bug_is_found_after_a_late_attach(jobs, case, steps, rule):
    job = jobs.live(case, SCRIPT, pause=0.002).steps(5)
    assert rule in {row["rule"] for row in serious(job.pid, "--steps", steps)}


def test_the_line_of_a_loss_is_found_after_a_late_attach(jobs):
    job = jobs.live("labels_of_minus_1", SCRIPT, pause=0).steps(5)
    sources = {row["source"] for row in serious(job.pid, "--steps", 12) if row["rule"] == "loss_target"}
    assert sources == {marked_line(JOBS / SCRIPT, "labels_of_minus_1")}


@pytest.mark.slow
def test_dead_units_keep_their_row_under_the_constant_output_that_they_cause(jobs):
    found = serious(jobs.recorded(SCRIPT, "all_units_dead", 110, every=4).recording)
    assert {row["rule"] for row in found} == {"constant_output", "dead_units"}
    assert {row["cause"] for row in found} == {"The model ignores its input"}


REPORTED = {
    **dict.fromkeys(("masks-to-255", "too-short-for-ctc"), "loss_target"),
    "features-all-ones": "constant_output",
    "dice-broadcast": "loss_broadcast",
    "attends-across-the-batch": "batch_dim",
    "clips-before-backward": "idle_clipping",
}


@pytest.mark.slow
@pytest.mark.parametrize("case", REPORTED)
def test_each_reported_example_gets_its_rule_and_its_fixed_twin_nothing(jobs, shared, case):
    for options, expected in (((), [REPORTED[case]]), (("--fixed",), [])):
        job = jobs.fork(shared / "jobs" / "reported.py", case, "--steps", 120, *options, record=True).wait()
        found = [row["rule"] for row in serious(job.recording)]
        assert [rule for rule in found if rule not in ("slowdown", "data_bound")] == expected
