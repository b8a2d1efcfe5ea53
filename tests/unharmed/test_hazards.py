"""Each hazardous job prints and exits as it does alone, and tmon reports what is wrong with it."""

import contextlib

import pytest

from harness import rows, serious, wait_for
from jobs.hazards import CASES
from tmon.feed.request import Request
from tmon.readers.live.job import LiveJob
from unharmed.comparison import differences, outcome_of

TIMEOUT_S = 120
# The rule and the step of each finding that a case must get.
FINDINGS = {
    "exits-hard": ("non_finite", 999),
    "calls-a-frozen-module": ("non_finite", 10),
    "updates-by-autograd-grad": ("non_finite", 30),
    "compiled-gradient-spike": ("grad_spike", 251),
    "has-objects-without-a-hash": ("non_finite", 50),
    "skips-a-bad-batch": ("non_finite", 5),
    "validates-in-inference-mode": ("non_finite", 13),
}


def attached(jobs, case):
    """Runs the case in a process into which the probe has been injected."""
    job = jobs.fork("hazards.py", case, "go")
    with contextlib.closing(LiveJob(job.pid, Request())) as viewer:
        wait_for(lambda: viewer.poll() is None or is_watched(job.pid))
        (job.folder / "go").touch()
        return outcome_of(job, TIMEOUT_S, meanwhile=viewer.poll)


def is_watched(pid):
    """The probe takes SIGXCPU, among others, once its hooks are in."""
    with open(f"/proc/{pid}/status") as status:
        caught = next(line for line in status if line.startswith("SigCgt"))
    return int(caught.split()[1], 16) >> 23 & 1


@pytest.mark.parametrize("case", CASES)
def test_a_hazardous_job_is_unharmed_and_is_read_rightly(jobs, case):
    alone = outcome_of(jobs.fork("hazards.py", case), TIMEOUT_S)
    assert alone.code != "it hangs"
    assert differences(alone, attached(jobs, case)) == []
    job = jobs.fork("hazards.py", case, record=True)
    assert differences(alone, outcome_of(job, TIMEOUT_S)) == []
    if case in FINDINGS:
        assert FINDINGS[case] in [(row["rule"], row["step"]) for row in serious(job.recording)]
    if case == "exits-hard":
        assert [row["step"] for row in rows("steps", job.recording)] == list(range(1000))
    if case == "updates-by-autograd-grad":
        assert serious(job.recording)[0]["weights_harmed"] is True
    if case == "closes-its-descriptors":
        assert serious(job.recording) == []
    if case == "fails-with-a-secret":
        assert "made-up-secret" not in str(rows("violations", job.recording))
        assert not any(b"made-up-secret" in path.read_bytes() for path in job.recording.iterdir())
