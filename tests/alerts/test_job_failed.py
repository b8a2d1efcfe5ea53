import dataclasses
import os
import resource
import signal
import sys
import time
from contextlib import closing

import pytest

from harness import JOBS, TMON, drain, marked_line, rows, tmon, wait_for
from recordings import HELLO, add, opened, record, sample, step
from tmon.attach.exit_status import ExitStatus
from tmon.events import Ended, Ending, Hello, JobError, StackFrame, Status, Steps
from tmon.feed.process_identity import own_identity
from tmon.feed.recorder import Recorder
from tmon.feed.request import Request
from tmon.readers.live.job import LiveJob
from tmon.readers.recordings.source import Recording
from tmon.report import verdict
from tmon.rules.engine import judged_run

SCRIPT = JOBS / "endings.py"


def failures(source, code):
    return [row for row in rows("violations", source, "--check", code=code) if row["rule"] == "job_failed"]


def caught_signals(job):
    with open(f"/proc/{job.pid}/status") as status:
        mask = int(next(line for line in status if line.startswith("SigCgt")).split()[1], 16)
    return {number for number in signal.valid_signals() if mask >> (number - 1) & 1}


def attach_and_leave(job):
    with closing(LiveJob(job.pid, Request())) as viewer:
        wait_for(lambda: [viewer.poll()] and signal.SIGTERM in caught_signals(job))
    wait_for(lambda: signal.SIGTERM not in caught_signals(job))


@pytest.mark.parametrize(
    ("case", "code", "words"),
    [
        ("raises", 1, "after step 4: mat1 and mat2 shapes cannot be multiplied"),
        ("raises_at_once", 1, "before tmon had seen a step: 'config'"),
        ("raises_in_a_worker", 1, "after step 4: list index out of range"),
        ("catches_and_exits", 1, "ended with ZeroDivisionError"),
        ("rank_1_raises", 1, "Rank 1: The job ended with ValueError"),
        ("trains_in_a_thread_that_raises", 0, "and not the process: ValueError: a bad shard."),
        ("aborts", -signal.SIGABRT, "was killed by SIGABRT at "),
        ("exits", 3, "exited with code 3"),
        ("quits", 3, "exited with code 3"),
        ("runs_out_of_memory", 1, "20 MB in 5 tensors of 1000x1000 float32 with an autograd graph"),
    ],
)
def test_a_failure_is_an_error_at_the_users_line(jobs, case, code, words):
    (found,) = failures(jobs.fork(SCRIPT, case, record=True).wait(code).recording, code=1)
    assert (found["severity"], found["source"]) == ("error", marked_line(SCRIPT, case))
    assert words in found["message"]


@pytest.mark.parametrize(
    "case",
    [
        "steps",
        "catches_its_exit",
        "had_an_error_in_a_notebook",
        "exits_abruptly_but_well",
        "loses_a_helper_thread",
    ],
)
def test_a_clean_end_is_no_finding(jobs, case):
    assert failures(jobs.fork(SCRIPT, case, "--steps", 9, record=True).wait().recording, code=0) == []


@pytest.mark.slow
def test_an_exit_code_that_only_the_c_library_sees_is_recorded(jobs):
    job = jobs.spawn(
        *TMON, "run", "--record", "recording", "--", sys.executable, SCRIPT, "raises_system_exit"
    )
    (found,) = failures(job.wait(4).recording, code=1)
    assert found["message"] == "The job exited with code 4, after step 4."


@pytest.mark.parametrize(
    ("case", "number", "code", "severity", "words"),
    [
        ("steps", signal.SIGTERM, -15, "info", "stopped by SIGTERM"),
        ("stops_gracefully", signal.SIGTERM, 1, "info", "stopped by SIGTERM"),
        ("steps", signal.SIGKILL, -9, "error", "no last word"),
        ("steps", signal.SIGHUP, -1, "error", "terminal was closed"),
        ("steps", signal.SIGUSR1, -10, "error", "killed by SIGUSR1"),
        ("segfaults", None, -11, "error", "killed by SIGSEGV"),
    ],
)
def test_a_signal_ends_the_job_as_it_would_have_and_the_recording_says_which(
    jobs, case, number, code, severity, words
):
    job = jobs.live(case, SCRIPT, record=True)
    wait_for(
        lambda: job.recording.exists() and any(rank.steps for rank in opened(job.recording).ranks.values())
    )
    assert failures(job.recording, code=0) == []
    resource.prlimit(job.pid, resource.RLIMIT_CORE, (0, 0))
    (job.folder / "go").touch() if number is None else os.kill(job.pid, number)
    (found,) = failures(job.wait(code).recording, code=int(severity == "error"))
    assert (found["severity"], words in found["message"]) == (severity, True)
    assert not verdict.nothing_found(opened(job.recording)).startswith("No error")


@pytest.mark.parametrize("case", ["segfaults", "segfaults_under_faulthandler"])
@pytest.mark.parametrize("from_start", [True, False])
def test_a_viewer_gives_the_line_of_a_crash_in_native_code(jobs, case, from_start):
    job, run = jobs.live(case, SCRIPT, record=from_start), judged_run()
    resource.prlimit(job.pid, resource.RLIMIT_CORE, (0, 0))
    if not from_start:  # The second probe meets whatever handlers the first has left.
        attach_and_leave(job)
    with closing(LiveJob(job.pid, Request())) as viewer:
        wait_for(lambda: run.fold(viewer.poll()) or run.ranks)
        (job.folder / "go").touch()
        wait_for(lambda: run.fold(viewer.poll()) or viewer.over)
    assert [f.source for f in run.findings.of() if f.rule == "job_failed"] == [marked_line(SCRIPT, case)]
    reports = job.wait(-signal.SIGSEGV).stderr.read_text().count("Fatal Python error")
    assert reports == int("faulthandler" in case)


def test_a_traceback_gives_paths_that_are_not_ascii_and_leaves_out_a_line_that_was_cut():
    text = 'Stack:\n  File "/\\u6a21\\xe8le.py", line 7 in fit\n  File "/main.py", line 12 in ma'
    assert Ended(0, 0.0, Ending.KILLED, traceback=text).frames == (StackFrame("/模èle.py", 7, "fit"),)


def test_a_job_that_handles_sigterm_goes_on(jobs):
    job = jobs.live("ignores_sigterm", SCRIPT, record=True).steps(3)
    os.kill(job.pid, signal.SIGTERM)
    assert failures(job.steps().finish().recording, code=0) == []


def test_the_probe_gives_the_signals_back_when_it_leaves(jobs):
    job = jobs.live("steps", SCRIPT)
    before = caught_signals(job)
    attach_and_leave(job)
    wait_for(lambda: caught_signals(job) == before)


@pytest.mark.parametrize(("number", "severity"), [(signal.SIGTERM, "info"), (signal.SIGKILL, "error")])
def test_a_viewer_tells_a_stop_from_a_death_when_the_parent_has_taken_the_status(
    jobs, monkeypatch, number, severity
):
    monkeypatch.setattr(ExitStatus, "code", lambda _: None)
    job, run = jobs.live("steps", SCRIPT), judged_run()
    with closing(LiveJob(job.pid, Request())) as viewer:
        wait_for(lambda: run.fold(viewer.poll()) or run.ranks)
        os.kill(job.pid, number)
        wait_for(lambda: run.fold(viewer.poll()) or viewer.over)
    assert [f.severity for f in run.findings.of() if f.rule == "job_failed"] == [severity]


def test_a_job_that_dies_while_it_is_checked_fails_the_check_and_its_secrets_stay_out(jobs):
    job = jobs.live("raises_when_told", SCRIPT)
    viewer = jobs.spawn(*TMON, "violations", job.pid, "--steps", 10**6, "--check", "--record", "recording")
    wait_for(viewer.recording.exists)
    (job.folder / "go").touch()
    assert "ValueError" in viewer.wait(1).stdout.read_text()
    assert failures(viewer.recording, code=1)[0]["source"] == marked_line(SCRIPT, "raises_when_told")
    assert "hunter2" not in next(viewer.recording.glob("rank*")).read_text()


def judged(*endings):
    run = judged_run()
    run.fold(Hello(ended.rank, len(endings), ended.rank, "", "", "", 0.0) for ended in endings)
    for ended in endings:
        run.fold([ended])
    return run.findings.of()


@pytest.mark.parametrize("command", [["violations"], ["violations", "--follow"], ["open"]])
def test_a_stop_is_said_once(tmp_path, command):
    record(tmp_path, Steps(0, [step(0)]), Ended(0, 2.0, Ending.KILLED, signal=signal.SIGTERM))
    result = tmon(*command, tmp_path)
    assert (result.stdout + result.stderr).count("SIGTERM") == 1
    assert "Until the job ended, no error or warning" in result.stdout + result.stderr


def test_ctrl_c_is_information():
    (found,) = judged(Ended(0, 1.0, Ending.RAISED, error=JobError("KeyboardInterrupt")))
    assert (found.severity, found.message) == (
        "info",
        "The job was stopped by Ctrl-C, before tmon had seen a step.",
    )


def test_the_rank_that_took_the_others_with_it_is_one_finding():
    (found,) = judged(
        Ended(0, 1.0, Ending.RAISED, error=JobError("RuntimeError", "Connection closed by peer")),
        Ended(1, 2.0, Ending.KILLED, signal=signal.SIGTERM),
        Ended(2, 3.0, Ending.VANISHED),
    )
    assert (found.rank, found.severity, len(found.details)) == (2, "error", 2)


def test_a_recording_from_another_host_fails_once_it_has_been_silent_and_recovers_if_it_goes_on(tmp_path):
    now = time.time()
    record(tmp_path / "fresh", hello=dataclasses.replace(HELLO, started=now))
    assert failures(tmp_path / "fresh", code=2) == []  # It has no step, so nothing was checked.
    recorder, run, source = record(tmp_path, Steps(0, [step(5)])), judged_run(), Recording(str(tmp_path))
    run.fold(drain(source))
    assert "fell silent with no last word, after step 5" in run.findings.of()[0].message
    add(recorder, Status(0, 6.0, 6, "forward", 0.0, None, None, 0.01, 1, "C", ""))
    run.fold(drain(source))
    assert (run.findings.of(), source.over) == ([], False)


def test_a_silent_job_that_is_seen_to_live_has_not_failed(tmp_path):
    record(tmp_path, hello=dataclasses.replace(HELLO, pid=os.getpid(), process=own_identity()))
    assert failures(tmp_path, code=2) == []


def test_a_recording_that_stops_for_its_own_reasons_blames_no_job(tmp_path, monkeypatch):
    Recorder(str(tmp_path / "viewer"), HELLO).flush()
    recorder = record(tmp_path / "full")

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "write", full)
        add(recorder, sample(0))
    for name in ("viewer", "full"):
        assert "was not recorded to its end" in tmon("violations", tmp_path / name).stderr
        assert rows("violations", tmp_path / name, "--check", code=2) == []
