"""A step's phases, samples and memory, against what the job is known to do."""

import itertools
import json
import statistics

import pytest

from harness import reads_real_clocks, rows, wait_for
from lag import lagging, needs_compiler
from tmon.probe.job import host_memory

pytestmark = pytest.mark.long
PHASES = ("data_s", "forward_s", "backward_s", "optimizer_s", "other_s")


def with_sleeps(job):
    """Each whole step's row, with the time that the job really slept on it."""
    taken = [json.loads(line) for line in (job.folder / "taken.jsonl").read_text().splitlines()]
    return [(row, taken[row["step"]]) for row in rows("steps", job.recording) if row["seconds"]]


def slept(taken, phase):
    return sum(seconds for name, seconds in taken.items() if name.endswith(phase.removesuffix("_s")))


@pytest.mark.parametrize(
    ("case", "samples"), [("sleeps", 2), ("sleeps_in_a_closure", 2), ("sleeps_with_accumulation", 4)]
)
@reads_real_clocks
def test_each_phase_holds_its_sleeps_and_they_add_up_to_the_step(jobs, case, samples):
    steps = with_sleeps(jobs.recorded("timed.py", case, 14))
    assert len(steps) == 13
    for phase in PHASES:
        excess = [row[phase] - slept(taken, phase) for row, taken in steps]
        assert min(excess) > -0.0005, phase
        assert min(excess) < 0.005 or phase == "other_s", phase  # That holds the probe's own time too.
    assert all(
        sum(row[phase] for phase in PHASES) == pytest.approx(row["seconds"], abs=1e-5) for row, _ in steps
    )
    assert {row["samples"] for row, _ in steps} == {samples}


@pytest.mark.parametrize(
    "case", ["validates_every_third_step", pytest.param("big_model_validates", marks=pytest.mark.slow)]
)
@reads_real_clocks
def test_validation_and_its_loading_are_in_no_phase(jobs, case):
    steps = [(row, taken) for row, taken in with_sleeps(jobs.recorded("timed.py", case, 14)) if taken]
    assert len(steps) == 5
    assert all(row["other_s"] > taken["validation"] and row["samples"] == 2 for row, taken in steps)
    assert min(row["data_s"] for row, _ in steps) < 0.005


@reads_real_clocks
def test_a_teacher_between_the_batch_and_the_student_is_part_of_forward(jobs):
    steps = with_sleeps(jobs.recorded("timed.py", "with_a_teacher", 8))[2:]
    assert all(row["forward_s"] > taken["teacher forward"] and row["samples"] == 2 for row, taken in steps)


def test_what_was_not_measured_is_null(jobs):
    first, *later = rows("steps", jobs.recorded("timed.py", "by_hand", 5).recording)
    assert (first["seconds"], first["data_s"], first["other_s"]) == (None, None, None)
    for row in later:
        assert (row["optimizer_s"], row["device_memory_bytes"], row["data_s"]) == (None, None, 0)
        assert row["forward_s"] > 0 < row["backward_s"]
        assert row["memory_bytes"] > 50e6


def test_samples_follow_the_batches_and_are_not_guessed_from_a_sequences_length(jobs):
    def samples(case):
        return [row["samples"] for row in rows("steps", jobs.recorded("timed.py", case, 7).recording)]

    assert samples("uneven_batches") == [4, 4, 2, 4, 4, 2, 4]
    assert samples("sequence_first") == [None] * 7


def test_memory_takes_in_what_workers_hold_and_not_what_they_share(jobs):
    job = jobs.live("workers_hold_memory", "timed.py", pause=0.02)

    def with_both_workers():
        row = rows("steps", job.pid, "--steps", 60)[-1]
        resident = max(int(file.read_text() or 0) for file in job.folder.glob("resident-*"))
        return row["memory_bytes"] - resident > 190e6 and row["memory_bytes"] - resident

    assert wait_for(with_both_workers) < 330e6
    job.finish()


def test_a_new_worker_is_counted_at_once_however_much_looking_has_cost(jobs, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(host_memory, "monotonic", lambda: now[0])
    monkeypatch.setattr(host_memory, "thread_time", itertools.count(step=0.01).__next__)
    pids = set()
    memory = host_memory.OtherMemory(pids)
    for now[0] in range(5):
        memory.tend()
    pids.add(jobs.live("steps", "endings.py").pid)
    now[0] += 1
    memory.tend()
    assert memory.workers_bytes > 0


def medians(job):
    steps = rows("steps", job.recording)[4:]
    return {name: statistics.median(row[name] for row in steps) for name in ("seconds", *PHASES)}


@needs_compiler
@reads_real_clocks
def test_on_a_device_phases_are_its_own_time_and_data_is_the_time_that_it_idles(jobs):
    found = medians(lagging(jobs, "timed.py", "device_work", 16, "--op-us", 1))
    expected = {"data_s": 0.004, "forward_s": 0.024, "backward_s": 0.026, "optimizer_s": 0.014}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=0.002)
    assert 0.006 <= found["other_s"] < 0.009


@needs_compiler
@reads_real_clocks
def test_a_host_that_waits_for_data_while_the_device_has_work_queued_loses_no_time(jobs):
    case = "device_work_and_a_wait_that_it_hides"
    job = lagging(jobs, "timed.py", case, 40, "--op-us", 1, "--runs-ahead")
    found = medians(job)
    assert found["seconds"] == pytest.approx(0.070, abs=0.008)
    assert found["data_s"] < 0.007
    assert "data_bound" not in {row["rule"] for row in rows("violations", job.recording)}
