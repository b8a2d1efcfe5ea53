"""Has each GPU's Triton kernels compiled, loaded and checked, and knows which of them can be launched."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch

from . import compiler
from .device_values import DeviceValues
from .driver import Binary, Kernel
from .errors import (
    Skipped,
    is_device_fault,
    is_out_of_memory,
    pass_on_if_from_a_signal,
    skipping_on_out_of_memory,
)
from .forks import parked_at_fork
from .fused import KernelLaunch, Variant
from .transfer import Transfer, capturing, has_streams, made_current, transfer_for
from .trial import trial

TRITON = "Triton"
COMPILING = "torch (Triton is compiling)"

# Elsewhere float64 runs at 1/32 of float32's speed or less. So it does on these cut-down members of the families.
_FAST_FLOAT64 = {60, 70, 80, 90, 100}
_SLOW_FLOAT64_MODELS = re.compile(r"\b(H20|H800|CMP)\b")

_unsettled: set[Gpu] = set()  # those with a kernel that is neither trusted nor failed

Builder = Callable[[compiler.Sources, int], list[Binary]]


class Gpu:
    """One GPU's Triton kernels.

    A variant is compiled, then checked against the torch back end in a trial, and only then trusted. No step waits for
    that: the torch back end serves in the meantime.
    """

    def __init__(self, device: torch.device, capability: int, build: Builder, name: str = "") -> None:
        self.fast_float64 = capability in _FAST_FLOAT64 and not _SLOW_FLOAT64_MODELS.search(name)
        self._device = device
        self.capability = capability
        self._build = build
        self._lock = threading.Lock()
        self._builds: dict[Variant, Future[list[Binary]]] = {}
        self._trials: dict[Variant, tuple[Sequence[Kernel], Transfer, int]] = {}
        self._trusted: dict[Variant, Sequence[Kernel]] = {}
        self._failure: str | None = None

    def run(self, launch: KernelLaunch) -> tuple[DeviceValues | None, str]:
        """Returns the values, or None if torch must make them, and the back end's name. The device must be current."""
        kernels = self.kernels_for(launch.variant)
        if kernels is None:
            return None, self._failure or COMPILING
        try:
            return launch.run(*kernels), TRITON
        except Exception as error:
            return None, self.fail(error)

    def kernels_for(self, variant: Variant) -> Sequence[Kernel] | None:
        """Returns the variant's kernels if they can be launched. A new variant starts to compile."""
        if self._failure:
            return None
        kernels = self._trusted.get(variant)
        if kernels is not None:
            return kernels
        with self._lock:
            if variant not in self._builds and variant not in self._trials and variant not in self._trusted:
                self._builds[variant] = compiler.in_background(functools.partial(self._compile, variant))
                _unsettled.add(self)
        return None

    def load_waiting(self) -> None:
        """Judges the trials that have ended, and loads and tries one more variant, if one has compiled."""
        with self._lock:
            try:
                self._judge_trials()
                if variant := next((each for each, build in self._builds.items() if build.done()), None):
                    self._try(variant)
            except Exception as error:
                self.fail(error)
            if self._failure or not (self._builds or self._trials):
                _unsettled.discard(self)

    def _judge_trials(self) -> None:
        for variant, (kernels, transfer, ticket) in list(self._trials.items()):
            if transfer.ready():
                if not transfer.result(ticket)[0]:
                    raise ArithmeticError(f"its {variant.op} differs from torch's")
                self._trusted[variant] = kernels
                del self._trials[variant]

    def _try(self, variant: Variant) -> None:
        kernels: list[Kernel] = []

        def load_and_try() -> DeviceValues:
            kernels.extend(binary.load() for binary in self._builds[variant].result())
            return trial(variant, kernels, self._device)

        with made_current(self._device):
            transfer = transfer_for(self._device)
            # The loading is done inside `add`, whose first CUDA call tells the driver this thread's context.
            ticket = transfer.add(load_and_try)
            transfer.seal()
        self._trials[variant] = kernels, transfer, ticket
        del self._builds[variant]

    def _compile(self, variant: Variant) -> list[Binary]:
        return [] if self._failure else self._build(variant.kernels(self.fast_float64), self.capability)

    def fail(self, error: Exception) -> str:
        """Gives Triton up for good, and returns the back end's new name. An error that is not Triton's is raised."""
        pass_on_if_from_a_signal(error)
        if isinstance(error, Skipped) or is_out_of_memory(error) or is_device_fault(error):
            raise error
        self._failure = f"torch ({_explain(error)})"
        return self._failure


def kernels_are_waiting() -> bool:
    """Whether some kernel is on its way into service, so that `load_waiting_kernels` should go on being called."""
    return bool(_unsettled)


def load_waiting_kernels() -> None:
    """Puts newly compiled kernels into service. Call it between steps; it costs nothing when there are none.

    Loading may wait for all the device's work. Within a step, that work could include a collective that waits
    for a rank that is itself loading.
    """
    if _unsettled and not capturing():
        for gpu in list(_unsettled):
            with contextlib.suppress(Skipped), skipping_on_out_of_memory():
                gpu.load_waiting()


def _explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == "triton":
        return "no Triton"
    last_line = str(error).strip().rpartition("\n")[2]
    return f"Triton failed: {last_line[:80] or type(error).__name__}"


@functools.cache
def gpu_for(device: torch.device) -> Gpu | None:
    """The Triton kernels of a device, or None for any but NVIDIA's."""
    if not has_streams(device) or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return parked_at_fork(Gpu(device, 10 * major + minor, compiler.build, torch.cuda.get_device_name(device)))
