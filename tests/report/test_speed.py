"""The split of the mean step by cause, on made-up events."""

import pytest

import tmon
from harness import ROOT, rows
from made_up import job, run_of, status, steps
from tmon.events import (
    Arithmetic,
    Compiled,
    Ended,
    Ending,
    Loader,
    LoadingLine,
    PassWaits,
    SampledTime,
    StackFrame,
    StackSamples,
    TokenCounts,
)
from tmon.report.speed.causes import mean_step
from tmon.rules.engine import judged_run
from tmon_tui.cause_lines import compiling_lines

PLAIN = {"data_s": 0.0, "forward_s": 0.1, "backward_s": 0.2, "optimizer_s": 0.05, "loop_s": 0.01, "gc_s": 0.0}
GPU = {"device_memory_bytes": 1 << 30}


def timed(rank=0, first=0, last=99, **changes):
    """Steps whose `seconds` and `other_s` follow from their phases."""
    fields = PLAIN | changes

    def total(number, *names):
        values = (fields.get(name) for name in names)
        return sum((value(number) if callable(value) else value) or 0.0 for value in values)

    phases = "data_s", "generate_s", "forward_s", "backward_s", "optimizer_s", "loop_s", "validation_s"
    derived = {
        "seconds": lambda number: total(number, *phases),
        "other_s": lambda number: total(number, "loop_s", "validation_s"),
    }
    return steps(first, last, rank, **derived | fields)


def at(line):
    return StackFrame("train.py", line, "main")


def sampled(*times):
    """Each is a phase, a kind, the seconds for each step, and a line."""
    return StackSamples(
        0, 100, tuple(SampledTime(p, k, 100 * s, 100 * s, at(line)) for p, k, s, line in times)
    )


def split(*events, world=1, rank=None):
    step = mean_step(run_of(*job(*events, world=world)), rank)
    seconds = [cause.seconds for cause in step.causes]
    assert seconds == sorted(seconds, reverse=True)
    assert sum(seconds) == pytest.approx(step.seconds)
    assert sum(cause.share for cause in step.causes) == pytest.approx(1)
    assert all(cause.advice for cause in step.causes)
    return {cause.cause: cause for cause in step.causes}


def assert_seconds(causes, **expected):
    found = {name: cause.seconds for name, cause in causes.items() if cause.seconds > 1e-9}
    assert found == pytest.approx({"compute": 0.3, "optimizer": 0.05, "other": 0.01} | expected)


def each_tenth(seconds, otherwise=None):
    return lambda number: otherwise if number % 10 else seconds


def test_causes_on_one_line_are_told_apart_by_the_librarys_function():
    times = (
        SampledTime("backward", "", 20.0, 20.0, at(8), library_function="Accelerator.backward"),
        SampledTime("loop", "", 1.0, 1.0, at(8), library_function="Trainer.log"),
        SampledTime("optimizer", "", 5.0, 5.0, at(9), inside="adam"),
    )
    causes = split(timed(), StackSamples(0, 100, times))
    assert [(causes[name].source, causes[name].function) for name in ("compute", "other", "optimizer")] == [
        ("train.py:8", "Accelerator.backward"),
        ("train.py:8", "Trainer.log"),
        ("train.py:9", None),
    ]


def test_phases_become_causes_with_their_lines():
    samples = sampled(("forward", "", 0.1, 10), ("backward", "", 0.2, 11), ("generate", "", 1.0, 5))
    causes = split(timed(data_s=0.02, generate_s=1.0, validation_s=each_tenth(4.0)), samples)
    assert_seconds(causes, data=0.02, generation=1.0, validation=0.4)
    assert [causes[name].source for name in ("generation", "compute", "data")] == [
        "train.py:5",
        "train.py:11",
        None,
    ]


def test_a_checkpoint_is_taken_out_of_the_validation_before_it_and_out_of_the_loop():
    samples = sampled(
        ("validation", "checkpoint", 0.3, 40), ("validation", "", 0.1, 30), ("loop", "checkpoint", 0.1, 50)
    )
    causes = split(timed(validation_s=each_tenth(4.0), loop_s=0.11), samples)
    assert_seconds(causes, checkpoint=0.4, validation=0.1)
    assert (causes["checkpoint"].source, causes["validation"].source) == ("train.py:40", "train.py:30")


def test_samples_never_take_more_than_their_phase_has():
    causes = split(timed(), sampled(("loop", "checkpoint", 5.0, 50), ("forward", "checkpoint", 0.1, 9)))
    assert {name: cause.seconds for name, cause in causes.items() if cause.seconds > 1e-9} == pytest.approx(
        {"compute": 0.3, "optimizer": 0.05, "checkpoint": 0.01}
    )


def test_collections_have_the_rows_time_in_the_phase_of_their_samples():
    causes = split(timed(loop_s=0.21, gc_s=0.2), sampled(("loop", "gc", 0.15, 70)))
    assert_seconds(causes, gc=0.2)
    assert causes["gc"].source == "train.py:70"


def test_the_part_of_a_collection_that_queued_work_hides_costs_a_gpu_nothing():
    causes = split(timed(gc_s=0.1, **GPU), sampled(("loop", "gc", 0.1, 70)))
    assert (causes["gc"].seconds, causes["compute"].seconds) == pytest.approx((0.01, 0.3))


def test_a_compilation_takes_in_its_own_collections():
    compiled = Compiled(0, "forward", "net.py", 7, (1.0,), 2.0, "size mismatch at index 1", "net.py:9")
    events = timed(forward_s=each_tenth(5.1, 0.1), compile_s=each_tenth(5.0), gc_s=each_tenth(1.0, 0.0))
    causes = split(events, compiled, sampled(("forward", "compile", 0.4, 10)))
    assert_seconds(causes, compile=0.5)
    assert causes["compile"].source == "net.py:9"
    assert "dynamic=True" in causes["compile"].advice


def test_the_advice_on_compute_leaves_out_what_the_job_does_already():
    assert (
        "bfloat16 autocast, torch.compile" in split(timed(), Arithmetic(0, dtype="float32"))["compute"].advice
    )
    facts = Arithmetic(0, dtype="bfloat16"), Compiled(0, "forward", "net.py", 7, (1.0,))
    assert "Try fused attention" in split(timed(), *facts)["compute"].advice


def test_padding_is_its_share_of_the_passes():
    causes = split(timed(), TokenCounts(0, 3, 0, "train.py:10", tokens=400, padding=300))
    assert_seconds(causes, padding=0.225, compute=0.075)
    assert (causes["padding"].source, causes["padding"].advice[:3]) == ("train.py:10", "75%")


def test_data_has_the_line_and_the_fix_of_its_form():
    loader = Loader(0, 2, 16, False, at(20), source="train.py:33")
    steady = split(timed(data_s=0.36), loader, LoadingLine(0, at(21), 0.9))["data"]
    assert (steady.source, "Raise num_workers to about 4" in steady.advice) == ("train.py:21", True)
    starts = split(timed(data_s=each_tenth(3.0, 0.0), epoch_wait_s=each_tenth(3.0)), loader)["data"]
    assert (starts.source, "persistent_workers=True" in starts.advice) == ("train.py:33", True)
    causes = split(timed(loop_s=0.51), sampled(("loop", "prefetch", 0.5, 22)))
    assert_seconds(causes, data=0.5)
    assert causes["data"].source == "train.py:22"


def test_a_rank_waits_in_backward_for_one_whose_forward_is_slow():
    events = timed(0, backward_s=0.6), timed(1, forward_s=0.5)
    causes = split(*events, world=2)
    assert_seconds(causes, communication=0.4)
    assert "waits for rank 1" in causes["communication"].advice
    assert_seconds(split(*events, world=2, rank=1), compute=0.7)


def test_a_sharded_rank_waits_in_forward_for_one_that_loads_slowly():
    causes = split(timed(0, forward_s=0.5), timed(1, forward_s=0.5), timed(2, data_s=0.4), world=3)
    assert causes["communication"].seconds == pytest.approx(0.4)
    assert "waits for rank 2" in causes["communication"].advice


def test_a_pipelines_stages_are_not_compared():
    assert_seconds(split(timed(0, loss=None), timed(1, backward_s=0.05), world=2))


def test_the_exchange_of_gradients_needs_no_other_rank_and_ignores_an_odd_step():
    waits = [PassWaits(0, slot, slot, seconds) for slot, seconds in enumerate([0.15, 9.0, 0.15, 0.15])]
    assert_seconds(split(timed(), *waits, world=8), communication=0.15, compute=0.15)


@pytest.mark.parametrize(
    ("idle", "expected"),
    [
        ((0.8, 1.0, 0.5), {"host": 0.245, "compute": 0.06, "other": 0.005}),
        ((0.0, 1.0, None), {}),
        ((0.5, 0.0, None), {"host": 0.05, "compute": 0.25}),
    ],
)
def test_the_host_gets_the_idle_share_of_each_phase(idle, expected):
    assert_seconds(split(timed(**GPU), PassWaits(0, 3, 0, 0.0, *idle)), **expected)


def test_a_forward_that_was_not_seen_is_compute_and_not_the_loops_own_code():
    causes = split(timed(forward_s=None, other_s=None, loop_s=0.11))
    assert causes["compute"].seconds == pytest.approx(0.31)


def test_the_mean_follows_a_live_run_past_the_steps_that_it_keeps():
    run = judged_run(most_steps=20)
    run.fold(job())
    for first in range(0, 100, 10):
        run.fold([timed(0, first, first + 9, data_s=lambda number: number / 100)])
        mean_step(run, None)
    run.fold([timed(0, 99, 99, data_s=1.99)])
    step = mean_step(run, None)
    assert (step.steps, step.causes[0].cause, step.causes[0].seconds) == (100, "data", pytest.approx(0.505))


def test_there_is_no_split_before_a_step_has_been_timed():
    assert mean_step(run_of(*job(steps(0, 0, seconds=None))), None) is None
    assert mean_step(run_of(*job(timed())), 3) is None


def test_an_old_recording_has_the_causes_that_it_can_tell():
    recording = ROOT / "tests" / "fixtures" / "recording-v2" / "recording"
    found = rows("speed", recording)
    seconds = [row["seconds"] for row in rows("steps", recording) if row["seconds"] and row["rank"] == 0]
    assert sum(row["seconds"] for row in found) == pytest.approx(sum(seconds) / len(seconds))
    assert "compute" in [row["cause"] for row in found]
    assert tmon.open(recording).speed() == found


def test_the_screen_says_that_a_job_compiles_until_it_has_stopped_or_ended():
    assert compiling_lines(run_of(*job(status(compiling=True))), None)
    assert not compiling_lines(run_of(*job(status(compiling=True), status())), None)
    assert not compiling_lines(run_of(*job(status(compiling=True), Ended(0, 1000.0, Ending.RELEASED))), None)
