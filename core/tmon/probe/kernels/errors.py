"""Sorts the errors that can come up in a kernel: which cost only one sample, and which are the job's own."""

from ...common.signals import raised_by_a_signal_handler


class Skipped(Exception):
    """This sample cannot be taken, but a later one may be."""


# torch's CPU allocator and cuBLAS raise plain RuntimeErrors.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY)
    return isinstance(error, MemoryError)


# Errors that a kernel causes as it runs. They end the CUDA context, and every later call raises them.
_DEVICE_FAULTS = (
    *("device-side assert", "illegal memory access", "illegal instruction", "misaligned address"),
    *("unspecified launch failure", "launch timed out", "uncorrectable", "hardware stack error"),
    "invalid program counter",
)


def is_device_fault(error: BaseException) -> bool:
    """Whether a kernel failed on the GPU. CUDA reports that at some later call, which may be one of ours."""
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _DEVICE_FAULTS)


def pass_on_if_from_a_signal(error: Exception) -> None:
    """Raises a caught error again if the job's signal handler raised it. Call it wherever an error is dropped."""
    # One that comes straight from a call into torch has no frame but the caller's, which is quick to see.
    has_inner_frames = error.__traceback__ is not None and error.__traceback__.tb_next is not None
    if has_inner_frames and raised_by_a_signal_handler(error):
        raise error


class skipping_on_out_of_memory:
    """Turns running out of memory, on the host or a device, into Skipped."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and is_out_of_memory(error):
            raise Skipped("out of memory") from None
