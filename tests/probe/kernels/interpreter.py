"""The Triton back end in Triton's interpreter, on CPU tensors.

It runs in a process of its own: TRITON_INTERPRET is read as Triton is imported, and cannot be taken back.
"""

import functools
import io
import os
import pickle
import subprocess
import sys
import time
import traceback
from types import SimpleNamespace

import torch

from tmon.probe.kernels import devices, fused, gpu, portable, runs


class Interpreter:
    def __init__(self):
        environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        self._process = subprocess.Popen(
            [sys.executable, "-W", "ignore", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
        )

    def call(self, function, *arguments):
        """Calls one of this file's functions there. torch.save keeps strides and offsets."""
        request = io.BytesIO()
        torch.save((function.__name__, arguments), request)
        pickle.dump(request.getvalue(), self._process.stdin)
        self._process.stdin.flush()
        error, result = pickle.load(self._process.stdout)
        assert not error, error
        return result

    def close(self):
        self._process.communicate()


def interpreted(name, constants):
    from tmon.probe.kernels import triton_kernels

    return lambda programs, parts, *arguments: getattr(triton_kernels, name)[programs, parts](
        *arguments, **constants
    )


def measure(op, arguments, fast_float64=True):
    """What Batch would give on a GPU that trusts every kernel, and the back ends that it would name."""

    device = gpu.Gpu(torch.device("cpu"), 90, None)
    device.kernels_for = lambda variant: [interpreted(*kernel) for kernel in variant.kernels(fast_float64)]
    devices.gpu_for = lambda _: device
    backends = set()
    work = devices.DeviceWork(backends, None)
    if op in fused.LIST_OPS:
        (ts,), width = arguments, 12 if op == "summaries" else 1
        groups, rest = runs.sort_tensors(ts)
        launches = [launch for group in groups for launch in work.read_together(op, group)]
        for at, t in rest:
            alone = functools.partial(getattr(portable, op), [t])
            launches.append(([at], work.read("summary", t) if width > 1 else work.queue(t.device, alone)))
        work.wait()
        rows = {
            at: pending()[row * width : (row + 1) * width]
            for positions, pending in launches
            for row, at in enumerate(positions)
        }
        return [value for at in sorted(rows) for value in rows[at]], backends
    if op == "each summary":
        for slot, t in enumerate(arguments):
            work.summarize(slot, t)
        work.wait()
        rows = {
            slot: list(pending()[12 * row : 12 * row + 12])
            for slots, pending in work.summaries
            for row, slot in enumerate(slots)
        }
        return [rows[slot] for slot in range(len(arguments))], backends
    pending = work.read(op, *arguments)
    work.wait()
    return list(pending()), backends


def summarize_far_apart(stride):
    """Three rows of a tensor too large to send here, whose other pages are never touched."""
    x = torch.empty(2 * stride + 16, dtype=torch.uint8).as_strided((3, 16), (stride, 1))
    x.copy_(torch.arange(48).view(3, 16))
    return measure("summary", (x,))


def backends_until_settled(op, arguments, sabotage):
    """The back ends that a fresh GPU names as it compiles and tries the launch's variant."""

    def build(kernels, capability):
        if sabotage:
            kernels[0][1]["DTYPE"] = "float16"
        return [SimpleNamespace(load=functools.partial(interpreted, *kernel)) for kernel in kernels]

    device = gpu.Gpu(torch.device("cpu"), 90, build=build)
    if isinstance(arguments[0], list):
        arguments = runs.sort_tensors(arguments[0])[0][0], *arguments[1:]
    names = [device.run(getattr(fused, op)(*arguments))[1]]
    while names[-1] == gpu.COMPILING:
        time.sleep(0.01)
        gpu.load_waiting_kernels()
        names.append(device.run(getattr(fused, op)(*arguments))[1])
    return names


def serve():
    from triton.runtime import interpreter

    # The interpreter patches all of triton.language again for each nested call, which is most of its time.
    if hasattr(interpreter.InterpretedFunction, "rewrite"):
        interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)
        interpreter._patch_lang(interpreter.tl.sum.fn)
    torch.set_num_threads(1)
    while sys.stdin.buffer.peek(1):
        name, arguments = torch.load(io.BytesIO(pickle.load(sys.stdin.buffer)))
        try:
            reply = None, globals()[name](*arguments)
        except Exception:
            reply = traceback.format_exc(), None
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
