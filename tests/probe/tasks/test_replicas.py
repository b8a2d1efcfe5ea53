"""Replicas that no wrapper keeps equal are seen to drift, and shards and ensembles raise nothing."""

import pytest

from harness import JOBS, marked_line, rows, slow, tmon, wait_for

SCRIPT = "replicas.py"


def drifts(source, *options):
    """One rank may also be the slower on a busy machine."""
    return [row for row in rows("violations", source, *options) if row["rule"] == "ranks_differ"]


@pytest.mark.parametrize(
    ("case", "parameter", "reason"),
    [
        slow("never_broadcast", "0.weight", "the same gradients"),
        slow("scheduler_on_rank_0", "0.weight", "were equal before"),
        slow("clipped_on_rank_0", "0.weight", "the same gradients"),
        ("copies_decay_on_rank_0", "2.weight", "were equal before"),
        slow("adapter_after_fully_shard", "0.down.weight", "FSDP does not manage"),
        slow("adapter_after_the_wrapper", "0.down.weight", "FSDP does not manage"),
    ],
)
def test_replicas_that_drift_are_an_error(jobs, case, parameter, reason):
    (found,) = drifts(jobs.recorded(SCRIPT, case, 12, every=5).recording)
    assert (found["severity"], found["source"]) == ("error", marked_line(JOBS / SCRIPT, "update"))
    assert parameter in found["message"]
    assert reason in found["message"]


@pytest.mark.parametrize(
    "case",
    [
        slow("averaged_by_hand"),
        "local_sgd_after_a_shared_warm_up",
        slow("ensemble"),
        slow("sweep_of_learning_rates"),
        "tensor_parallel",
        slow("adapter_before_fully_shard"),
        slow("adapter_before_the_wrapper"),
        slow("own_expert_that_the_wrapper_ignores"),
    ],
)
def test_ranks_that_agree_or_differ_on_purpose_raise_nothing(jobs, case):
    assert drifts(jobs.recorded(SCRIPT, case, 22, every=5).recording) == []


@pytest.mark.slow
def test_what_fully_shard_may_have_been_told_to_ignore_is_only_information(jobs):
    (found,) = drifts(jobs.recorded(SCRIPT, "own_expert_that_fully_shard_ignores", 7, every=5).recording)
    assert found["severity"] == "info"


@pytest.mark.slow
@pytest.mark.parametrize("case", ["never_broadcast", "copies_decay_on_rank_0"])
def test_replicas_that_have_already_drifted_are_found_after_a_late_attach(jobs, case):
    job = jobs.fork(SCRIPT, case, "--pause", 0.02).steps(10)
    # The ranks are attached to one after the other, so a first look may have no step in common.
    (found,) = wait_for(lambda: drifts(job.pid, "--steps", 60, "--every", 5), 180)
    assert found["severity"] == "error"


@pytest.mark.slow
@pytest.mark.parametrize("case", ["copies_decay_on_rank_0", "adapter_after_fully_shard"])
def test_reading_replicas_changes_no_number(jobs, case):
    assert jobs.recorded(SCRIPT, case, 7, every=2).losses() == jobs.unwatched(SCRIPT, case, 7)


@pytest.mark.slow
def test_replicas_that_cannot_be_judged_without_their_batches_get_a_note(jobs):
    job = jobs.recorded(SCRIPT, "never_broadcast_under_compiled_autograd", 7, every=5)
    assert "equal gradients and different weights" in tmon("violations", job.recording).stderr
