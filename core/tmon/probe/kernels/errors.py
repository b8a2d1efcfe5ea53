"""The failures that cost one sample and nothing more."""


class Skipped(Exception):
    """This sample cannot be taken, but a later one may be."""


# torch's CPU allocator and cuBLAS raise plain RuntimeErrors.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY)
    return isinstance(error, MemoryError)


class skipping_on_out_of_memory:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and is_out_of_memory(error):
            raise Skipped("out of memory") from None
