"""A finding claims what was seen, and the last steps are checked too."""

import pytest

from harness import drain, serious
from tmon.events.numerics import BatchFacts
from tmon.feed.request import Request
from tmon.readers.recordings.source import Recording

SCRIPT = "nan_evidence.py"


def errors(job):
    return [row for row in serious(job.recording) if row["severity"] == "error"]


@pytest.mark.parametrize(
    ("case", "rule"),
    [
        ("spike_in_a_micro_batch", "loss_spike"),
        ("spike_in_a_large_micro_batch", "loss_spike"),
        ("nan_in_a_micro_batch", "non_finite"),
    ],
)
def test_the_guilty_micro_batch_is_the_one_that_is_described(jobs, case, rule):
    (found,) = [row for row in serious(jobs.recorded(SCRIPT, case, 45).recording) if row["rule"] == rule]
    assert found["step"] == 40
    assert "input of micro-batch 3 of 4 had" in found["message"]


@pytest.mark.parametrize(("limit", "is_described"), [("loss_limit", False), ("grad_norm_limit", True)])
def test_the_norm_of_the_gradients_is_held_to_its_own_limit(jobs, limit, is_described):
    job = jobs.recorded(SCRIPT, "steady_with_a_large_gradient", 6, every=1, **{limit: 10.0})
    assert any(isinstance(each, BatchFacts) for each in drain(Recording(str(job.recording)))) == is_described


def test_a_fault_on_every_step_is_counted_in_full_from_few_facts(jobs):
    job = jobs.recorded(SCRIPT, "no_labels_on_any_step", 150)
    (found,) = errors(job)
    assert "struck 150 times, last at step 149" in found["message"]


@pytest.mark.parametrize(
    ("case", "tensor"),
    [("weight_spoilt_at_the_end", "0.weight.param_value"), ("buffer_spoilt_at_the_end", "statistics.buffer")],
)
@pytest.mark.parametrize("steps", [None, 300])
def test_a_nan_in_the_last_unchecked_steps_is_found(jobs, case, tensor, steps):
    job = jobs.fork(SCRIPT, case, "--steps", 300, request=Request(steps=steps), record=True).wait()
    (found,) = errors(job)
    assert (found["rule"], found["tensor"]) == ("non_finite", tensor)
    assert found["step"] <= 298 <= found["last_step"]


@pytest.mark.parametrize("budget_pct", [1, 0.001])
def test_a_skipped_batch_is_found_as_the_next_is_drawn(jobs, budget_pct):
    (found,) = errors(jobs.recorded(SCRIPT, "skips_a_batch_of_its_loader", 45, budget_pct=budget_pct))
    assert (found["step"], found["phase"], found["weights_harmed"]) == (30, "data", False)
    assert "struck" not in found["message"]


def test_weights_that_are_updated_from_autograd_grad_are_seen_to_be_harmed(jobs):
    (found,) = errors(jobs.recorded("traced.py", "updates_by_autograd_grad", 40))
    assert (found["rule"], found["step"], found["weights_harmed"]) == ("non_finite", 30, True)
