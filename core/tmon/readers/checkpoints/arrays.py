"""A checkpoint's bytes as numpy arrays, also for the dtypes that numpy lacks."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .stored import StoredTensor

Array = NDArray[Any]
PIECE_ELEMENTS = 2**16
# The bits of the mantissa, the exponent's bias, and the codes that are NaN.
_FLOAT8 = {
    "float8_e4m3fn": (3, 7, (0x7F, 0xFF)),
    "float8_e4m3fnuz": (3, 8, (0x80,)),
    "float8_e5m2fnuz": (2, 16, (0x80,)),
}


def to_array(piece: memoryview, dtype: str) -> Array:
    """Converts bytes to an array without loss. Floats narrower than float32 become float32."""
    if dtype == "bfloat16":
        return (np.frombuffer(piece, np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype.startswith("float8"):
        return _float8_values(dtype)[np.frombuffer(piece, np.uint8)]
    values: Array = np.frombuffer(piece, "uint8" if dtype == "bool" else dtype)
    return values.astype(np.float32) if dtype == "float16" else values


def arrays_of(
    tensor: StoredTensor, first: int = 0, stop: int | None = None, most: int = PIECE_ELEMENTS
) -> Iterator[Array]:
    """Yields the tensor's elements in order, a piece at a time. Each array may overwrite the last."""
    return (to_array(piece, tensor.dtype) for piece in tensor.pieces(first, stop, most))


@cache
def _float8_values(dtype: str) -> Array:
    codes = np.arange(256)
    if dtype == "float8_e5m2":  # The high byte of a float16.
        halves = (codes << 8).astype(np.uint16).view(np.float16)
        return np.where(np.isnan(halves), np.nan, halves).astype(np.float32)
    if dtype == "float8_e8m0fnu":
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127.0)).astype(np.float32)
    bits, bias, nans = _FLOAT8[dtype]
    exponent = (codes & 0x7F) >> bits
    fraction = (codes & (2**bits - 1)) / 2**bits
    sign = np.where(codes & 0x80, -1, 1)
    significand = np.where(exponent > 0, 1 + fraction, fraction)
    values = sign * significand * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.where(np.isin(codes, nans), np.nan, values).astype(np.float32)
