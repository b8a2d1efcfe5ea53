"""Builds, loads and launches one variant of each op through Triton, and prints what each launch should pass."""

import ctypes
import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.nvidia.compiler import CUDABackend

from tmon.probe.kernels import compiler, fused
from tmon.probe.kernels.runs import sort_tensors

STREAM = 0x5EA


def compiled_in_the_job(*_):
    raise AssertionError("a kernel missed the cache that the child process filled")


CUDABackend.make_cubin = compiled_in_the_job
torch.cuda.is_available = lambda: True
torch.cuda.current_device = lambda: 0
torch.cuda.get_device_capability = lambda _: (9, 0)
torch.cuda.current_stream = lambda _: SimpleNamespace(cuda_stream=STREAM)
torch._C._cuda_getCurrentRawStream = lambda _: STREAM
arguments_to_note = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "arguments_to_note")


def announced(name, kernel):
    def launch(programs, parts, *arguments):
        arguments_to_note.value = len(arguments)
        print(json.dumps([name, programs, parts, 1, 128, STREAM, *arguments]))
        kernel(programs, parts, *arguments)

    return launch


x = torch.ones(300, 64)
(runs,), _ = sort_tensors([x, x[:8]])
LAUNCHES = {
    "summary": fused.summary(x),
    "summaries": fused.summaries(runs, 4),
    "finite": fused.finite(runs, 4),
    "squares": fused.squares(runs, 4),
    "in_range": fused.in_range(x, -1, 1),
    "compare": fused.compare(x, x, 0.1, 0.2),
    "channels": fused.channels(x, 1),
}
for op in sys.argv[1:]:
    sources = LAUNCHES[op].variant.kernels(True)
    binaries = compiler.build(sources, 90)
    LAUNCHES[op].run(*(announced(name, binary.load()) for (name, _), binary in zip(sources, binaries)))
