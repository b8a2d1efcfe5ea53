"""Updates that achieve nothing, lost optimizer state and collapsed experts each get one finding."""

import pytest

import tmon
from harness import drain, rows, serious, slow
from tmon.events import ExpertLoad
from tmon.feed.request import Request
from tmon.readers.recordings.source import Recording
from unharmed.comparison import differences, outcome_of

pytestmark = pytest.mark.long
SCRIPT = "training_faults.py"
RULES = ("zero_gradient", "updates_lost", "state_reset", "expert_collapse")


# The case, its steps, its rule, and words of its message.
FAULTS = [
    ("equal_rewards", 60, "zero_gradient", "each group's rewards are equal"),
    slow("reward_breaks", 80, "zero_gradient", "from step 20 to"),
    slow("clamped_logits", 60, "zero_gradient", "a clamp"),
    ("rounds_away", 70, "updates_lost", "bfloat16"),
    slow("rounds_away_under_sgd", 70, "updates_lost", "bfloat16"),
    slow("rounds_away_after_warm_up", 100, "updates_lost", "2e-6"),
    slow("rounds_away_in_a_custom_optimizer", 70, "updates_lost", "bfloat16"),
    ("optimizer_in_the_loop", 12, "state_reset", "A new optimizer makes each update"),
    slow("count_is_overwritten", 300, "state_reset", "has stayed at 4"),
    ("collapse", 135, "expert_collapse", "In layers.1, 2 of 8 experts have taken 100%"),
    slow("collapse_of_fused_experts", 135, "expert_collapse", "1 of 2 layers"),
    slow("collapse_of_masked_experts", 135, "expert_collapse", "1 of 2 layers"),
    slow("collapse_under_top_1", 135, "expert_collapse", "1 of 2 layers"),
    slow("collapse_under_checkpointing", 135, "expert_collapse", "1 of 2 layers"),
]
HEALTHY = [
    ("sparse_rewards", 140),
    ("hinge_is_met", 100),
    slow("lbfgs_converges", 100),
    ("stochastic_rounding", 70),
    slow("kahan_summation", 135),
    slow("master_weights", 135),
    ("healthy_bfloat16", 70),
    slow("long_warm_up", 135),
    slow("decays_to_nothing", 135),
    slow("rare_words", 70),
    ("resumed_whole", 60),
    slow("next_fold", 60),
    slow("stages_of_a_schedule", 140),
    slow("fused_updates_are_skipped", 20),
    slow("first_layer_is_unfrozen", 140),
    slow("balanced_experts", 135),
    slow("early_collapse", 135),
    slow("soft_mixture", 135),
    slow("as_many_layers_as_classes", 135),
]


def findings_of(job):
    return [row for row in rows("violations", job.recording) if row["rule"] in RULES]


def loads_of(job):
    return [event for event in drain(Recording(str(job.recording))) if isinstance(event, ExpertLoad)]


@pytest.mark.parametrize(("case", "steps", "rule", "words"), FAULTS)
def test_a_fault_gets_one_warning(jobs, case, steps, rule, words):
    (found,) = serious(jobs.recorded(SCRIPT, case, steps).recording)
    assert (found["rule"], found["severity"]) == (rule, "warning")
    assert words in found["message"]


@pytest.mark.parametrize(("case", "steps"), HEALTHY)
def test_a_look_alike_gets_no_finding(jobs, case, steps):
    job = jobs.recorded(SCRIPT, case, steps)
    assert findings_of(job) == []
    assert serious(job.recording) == []
    assert not [text for text in tmon.open(job.recording).caveats() if "switched off" in text]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("resumed_from_weights", "By step 40, the step count of AdamW"),
        ("resumed_without_the_scheduler", "The warm-up and the decay have started again"),
        slow("resumed_without_the_optimizer", "The optimizer has started again"),
    ],
)
def test_a_reset_that_may_be_meant_is_information(jobs, case, words):
    (found,) = findings_of(jobs.recorded(SCRIPT, case, 60))
    assert (found["rule"], found["severity"]) == ("state_reset", "info")
    assert words in found["message"]


def test_lost_updates_leave_no_finding_on_single_weights(jobs):
    found = rows("violations", jobs.recorded(SCRIPT, "rounds_away", 40, every=1).recording)
    assert [row["rule"] for row in found] == ["updates_lost"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "rule"),
    [
        ("equal_rewards", "zero_gradient"),
        ("rounds_away", "updates_lost"),
        ("optimizer_in_the_loop", "state_reset"),
        ("collapse", "expert_collapse"),
    ],
)
def test_a_fault_is_found_after_a_late_attach_on_a_small_budget(jobs, case, rule):
    job = jobs.joined_late(SCRIPT, case, 190, at=40.5, budget_pct=0.001)
    assert [row["rule"] for row in serious(job.recording)] == [rule]


@pytest.mark.slow
def test_a_hinge_that_was_met_before_the_attach_is_no_warning(jobs):
    assert serious(jobs.joined_late(SCRIPT, "hinge_is_met", 150, at=60.5).recording) == []


@pytest.mark.parametrize("case", ["collapse_of_fused_experts", slow("collapse_under_checkpointing")])
def test_each_token_counts_once_for_each_of_its_experts(jobs, case):
    first, second = loads_of(jobs.recorded(SCRIPT, case, 4))[0].layers
    assert second == ("layers.1", 32, [0, 0, 32, 0, 0, 32, 0, 0])
    assert (first.module, sum(first.counts)) == ("layers.0", 64)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["soft_mixture", "as_many_layers_as_classes"])
def test_a_model_that_routes_no_token_has_no_load(jobs, case):
    assert loads_of(jobs.recorded(SCRIPT, case, 4)) == []


@pytest.mark.parametrize(
    "case",
    [
        "rounds_away",
        "collapse_under_checkpointing",
        "generates_in_inference_mode",
        slow("collapse_of_fused_experts"),
        slow("equal_rewards"),
        slow("stochastic_rounding"),
        slow("optimizer_in_the_loop"),
    ],
)
def test_the_job_is_unharmed(jobs, case):
    arguments = SCRIPT, case, "--steps", 5 if case.startswith("generates") else 36
    alone = outcome_of(jobs.fork(*arguments), 240)
    assert alone.code == 0
    assert differences(alone, outcome_of(jobs.fork(*arguments, request=Request(), record=True), 240)) == []
