"""What a summary should cost, for planning a sample before any has been timed."""

from __future__ import annotations

from torch import Tensor

from . import batch, fused, native, portable
from .gpu import gpu_for

# Rough, and on the high side: a server's core, and a GPU with a terabyte a second.
_C_CALL_S = 3e-6
_C_ELEMENT_S = 0.5e-9
_CPU_OP_S = 4e-6
_CPU_ELEMENT_S = 15e-9
_TRITON_CALL_S = 120e-6
_GPU_OP_S = 10e-6
_GPU_BYTE_S = 1e-12


def summary_cost_s(t: Tensor) -> float:
    """The host's and the device's time for one summary of `t`, on the back end that would serve it now.

    On a GPU this also starts compiling the kernels that would make it cheaper.
    """
    if t.is_cpu and batch.library and t.dtype in native.CODES:
        return _C_CALL_S + t.numel() * _C_ELEMENT_S
    ops = portable.summary_ops(t)
    if t.is_cpu:
        return ops * _CPU_OP_S + t.numel() * _CPU_ELEMENT_S
    gpu = None if batch.forced else gpu_for(t.device)
    if gpu and (plan := fused.summary_plan(t)):
        alone = plan.variant
        variants = [alone, alone._replace(op="summaries")] if alone.flat else [alone]
        kernels = [gpu.kernels_for(variant) for variant in variants]
        if all(kernels):
            return _TRITON_CALL_S + t.nbytes * _GPU_BYTE_S
    return ops * _GPU_OP_S + t.numel() * portable.SUMMARY_TRAFFIC_BYTES * _GPU_BYTE_S
