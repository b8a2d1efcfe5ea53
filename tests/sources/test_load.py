import os
from types import SimpleNamespace

from tmon.sources import load


def test_gpu_load_and_memory_are_those_of_the_devices_that_the_job_is_on(monkeypatch):
    running = [[(os.getpid(), 300), (1, 999)], [(1, 999)], [(os.getpid(), 200)]]
    nvml = SimpleNamespace(
        NVMLError=LookupError,
        nvmlDeviceGetCount=lambda: 3,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUtilizationRates=lambda index: SimpleNamespace(gpu=(80, 5, 40)[index]),
        nvmlDeviceGetComputeRunningProcesses=lambda index: [
            SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in running[index]
        ],
    )
    monkeypatch.setattr(load, "_start_nvml", lambda: nvml)
    (event,) = load.JobLoad(lambda: [os.getpid()]).poll()
    assert (event.gpu_pct, event.gpu_memory_bytes) == (60, 500)


def test_without_a_gpu_its_figures_are_unknown_and_not_zero(monkeypatch):
    monkeypatch.setattr(load, "_start_nvml", lambda: None)
    (event,) = load.JobLoad(lambda: [os.getpid()]).poll()
    assert (event.gpu_pct, event.gpu_memory_bytes) == (None, None)
    assert event.memory_bytes > 0
