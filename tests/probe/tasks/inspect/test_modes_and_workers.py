"""A wrong mode, or workers that share a generator, gets one warning. The healthy look-alikes get none."""

import pytest

from harness import JOBS, marked_line, rows, serious, slow, tmon

pytestmark = pytest.mark.long
MODES = "mode_bugs.py"
WORKERS = "worker_bugs.py"


@pytest.mark.parametrize(
    ("case", "mark", "fix"),
    [
        ("attention_ignores_the_mode", "attention", "dropout_p=0.0"),
        ("functional_dropout", "functional", "training=self.training"),
        slow("functional_dropout_in_a_deep_model", "functional", "training=self.training"),
        slow("dropout_imported_by_name", "imported", "training=self.training"),
        slow("layer_made_in_forward", "made", "__init__"),
        ("layers_in_a_plain_list", "listed", "nn.ModuleList"),
        slow("one_batch_for_two_metrics", "functional", "training=self.training"),
        slow("drop_path_by_hand", "drop_path", "only if self.training"),
        slow("dropout_beside_sampling", "functional", "training=self.training"),
    ],
)
def test_dropout_in_eval_mode_is_found_at_its_line(jobs, case, mark, fix):
    (found,) = serious(jobs.recorded(MODES, case, 35).recording)
    assert (found["rule"], found["source"]) == ("dropout_in_eval", marked_line(JOBS / MODES, mark))
    assert fix in found["message"]


def test_dropout_in_eval_mode_is_found_after_a_late_attach(jobs):
    job = jobs.live("attention_ignores_the_mode", MODES, pause=0.002).steps(12)
    assert [row["rule"] for row in serious(job.pid, "--steps", 35)] == ["dropout_in_eval"]


@pytest.mark.parametrize(
    "case", ["one_batch_in_train_mode", slow("two_batches_in_train_mode"), "functional_dropout_in_train_mode"]
)
@pytest.mark.parametrize("budget_pct", [0.001, slow(1)])
def test_a_short_validation_in_train_mode_is_found_on_its_second_round(jobs, case, budget_pct):
    (found,) = serious(jobs.recorded(MODES, case, 25, budget_pct=budget_pct).recording)
    assert (found["rule"], found["step"], found["last_step"]) == ("train_mode", 10, 20)


@pytest.mark.parametrize(
    "case",
    [
        slow("left_in_eval_late"),
        slow("left_in_eval_with_functional_dropout"),
        slow("left_in_eval_by_calls_of_forward"),
        slow("left_in_eval_with_gradients_on"),
        "left_in_eval_beside_a_second_optimizer",
        "left_in_eval_inside_a_wrapper",
        slow("left_in_eval_until_the_next_epoch"),
    ],
)
def test_a_model_left_in_eval_mode_is_found_within_a_dozen_steps_on_any_budget(jobs, case):
    (found,) = serious(jobs.recorded(MODES, case, 162, budget_pct=0.001).recording)
    assert found["rule"] == "eval_mode"


def test_short_lapses_into_eval_mode_add_up_and_stay_a_warning(jobs):
    (found,) = serious(jobs.recorded(MODES, "left_in_eval_for_the_end_of_each_epoch", 75).recording)
    assert (found["rule"], found["step"]) == ("eval_mode", 20)
    assert "after 3 validations" in found["message"]


@pytest.mark.parametrize(
    "case",
    [
        "attention_heeds_the_mode",
        "variational",
        slow("samples_binary_units"),
        "generates_by_sampling",
        "monte_carlo_by_function",
        slow("monte_carlo_by_layer"),
        "interrupted_while_traced",
        "accuracy_on_the_training_batch",
        "conditions_on_itself",
        slow("preview_of_the_first_rows"),
        slow("acts_on_one_observation"),
    ],
)
def test_a_healthy_use_of_modes_raises_nothing(jobs, case):
    assert rows("violations", jobs.recorded(MODES, case, 65, budget_pct=0.001).recording) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "reason"),
    [("draws_on_another_thread", "Another thread"), ("has_its_own_profiler", "a profiler")],
)
def test_dropout_that_cannot_be_seen_does_not_count_as_checked(jobs, case, reason):
    job = jobs.recorded(MODES, case, 35)
    assert rows("violations", job.recording) == []
    assert reason in " ".join(tmon("violations", job.recording).stderr.split())


def data_findings(recording):
    """So small a job may also wait for its workers."""
    return [row for row in serious(recording) if row["rule"] != "data_bound"]


@pytest.mark.parametrize(
    ("case", "mark", "generator"),
    [
        ("generator_in_a_transform", "attribute", "dataset.dataset.transforms[0].random"),
        slow("generator_in_a_global", "global", "SHARED"),
        slow("generator_in_a_closure", "closure", "chooser"),
        slow("generator_in_the_collator", "collator", "generator"),
        slow("workers_get_a_constant_seed", "constant", "numpy.random"),
        ("same_draws_in_each_epoch", "by_id", "torch"),
    ],
)
def test_a_generator_that_workers_share_is_named_with_its_line(jobs, case, mark, generator):
    (found,) = data_findings(jobs.recorded(WORKERS, case, 30).recording)
    assert (found["rule"], found["source"]) == ("repeated_data", marked_line(JOBS / WORKERS, mark))
    assert f"from {generator} (" in found["message"]


@pytest.mark.slow
def test_equal_batches_are_found_also_if_they_hold_a_numpy_array_of_objects(jobs):
    (found,) = data_findings(jobs.recorded(WORKERS, "unsharded_stream_with_an_array_of_names", 20).recording)
    assert "give the same batches" in found["message"]


@pytest.mark.parametrize(
    "case",
    [
        "seeded_by_torch",
        slow("seeded_in_each_worker"),
        slow("generator_that_only_made_the_split"),
        slow("seeded_by_each_index"),
        slow("fixed_noise_in_validation"),
        slow("stream_with_a_shared_shuffle"),
    ],
)
def test_workers_with_their_own_random_numbers_raise_nothing(jobs, case):
    assert data_findings(jobs.recorded(WORKERS, case, 30).recording) == []


@pytest.mark.parametrize(
    ("script", "case"), [(MODES, "dropout_beside_sampling"), slow(WORKERS, "generator_in_a_transform")]
)
def test_reading_random_states_changes_no_number(jobs, script, case):
    assert jobs.recorded(script, case, 25).losses() == jobs.unwatched(script, case, 25)
