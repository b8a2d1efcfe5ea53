"""The rules on tokens, on models that are written by hand and have no tokenizer."""

import pytest

import tmon
from harness import JOBS, marked_line, rows, serious, slow
from lag import lagging, needs_compiler
from tmon.report.coverage import checks
from unharmed.comparison import WAYS, differences, outcome_of, probe_faults

pytestmark = pytest.mark.long
SCRIPT = "language.py"
KINDS = ("labels", "padding", "attention", "validation")
# The budget is spent from the start, as it may be on a busy machine.
NO_CREDIT = {"budget_pct": 0.001}


def states_of(job):
    return {
        each.kind: each.state for each in checks(tmon.open(job.recording)._run, None) if each.kind in KINDS
    }


@pytest.mark.parametrize(
    ("case", "rule", "words"),
    [
        ("pad_is_eos+masked_by_id", "eos_not_trained", "never a target"),
        ("shifted_twice", "label_shift", "shifted twice"),
        ("fused+shifted_twice", "label_shift", "shifted twice"),
        ("padding_in_loss", "padding_in_loss", "of the targets are padding"),
        ("truncated", "rows_without_labels", "length limit of 24 tokens"),
        ("double_bos", "double_bos", "two start tokens"),
        ("left+no_mask", "padding_attended", "stands before them"),
        ("wide", "padding_waste", "of each step"),
        ("sees_future+no_mask", "attention_leak", "lets it through is blocks.1."),
        ("packed+documents_mix", "attention_leak", "documents see each other"),
        ("new_token+frozen", "untrained_tokens", "1 added token whose rows of embed"),
        slow("fused+pad_is_eos+masked_by_id", "eos_not_trained", "never a target"),
        slow("compiled+pad_is_eos+masked_by_id", "eos_not_trained", "never a target"),
        slow("masked_lm+no_mask", "padding_attended", "not causal"),
        slow("sees_future+checkpointed", "attention_leak", "lets it through is blocks.1."),
        slow("sees_future+frozen+autocast", "attention_leak", "lets it through is blocks.1."),
    ],
)
def test_a_mistake_is_one_finding_within_ten_steps_and_leads_to_a_row(jobs, case, rule, words):
    job = jobs.recorded(SCRIPT, case, 10, **NO_CREDIT)
    (found,) = serious(job.recording)
    assert found["rule"] == rule
    assert words in found["message"]
    shown = rows("batch", job.recording, "--step", found["step"])
    assert (found["micro_batch"], found["row"]) in [(each["micro_batch"], each["row"]) for each in shown]


def test_a_wrong_shift_is_found_at_the_line_of_the_loss(jobs):
    (found,) = serious(jobs.recorded(SCRIPT, "not_shifted", 10).recording)
    assert (found["rule"], found["source"]) == ("label_shift", marked_line(JOBS / SCRIPT, "not_shifted"))


def test_the_row_of_a_finding_shows_the_mistake(jobs):
    job = jobs.recorded(SCRIPT, "truncated", 10)
    (found,) = serious(job.recording)
    (row,) = (
        each for each in rows("batch", job.recording, "--step", found["step"]) if each["row"] == found["row"]
    )
    assert (row["tokens"], row["trained_tokens"]) == (24, 0)


@pytest.mark.parametrize(("case", "severities"), [("accumulates", ["info"]), ("accumulates+by_tokens", [])])
def test_a_mean_of_means_is_noted(jobs, case, severities):
    found = rows("violations", jobs.recorded(SCRIPT, case, 10).recording)
    assert [each["severity"] for each in found if each["rule"] == "token_weights"] == severities


@pytest.mark.parametrize("case", ["validation_leak", slow("validation_leak_without_loader")])
def test_validation_rows_that_are_trained_on_are_found(jobs, case):
    (found,) = serious(jobs.recorded(SCRIPT, case, 22, **NO_CREDIT).recording)
    assert found["rule"] == "validation_leak"


ALL = dict.fromkeys(KINDS[:3], "done")
NO_ATTENTION = ALL | {"attention": "blind"}


@pytest.mark.parametrize(
    ("case", "states"),
    [
        ("validates+rarely_truncated+new_token", ALL | {"validation": "done"}),
        ("left+pad_is_eos+frozen+validates_on_training_loader", ALL),
        ("no_mask+prefix_lm+reference", ALL),
        ("left+masks_inside+weighted", ALL),
        ("packed+fused", ALL),
        ("masked_lm+masks_inside", {"padding": "done"}),
        ("side_loss", NO_ATTENTION),
        ("shifts_its_embeddings", NO_ATTENTION),
        slow("validates_on_both", ALL | {"validation": "done"}),
        slow("shifts_its_ids", ALL),
        slow("shifted_by_loader", ALL),
        slow("no_mask+pad_is_eos", NO_ATTENTION),
        slow("compiled", NO_ATTENTION),
        slow("two_heads", {"padding": "done"}),
        slow("classifier", {"padding": "done"}),
    ],
)
def test_a_look_alike_is_quiet_and_only_what_was_checked_is_claimed(jobs, case, states):
    job = jobs.recorded(SCRIPT, case, 14)
    assert serious(job.recording) == []
    assert probe_faults(job) == []
    assert states_of(job) == states


def test_a_job_without_tokens_claims_none_of_these_checks(jobs):
    assert states_of(jobs.recorded("healthy.py", "relu_mlp", 10)) == {}


@pytest.mark.parametrize("at", [5.5, slow(6.1), slow(6.9)])
def test_a_mistake_is_found_after_a_late_attach(jobs, at):
    (found,) = serious(jobs.joined_late(SCRIPT, "sees_future", 17, at=at).recording)
    assert (found["rule"], found["module"]) == ("attention_leak", "blocks.1")


@pytest.mark.parametrize(
    ("case", "way"),
    [
        ("sees_future+accumulates+new_token+frozen+validation_leak", "record"),
        slow("not_shifted+checkpointed+autocast", "every"),
        slow("packed+documents_mix+fused", "small-budget"),
        slow("compiled+shifted_twice", "record"),
    ],
)
def test_a_job_is_unharmed(jobs, case, way):
    alone = outcome_of(jobs.fork(SCRIPT, case), 240)
    watched = outcome_of(jobs.fork(SCRIPT, case, request=WAYS[way].request, record=True), 240)
    assert alone.code == 0
    assert differences(alone, watched) == []


@pytest.mark.slow
@needs_compiler
def test_mistakes_are_found_on_a_gpu_without_waiting_for_it(jobs):
    case = "sees_future+new_token+frozen+validation_leak"
    job = lagging(jobs, SCRIPT, case, 24, "--runs-ahead")
    assert {each["rule"] for each in serious(job.recording)} == {
        "attention_leak",
        "untrained_tokens",
        "validation_leak",
    }
