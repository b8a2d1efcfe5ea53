import re

import pytest

from harness import DEVICE, rows, serious, tmon
from tmon.feed.request import Ignore

SILENT = {
    "dead_channels": ("dead_units", "2.output"),
    "stuck_in_bfloat16": ("weight_stuck", "blocks.1.0.weight.param_value"),
    "forgotten_head": ("not_in_optimizer", "head.weight"),
    "saturated_tanh": ("saturated", "blocks.1.output"),
    "nearly_overflowing": ("near_overflow", "blocks.0.output"),
    "deep_sigmoids": ("vanishing_grad", None),
    "huge_rate": ("update_too_large", None),
    "spiking_loss": ("loss_spike", None),
}
HEALTHY = ("transformer", "resnet", "lstm", "ctc", "relu_mlp", "overflowing_scaler", "oddities")
HEALTHY += ("cross_validation", "confident_sigmoid", "wasserstein")


@pytest.mark.parametrize("every", [1, None])
@pytest.mark.parametrize("case", SILENT)
def test_a_fault_that_keeps_every_value_finite_is_found(jobs, case, every):
    rule, tensor = SILENT[case]

    def has_fault(found):
        return any(row["rule"] == rule and tensor in (None, row["tensor"]) for row in found)

    job = jobs.recorded("faults.py", case, 100 if every else 300, every=every)
    if DEVICE == "cuda" and not every and not has_fault(serious(job.recording)):
        # A sample takes as long as several of these steps there, so the default budget may pay for too few.
        # tmon must then give no all-clear, and find the fault with a larger one.
        said = tmon("violations", job.recording).stdout
        assert serious(job.recording) or re.search("Too early for: [^.]*dead or stuck layers", said)
        job = jobs.recorded("faults.py", case, 300, budget_pct=30)
    found = serious(job.recording)
    assert has_fault(found), found
    assert {row["severity"] for row in found} == {"warning"}


def test_dead_units_are_counted_in_a_convolutions_channels(jobs):
    (found,) = serious(jobs.recorded("faults.py", "dead_channels", 10, every=1).recording)
    assert (found["dim"], found["count"], found["total"]) == (1, 11, 16)


def test_a_rule_can_be_switched_off_for_some_tensors(jobs):
    job = jobs.recorded(
        "faults.py", "forgotten_head", 10, every=1, ignores=(Ignore("not_in_optimizer", "*.bias"),)
    )
    assert [row["tensor"] for row in serious(job.recording)] == ["head.weight"]


def test_declared_limits_are_counted_in_real_channels_without_drawing_random_numbers(jobs):
    job = jobs.recorded("faults.py", "declared_limits", 6, every=1)
    found = {row["rule"]: (row["count"], row["total"], row["limit"]) for row in serious(job.recording)}
    assert found == {
        "max_abs": (3, 24, 10),
        "max_positive": (2, 24, 0.95),
        "min_positive": (1, 24, 0.05),
        "abs_limit": (2, 24, 50),
        "whitening": (None, None, 3),
    }
    assert job.losses() == jobs.unwatched("faults.py", "declared_limits", 6)


@pytest.mark.long
@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_job_raises_nothing_in_500_steps_and_keeps_its_losses(jobs, case):
    job = jobs.recorded("healthy.py", case, 500, every=1)
    assert rows("violations", job.recording) == []
    assert job.losses()[:60] == jobs.unwatched("healthy.py", case, 60)


@pytest.mark.parametrize("case", HEALTHY)
def test_a_hunt_raises_nothing_on_a_healthy_job(jobs, case):
    job = jobs.recorded("healthy.py", case, 25, hunt=True)
    assert rows("violations", job.recording) == []
    assert "fault" not in job.stderr.read_text()
