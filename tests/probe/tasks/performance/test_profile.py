"""The module profile, against known sleeps and an independent count of bytes."""

import json
import statistics

import pytest

from harness import reads_real_clocks, rows
from lag import lagging, needs_compiler
from recordings import recorded_events
from tmon.events import MemorySplit, Profile
from tmon.probe.tasks.profile.robust_mean import Timing, robust_mean

pytestmark = pytest.mark.long
TOP = "<top-level>"
EVERY_STEP = {"profile": True, "steps": 9}


def events(job, kind):
    return [event for event in recorded_events(job.recording) if isinstance(event, kind)]


def profile(job):
    return {cost.module: cost for cost in events(job, Profile)[-1].modules}


@reads_real_clocks
def test_each_module_has_its_own_sleeps_and_its_parent_has_them_all(jobs):
    job = jobs.recorded("timed.py", "sleeps_with_accumulation", 10, **EVERY_STEP)
    costs, last = profile(job), events(job, Profile)[-1]
    lines = (job.folder / "taken.jsonl").read_text().splitlines()[last.step + 1 - last.steps : last.step + 1]
    slept = {name: [json.loads(line)[name] for line in lines] for name in json.loads(lines[0])}
    assert list(costs) == [TOP, "blocks", "blocks.0", "blocks.1"]
    assert [cost.calls for cost in costs.values()] == [2, 0, 2, 2]
    a, b, top = costs["blocks.0"], costs["blocks.1"], costs[TOP]
    found = (a.forward_s, a.backward_s, b.forward_s, b.backward_s, top.self_s)
    for name, seconds in zip(("a forward", "a backward", "b forward", "b backward", "own forward"), found):
        # A sleep that a busy host has prolonged is left out of the mean.
        assert min(slept[name]) - 0.0005 < seconds < statistics.mean(slept[name]) + 0.008, name
    assert top.forward_s + top.backward_s == pytest.approx(a.self_s + b.self_s + top.self_s, abs=1e-6)
    assert (a.output_bytes, a.saved_bytes) == (2 * 8 * 4, 2 * 8 * 4)


@pytest.mark.parametrize(
    ("timings", "mean"),
    [
        ([(1.0, 1, 8), (1.2, 1, 8), (1.4, 1, 8)], 1.2),
        ([(7.0, 1, 8), (1.0, 1, 8), (5.0, 1, 8), (1.2, 1, 8), (4.0, 1, 8)], 1.1),  # Most were interrupted.
        ([(1.0, 1, 8), (3.0, 1, 16), (9.0, 1, 16)], 2.0),  # Longer batches take longer.
        ([(1.0, 1, 0), (4.0, 4, 0), (4.0, 1, 0)], 2.5),  # So do more calls.
    ],
)
def test_the_mean_leaves_out_interrupted_steps_but_not_larger_ones(timings, mean):
    assert robust_mean([Timing(*timing) for timing in timings]) == pytest.approx(mean)


@reads_real_clocks
def test_the_first_steps_are_profiled_whatever_the_budget_and_a_hiccup_on_one_is_left_out(jobs):
    job = jobs.recorded("timed.py", "hiccups", 16, budget_pct=0.001)
    assert events(job, Profile)[-1].steps == 5
    assert profile(job)[TOP].forward_s < 0.025  # Every step has taken 0.05 or more.


@needs_compiler
@reads_real_clocks
def test_on_a_device_modules_have_its_time_and_not_the_hosts(jobs):
    costs = profile(lagging(jobs, "timed.py", "device_work", 10, "--op-us", 1, **EVERY_STEP))
    a, b = costs["blocks.0"], costs["blocks.1"]
    found = (a.forward_s, a.backward_s, b.forward_s, b.backward_s, costs[TOP].self_s)
    assert found == pytest.approx((0.004, 0.020, 0.012, 0.006, 0.008), abs=0.001)


def test_a_default_recording_has_the_bytes_that_torchs_own_hooks_count(jobs):
    job = jobs.recorded("timed.py", "blocks", 6)
    costs, counted = profile(job), json.loads((job.folder / "saved.json").read_text())
    assert {name: cost.saved_bytes for name, cost in costs.items() if cost.calls} == counted
    assert costs["layers.0.up"].output_bytes == 16 * 64 * 4
    block = 16 + 72 + (8 * 64 + 64) + (32 * 8 + 8)
    assert (costs["layers"].parameters, costs["head"].parameters, costs["embed"].trainable) == (
        2 * block,
        72,
        64,
    )
    weights = 2 * block + 64 + 2 * 8
    assert (costs[TOP].parameters, costs[TOP].trainable) == (weights, weights - 8)
    split = events(job, MemorySplit)[-1]
    assert (split.weights, split.gradients) == (4 * weights, 4 * (weights - 8))
    assert split.optimizer_state == 2 * split.gradients + 4 * 18  # Each parameter has its count of steps.
    assert split.activations == counted[TOP] + 16 * 8 * 4  # The loss keeps the output.


@pytest.mark.parametrize("case", ["checkpointed", "checkpointed_reentrant"])
def test_a_checkpointed_block_pays_for_its_recomputation_and_keeps_only_its_input(jobs, case):
    job = jobs.recorded("timed.py", case, 10, **EVERY_STEP)
    costs = profile(job)
    assert costs["layers.0"].backward_s > 0.03 > costs["layers.1"].backward_s
    inner = costs["layers.0.down"].backward_s
    assert inner is None if "reentrant" in case else inner < 0.02
    assert (costs["layers.0"].saved_bytes, costs["layers.0.up"].saved_bytes) == (16 * 8 * 4, 0)
    assert job.losses() == jobs.unwatched("timed.py", case, 10)


@pytest.mark.slow
def test_a_model_that_is_profiled_a_part_at_a_time_gets_the_same_figures(jobs):
    job = jobs.recorded("timed.py", "many_blocks", 36)
    costs, counted = profile(job), json.loads((job.folder / "saved.json").read_text())
    assert {name: cost.saved_bytes for name, cost in costs.items() if cost.calls} == counted
    assert {cost.calls for cost in costs.values()} == {0, 1}
    assert all(cost.forward_s > 0 < cost.backward_s for cost in costs.values())
    assert costs["layers.7.slow"].forward_s > 0.02 and costs["layers.31.slow"].backward_s > 0.03
    assert events(job, MemorySplit)[-1].gradients == 4 * costs[TOP].trainable
    assert job.losses() == jobs.unwatched("timed.py", "many_blocks", 36)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["many_checkpointed_blocks", "many_reentrant_blocks"])
def test_checkpointed_blocks_are_whole_in_a_profile_of_parts(jobs, case):
    costs = profile(jobs.recorded("timed.py", case, 36))
    assert {costs[f"layers.{at}"].saved_bytes for at in range(40)} == {16 * 8 * 4}
    assert costs["layers.7"].backward_s > 0.02 and costs["layers.31"].backward_s > 0.03


def test_a_live_job_is_profiled_on_request(jobs):
    job = jobs.live("blocks", "timed.py")
    found = {row["module"]: row for row in rows("profile", job.pid)}
    assert (found["layers.1.act"]["calls"], found["layers.1.act"]["saved_bytes"]) == (1, 16 * 32 * 4)
    assert found["layers.1"]["backward_s"] > 0
    job.finish()
