"""The rules on speed and memory, on real jobs under default settings."""

import os
import sys

import pytest

from harness import JOBS, TMON, marked_line, reads_real_clocks, rows, serious, wait_for
from lag import lagging, needs_compiler
from tmon.readers.live.loading_search import sampled_stacks

pytestmark = pytest.mark.long
TIMED = JOBS / "timed.py"


def only(job, rule):
    (found,) = [row for row in serious(job.recording) if row["rule"] == rule]
    assert found["severity"] == "warning"
    return found


def saying(words):
    return lambda findings: any(words in row["message"] for row in findings)


def has_none(job, *rules):
    return not [row for row in rows("violations", job.recording) if row["rule"] in rules]


@pytest.mark.parametrize(
    ("case", "line", "words"),
    [
        ("slow_dataset", "decode", "has 0 workers"),
        ("slow_stream", "stream", "waits for data"),
        ("new_pass_for_each_batch", "decode", "keep one iterator"),
    ],
)
@reads_real_clocks
def test_slow_loading_is_found_at_its_line(jobs, case, line, words):
    job = jobs.recorded_until("timed.py", case, saying("most of it"))
    found = only(job, "data_bound")
    assert found["source"] == marked_line(TIMED, line)
    assert words in found["message"]


@pytest.mark.slow
@reads_real_clocks
def test_loading_that_holds_the_gil_is_found_in_its_function_and_from_outside_at_its_line(jobs):
    job = jobs.recorded_until("timed.py", "slow_collate", saying("most of it"))
    assert "most of it in busy_collate" in only(job, "data_bound")["message"]
    job = jobs.live("slow_collate", "timed.py", pause=0)
    (found,) = [row for row in serious(job.pid, "--steps", 250) if row["rule"] == "data_bound"]
    assert found["source"] == marked_line(TIMED, "collate")
    assert "most of it in busy_collate" in found["message"]
    job.finish()


@pytest.mark.slow
@reads_real_clocks
def test_slow_workers_that_were_forked_before_the_attach_are_found_at_their_line(jobs):
    job = jobs.live("slow_workers", "timed.py", pause=0)

    def findings():
        return [row for row in serious(job.pid, "--steps", 150) if "most of it" in row["message"]]

    (found,) = wait_for(findings)
    assert (found["rule"], found["source"]) == ("data_bound", marked_line(TIMED, "decode"))
    assert "has 2 workers" in found["message"]
    job.finish()


@pytest.mark.parametrize(
    ("case", "steps"), [("slow_first_batches", 60), ("slow_validation_and_checkpoints", 130)]
)
@reads_real_clocks
def test_the_start_of_an_epoch_validation_and_checkpoints_are_not_slowness(jobs, case, steps):
    assert has_none(jobs.recorded("timed.py", case, steps), "data_bound", "slowdown")


@pytest.mark.slow
@reads_real_clocks
def test_one_rank_that_is_slow_to_load_is_named_with_its_line(jobs):
    job = jobs.fork("ranks.py", "slow_loader_on_rank_1", "--steps", 45, "fork", record=True).wait()
    found = {row["rule"]: row for row in serious(job.recording)}
    assert found["rank_slow"]["message"].startswith("Rank 1 takes ")
    assert "to load its batches" in found["rank_slow"]["message"]
    assert found["data_bound"]["rank"] == found["rank_slow"]["rank"] == 1
    assert found["data_bound"]["source"] == marked_line(JOBS / "ranks.py", "slow_loader_on_rank_1")


@reads_real_clocks
def test_a_slowdown_names_the_phase_that_grew(jobs):
    found = only(jobs.recorded_until("timed.py", "backward_slows_down", saying("slowed")), "slowdown")
    assert found["phase"] == "backward"
    assert 45 <= found["step"] <= 95


@reads_real_clocks
def test_steps_that_slow_down_as_episodes_grow_longer_are_only_information(jobs):
    job = jobs.recorded_until("timed.py", "episodes_grow_longer", saying("slowed"))
    (found,) = rows("violations", job.recording)
    assert (found["rule"], found["severity"]) == ("slowdown", "info")
    assert "episodes have grown" in found["message"]


@pytest.mark.parametrize(
    ("case", "words"),
    [("gives_up_compiling", "given up"), pytest.param("keeps_compiling", "keeps", marks=pytest.mark.slow)],
)
def test_recompiling_is_found_with_its_reason(jobs, case, words):
    found = only(jobs.recorded("timed.py", case, 10), "recompiling")
    assert words in found["message"]
    assert "name == 's00" in found["message"]
    assert found["source"] == marked_line(TIMED, "compiled")


@pytest.mark.slow
def test_a_compiler_that_gave_up_before_the_attach_is_found(jobs):
    job = jobs.live("gives_up_compiling", "timed.py").steps(6)
    assert [row["rule"] for row in serious(job.pid, "--steps", 3)] == ["recompiling"]
    job.finish()


def test_the_first_few_compilations_are_healthy(jobs):
    assert has_none(jobs.recorded("timed.py", "compiles_a_few_times", 12), "recompiling")


@pytest.mark.parametrize(
    ("case", "line", "words"),
    [
        ("keeps_graphs", "graphs", "graphs of earlier steps are kept, by `total`"),
        ("keeps_outputs", "outputs", "`recorder.outputs`"),
        ("keeps_features", "features", "`shared.features`"),
    ],
)
def test_a_leak_is_traced_to_its_variable_and_line(jobs, case, line, words):
    found = only(jobs.recorded("timed.py", case, 280), "memory_growth")
    assert words in found["message"]
    assert "runs out in about" in found["message"]
    assert found["source"] == marked_line(TIMED, line)


@pytest.mark.slow
@reads_real_clocks
def test_a_leak_in_the_workers_is_said_to_be_there(jobs):
    job = jobs.recorded_until("timed.py", "workers_leak", saying("memory has grown"))
    assert "workers" in only(job, "memory_growth")["message"]


@pytest.mark.parametrize("case", ["fills_a_queue", "fills_a_datasets_cache", "reads_a_mapped_file"])
def test_what_is_bounded_or_can_be_dropped_is_no_leak_even_while_it_grows(jobs, case):
    job = jobs.recorded("timed.py", case, 280)
    steps = rows("steps", job.recording)
    assert steps[-1]["memory_bytes"] - steps[20]["memory_bytes"] > 120e6
    assert has_none(job, "memory_growth")


@needs_compiler
@pytest.mark.slow
def test_a_devices_allocated_memory_can_leak_and_its_reserve_cannot(jobs):
    job = lagging(jobs, "timed.py", "device_leaks", 240)
    message = only(job, "memory_growth")["message"]
    assert message.startswith("Device memory")
    assert "at 2 MB a step" in message
    step = rows("steps", job.recording)[11]
    assert [step[f"device_{kind}_bytes"] for kind in ("memory", "reserved", "peak")] == [
        1020e6,
        1620e6,
        1520e6,
    ]
    assert has_none(lagging(jobs, "timed.py", "device_reserves", 240), "memory_growth")


@pytest.mark.slow
@pytest.mark.parametrize(("case", "rule"), [("slow-loader", "data_bound"), ("keeps-graphs", "memory_growth")])
@reads_real_clocks
def test_the_reference_jobs_get_their_findings_and_their_twins_none(jobs, shared, case, rule):
    script = shared / "jobs" / "silent.py"

    def run(*options):
        job = jobs.spawn(
            *TMON, "run", "--record", "recording", sys.executable, script, case, "--steps", 260, *options
        )
        return serious(job.wait().recording)

    (found,) = run()
    assert (found["rule"], found["source"]) == (rule, marked_line(script, case))
    assert run("--fixed") == []


@pytest.mark.slow
@pytest.mark.parametrize(("case", "batches"), [("trainer", 2), ("lightning", 1)])
@reads_real_clocks
def test_under_a_trainer_phases_and_lines_are_the_same(jobs, case, batches):
    script = JOBS / "timed_trainers.py"
    job = jobs.fork(script, case, record=True).wait()
    assert only(job, "data_bound")["source"] == marked_line(script, "collate")
    assert only(job, "memory_growth")["source"] == marked_line(script, case)
    steps = rows("steps", job.recording)[2:]
    assert all(row["data_s"] > 0.02 * batches and row["forward_s"] > 0.002 * batches for row in steps)
    assert {row["samples"] for row in steps} == {4}
    after_validation = [row for row in steps if row["other_s"] > 0.2]
    assert len(after_validation) >= 4
    assert min(row["data_s"] for row in after_validation) < 0.02 * (batches + 4)
    assert {"net.0", "net.1", "net.2"} <= {row["module"] for row in rows("profile", job.recording)}


def test_a_workers_stacks_are_read_under_a_python_without_memfd_create(jobs, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As conda builds it.
    job = jobs.live("steps", "endings.py")
    assert any(frame.file.endswith("driver.py") for frames, _ in sampled_stacks(job.pid) for frame in frames)


def test_the_search_for_the_line_leaves_the_jobs_threads_children_and_switch_interval_alone(jobs):
    job = jobs.recorded_until("timed.py", "slow_and_watchful", saying("most of it"))
    assert only(job, "data_bound")["source"] == marked_line(TIMED, "decode")
    assert set(map(float.fromhex, job.losses())) == {0.0}


@needs_compiler
@pytest.mark.slow
def test_a_leak_on_a_second_device_is_found(jobs):
    message = only(lagging(jobs, "timed.py", "second_device_leaks", 240), "memory_growth")["message"]
    assert "at 2 MB a step. At this rate cpu:2 runs out" in message
