"""Why a run died, from its log alone."""

import pytest

from fixtures.commands import command
from fixtures.file_runs import read, read_text

TORCH = "/env/lib/python3.11/site-packages/torch"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4021"
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT ***\n"
CANCELLED = "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-02T03:04:05 ***\n"
OOM_KILL = (
    "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch. Some tasks have been OOM Killed.\n"
)
WATCHDOG = (
    "[rank0]:[E102 03:04:05 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=9, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600031 milliseconds before timing out.\n"
)


def steps(first, last):
    return "".join(f"step {step} loss {3 / step:.4f}\n" for step in range(first, last + 1))


def traceback(error, line=12, prefix="", top="<module>"):
    lines = [
        "Traceback (most recent call last):",
        f'  File "/job/train.py", line 90, in {top}',
        "    main(model, epoch, loss)",
        f'  File "/job/model.py", line {line}, in forward',
        "    loss = self.head(x, step=3) * 0.5",
        f'  File "{TORCH}/nn/modules/linear.py", line 125, in forward',
        "    return F.linear(input, self.weight, self.bias)",
        error,
    ]
    return "".join(f"{prefix}{each}\n" for each in lines)


def torchrun(code):
    return (
        f"E0102 03:04:05 api.py:869] failed (exitcode: {code}) local_rank: 1 (pid: 9) of binary: /env/bin/python\n"
        'Traceback (most recent call last):\n  File "/env/bin/torchrun", line 8, in <module>\n    sys.exit(main())\n'
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n======\ntrain.py FAILED\n"
    )


def mixed(*texts):
    return "".join(
        line for lines in zip(*(text.splitlines(keepends=True) for text in texts)) for line in lines
    )


def bar(done):
    return f"\rEpoch 0: {done}%|#   | {done}/100 [00:09<00:09, 2.10it/s, loss=0.{done}]"


HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"
KEY_ERROR = "ended with KeyError at /job/model.py:12 (forward)"

FAILURES = {
    "a_long_log": (steps(1, 500) + traceback("KeyError: 'x'"), f"{KEY_ERROR}, after step 500: 'x'."),
    "ranks_mixed_line_by_line": (
        mixed(traceback(LOST_PEER, 40, "[rank0]: "), traceback("KeyError: 'x'", 12, "[rank3]: "))
        + torchrun(1),
        f"{KEY_ERROR}: 'x'. It began on rank 3.",
    ),
    "ranks_with_no_prefix": (
        traceback("KeyError: 'x'") + traceback("OSError: y", 40) + torchrun(1),
        KEY_ERROR,
    ),
    "ranks_that_print_at_once": (traceback("KeyErrorKeyError: : 'x''x'"), f"{KEY_ERROR}: 'x'."),
    "another_rank_logs_on_until_it_times_out": (
        steps(1, 3) + traceback(OUT_OF_MEMORY, prefix="[rank1]: ") + steps(4, 5) + WATCHDOG + torchrun(-6),
        "ran out of memory at /job/model.py:12",
    ),
    "a_timeout_alone": (
        steps(1, 3) + WATCHDOG + torchrun(-6),
        "NCCL timeout, after step 3. Rank 0 waited in ALL",
    ),
    "a_rank_is_killed": (traceback(LOST_PEER, prefix="[rank0]: ") + torchrun(-9), "was killed by SIGKILL"),
    "a_launcher_alone": (
        steps(1, 3) + torchrun(1),
        "exited with code 1, after step 3. The log does not say why.",
    ),
    "the_host_runs_out_of_memory": (
        traceback("RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed.") + OOM_KILL,
        "ran out of memory on the host",
    ),
    "the_shell_tells": (
        steps(1, 3) + "run.sh: line 4:  77 Segmentation fault  python train.py\n",
        "by SIGSEGV",
    ),
    "the_time_limit_after_a_bar": (
        bar(11) + TIME_LIMIT + traceback("OSError: y") + torchrun(1),
        "TIME LIMIT",
    ),
    "a_step_in_the_time_of_grace": (steps(1, 3) + TIME_LIMIT + steps(4, 4), "TIME LIMIT"),
    "a_hang_until_the_time_limit": (traceback("KeyError: 'x'") + TIME_LIMIT, KEY_ERROR),
    "a_bar_is_drawn_once_more": (bar(10) + traceback("KeyError: 'x'") + bar(11) + "\n", KEY_ERROR),
    "a_loaders_worker": (
        traceback("KeyError: Caught KeyError in DataLoader worker process 0.", 40)
        + "Original "
        + traceback("KeyError: 'x'", top="fetch"),
        f"{KEY_ERROR}: 'x'.",
    ),
    "a_summary_of_wandb_follows": (
        traceback("KeyError: 'x'") + "wandb: train/global_step 260\nwandb: train/loss 1.43\n",
        KEY_ERROR,
    ),
    "a_script_launched_it": (
        traceback("KeyError: 'x'")
        + traceback("subprocess.CalledProcessError: Command 'python' returned non-zero exit status 1.", 40),
        KEY_ERROR,
    ),
    "the_time_limit_on_a_steps_line": (steps(1, 3).rstrip() + TIME_LIMIT, "TIME LIMIT, after step 3"),
    "hydras_advice_follows": (
        "Epoch 0\nTesting\nError executing job with overrides: []\n"
        + traceback("KeyError: 'x'", top="main")
        + "Set the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n",
        KEY_ERROR,
    ),
    "a_chain": (
        traceback("KeyError: 'x'", top="load") + HANDLING + traceback("ValueError: no x", 40),
        "model.py:40 (forward): no x. It was raised while handling KeyError: 'x'.",
    ),
    "a_chain_from_memory": (
        traceback(OUT_OF_MEMORY, top="fit") + HANDLING + traceback("ValueError: no x", 40),
        "ran out of memory at /job/model.py:12",
    ),
    "the_last_of_two_launches": (traceback("ImportError: y", 40) + traceback("KeyError: 'x'"), KEY_ERROR),
    "the_last_of_two_launches_of_ranks": (
        traceback("ImportError: y", 40) + torchrun(1) + traceback("KeyError: 'x'") + torchrun(1),
        KEY_ERROR,
    ),
    "a_loggers_prefix": (traceback("KeyError: 'x'", prefix="2026-01-02 03:04:05 ERROR "), KEY_ERROR),
    "rich": (
        "╭──── Traceback (most recent call last) ────╮\n│ /job/train.py:90 in <module> │\n│ ❱ 90 main() │\n"
        "│ /job/model.py:12 in forward │\n│ ❱ 12 loss = 0.5 │\n╰────╯\nKeyError: 'x'\n",
        KEY_ERROR,
    ),
    "a_syntax_error": (
        '  File "/job/train.py", line 3\n    x = (\n        ^\nSyntaxError: oops\n',
        "train.py:3",
    ),
}
HARMLESS = {
    "training_goes_on": steps(1, 3) + traceback(OUT_OF_MEMORY) + steps(4, 6),
    "a_long_log_goes_on": steps(1, 300) + traceback("KeyError: 'x'") + steps(301, 600),
    "only_a_bar_goes_on": bar(10) + traceback("KeyError: 'x'") + "".join(map(bar, range(11, 40))),
    "a_requeued_job": steps(1, 3) + TIME_LIMIT + "Resuming\n" + steps(4, 5),
    "a_relaunch": steps(1, 3) + traceback("KeyError: 'x'") + torchrun(1) + steps(1, 5),
    "a_destructor": steps(1, 3) + "Exception ignored in: <function f>\n" + traceback("OSError: y", top="f"),
    "a_thread": steps(1, 3) + "Exception in thread Thread-2:\n" + traceback("OSError: y", top="run"),
    "a_warning": steps(1, 3) + traceback("KeyError: 'x'", prefix="W0102 03:04:05.1 dynamo.py:9] ", top="f"),
    "a_handled_one_before_other_work": steps(1, 3) + traceback("OSError: y", top="f") + "Uploading\n" * 60,
    "one_that_it_has_handled_before": "".join(
        steps(step, step) + traceback("OSError: y", top="f") for step in (1, 2)
    ),
    "a_quotation": steps(1, 3) + "Sample: what does 'Traceback (most recent call last)' mean? KeyError: x\n",
    "a_skipped_batch": steps(1, 3) + "WARNING: CUDA out of memory, so the batch is skipped\n",
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("case", FAILURES)
def test_the_first_cause_is_reported(tmp_path, case, line_end):
    text, words = FAILURES[case]
    run = read_text(tmp_path, text.replace("\n", line_end))
    (finding,) = run.findings("job_failed")
    assert (finding.severity, run.unreadable) == ("error", [])
    assert words in finding.message


@pytest.mark.parametrize("case", HARMLESS)
def test_a_traceback_that_the_job_outlived_is_no_failure(tmp_path, case):
    assert read_text(tmp_path, HARMLESS[case]).findings("job_failed") == []


@pytest.mark.parametrize("ending", [traceback("KeyboardInterrupt") + torchrun(1), CANCELLED + torchrun(-15)])
def test_a_job_that_was_asked_to_stop_has_not_failed(tmp_path, ending):
    (finding,) = read_text(tmp_path, steps(1, 3) + ending).findings("job_failed")
    assert finding.severity == "info"


@pytest.mark.parametrize(("top", "lines"), [("f", 5), ("<module>", 300)])
def test_a_traceback_after_which_the_log_goes_on_is_a_warning(tmp_path, top, lines):
    text = steps(1, 3) + traceback("OSError: y", top=top) + "Uploading\n" * lines
    (finding,) = read_text(tmp_path, text).findings("job_failed")
    assert finding.severity == "warning"


def test_secrets_in_an_exception_are_masked(tmp_path):
    text = traceback("OSError: cannot reach https://me:hunter2secret@example.com/x")
    (finding,) = read_text(tmp_path, text).findings("job_failed")
    assert "example.com" in finding.message
    assert "hunter2secret" not in repr(finding)


def test_a_folder_is_judged_by_its_last_launch(tmp_path):
    (tmp_path / "slurm-1001.out").write_text(steps(1, 9))
    (tmp_path / "slurm-1001.err").write_text(TIME_LIMIT)
    (tmp_path / "notes.txt").write_text(traceback("KeyError: 'x'"))
    (finding,) = read(tmp_path).findings("job_failed")
    assert "TIME LIMIT" in finding.message
    assert command("violations", tmp_path, "--check").code == 1
    (tmp_path / "slurm-1002.out").write_text(steps(10, 19))
    assert read(tmp_path).findings("job_failed") == []


def test_of_the_ranks_own_files_the_one_with_the_cause_is_reported(tmp_path):
    (tmp_path / "rank0.log").write_text(steps(1, 9) + WATCHDOG)
    (tmp_path / "rank1.log").write_text(traceback(OUT_OF_MEMORY))
    (finding,) = read(tmp_path).findings("job_failed")
    assert "ran out of memory at /job/model.py:12 (forward), after step 9" in finding.message


def test_figures_under_unknown_names_do_not_show_that_training_went_on(tmp_path):
    figures = "".join(f"epoch {epoch} drift: 0.{epoch}5\n" for epoch in (1, 2, 3))
    (finding,) = read_text(tmp_path, traceback(OUT_OF_MEMORY) + figures).findings("job_failed")
    assert finding.severity == "error"


def test_a_launchers_own_error_is_the_cause_only_if_no_rank_reports_one(tmp_path):
    port_in_use = (
        'Traceback (most recent call last):\n  File "/env/bin/torchrun", line 8, in <module>\n    main()\n'
        f'  File "{TORCH}/distributed/launcher/api.py", line 241, in launch_agent\n    agent.run()\n'
        "RuntimeError: The server socket has failed to listen.\n"
    )
    (alone,) = read_text(tmp_path, port_in_use).findings("job_failed")
    (shared,) = read_text(tmp_path, port_in_use + WATCHDOG + torchrun(-6)).findings("job_failed")
    assert "server socket" in alone.message
    assert "NCCL timeout" in shared.message


def test_a_cancelled_job_gets_no_all_clear(tmp_path):
    (tmp_path / "train.log").write_text(steps(1, 5) + CANCELLED)
    out = command("violations", tmp_path / "train.log").out
    assert "ended early" in out
    assert "no fault" not in out


def test_a_traceback_of_ipython_7_gives_the_line_of_the_cell(tmp_path):
    library = (
        f"{TORCH}/nn/modules/module.py in _call(self, *args)\n   1735     else:\n-> 1736     go()\n\n" * 20
    )
    text = (
        "KeyError                         Traceback (most recent call last)\n"
        "<ipython-input-6-76ab> in <cell line: 9>()\n      8 # Train\n----> 9 trainer.train()\n\n"
        f"{library}KeyError: 'x'\n"
    )
    (finding,) = read_text(tmp_path, steps(1, 3) + text).findings("job_failed")
    assert "KeyError at <ipython-input-6-76ab>:9" in finding.message


def test_a_worker_that_got_sigterm_is_a_stop_of_the_job(tmp_path):
    error = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Terminated."
    (finding,) = read_text(tmp_path, steps(1, 3) + traceback(error)).findings("job_failed")
    assert finding.severity == "info"
    assert "SIGTERM" in finding.message


def test_a_library_on_windows_is_not_the_users_code(tmp_path):
    text = traceback("KeyError: 'x'").replace("/env", "C:/env").replace("/", "\\")
    (finding,) = read_text(tmp_path, text).findings("job_failed")
    assert KEY_ERROR in finding.message


def test_a_traceback_of_ipython_may_have_paths_with_spaces(tmp_path):
    library = (
        "File c:\\Users\\A B\\site-packages\\torch\\x.py:9, in go(self)\n      8 if x:\n----> 9     go()\n\n"
    )
    text = f"KeyError    Traceback (most recent call last)\nCell In[3], line 2\n{library * 12}KeyError: 'x'\n"
    (finding,) = read_text(tmp_path, steps(1, 3) + text).findings("job_failed")
    assert "KeyError at Cell In[3]:2" in finding.message
