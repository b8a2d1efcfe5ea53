import csv
import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest

from harness import ENVIRONMENT, ROOT, TMON, rows, tmon, wait_for
from recordings import HELLO, record, step
from tmon import __version__
from tmon.attach.jobs import Job
from tmon.events import Ended, Ending, Status, Steps
from tmon.run.run import Run
from tmon_tui.cli import main

EXAMPLE = ROOT / "tui" / "tmon_tui" / "examples" / "diagnostics.out"
RECORDING = ROOT / "tests" / "fixtures" / "recording-v1"
HOSTILE = "=cmd()\x1b[31m[bold]x"


def imported_by(*arguments):
    code = "import sys, tmon_tui.cli as cli\ntry: cli.main()\nfinally: print(*sys.modules, file=sys.stderr)"
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=ENVIRONMENT,
        check=True,
    )
    return set(result.stderr.split())


def test_help_imports_next_to_nothing():
    assert {name for name in imported_by("--help") if name.startswith("tmon")} == {
        "tmon",
        "tmon.common",
        "tmon.common.errors",
        "tmon_tui",
        "tmon_tui.cli",
        "tmon_tui.cli.parser",
        "tmon_tui.examples",
    }


@pytest.mark.parametrize("command", ["violations", "tensors", "open"])
def test_text_commands_import_no_torch_asyncio_or_textual(command):
    assert imported_by(command, RECORDING).isdisjoint({"torch", "asyncio", "textual", "numpy"})


def test_the_screens_import_no_torch():
    code = "import sys, tmon_tui.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, check=False).returncode == 0


def test_the_probe_imports_only_the_standard_library_and_torch():
    code = """
import pkgutil, sys, torch._dynamo, tmon.probe
before = set(sys.modules)
for module in pkgutil.walk_packages(tmon.probe.__path__, "tmon.probe."):
    if not module.name.endswith(("bootstrap", "_summary", "_last_word")):
        __import__(module.name)
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=ENVIRONMENT, check=True
    )
    assert set(result.stdout.split()) <= {"tmon", "torch", "triton"}


def test_version_and_completion():
    assert tmon("--version").stdout == f"tmon {__version__}\n"
    script = tmon("completion", "bash").stdout
    assert "--from-step" in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize("command", ["open", "violations", "tensors", "epochs", "importance", "ops"])
@pytest.mark.parametrize("content", [None, b"", b"\x00\x01\x02" * 99, b"Dear diary,\nno numbers today.\n"])
def test_a_file_that_cannot_be_used_gets_one_message_that_names_it(tmp_path, command, content):
    path = tmp_path / "the-file"
    if content is not None:
        path.write_bytes(content)
    result = tmon(command, path, code=2)
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)
    assert "the-file" in result.stderr


def test_a_file_without_limits_is_never_called_free_of_violations(tmp_path):
    path = tmp_path / "old.out"
    path.write_text("module=a.output, dim=0, size=2, abs [1 2], mean=1.5, rms=1.6\n")
    assert tmon("violations", path).stdout.startswith("No limits in this file")
    assert rows("violations", path) == []


def test_the_three_formats_hold_the_same_rows():
    found = rows("violations", EXAMPLE)
    table = list(csv.DictReader(io.StringIO(tmon("violations", EXAMPLE, "--format", "csv").stdout)))
    assert [(row["tensor"], int(row["count"])) for row in table] == [
        (row["tensor"], row["count"]) for row in found
    ]
    assert len(tmon("violations", EXAMPLE).stdout.splitlines()) == len(found) + 2 > 2


def test_watchpoints_apply_to_a_diagnostics_file():
    found = rows(
        "violations",
        EXAMPLE,
        "--watch",
        "logit_limit.output: abs_max > 1",
        "--watch",
        "logit_limit.grad: zero_pct > 1",
    )
    assert {(row["tensor"], row["severity"]) for row in found if ":" in row["rule"]} == {
        ("logit_limit.output", "warning"),
        ("logit_limit.grad", "info"),
    }


def test_text_from_a_file_reaches_no_terminal_as_an_escape_and_no_spreadsheet_as_a_formula(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text(
        "".join(json.dumps({"epoch": epoch, f"{HOSTILE}_loss": 1 / epoch}) + "\n" for epoch in (1, 2))
    )
    assert "\x1b" not in "".join(tmon(command, path).stdout for command in ("epochs", "open"))
    cells = [
        cell
        for row in csv.reader(io.StringIO(tmon("epochs", path, "--format", "csv").stdout))
        for cell in row
    ]
    assert any(cell.startswith("'=cmd") for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)


def test_non_finite_numbers_are_strings_in_json(tmp_path):
    (tmp_path / "log.csv").write_text("epoch,train_loss\n1,0.5\n2,nan\n3,inf\n")
    assert [row["value"] for row in rows("epochs", tmp_path / "log.csv")] == [0.5, "nan", "inf"]


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        [*TMON, "tensors", RECORDING], stdout=writer, stderr=subprocess.PIPE, env=ENVIRONMENT, check=False
    )
    assert (result.returncode, result.stderr) == (0, b"")


def test_ctrl_c_is_quiet(jobs):
    job = jobs.live("leftovers")
    viewer = jobs.spawn(*TMON, "tensors", job.pid, "--steps", 10**6)
    wait_for(lambda: job.latest() >= 1)
    os.kill(viewer.pid, signal.SIGINT)
    assert [
        line for line in viewer.wait(130).stderr.read_text().splitlines() if "waiting for" not in line
    ] == []


def test_diff_ranks_what_changed_between_two_diagnostics_files(tmp_path):
    other = tmp_path / "other.out"
    other.write_text(
        re.sub(r"(module=layers.1.up.grad,.* abs .*mean=)[^,]*", r"\g<1>900", EXAMPLE.read_text())
    )
    assert rows("diff", EXAMPLE, other, code=1)[0]["tensor"] == "layers.1.up.grad"
    assert {row["status"] for row in rows("diff", EXAMPLE, EXAMPLE)} == {"equal"}


def test_run_leaves_the_jobs_pid_exit_code_signals_and_sitecustomize_its_own(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    environment = {**ENVIRONMENT, "PYTHONPATH": f"{tmp_path}:{ENVIRONMENT['PYTHONPATH']}"}
    code = (
        "import os, sys; print(os.getppid(), sys.modules['sitecustomize'].__file__, sys.argv[1]); sys.exit(7)"
    )
    result = tmon("run", "--", sys.executable, "-c", code, "--steps", env=environment, code=7)
    assert result.stdout.splitlines()[-2:] == ["theirs", f"{os.getpid()} {tmp_path}/sitecustomize.py --steps"]
    ignored = ["grep", "SigIgn", "/proc/self/status"]
    assert (
        tmon("run", "--", *ignored).stdout
        == subprocess.run(ignored, capture_output=True, text=True, check=True).stdout
    )
    assert "Cannot run nothing" in tmon("run", "--", "nothing", code=2).stderr


def test_every_command_in_the_readme_runs(jobs, tmp_path):
    job = jobs.live("validating")
    text = (ROOT / "README.md").read_text()
    lines = "".join(text.split("```")[1::2]).splitlines()
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tmon ")]
    assert len(commands) > 5
    (tmp_path / "train.py").write_text("import torch")
    (tmp_path / "diagnostics.out").symlink_to(EXAMPLE)
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp" / "train.log").write_text("epoch 1 train_loss 0.5\nepoch 2 train_loss 0.4\n")
    for words in commands:
        words = [{"4121": job.pid, "python": sys.executable}.get(word, word) for word in words]
        tmon(*words, *(["--steps", 2] if words[0] in ("attach", "demo") else []), cwd=tmp_path)


def test_a_kaldi_folder_has_its_settings_and_its_counts_xent_and_l2_beside_the_objective(shared, tmp_path):
    subprocess.run(["tar", "-xzf", shared / "corpus" / "kaldi.tar.gz", "-C", tmp_path], check=True)
    folder = tmp_path / "disc-chain-xent-l2"
    facts, _, titles, first, *_ = tmon("epochs", folder).stdout.splitlines()
    assert "num-jobs=2" in facts
    assert re.split(r"\s{2,}", titles)[-6:] == [
        f"{split} {name}" for name in ("COUNTS", "XENT", "L2") for split in ("TRAIN", "VALID")
    ]
    assert first.split()[2:4] == ["0.9213", "0.9089"]
    line = tmon("epochs", folder.name, "--format", "classic", cwd=tmp_path).stdout
    assert line == folder.with_suffix(".expected").read_text()


def test_check_does_not_pass_a_recording_with_no_step_or_with_a_damaged_line(tmp_path):
    ending = Ended(0, 9.0, Ending.EXITED, 0)
    record(tmp_path / "stepless", ending).close()
    assert main(["violations", str(tmp_path / "stepless"), "--check"]) == 2
    record(tmp_path / "whole", Steps(0, [step(0)]), ending).close()
    assert main(["violations", str(tmp_path / "whole"), "--check"]) == 0
    (path,) = (tmp_path / "whole").iterdir()
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:-1], b'{"crc":"00000000","event":"note"}\n', lines[-1]]))
    assert main(["violations", str(tmp_path / "whole"), "--check"]) == 2


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("command", [["violations"], ["violations", "--follow"], ["open"], ["steps"]])
def test_how_the_job_ended_is_said_once(tmp_path, capsys, command, code):
    record(tmp_path / "rec", Steps(0, [step(0), step(1)]), Ended(0, 9.0, Ending.EXITED, code)).close()
    main([*command, str(tmp_path / "rec")])
    assert "".join(capsys.readouterr()).count(f"exited with code {code}") == 1


def test_a_long_message_is_wrapped_under_its_column_only_on_a_terminal(tmp_path, capsys, monkeypatch):
    log = tmp_path / "train.log"
    log.write_text("step 1 loss 2.0\nstep 2 loss 1.0\nstep 3 loss nan\n")
    monkeypatch.setenv("COLUMNS", "52")
    main(["violations", str(log)])
    title, row = capsys.readouterr().out.splitlines()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    main(["violations", str(log)])
    wrapped = capsys.readouterr().out.splitlines()[1:]
    assert " ".join(wrapped).split() == row.split()
    assert {len(text) - len(text.lstrip()) for text in wrapped[1:]} == {title.index("MESSAGE")}


def test_the_all_clear_breaks_between_words_on_a_terminal(tmp_path, capsys, monkeypatch):
    log = tmp_path / "train.log"
    log.write_text("step 1 loss 2.0\nstep 2 loss 1.0\n")
    monkeypatch.setenv("COLUMNS", "30")
    main(["violations", str(log)])
    (whole,) = capsys.readouterr().out.splitlines()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    main(["violations", str(log)])
    lines = capsys.readouterr().out.splitlines()
    assert " ".join(lines) == whole
    assert max(map(len, lines)) <= 30


def test_ps_keeps_a_job_to_one_line_that_shows_its_script_on_a_terminal(capsys, monkeypatch):
    command = f"/opt/conda/envs/research/bin/python train.py{' --flag' * 30}"
    job = Job(4121, "ann", command, 60.0, 10**9, "", "injection", "")
    monkeypatch.setattr("tmon_tui.cli.ps.find_jobs", lambda: [job])
    monkeypatch.setenv("COLUMNS", "80")
    main(["ps"])
    assert command in capsys.readouterr().out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    main(["ps"])
    _, row = capsys.readouterr().out.splitlines()
    assert len(row) == 80
    assert "  python train.py --flag" in row


@pytest.mark.parametrize(("options", "is_said"), [([], False), (["--budget", "0.25"], True)])
def test_speed_says_that_it_is_over_the_budget_only_if_the_user_set_it(capsys, monkeypatch, options, is_said):
    run = Run()
    steps = Steps(0, [step(number, seconds=0.01) for number in range(40)])
    run.fold([HELLO, steps, Status(0, 40.0, 39, "forward", 0.0, 0.01, 0.01, 0.0025, 1, "c", "", 0.0025)])
    monkeypatch.setattr("tmon_tui.cli.speed._watch", lambda args: run)
    assert main(["speed", "4121", *options]) == 0
    assert ("over the budget" in capsys.readouterr().err) == is_said


@pytest.mark.parametrize("more", [(), ("--follow",)])
@pytest.mark.parametrize(("limit", "level", "code"), [(2, "warning", 1), (2, "error", 0), (9, "warning", 0)])
def test_a_warning_fails_the_check_only_on_request(tmp_path, more, limit, level, code):
    steps = Steps(0, [step(0, loss=1.0), step(1, loss=3.0)])
    record(tmp_path, steps, Ended(0, 2.0, Ending.EXITED, 0)).close()
    arguments = "violations", str(tmp_path), "--watch", f"run: loss > {limit}", "--fail-on", level, *more
    assert main(list(arguments)) == code
