import contextlib

from harness import ROOT
from recordings import HELLO, opened, sample, step
from tmon.events import Fact, Finding, Metric, Steps
from tmon.report.tables.steps import steps_table
from tmon.report.tables.tensors import printed_tensors
from tmon.rules.engine import judged_run
from tmon.run import reader as timing
from tmon.run.monitor import Monitor
from tmon.run.reader import Reader
from tmon.run.snapshot import snapshot
from tmon.run.source import Source


class Scripted(Source):
    name = "scripted"

    def __init__(self, *polls):
        self._polls = list(polls)

    def poll(self):
        result = self._polls.pop(0) if self._polls else []
        self.over = not self._polls
        if isinstance(result, Exception):
            raise result
        return result


def test_a_source_that_fails_is_noted_and_tried_again(monkeypatch):
    monkeypatch.setattr(timing, "_FIRST_RETRY_S", 0.01)
    source = Scripted([Fact("r", "a", "1")], OSError(116, "Stale file handle"), [Fact("r", "b", "2")])
    run, notes = judged_run(), set()
    reader = Reader(run, [source])
    with contextlib.ExitStack() as stack:
        stack.callback(reader.stop)
        for _ in reader.follow():
            notes.update(run.notes.values())
            if reader.is_over(source):
                break
    assert notes == {"Reading scripted failed: [Errno 116] Stale file handle"}
    assert (len(run.facts), run.notes, reader.errors) == (2, {}, [])


def test_a_frozen_view_stands_still_while_the_run_takes_every_sample():
    run = judged_run()
    run.fold([HELLO, sample(0), Steps(0, [step(0)])])
    monitor = Monitor(run, [])
    monitor.freeze()
    for number in range(1, 2000):
        run.fold([sample(number), Steps(0, [step(number)]), Finding("r", "error", f"{number}.")])
    run.fold([Metric("", 1, None, "valid", "loss", 1.0)])
    still = monitor.frozen_run
    assert (still.tensors.samples, still.rank(0).steps, still.findings.of()) == (1, 1, [])
    assert len(still.metrics.rows(by_step=True)) == 1
    assert (run.tensors.samples, run.rank(0).steps) == (2000, 2000)


def test_a_snapshot_gives_the_same_tables():
    run = opened(ROOT / "tests" / "fixtures" / "recording-v1")
    for table in (steps_table, printed_tensors):
        assert str(list(table(snapshot(run)).records())) == str(list(table(run).records()))
