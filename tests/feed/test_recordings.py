import dataclasses
import json
import math
import random
import shutil
from collections import Counter

import pytest

from harness import ROOT, drain, rows, tmon, wait_for
from recordings import HELLO, add, opened, record, sample, step
from tmon.events import (
    WATCHED,
    Ended,
    Ending,
    EpochsWithdrawn,
    Finding,
    Fingerprint,
    Gap,
    Metric,
    ModuleCost,
    Profile,
    Sample,
    Steps,
    Unread,
)
from tmon.feed import codec, thinning
from tmon.feed.request import Request, Watchpoint
from tmon.readers.recordings.source import Recording
from tmon.rules.engine import judged_run

VERSION_1 = ROOT / "tests" / "fixtures" / "recording-v1"
RELEASED = VERSION_1.with_name("release-0.1.0")
EXITED = Ended(0, 9.0, Ending.EXITED, 0)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy") / "rank0.jsonl"


def test_a_recording_of_format_version_1_opens_whole():
    events = drain(Recording(str(VERSION_1)))
    kinds = Counter(type(event).__name__ for event in events)
    assert kinds.keys() >= {
        "Hello",
        "Status",
        "Steps",
        "Sample",
        "Detail",
        "Trace",
        "Finding",
        "Metric",
        "Ended",
    }
    assert (
        kinds.total() - kinds["Progress"] - kinds["Launch"] - kinds["RecordedRequest"]
        == len((VERSION_1 / "rank0.jsonl").read_bytes().splitlines()) - 1
    )
    assert "Gap" not in kinds
    worst = rows("violations", VERSION_1, "--check", code=1)[0]
    assert (worst["step"], worst["op"], worst["module"]) == (90, "aten.exp.default", "pool")


def test_a_dump_of_format_version_1_opens_whole():
    dump = VERSION_1.with_name("dump-v1")
    assert [(op["op"], op["module"]) for op in rows("ops", dump)][2] == ("aten.addmm.default", "down")
    assert tmon("diff", dump, dump).stdout.startswith("Equal: ")


@pytest.mark.parametrize(("command", "then"), json.loads((RELEASED / "printed.json").read_text()).items())
def test_what_the_first_release_wrote_gives_the_rows_that_it_printed(command, then, monkeypatch):
    monkeypatch.chdir(RELEASED)
    now = [row for row in rows(*command.split()) if row.get("rule") != "job_failed"]
    same = [name for name in then[0] if name != "run"]
    assert sorted(str([row[name] for name in same]) for row in now) == sorted(
        str([row[name] for name in same]) for row in then
    )


def test_what_format_1_said_in_english_becomes_fields():
    run = opened(RELEASED / "crashed")
    assert not run.unreadable
    assert [(f.rule, f.unchecked) for f in run.findings.of()] == [
        ("job_failed", False),
        ("2.output: abs_max > 0.1", False),
        ("nothing.output: nan > 0", True),
    ]
    ended = run.rank(0).ended
    assert (ended.cause, ended.error.type, ended.error.message) == (
        Ending.RAISED,
        "RuntimeError",
        "the data ran out",
    )
    assert [[f.spread for f in opened(RELEASED / "ranks").findings.of(rank)] for rank in (0, 1)] == [
        [True],
        [False],
    ]
    assert any(finding.cleared for finding in opened(VERSION_1).findings.of())
    assert opened(VERSION_1).rank(0).ended.code == 0


@pytest.mark.parametrize("header_damaged", [False, True])
def test_the_forward_time_of_format_1_was_all_the_time_before_backward(copy, header_damaged):
    copy.write_bytes(copy.read_bytes().replace(b"{", b"?", header_damaged))
    assert opened(copy).rank(0).logs[0].get(2).before_backward_s == pytest.approx(0.0904819)
    assert {row["forward_s"] for row in rows("steps", copy)} == {None}


def test_a_dump_of_the_first_release_compares_with_itself():
    assert {row["status"] for row in rows("diff", RELEASED / "dump", RELEASED / "dump")} == {"equal"}


def test_a_field_that_may_be_none_has_no_other_default():
    """The codec leaves such a field out."""
    for kind in filter(dataclasses.is_dataclass, (*codec._EVENTS.values(), Request, type(step(0)))):
        for field in dataclasses.fields(kind):
            if field.type.endswith("| None"):
                assert field.default in (None, dataclasses.MISSING), (kind, field.name)


def test_epochs_by_step_gives_each_step_of_a_recording_that_has_no_epochs(jobs):
    job = jobs.fork("endings.py", "steps", "--steps", 12, record=True).wait()
    found = rows("epochs", job.recording, "--by-step")
    assert [(row["step"], row["value"].hex()) for row in found] == list(enumerate(job.losses()))


def test_withdrawn_epochs_leave_steps_with_none_and_a_loss_for_each(tmp_path):
    steps = [step(number, number / 10, epoch=number // 2) for number in range(4)]
    means = [
        Metric("", epoch, 2 * epoch + 1, "train", "loss", 9.0, WATCHED, running=True) for epoch in (0, 1)
    ]
    record(tmp_path, Steps(0, steps), *means, EpochsWithdrawn(0), Steps(0, [step(4, 0.4)]), EXITED)
    assert {row["epoch"] for row in rows("steps", tmp_path)} == {None}
    assert [(row["epoch"], row["step"], row["value"]) for row in rows("epochs", tmp_path)] == [
        (None, number, number / 10) for number in range(5)
    ]


def test_a_step_that_is_sent_again_is_one_row_with_the_later_figures(tmp_path):
    record(tmp_path, Steps(0, [step(0), step(1)]), Steps(0, [step(1, lr=0.5), step(2)]), EXITED)
    assert [(row["step"], row["lr"]) for row in rows("steps", tmp_path)] == [(0, None), (1, 0.5), (2, None)]


def launch_of_two(folder, pid, started, sums, ranks=(0, 1)):
    for rank in ranks:
        hello = dataclasses.replace(
            HELLO, rank=rank, world=2, pid=pid + rank, started=started, attempt=str(pid)
        )
        fingerprint = Fingerprint(rank, 0, 0, "g", ["w"], [sums])
        record(
            folder,
            Steps(rank, [step(0, sums)]),
            fingerprint,
            dataclasses.replace(EXITED, rank=rank),
            hello=hello,
        )


@pytest.mark.parametrize("first_ranks", [(0, 1), (1,)])
def test_two_launches_in_one_folder_are_never_compared(tmp_path, first_ranks):
    launch_of_two(tmp_path, 10, 1.0, 111, first_ranks)
    launch_of_two(tmp_path, 20, 5.0, 222)
    assert rows("violations", tmp_path, "--check") == []
    assert [(row["launch"], row["rank"], row["loss"]) for row in rows("steps", tmp_path)] == [
        *((1, rank, 111) for rank in first_ranks),
        (2, 0, 222),
        (2, 1, 222),
    ]


def test_a_finding_of_an_earlier_launch_says_so(tmp_path):
    record(tmp_path, Finding("dead_units", "warning", "Dead.", "a.output", rank=0), EXITED)
    record(tmp_path, EXITED, hello=dataclasses.replace(HELLO, pid=8, started=2.0))
    assert [(row["launch"], row["message"]) for row in rows("violations", tmp_path)] == [
        (1, "In launch 1 of 2: Dead.")
    ]


def test_a_watchpoint_on_a_recorded_tensor_that_could_not_be_read_says_so(tmp_path):
    record(tmp_path, Unread(0, "it is offloaded", ["b.weight.param_grad"]), sample(0), EXITED)
    (found,) = opened(tmp_path, [Watchpoint("*.param_grad: nan > 0")]).findings.of()
    assert (found.tensor, found.unchecked) == ("b.weight.param_grad", True)
    assert "it is offloaded" in found.message


def test_a_file_that_cannot_be_read_for_a_while_is_said_to_be_left_out_and_loses_nothing(
    tmp_path, monkeypatch
):
    recorder, source, run = record(tmp_path, Steps(0, [step(0)])), Recording(str(tmp_path)), judged_run()
    run.fold(source.poll())
    add(recorder, Steps(0, [step(1)]))

    def stale(*_, **__):
        raise OSError(116, "Stale file handle")

    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "open", stale)
        run.fold(drain(source))
    assert "Stale file handle" in run.notes[str(tmp_path), "left out"]
    run.fold(drain(source))
    assert (run.rank(0).steps, run.notes) == (2, {})


def test_non_finite_numbers_survive_as_strict_json(tmp_path):
    record(tmp_path, Steps(0, [step(0, math.nan), step(1, -math.inf)]))
    for line in next(tmp_path.iterdir()).read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    (steps,) = [event.steps for event in drain(Recording(str(tmp_path))) if isinstance(event, Steps)]
    assert [str(each.loss) for each in steps] == ["nan", "-inf"]


@pytest.mark.parametrize(
    "payload",
    [
        b"[]",
        b'{"event":"steps","rank":"x","steps":[]}',
        b'{"event":"finding"}',
        b'{"event":"note","run":1,"topic":"","text":""}',
        codec.encode(sample(0)).replace(b'["A"]', b"[]"),
    ],
)
def test_an_event_of_the_wrong_shape_is_refused(payload):
    with pytest.raises(ValueError):
        codec.decode(payload)


def test_what_is_whole_is_read_and_the_gaps_are_shown(copy):
    lines = copy.read_bytes().splitlines(keepends=True)
    lines[4] = lines[4].replace(b":", b";", 3)
    copy.write_bytes(b"".join(lines)[:-10])
    result = tmon("violations", copy.parent)
    assert "exp in pool" in result.stdout
    assert f"2 lines could not be read, the first at {copy}:5" in result.stderr


def test_a_newer_format_gets_a_message_that_says_so(copy):
    copy.write_bytes(copy.read_bytes().replace(b'"version":1', b'"version":4', 1))
    assert "format version 4" in tmon("open", copy.parent, code=2).stderr


def test_a_recording_is_followed_through_half_written_lines(copy):
    data, source, events = copy.read_bytes(), None, []
    with copy.open("wb", buffering=0) as file:
        for at in range(0, len(data), 30_001):
            file.write(data[at : at + 30_001])
            source = source or Recording(str(copy))
            events += source.poll()
    events += drain(source)
    assert sum(isinstance(event, Sample) for event in events) == data.count(b'"event":"sample"')
    assert not [event for event in events if isinstance(event, Gap)]


def test_past_its_allowance_a_recording_is_thinned_but_keeps_its_findings_and_its_last_sample(
    tmp_path, monkeypatch
):
    monkeypatch.setitem(thinning.TENSOR_ALLOWANCES, Sample, (2000, 0))
    monkeypatch.setattr(thinning, "STARTING_BYTES", 0)
    findings = [Finding("rule", "warning", f"Seen {i}.", f"tensor{i % 50}", 0, i, 0) for i in range(500)]
    record(tmp_path, *map(sample, range(1000)), *findings, EXITED)
    run = judged_run()
    run.fold(drain(Recording(str(tmp_path))))
    assert run.tensors.samples < 20
    assert run.tensors.get("a.output", 0).step == 999
    assert {finding.message for finding in run.findings.of()} == {
        finding.message for finding in findings[-50:]
    }
    assert (str(tmp_path), "thinned") in run.notes


def test_the_profiles_of_a_large_model_leave_room_for_the_logged_values(tmp_path):
    numbers = random.Random(0)
    recorder = record(tmp_path)
    for number in range(8):
        costs = [
            ModuleCost(f"layer{i}", "Linear", 1, numbers.random(), 0, 0, 0, 0, 0, 0) for i in range(1200)
        ]
        add(recorder, Profile(0, number, 1, costs), Steps(0, [step(number)]))
        add(recorder, *(Metric("", None, number, "train", f"term{i}", 1.5, "", "") for i in range(100)))
    add(recorder, EXITED)
    found = drain(Recording(str(tmp_path)))
    assert sum(isinstance(event, Metric) and event.value == 1.5 for event in found) == 800
    assert [event.step for event in found if isinstance(event, Profile)] == list(range(8))


def test_a_recording_can_be_read_as_it_stood_at_an_earlier_step():
    run = judged_run()
    run.fold(drain(Recording(str(VERSION_1), until=45)))
    assert (run.rank(0).latest.step, run.tensors.get("head.output", 0).step) == (45, 40)
    assert {finding.severity for finding in run.findings.of()} <= {"warning"}


def test_the_recording_of_a_killed_job_opens_with_its_last_steps(jobs):
    job = jobs.live("plain", pause=0.1, request=Request(every=1), record=True).steps(15)
    job.kill()
    wait_for(lambda: job.ended)
    assert rows("tensors", job.recording)[0]["step"] >= len(job.losses()) - 10


def test_a_recording_that_cannot_be_written_costs_the_job_nothing(jobs):
    job = jobs.fork("styles.py", "plain", "--steps", 5, request=Request(record="/dev/full/x")).wait()
    assert len(job.losses()) == 5
    assert "The recording stopped: Not a directory" in job.stderr.read_text()
