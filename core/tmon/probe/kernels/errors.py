"""The failures that cost one sample and nothing more."""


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


class skipping_on_out_of_memory:
    """Turns running out of memory, on the host or a device, into Skipped."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and is_out_of_memory(error):
            raise Skipped("out of memory") from None
