"""The C kernel as a guest in the job's process."""

import os
import subprocess
import sys
import textwrap
from math import nan

import pytest
import torch

from probe.kernels import reference
from probe.kernels.reference import LAYOUTS, arrange, make
from tmon.probe.kernels import native


def run_python(source, **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_threads_share_a_large_tensor_without_gap_or_overlap(measure, three_threads, layout):
    t = arrange(make((7, 131, 77), specials=[nan], share=0.0001), layout)
    previous = make(t.shape, seed=1)
    assert t.numel() >= native.LARGE
    reference.check_summary(measure("summary", t), t)
    reference.check_finite(measure("finite", [t, previous]), [t, previous])
    reference.check_in_range(measure("in_range", t, 0, 1), t, 0, 1)
    reference.check_compare(measure("compare", t, previous, 1, 0), t, previous, 1, 0)
    reference.check_histogram(measure("histogram", t), t)
    for dim in range(3):
        reference.check_channels(measure("channels", t, dim), t, dim)


def test_subnormals_count_while_the_job_flushes_them_and_it_still_does_afterwards(measure):
    t = make((100,), scale=1e-42)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        values, flushed = measure("summary", t), t * 2
    finally:
        torch.set_flush_denormal(False)
    reference.check_summary(values, t)
    assert not flushed.any()


def test_counts_go_beyond_32_bits(measure):
    overlapping = torch.ones(1 << 17).as_strided((1 << 16, (1 << 15) + 1), (1, 1))
    assert measure("summary", overlapping)[:4] == [overlapping.numel(), 0, 0, overlapping.numel()]
    expanded = torch.tensor([-1.0, 1.0]).expand(1 << 40, 2)
    assert measure("summary", expanded)[:4] == [1 << 41, 1 << 40, 0, 1 << 40]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_memory_that_is_not_aligned_to_its_dtype_is_read(measure, dtype):
    t = torch.frombuffer(bytearray(1 + 320 * dtype.itemsize), dtype=dtype, offset=1).view(20, 16)
    t.copy_(make((20, 16)))
    reference.check_summary(measure("summary", t), t)
    reference.check_channels(measure("channels", t, 1), t, 1)


def test_the_kernel_borrows_torchs_threads_and_survives_a_fork():
    lines = run_python("""
        import os, signal, sys, torch
        def openmp(): return {l.split()[-1] for l in open("/proc/self/maps") if "omp" in l.rpartition("/")[2]}
        torch.set_num_threads(2)
        x = torch.ones(1 << 20) + 1
        before = openmp(), len(os.listdir("/proc/self/task")), set(sys.modules)
        from tmon.probe.kernels import native, summarize
        print(summarize(x).mean, native._openmp_entry() is not None)
        print(before[:2] == (openmp(), len(os.listdir("/proc/self/task"))))
        added = set(sys.modules) - before[2]
        print([name for name in added if name.startswith(("triton", "numpy"))], flush=True)
        import warnings; warnings.simplefilter("ignore")
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(0 if summarize(x).mean == 2 and native.load().summary(x)[9] == 2 else 1)
        print(os.waitpid(child, 0)[1])
    """)
    assert lines == ["2.0 True", "True", "[]", "0"]


def test_the_environment_can_force_the_torch_back_end():
    source = """
        import torch
        from tmon.probe.kernels import Batch
        batch = Batch()
        print(batch.values(batch.summary(torch.ones(3)))[0], *batch.backends)
    """
    assert run_python(source, TMON_BACKEND="torch") == ["3.0 torch (TMON_BACKEND)"]


def test_a_broken_build_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "_summary.abi3.so").write_text("not a library")
    monkeypatch.setattr(native, "__file__", str(tmp_path / "native.py"))
    assert native.load() is None
