"""`tmon speed` on jobs with a cause planted. bench/speed.py checks the seconds."""

import gc
import itertools
import sys
import threading
import time

import pytest

from harness import DEVICE, JOBS, marked_line, reads_real_clocks, rows, serious, slow, tmon, wait_for
from lag import lagging, needs_compiler
from tmon.events import StackFrame
from tmon.probe.hooks.calls import calls_of, running_threads
from tmon.probe.hooks.stretches import Stretches
from tmon.probe.tasks.speed.pass_waits import Note, Part, spans_with_idle_time
from tmon.stacks.meaning import is_saving

pytestmark = pytest.mark.long
CAUSES = JOBS / "slow_causes.py"
cpu_only = pytest.mark.skipif(
    DEVICE != "cpu", reason="on a GPU, a sleep that stands for work is the host's time"
)


def largest_besides_other(job):
    """On a loaded machine, tmon's own first steps can outweigh any cause."""
    found = rows("speed", job.recording)
    seconds = [row["seconds"] for row in rows("steps", job.recording) if row["seconds"] and row["rank"] == 0]
    assert sum(row["seconds"] for row in found) == pytest.approx(sum(seconds) / len(seconds), rel=1e-3)
    return next(row for row in found if "tmon's own" not in row["advice"])


@pytest.mark.parametrize(
    ("case", "cause", "line"),
    [
        ("optimizer", "optimizer", "optimizer"),
        ("data", "data", "data"),
        ("collector", "gc", "collector"),
        ("checkpoint", "checkpoint", "checkpoint"),
        slow("validation", "validation", "validation"),
        slow("generation", "generation", "generation"),
        slow("recompiles", "compile", None),
        pytest.param("padding", "padding", "padding", marks=cpu_only),
        pytest.param("compute", "compute", "compute", marks=[cpu_only, pytest.mark.slow]),
        pytest.param("other", "other", "other", marks=[cpu_only, pytest.mark.slow]),
        pytest.param("straggler", "communication", None, marks=[cpu_only, pytest.mark.slow]),
        pytest.param("slow_network", "communication", None, marks=[cpu_only, pytest.mark.slow]),
    ],
)
@reads_real_clocks
def test_the_planted_cause_comes_first_with_its_line(jobs, case, cause, line):
    top = largest_besides_other(jobs.recorded("slow_causes.py", f"{case}_heavy", 17))
    assert top["cause"] == cause
    assert line is None or top["source"] == marked_line(CAUSES, line)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "line", "words"),
    [
        ("data_as_epochs_start",) * 2 + ("persistent_workers=True",),
        ("data_in_a_thread", "data", "prefetches"),
    ],
)
@reads_real_clocks
def test_waits_as_epochs_start_and_for_a_thread_are_data_and_a_finding(jobs, case, line, words):
    job = jobs.recorded_until(
        "slow_causes.py", f"{case}_heavy", lambda found: "data_bound" in [row["rule"] for row in found]
    )
    (finding,) = [row for row in rows("violations", job.recording) if row["rule"] == "data_bound"]
    top = largest_besides_other(job)
    assert (top["cause"], top["source"], finding["source"]) == ("data", *[marked_line(CAUSES, line)] * 2)
    assert words in top["advice"]
    assert words in finding["message"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["data_as_epochs_start_fixed", "data_in_a_thread_fixed"])
@reads_real_clocks
def test_their_mended_twins_get_neither_finding(jobs, case):
    """On an overloaded machine any worker is late, which is an ordinary wait for data."""
    messages = [row["message"] for row in serious(jobs.recorded("slow_causes.py", case, 60).recording)]
    assert not [text for text in messages if "as its epochs start" in text or "prefetches" in text]


@needs_compiler
@cpu_only
@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("compute_on_gpu", "compute"),
        ("host_in_forward", "host"),
        slow("host", "host"),
        slow("host_launches", "host"),
    ],
)
@reads_real_clocks
def test_a_gpu_that_waits_for_the_host_is_told_from_one_that_works(jobs, case, cause):
    assert largest_besides_other(lagging(jobs, "slow_causes.py", case, 24, "--op-us", 1))["cause"] == cause


@pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")
@pytest.mark.parametrize(
    ("case", "cause"), [("compute_on_gpu", "compute"), ("host_in_forward", "host"), ("host", "host")]
)
def test_the_same_on_a_real_gpu(jobs, case, cause):
    assert largest_besides_other(jobs.recorded("slow_causes.py", f"{case}_heavy", 24))["cause"] == cause


def test_a_running_job_is_split_and_keeps_its_losses(jobs):
    job = jobs.live("optimizer_heavy", "slow_causes.py", pause=0)
    printed = tmon("speed", job.pid, "--steps", 12).stdout
    losses = job.finish().losses()
    assert printed.startswith("A step takes ")
    assert marked_line(CAUSES, "optimizer") in printed
    assert "fused=True" in printed
    assert losses[:40] == jobs.unwatched("slow_causes.py", "optimizer_fixed", min(40, len(losses)))


@pytest.mark.slow
def test_timing_the_exchange_of_gradients_leaves_the_losses_as_they_were(jobs):
    watched = jobs.recorded("slow_causes.py", "slow_network_fixed", 20).losses()
    assert watched == jobs.unwatched("slow_causes.py", "slow_network_fixed", 20)


def test_a_source_without_timed_steps_gets_a_clear_error(tmp_path):
    (tmp_path / "train.log").write_text("step 1 loss 2.0\nstep 2 loss 1.9\n")
    assert "holds no step that tmon timed" in tmon("speed", tmp_path / "train.log", code=2).stderr


def test_collections_are_timed_without_running_any_python():
    stretches = Stretches()
    callback = stretches.gc_callback()
    calls = []
    gc.callbacks.append(callback)
    began = time.time()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        callback("start", {})
        callback("stop", {})
    finally:
        sys.setprofile(None)
        gc.collect(0)
        gc.callbacks.remove(callback)
    assert calls == []
    assert len(stretches.stamps) >= 4
    assert stretches.take_until([began]) == [0]
    assert 0 < stretches.take_until([time.time()])[0] <= time.time() - began


def test_a_stretch_belongs_to_the_step_in_which_it_ends():
    stretches = Stretches()
    stretches.stamps.extend([-1.0, 1.5, -2.0, 4.0])
    assert (stretches.filled(3.0, 4.1), stretches.filled(3.9, 4.5)) == (True, False)
    assert stretches.take_until([3.0]) + stretches.take_until([5.0, 6.0]) == [0.5, 2.0, 0.0]


@pytest.mark.parametrize("collects", [True, False])
def test_reading_a_stack_leaves_the_collector_as_it_was(collects):
    release = threading.Event()
    thread = threading.Thread(target=release.wait)
    thread.start()
    (gc.enable if collects else gc.disable)()
    try:
        wait_for(lambda: calls_of(thread.ident)[0][2].endswith("wait"))
        assert thread.ident in running_threads()
        assert gc.isenabled() is collects
    finally:
        gc.enable()
        release.set()
        thread.join()
    assert calls_of(-1) == ()


def idle_times(host_s, device_s, seen_passed=(), own_s=0.0):
    """`seen_passed` has the marks that the GPU had passed by the time of the next."""
    marks = [
        (moment, own_s * at, None, Note(Part.FORWARD, moment if at - 1 in seen_passed else None))
        for at, moment in enumerate(host_s)
    ]
    spans = [later - earlier for earlier, later in itertools.pairwise(device_s)]
    return [round(span.idle_s, 4) for span in spans_with_idle_time(marks, spans)]


def test_only_spans_at_whose_end_the_gpu_has_caught_up_are_idle():
    # A pause, a long kernel, and a wait for that kernel.
    host_s = [1.0, 1.0001, 1.0501, 1.0502, 1.0902]
    device_s = [0.0, 0.0001, 0.0501, 0.0901, 0.0902]
    assert idle_times(host_s, device_s, [0]) == [0.0001, 0.05, 0.0, 0.0001]
    assert idle_times(host_s, device_s, [0], own_s=0.03) == [0.0] * 4


def test_a_gpu_that_stays_a_full_queue_behind_is_never_idle():
    assert idle_times([1.0, 1.1, 1.2, 1.3], [0.0, 0.1, 0.2, 0.3], [0, 1, 2]) == [0.0] * 3


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        (["/torch/serialization.py:_save", "/torch/serialization.py:save", "train.py:validate"], True),
        (["shutil.py:copy", "train.py:save_checkpoint"], True),
        (["/torch/serialization.py:_load", "/torch/serialization.py:load"], False),
        (["train.py:load_checkpoint"], False),
        (["net.py:attend", "/torch/nn/modules/module.py:_call_impl", "train.py:sample_and_save"], False),
        (["train.py:evaluate_and_save"], False),
        (["trainer.py:log", "trainer.py:_maybe_log_save_evaluate"], False),
    ],
)
def test_saving_is_told_by_the_innermost_call_that_says(calls, expected):
    frames = [StackFrame(call.partition(":")[0], 1, call.partition(":")[2]) for call in calls]
    assert is_saving(frames) is expected
