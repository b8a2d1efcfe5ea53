"""On a GPU, results come some steps after they were asked for. Here a CPU job is made to behave so."""

from harness import JOBS, rows, serious
from tmon.request import Request

LATE = """
import runpy, sys
from _tmon_probe_2.probe.service import agent
from _tmon_probe_2.probe.nonfinite import check as sentinel
from _tmon_probe_2.probe.kernels import Batch

due, create = {}, Batch.__init__
def steps_taken():
    return agent.current.watcher.steps.counter.number
def created(self):
    create(self)
    due[self] = steps_taken() + 3
def ready(self):
    return steps_taken() >= due[self]
def wait(self):
    due[self] = 0
Batch.__init__ = created
values = Batch.values
def checked_values(self, slot):
    assert ready(self), "read before it was ready"
    return values(self, slot)
Batch.ready, Batch.wait, Batch.values = ready, wait, checked_values
sentinel.Sentinel._can_wait = lambda self, spare_s: False
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


def late(jobs, tmp_path, case, steps):
    (tmp_path / "late.py").write_text(LATE)
    job = jobs.fork(
        tmp_path / "late.py",
        case,
        "--steps",
        steps,
        JOBS / "faults.py",
        request=Request(every=1),
        record=True,
    )
    assert job.wait().stderr.read_text() == ""
    return job.recording


def test_a_late_finding_carries_the_right_step_and_phase(jobs, tmp_path):
    for case, step, phase in (
        ("division_by_zero", 12, "forward"),
        ("root_of_zero", 12, "backward"),
        ("zero_eps", 0, "optimizer"),
    ):
        recording = late(jobs, tmp_path, case, 30)
        assert [(row["step"], row["phase"]) for row in serious(recording)] == [(step, phase)]
    assert rows("tensors", recording)[0]["step"] == 29


def test_a_late_fault_that_recurs_is_then_hunted(jobs, tmp_path):
    (found,) = serious(late(jobs, tmp_path, "ignored_targets", 50))
    assert (found["step"], found["op"], found["exact"]) == (12, "aten.nll_loss_forward.default", True)
