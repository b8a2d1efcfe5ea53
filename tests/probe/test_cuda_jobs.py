"""What only a GPU job has. The rest of the suite comes to CUDA by the switch in harness.py."""

import os
import sys

import pytest

import tmon
from harness import DEVICE, JOBS, SWITCH, drain, rows, serious, wait_for
from tmon.events import Status
from tmon.feed.request import Request
from tmon.readers.live.load import JobLoad
from tmon.readers.recordings.source import Recording

sys.path.append(str(JOBS))

from on_cuda import ATTENTIONS, FAULT_STEP, FEATURES

pytestmark = pytest.mark.skipif(
    os.environ.get(SWITCH) not in ("cpu", "cuda"), reason="`make gpu-check` runs these"
)
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")

STEPS = 40
WAYS = {"default": Request(), "every": Request(every=1, profile=True), "hunt": Request(hunt=True)}
# In these, modules run inside a graph, where no hook sees their outputs.
GRAPHED = ("reduce_overhead", "graphed_callable")


def names_of(cases):
    return [pytest.param(case.__name__, marks=[needs_cuda] * hasattr(case, "needs_cuda")) for case in cases]


def start(jobs, case, *arguments, request=None):
    return jobs.fork(
        "on_cuda.py", case, "--device", DEVICE, *arguments, request=request, record=bool(request)
    )


@pytest.mark.parametrize("case", names_of(FEATURES))
def test_a_feature_keeps_its_losses_and_shows_its_steps_and_tensors(jobs, case):
    alone = start(jobs, case, "--steps", STEPS).wait()
    watched = {way: start(jobs, case, "--steps", STEPS, request=request) for way, request in WAYS.items()}
    losses = list(map(float.fromhex, alone.losses()))
    assert len(losses) == STEPS
    for way, job in watched.items():
        tolerance = 0.02 if way == "hunt" else 0
        assert list(map(float.fromhex, job.wait().losses())) == pytest.approx(losses, tolerance, 0), way
        found = [row["rule"] for row in serious(job.recording)]
        # So small a model may really wait for its workers.
        assert found == [] or (case, found) == ("loader_workers", ["data_bound"]), way
        assert "fault of its own" not in str(tmon.open(job.recording).caveats()), way
        if case != "captured_step":  # Its replays call no hook.
            shown = [row["loss"] for row in rows("steps", job.recording)]
            assert shown[-STEPS:] == pytest.approx(losses, tolerance or 1e-6), way
    tensors = {row["tensor"] for row in rows("tensors", watched["every"].recording)}
    assert tensors >= {"up.weight.param_value", "up.weight.param_grad"}
    assert case in GRAPHED or tensors >= {"up.output", "up.grad"}


@pytest.mark.parametrize("way", ["default", "hunt"])
@pytest.mark.parametrize("case", names_of(ATTENTIONS))
def test_a_nan_after_attention_is_not_blamed_on_it(jobs, case, way):
    job = start(jobs, f"faulty_{case}", "--steps", FAULT_STEP + 3, request=WAYS[way]).wait()
    (found,) = serious(job.recording)
    assert (found["step"], found["phase"], found["module"]) == (FAULT_STEP, "forward", "scale")


def test_the_compiled_kernels_take_over_in_mid_run_and_raise_no_alarm(jobs):
    job = start(
        jobs, "autocast_bfloat16", "--until", "stop", "--pause", 0.01, request=Request(every=1)
    ).steps()

    def settled():
        statuses = [event for event in drain(Recording(str(job.recording))) if isinstance(event, Status)]
        backend = statuses[-1].backend if statuses else ""
        return "compiling" not in backend and backend

    assert wait_for(settled) == ("Triton" if DEVICE == "cuda" else "C")
    assert serious(job.steps(100).finish().recording) == []


def gpu_figures(job):
    (load,) = JobLoad(lambda: [job.pid]).poll()
    return load.gpu_pct, load.gpu_memory_bytes


@needs_cuda
def test_nvml_gives_figures_to_a_job_on_the_gpu_and_none_to_one_that_has_only_opened_it(jobs):
    pytest.importorskip("pynvml")
    training = start(jobs, "fused_optimizer", "--until", "stop").steps()
    script = "import time, torch; print(torch.cuda.get_device_name(), flush=True); time.sleep(600)"
    idle = jobs.spawn(sys.executable, "-c", script)
    wait_for(idle.stdout.read_text)
    assert gpu_figures(idle) == (None, None)
    load_pct, memory_bytes = gpu_figures(training)
    assert 0 <= load_pct <= 100
    # In a container, it is unknown while other processes share the device.
    assert memory_bytes is None or 100e6 < memory_bytes < 3e9
