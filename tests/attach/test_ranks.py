import contextlib
import socket
import sys

import pytest

from harness import JOBS, TMON, rows, serious, tmon, wait_for
from tmon.feed.request import Request
from tmon.readers.live.job import LiveJob
from tmon.rules.engine import judged_run

pytestmark = pytest.mark.long
RANKS = JOBS / "ranks.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def forked_ranks(jobs, case, steps, **request):
    return jobs.fork(RANKS, case, "--steps", steps, "fork", request=Request(**request), record=True).wait()


def test_attaching_to_torchrun_takes_all_its_ranks_and_changes_no_loss(jobs):
    job = jobs.spawn(
        *TORCHRUN, free_port(), "--nproc-per-node", 2, RANKS, "replicated", "--pause", 0.01
    ).steps()
    found = rows("tensors", job.pid, "--steps", 2)
    assert {row["rank"] for row in found if row["tensor"] == "up.output"} == {0, 1}
    assert [row["role"] for row in rows("ps") if row["pid"] == job.pid] == ["launcher"]
    result = tmon("violations", job.pid, "--steps", 30)
    assert result.stdout.startswith("No error or warning")
    assert "not been compared" not in result.stderr
    losses = job.steps().losses()
    job.kill()
    assert losses == jobs.fork(RANKS, "replicated", "--steps", len(losses), "fork").wait().losses()


def test_two_hosts_record_into_one_folder_and_the_rank_where_a_nan_began_is_named(jobs, tmp_path):
    port, folder = free_port(), tmp_path / "recording"
    command = [*TMON, "run", "--record", folder, "--", *TORCHRUN, port, "--nnodes", 2, "--node-rank"]
    for node in [
        jobs.spawn(*command, rank, RANKS, "nan_in_the_data_of_rank_1", "--steps", 10) for rank in (0, 1)
    ]:
        node.wait()
    assert len(list(folder.glob("rank*"))) == 2
    (found,) = serious(folder)
    assert (found["rank"], found["step"], found["phase"]) == (1, 6, "data")
    assert found["message"].startswith("Rank 1: ")


@pytest.mark.parametrize("hunt", [False, True])
def test_a_nan_in_one_ranks_backward_is_not_blamed_on_those_that_it_spread_to(jobs, hunt):
    (found,) = serious(forked_ranks(jobs, "nan_in_the_backward_of_rank_1", 9, hunt=hunt).recording)
    assert (found["rank"], found["step"], found["phase"], found["module"]) == (1, 6, "backward", "1")


def test_a_hunt_follows_an_overflow_through_a_collective_to_the_rank_that_made_it(jobs):
    (found,) = serious(
        forked_ranks(jobs, "overflow_on_rank_1_that_is_sent_to_rank_0", 8, hunt=True).recording
    )
    assert (found["rank"], found["step"], found["module"], found["op"]) == (1, 6, "1", "aten.exp.default")


def test_ranks_that_bypass_their_wrapper_are_seen_to_differ(jobs):
    (found,) = serious(forked_ranks(jobs, "bypassed", 3).recording)
    assert (found["rule"], found["severity"], found["step"], found["total"]) == (
        "ranks_differ",
        "error",
        0,
        4,
    )


def test_ranks_with_no_step_count_in_common_are_still_compared_after_a_late_attach(jobs):
    job = jobs.fork(RANKS, "bypassed_under_sgd", "--pause", 0.01, "fork").steps()
    # Each rank's probe starts when it can, so no fixed number of steps is sure to have one in common.
    run = judged_run()
    with contextlib.closing(LiveJob(job.pid, Request(every=1))) as viewer:
        wait_for(lambda: run.fold(viewer.poll()) or any(f.severity == "error" for f in run.findings.of()))
        viewer.save(str(job.recording))
    (found,) = rows("violations", job.recording, "--check", code=1)
    assert found["rule"] == "ranks_differ"
    assert "up.bias" in found["message"]


def test_attaching_to_the_parent_of_spawned_workers_takes_them_all_and_names_the_slow_one(jobs):
    job = jobs.spawn(sys.executable, RANKS, "slow_rank_1", "spawn").steps()
    (found,) = serious(job.pid, "--steps", 40)
    assert found["rule"] == "rank_slow"
    assert found["message"].startswith("Rank 1 ")


def test_sharded_parameters_are_labelled_and_the_losses_stay_the_same(jobs):
    job = forked_ranks(jobs, "sharded", 5, every=1)
    shards = [row for row in rows("tensors", job.recording) if row["tensor"] == "up.weight.param_grad"]
    assert [(row["rank"], row["shape"], row["remark"]) for row in shards] == [
        (0, [8, 8], "shard"),
        (1, [8, 8], "shard"),
    ]
    assert serious(job.recording) == []
    assert job.losses() == jobs.fork(RANKS, "sharded", "--steps", 5, "fork").wait().losses()


def test_a_dump_of_several_ranks_has_a_folder_for_each(jobs, tmp_path):
    job = jobs.fork(RANKS, "replicated", "--pause", 0.01, "fork").steps()
    tmon("tensors", job.pid, "--dump", tmp_path / "dump")
    assert wait_for(lambda: rows("ops", tmp_path / "dump", "--rank", 1))[0]["rank"] == 1
