import pytest

from harness import ROOT, serious, tmon
from tmon.request import Request
from tmon_tui.examples import FAULTS

SCRIPT = ROOT / "tui" / "tmon_tui" / "examples" / "train.py"
OF_TENSORS = {
    **dict.fromkeys(["exp-overflow", "zero-length", "bad-batch", "adam-eps"], "non_finite"),
    "scale-collapse": "scale_collapse",
    "dead-relu": "dead_units",
    "not-in-optimizer": "not_in_optimizer",
    "broken-limit": "max_abs",
}


def rules_found(jobs, *options, **request):
    job = jobs.fork(SCRIPT, *options, request=Request(**request), record=True).wait()
    return [row["rule"] for row in serious(job.recording)]


@pytest.mark.parametrize("fault", OF_TENSORS)
def test_each_fault_in_the_demos_tensors_comes_first(jobs, fault):
    found = rules_found(jobs, "--fault", fault, "--epochs", 5, "--frames", 2, every=5)
    assert found[0] == OF_TENSORS[fault]


@pytest.mark.slow
def test_the_demo_is_healthy_unless_told_otherwise(jobs):
    assert rules_found(jobs, "--epochs", 6) == []


def test_the_demo_lists_its_faults():
    assert [line.split()[0] for line in tmon("demo", "--list").stdout.splitlines()] == list(FAULTS)
    assert all(what in tmon_help for tmon_help in [tmon("demo", "--help").stdout] for what in FAULTS.values())
