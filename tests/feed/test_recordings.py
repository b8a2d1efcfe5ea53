import json
import math
import shutil
from collections import Counter

import pytest

from harness import ROOT, rows, tmon, wait_for
from tmon.events import Ended, Finding, Hello, Sample, Step, Steps
from tmon.feed import codec, recording
from tmon.feed.recording import Recorder
from tmon.request import Request
from tmon.run import Run
from tmon.sources.base import drain
from tmon.sources.recording import Recording

VERSION_1 = ROOT / "tests" / "fixtures" / "recording-v1"
HELLO = Hello(0, 1, 7, "a/b", "train", "2", 0.0)


def step(number, loss=1.0):
    return Step(number, 0.0, loss=loss)


def sample(number):
    return Sample(0, number, 0.0, True, ["a.output"], ["A"], [(1,)], ["float32"], [""], bytes(96))


def record(folder, *events):
    recorder = Recorder(str(folder), HELLO)
    for event in (HELLO, *events):
        recorder.add(codec.encode(event), event)
    recorder.close()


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
        kinds.total() - kinds["Progress"] - kinds["Launch"]
        == len((VERSION_1 / "rank0.jsonl").read_bytes().splitlines()) - 1
    )
    assert "Unreadable" not in kinds
    worst = rows("violations", VERSION_1, "--check", code=1)[0]
    assert (worst["step"], worst["op"], worst["module"]) == (90, "aten.exp.default", "pool")


def test_a_dump_of_format_version_1_opens_whole():
    dump = VERSION_1.with_name("dump-v1")
    assert [(op["op"], op["module"]) for op in rows("ops", dump)][2] == ("aten.addmm.default", "down")
    assert tmon("diff", dump, dump).stdout.startswith("Equal: ")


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
    copy.write_bytes(copy.read_bytes().replace(b'"version":1', b'"version":2', 1))
    assert "format version 2" in tmon("open", copy.parent, code=2).stderr


def test_a_recording_is_followed_through_half_written_lines(copy):
    data, source, events = copy.read_bytes(), None, []
    with copy.open("wb", buffering=0) as file:
        for at in range(0, len(data), 30_001):
            file.write(data[at : at + 30_001])
            source = source or Recording(str(copy))
            events += source.poll()
    events += drain(source)
    assert sum(isinstance(event, Sample) for event in events) == data.count(b'"event":"sample"')
    assert not [event for event in events if type(event).__name__ == "Unreadable"]


def test_past_its_allowance_a_recording_is_thinned_but_keeps_its_findings_and_its_last_sample(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(recording, "_ALLOWANCES", dict.fromkeys(recording._ALLOWANCES, (2000, 0)))
    findings = [Finding("rule", "warning", f"Seen {i}.", f"tensor{i % 50}", 0, i, 0) for i in range(500)]
    record(tmp_path, *map(sample, range(1000)), *findings, Ended(0, 0.0, "exited"))
    run = Run()
    run.fold(drain(Recording(str(tmp_path))))
    assert run.tensors.samples < 20
    assert run.tensors.get("a.output", 0).step == 999
    assert {finding.message for finding in run.findings.of()} == {
        finding.message for finding in findings[-50:]
    }
    assert (str(tmp_path), "thinned") in run.notes


def test_a_recording_can_be_read_as_it_stood_at_an_earlier_step():
    run = Run()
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
