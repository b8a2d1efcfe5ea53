"""The origin of a NaN is right in graphs that hold infinities by design, or that two threads have made."""

import pytest

from harness import JOBS, marked_line, serious

pytestmark = pytest.mark.long
SCRIPT = JOBS / "gpu_graphs.py"


def the_error(jobs, case, hunt):
    job = jobs.recorded(SCRIPT, case, 14, hunt=hunt)
    (found,) = [row for row in serious(job.recording) if row["severity"] == "error"]
    assert (found["rule"], found["step"]) == ("non_finite", 12)
    return found


@pytest.mark.parametrize("hunt", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        "padded_logsumexp",
        "kernel_saves_infinities",
        "bounded_by_infinity",
        "threaded_penalty",
        "through_a_wrapper",
        "packed_codes",
    ],
)
def test_the_division_is_blamed(jobs, case, hunt):
    found = the_error(jobs, case, hunt)
    assert (found["op"].split(".")[1], found["module"]) == ("div", "2")


@pytest.mark.parametrize("case", ["threaded_checkpoint", "threaded_checkpoint_with_the_same_numbers"])
def test_a_hunt_knows_the_ops_that_autograds_thread_has_recomputed(jobs, case):
    found = the_error(jobs, case, hunt=True)
    assert "the backward of sqrt in 1.1" in found["message"]
    assert found["source"] == marked_line(SCRIPT, "root")
