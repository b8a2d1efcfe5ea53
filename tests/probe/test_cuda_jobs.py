import sys

import pytest
import torch

from harness import JOBS, TMON, rows, serious

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

JOB = [sys.executable, JOBS / "on_cuda.py"]


def recorded(jobs, options, *case):
    return jobs.spawn(
        *TMON, "run", *options, "--record", "recording", "--", *JOB, *case, "--steps", 30
    ).wait()


@pytest.mark.parametrize("case", [("styles.py", "plain"), ("on_a_side_stream",), ("captured_in_a_graph",)])
def test_a_cuda_job_keeps_its_losses_and_shows_its_tensors(jobs, case):
    plain, job = jobs.spawn(*JOB, *case, "--steps", 30), recorded(jobs, ["--every", 1], *case)
    assert job.losses() == plain.wait().losses()
    assert {row["tensor"] for row in rows("tensors", job.recording)} >= {
        "up.output",
        "up.grad",
        "up.weight.param_grad",
    }
    assert serious(job.recording) == []


@pytest.mark.parametrize("options", [[], ["--hunt"]])
@pytest.mark.parametrize(("case", "phase"), [("division_by_zero", "forward"), ("root_of_zero", "backward")])
def test_a_fault_on_cuda_gets_its_step_and_phase(jobs, case, phase, options):
    (found,) = serious(recorded(jobs, options, "faults.py", case).recording)
    assert (found["step"], found["phase"], found["exact"]) == (12, phase, bool(options))
    assert found["module"] == "blocks.1"
    assert bool(found["repro"]) == bool(options)
