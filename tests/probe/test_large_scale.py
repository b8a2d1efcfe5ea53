"""What large-scale libraries do gives no false number and no false alarm, and what a job drops is freed."""

import pytest

from harness import drain, rows, serious
from tmon.events import Note
from tmon.readers.recordings.source import Recording

pytestmark = pytest.mark.long
JOBS = "large_scale.py"


def notes(job):
    return {event.topic: event.text for event in drain(Recording(job.recording)) if isinstance(event, Note)}


@pytest.mark.parametrize("case", ["freed_outputs", "freed_losses", "freed_and_scaled"])
def test_a_freed_output_is_no_loss(jobs, case):
    job = jobs.recorded(JOBS, case, 12)
    assert [row["loss"] for row in rows("steps", job.recording)] == [None] * 12
    assert serious(job.recording) == []
    assert "The loss is unknown" in notes(job)["loss"]


@pytest.mark.parametrize(
    "case",
    [
        "scaled_by_megatron",
        "some_main_grads",
        "overwritten_logits",
        "backward_in_forward",
        "offloaded_optimizer",
    ],
)
def test_the_loss_and_the_norm_are_those_that_the_job_prints(jobs, case):
    job = jobs.recorded(JOBS, case, 8, every=1)
    printed = [float(word) for word in job.stdout.read_text().split()]
    shown = [row[name] for row in rows("steps", job.recording) for name in ("loss", "grad_norm")]
    assert shown == pytest.approx(printed, rel=1e-5)
    assert serious(job.recording) == []


def test_logits_are_read_before_a_fused_loss_overwrites_them(jobs):
    job = jobs.recorded(JOBS, "overwritten_logits", 4, every=1)
    found = {row["tensor"]: row for row in rows("tensors", job.recording)}
    assert found["2.output"]["mean"] == pytest.approx(10, abs=0.5)


def test_gradients_that_are_reduced_after_backward_give_no_norm(jobs):
    job = jobs.recorded(JOBS, "reduced_main_grads", 8)
    assert [row["grad_norm"] for row in rows("steps", job.recording)] == [None] * 8
    assert "The gradient norm is unknown" in notes(job)["gradient norm"]


def test_packed_codes_are_not_read_as_floats(jobs):
    job = jobs.recorded(JOBS, "packed_codes", 8, every=1)
    assert serious(job.recording) == []
    found = {row["tensor"]: row for row in rows("tensors", job.recording)}
    assert found["1.weight.param_value"]["remark"].startswith("unread")
    assert found["0.0.weight.param_value"]["mean"] is not None


@pytest.mark.parametrize("case", ["drops_its_models", "drops_two_optimizers"])
def test_a_dropped_model_and_its_optimizers_are_freed(jobs, case):
    assert jobs.recorded(JOBS, case, 12).stdout.read_text().splitlines() == ["alive 0"] * 2


def test_a_tensor_that_no_module_holds_is_watched_and_can_still_be_swapped(jobs):
    job = jobs.recorded(JOBS, "swaps_tensors", 4, every=1)
    assert job.stdout.read_text() == "swapped\n"
    assert "prompt.param_grad" in [row["tensor"] for row in rows("tensors", job.recording)]
