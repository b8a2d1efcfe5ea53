"""Decides, for one GPU, whether a launch goes to Triton yet."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch

from . import compiler
from .errors import is_out_of_memory
from .fused import Kernel, Launch, Variant
from .reading import Reading
from .transfer import Transfer, transfer_for
from .trial import trial

TRITON = "Triton"
COMPILING = "torch (Triton is compiling)"

# Elsewhere float64 runs at 1/32 of float32's speed or less.
_FAST_FLOAT64 = {60, 70, 80, 90, 100}

_background = compiler.Background()

Builder = Callable[[compiler.Sources, int], list[compiler.Binary]]


class Gpu:
    """A variant is compiled, then tried, then trusted. No step waits: torch serves in the meantime."""

    def __init__(self, device: torch.device, capability: int, build: Builder = compiler.build) -> None:
        self._device = device
        self._capability = capability
        self._build = build
        self._lock = threading.Lock()
        self._builds: dict[Variant, Future[list[compiler.Binary]]] = {}
        self._trials: dict[Variant, tuple[Sequence[Kernel], Transfer, int]] = {}
        self._trusted: dict[Variant, Sequence[Kernel]] = {}
        self._failure: str | None = None

    def run(self, launch: Launch) -> tuple[Reading | None, str]:
        """The reading, or None if torch must make it; and the back end's name. The device must be current."""
        if self._failure:
            return None, self._failure
        try:
            kernels = self._trusted.get(launch.variant) or self._advance(launch.variant)
            return (launch.run(*kernels), TRITON) if kernels else (None, COMPILING)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._failure = f"torch ({_explain(error)})"
            return None, self._failure

    def _advance(self, variant: Variant) -> Sequence[Kernel] | None:
        with self._lock:
            if variant not in self._builds:
                self._builds[variant] = _background.submit(functools.partial(self._compile, variant))
            elif variant in self._trials:
                kernels, transfer, ticket = self._trials[variant]
                if transfer.ready():
                    if not transfer.result(ticket)[0]:
                        raise ArithmeticError(f"its {variant.op} differs from torch's")
                    self._trusted[variant] = kernels
                    del self._trials[variant]
            elif variant not in self._trusted and self._builds[variant].done():
                kernels = [binary.load() for binary in self._builds[variant].result()]
                transfer = transfer_for(self._device)
                ticket = transfer.add(lambda: trial(variant, kernels, self._device))
                transfer.seal()
                self._trials[variant] = kernels, transfer, ticket
            return self._trusted.get(variant)

    def _compile(self, variant: Variant) -> list[compiler.Binary]:
        if self._failure:
            return []
        return self._build(variant.kernels(self._capability in _FAST_FLOAT64), self._capability)


def _explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == "triton":
        return "no Triton"
    last_line = str(error).strip().rpartition("\n")[2]
    return f"Triton failed: {last_line[:80] or type(error).__name__}"


@functools.cache
def gpu_for(device: torch.device) -> Gpu | None:
    """None for all but NVIDIA's."""
    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return Gpu(device, 10 * major + minor)
