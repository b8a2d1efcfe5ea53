"""`tmon stack` on jobs that hung before anything was attached."""

import json
import os
import signal

import pytest

from harness import JOBS, marked_line, rows, tmon, wait_for
from tmon.attach import stacks
from tmon.attach.jobs import is_launch_command
from tmon.common.errors import TmonError
from tmon.feed.channel import feed_path
from tmon.feed.request import Request

SCRIPT = JOBS / "pauses.py"


def paused(jobs, case, ranks=1, **options):
    job = jobs.fork(SCRIPT, case, 30, ranks, **options)
    wait_for((job.folder / "paused").exists)
    return job


def users_lines(pid):
    marked = [row for row in rows("stack", pid) if row["users_line"] and (row["training"] or row["worker"])]
    return [(row["rank"], f"{row['file']}:{row['line']}") for row in marked]


def at(*cases):
    return [(rank, marked_line(SCRIPT, case)) for rank, case in cases]


@pytest.mark.parametrize("case", ["on_a_queue", "in_c_code", "holding_the_gil"])
def test_a_hung_job_gives_its_line_is_not_entered_and_goes_on_unharmed(jobs, case):
    job = paused(jobs, case)
    wait_for(lambda: users_lines(job.pid) == at((0, case)))
    assert feed_path(job.pid) is None
    (job.folder / "go").touch()
    assert len(job.wait().losses()) == 10


def test_the_rows_have_every_thread_with_its_innermost_frame_first(jobs):
    job = paused(jobs, "on_a_queue")
    wait_for(lambda: users_lines(job.pid) == at((0, "on_a_queue")))
    found = rows("stack", job.pid)
    assert list(found[0])[:8] == ["rank", "pid", "thread", "training", "depth", "file", "line", "function"]
    assert {(row["pid"], row["thread"], row["training"]) for row in found} == {
        (job.pid, "MainThread", True),
        (job.pid, "feeder", False),
    }
    calls = [(row["depth"], row["function"].rpartition(".")[2]) for row in found[:4]]
    assert calls == [(0, "wait"), (1, "get"), (2, "on_a_queue"), (3, "train")]


def test_ranks_with_one_stack_are_grouped_after_the_odd_one(jobs):
    job = paused(jobs, "one_rank", 3)
    wait_for(lambda: users_lines(job.pid) == at((0, "backward"), (1, "one_rank"), (2, "backward")))
    lines = tmon("stack", job.pid).stdout.splitlines()
    headings = [line.partition(" (")[0] for line in lines if line[:1].strip()]
    assert headings == ["Rank 1, not where the others are", "Ranks 0 and 2"]
    assert [line.split()[-1] for line in lines if line.startswith("  > ")] == [
        marked_line(SCRIPT, case) for case in ("one_rank", "backward")
    ]


def test_a_rank_has_the_same_stack_with_the_probes_wrappers_in_it_as_without(jobs):
    started = [paused(jobs, "one_rank", 2, record=watched) for watched in (True, False)]

    def calls(job):
        return [
            (row["file"], row["line"])
            for row in rows("stack", job.pid)
            if row["training"] and not row["rank"]
        ]

    wait_for(lambda: calls(started[0]) == calls(started[1]))


def test_a_loaders_workers_are_shown_with_their_rank_and_without_their_parents_calls(jobs):
    job = paused(jobs, "in_a_worker")
    wait_for(lambda: users_lines(job.pid) == at((0, "waits_for_a_worker"), (0, "in_a_worker")))
    workers = [row for row in rows("stack", job.pid) if row["worker"]]
    assert len({row["pid"] for row in workers} - {job.pid}) == 2
    assert not any(row["training"] or row["function"] == "train" for row in workers)


def test_a_stopped_job_is_read_and_stays_stopped(jobs):
    job = paused(jobs, "in_c_code")
    os.kill(job.pid, signal.SIGSTOP)
    wait_for(lambda: "stopped by a signal" in tmon("stack", job.pid).stdout)
    assert "is stopped" in tmon("tensors", job.pid, code=2).stderr


@pytest.fixture
def without_ptrace(monkeypatch):
    def refuse(process):
        raise TmonError("ptrace is not permitted.", "Use sudo.")

    monkeypatch.setattr(stacks, "_by_py_spy", refuse)


def test_a_sleeping_probe_answers_where_py_spy_may_not_look(jobs, without_ptrace):
    job = paused(jobs, "in_c_code", request=Request())
    wait_for(lambda: users_lines(job.pid) == at((0, "in_c_code")))
    assert {row["thread"] for row in rows("stack", job.pid)} == {"MainThread"}


def test_where_neither_can_answer_both_causes_are_given(jobs, without_ptrace, monkeypatch):
    job = paused(jobs, "in_c_code", request=Request())
    os.kill(job.pid, signal.SIGSTOP)
    monkeypatch.setattr(stacks, "_PROBE_S", 0.2)
    with pytest.raises(TmonError, match=r"does not answer.*ptrace is not permitted\. Use sudo"):
        stacks.job_stacks(job.pid)


def test_a_pid_that_is_no_job_gets_one_message():
    assert "There is no process" in tmon("stack", 2**22 + 1, code=2).stderr


def test_the_frames_that_newer_pythons_put_between_calls_are_left_out():
    calls = [("model.py", 7, "__init__"), ("__init__", 0, "__init__"), ("train.py", 30, "main")]
    frames = [dict(zip(("filename", "line", "name"), call)) for call in calls]
    dump = [{"thread_id": 1, "os_thread_id": 1, "thread_name": "MainThread", "frames": frames}]
    (thread,) = stacks._parsed(json.dumps(dump).encode(), 1)
    assert [frame.file for frame in thread.frames] == ["model.py", "train.py"]


@pytest.mark.parametrize(
    ("command", "launches"),
    [
        ("/env/bin/python3 -u -m deepspeed.launcher.launch --world_info=e30= train.py", True),
        ("/env/bin/python3 /env/bin/deepspeed train.py", True),
        ("python -W ignore -m torch.distributed.run train.py", True),
        ("python /env/bin/torchrun train.py", True),
        ("python /env/bin/accelerate launch train.py", True),
        ("python -m accelerate.commands.launch train.py", True),
        ("python train.py configs/deepspeed", False),
        ("python ds_train.py", False),
        ("python -u", False),
        ("", False),
    ],
)
def test_a_launcher_is_told_from_a_rank_by_the_program_that_it_runs(command, launches):
    assert is_launch_command(command.split()) == launches
