"""Where a tensor's bytes are in a checkpoint, and how they are laid out."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...common.errors import TmonError
from ..base.limits import MAX_NESTING, LimitError
from ..base.text import cannot_read

# By torch's name. A complex number is read as two real ones.
ITEM_BYTES = {
    **dict.fromkeys(("bool", "uint8", "int8"), 1),
    **dict.fromkeys(
        ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"), 1
    ),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64"), 8),
}
REAL_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
MAX_EXPANDED_ELEMENTS = 2**24  # Of a view that repeats its stored values, as `expand` makes.
PIECE_BYTES = 2**19  # It stays in the processor's cache between the read and the arithmetic.


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a file. It holds none of the values."""

    path: str
    start: int  # The byte at which its first element is.
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # In elements. None where they lie one after another, in order.
    remark: str = ""
    unread: str = ""  # Why its values cannot be read.
    parts: tuple[StoredTensor, ...] = ()  # Where ranks have each saved some of its rows: those, in order.
    is_packed: bool = False  # Its bytes are codes, which mean nothing as numbers.

    def as_packed_codes(self) -> StoredTensor:
        """Returns the tensor as a column of bytes, whichever dtype its codes were stored under."""
        if self.unread:
            return self
        if self.strides is not None:
            return replace(self, unread="it is a strided view of packed codes")
        return replace(
            self,
            dtype="uint8",
            shape=(self.byte_count, 1),
            remark="the packed codes of a quantized weight",
            parts=tuple(part.as_packed_codes() for part in self.parts),
            is_packed=True,
        )

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_floating(self) -> bool:
        return "float" in self.dtype

    @property
    def byte_count(self) -> int:
        return 0 if self.unread else self.count * ITEM_BYTES[self.dtype]

    @property
    def span_bytes(self) -> int:
        """The bytes from its first element to the end of its last."""
        if self.strides is None or not self.byte_count:
            return self.byte_count
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return (last + 1) * ITEM_BYTES[self.dtype]

    def pieces(
        self, first: int = 0, stop: int | None = None, most: int | None = None
    ) -> Iterator[memoryview]:
        """Yields the bytes of these elements, `most` elements at a time. Each piece overwrites the last."""
        item = ITEM_BYTES[self.dtype]
        stop = self.count if stop is None else min(stop, self.count)
        most = most or PIECE_BYTES // item
        if first >= stop:
            return
        if self.parts:
            yield from self._joined_pieces(first, stop, most * item)
            return
        try:
            with open(self.path, "rb", buffering=0) as file:
                if self.strides is not None:
                    yield from self._strided_pieces(file.fileno(), first, stop, most)
                    return
                buffer = memoryview(bytearray(min(most, stop - first) * item))
                for at in range(first, stop, most):
                    yield self._fill(file.fileno(), buffer[: (stop - at) * item], at * item)
        except OSError as error:
            raise cannot_read(self.path, error) from None

    def _joined_pieces(self, first: int, stop: int, piece_bytes: int) -> Iterator[memoryview]:
        held = bytearray()
        for part in self.parts:
            for piece in part.pieces(max(first, 0), stop):
                held += piece
                while len(held) >= piece_bytes:
                    yield memoryview(held[:piece_bytes])
                    del held[:piece_bytes]
            first -= part.count
            stop -= part.count
        if held:
            yield memoryview(held)

    def _strided_pieces(self, fd: int, first: int, stop: int, most: int) -> Iterator[memoryview]:
        import numpy as np

        item = ITEM_BYTES[self.dtype]
        span = self._fill(fd, memoryview(bytearray(self.span_bytes)), 0)
        strides = [stride * item for stride in self.strides or ()]
        elements = np.ndarray(self.shape, f"u{item}", span, strides=strides).flat
        for at in range(first, stop, most):
            yield elements[at : min(at + most, stop)].view("u1").data

    def _fill(self, fd: int, buffer: memoryview, offset: int) -> memoryview:
        done = 0
        while done < len(buffer):
            if not (count := os.preadv(fd, [buffer[done:]], self.start + offset + done)):
                raise cut_short(self.path)
            done += count
        return buffer


def stored_tensor(
    path: str, start: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
) -> StoredTensor:
    """Raises ValueError for a layout that no tensor has."""
    if len(strides or shape) != len(shape):
        raise ValueError("a tensor's shape is impossible")
    checked_shape(shape)
    _check_sizes((start, *(strides or ())))
    remark = ""
    if dtype in REAL_PARTS:
        dtype = REAL_PARTS[dtype]
        shape = (*shape, 2)
        remark = "complex, as pairs of reals"
        strides = None if strides is None else (*(2 * stride for stride in strides), 1)
    if dtype not in ITEM_BYTES:
        return StoredTensor(path, start, dtype, shape, unread=f"tmon does not know the dtype {dtype}")
    in_order = all(
        n == 1 or own == math.prod(shape[i + 1 :]) for i, (n, own) in enumerate(zip(shape, strides or ()))
    )
    tensor = StoredTensor(path, start, dtype, shape, None if in_order else strides, remark)
    if not in_order and tensor.count > MAX_EXPANDED_ELEMENTS and tensor.byte_count > tensor.span_bytes:
        why = f"it is a view that repeats its values past tmon's limit of {MAX_EXPANDED_ELEMENTS:,} elements"
        return replace(tensor, unread=why)
    return tensor


def checked_shape(sizes: Sequence[int]) -> tuple[int, ...]:
    """Returns a shape from a file. Raises ValueError if no tensor has it, or LimitError."""
    if len(sizes) > MAX_NESTING:
        raise LimitError(f"has a tensor with more than tmon's limit of {MAX_NESTING} dims")
    _check_sizes(sizes)
    return tuple(sizes)


def _check_sizes(sizes: Sequence[int]) -> None:
    for size in sizes:
        if type(size) is not int or not 0 <= size < 2**63:
            raise ValueError("a tensor's shape is impossible")


def cut_short(path: str, how: str = "") -> TmonError:
    return TmonError(
        f"{path} is truncated{how and f': {how}'}.",
        hint="If it is being written or copied, try again. Otherwise the job may have died while it saved.",
    )


def damaged(path: str, cause: object) -> TmonError:
    return TmonError(
        f"{path} is a damaged checkpoint: {cause}.", hint="Copy it again, or use an earlier one."
    )
