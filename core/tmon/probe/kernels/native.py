"""The C back end: CPU tensors, read in place by summary.c."""

from __future__ import annotations

import ctypes
import os
import struct
from array import array
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...events.summary import CHANNEL_STATS, HISTOGRAM_BINS, WIDTH
from .checksum import WORDS

if TYPE_CHECKING:
    from .runs import Runs

# In the order of view.h's enum.
DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.uint8, torch.int8, torch.int16),
    *(torch.float64, torch.int32, torch.int64),
)
CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_INTERFACE_VERSION = 2

# From this many elements on, a call is worth sharing between threads, and worth releasing the GIL for:
# taking it back from a busy Python thread can cost milliseconds.
LARGE = 1 << 16

# data_ptr() would give a copy-on-write tensor its own copy.
address_of = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)

_pack_flat = struct.Struct("6q").pack
_pack_index = struct.Struct("q").pack
_pack_limits = struct.Struct("2d").pack
_Row = ctypes.c_double * WIDTH
_ZERO = array("d", [0.0])


def _describe(t: Tensor) -> bytes:
    """Packs a tensor's address and layout as view.h's `struct tensor`."""
    threads = torch.get_num_threads() if t.numel() >= LARGE else 1
    ndim = t.dim()
    return struct.pack(
        f"{4 + 2 * ndim}q", address_of(t), CODES[t.dtype], threads, ndim, *t.shape, *t.stride()
    )


def _doubles(count: int) -> tuple[array[float], ctypes.c_void_p]:
    # Not a ctypes array: each new length of those makes a class.
    out = _ZERO * count
    return out, ctypes.c_void_p(out.buffer_info()[0])


class Library:
    """A loaded build of summary.c. Its methods take CPU tensors of DTYPES."""

    def __init__(self, path: str) -> None:
        self._large = ctypes.CDLL(path)  # Its calls release the GIL.
        self._small = ctypes.PyDLL(path)
        if self._small.tmon_setup(None if _forked() else _openmp_entry()) != _INTERFACE_VERSION:
            raise OSError(f"{path} was built from another version of summary.c")
        self.has_checksums = hasattr(self._small, "tmon_checksums")
        # libgomp hangs in the child of a process that has used it.
        os.register_at_fork(after_in_child=lambda: self._small.tmon_setup(None))

    def _for(self, t: Tensor) -> ctypes.CDLL:
        return self._large if t.numel() >= LARGE else self._small

    def summary(self, t: Tensor) -> Any:
        """A ctypes array of WIDTH doubles."""
        row = _Row()
        count = t.numel()
        if not t.is_contiguous():
            self._for(t).tmon_summary(_describe(t), row)
        elif count < LARGE:
            self._small.tmon_summary(_pack_flat(address_of(t), CODES[t.dtype], 1, 1, count, 1), row)
        else:
            threads = torch.get_num_threads()
            self._large.tmon_summary(_pack_flat(address_of(t), CODES[t.dtype], threads, 1, count, 1), row)
        return row

    def summaries(self, runs: Runs) -> array[float]:
        """WIDTH values for each tensor."""
        return self._read_runs("tmon_summaries", runs, WIDTH)

    def squares(self, runs: Runs) -> array[float]:
        return self._read_runs("tmon_squares", runs, 1)

    def checksums(self, runs: Runs) -> array[float]:
        """It takes tensors of any dtype."""
        return self._read_runs("tmon_checksums", runs, 1, WORDS[runs.tensors[0].element_size()])

    def _read_runs(
        self, function: str, runs: Runs, width: int, dtype: torch.dtype | None = None
    ) -> array[float]:
        count = len(runs.counts)
        code = CODES[dtype or runs.tensors[0].dtype]
        request = array("q", (count, code, torch.get_num_threads())) + runs.table()
        out, address = _doubles(width * count)
        library = self._large if sum(runs.counts) >= LARGE else self._small
        getattr(library, function)(request.tobytes(), address)
        return out

    def non_finite(self, t: Tensor) -> int:
        if t.is_contiguous():
            return self.non_finite_run(address_of(t), CODES[t.dtype], t.numel())
        return int(self._for(t).tmon_non_finite(_describe(t)))

    def non_finite_run(self, address: int, code: int, count: int) -> int:
        """Whether a run of adjacent elements, of the dtype with this code, holds a NaN or Inf."""
        if count < LARGE:
            return int(self._small.tmon_non_finite(_pack_flat(address, code, 1, 1, count, 1)))
        threads = torch.get_num_threads()
        return int(self._large.tmon_non_finite(_pack_flat(address, code, threads, 1, count, 1)))

    def channels(self, t: Tensor, dim: int) -> array[float]:
        out, address = _doubles(len(CHANNEL_STATS) * t.shape[dim])
        self._for(t).tmon_channels(_describe(t), _pack_index(dim % t.dim()), address)
        return out

    def in_range(self, t: Tensor, low: float, high: float) -> array[float]:
        out, address = _doubles(1)
        self._for(t).tmon_in_range(_describe(t), _pack_limits(low, high), address)
        return out

    def compare(self, x: Tensor, previous: Tensor, rtol: float, atol: float) -> array[float]:
        out, address = _doubles(4)
        self._for(x).tmon_compare(_describe(x), _describe(previous), _pack_limits(rtol, atol), address)
        return out

    def histogram(self, t: Tensor) -> array[float]:
        out, address = _doubles(HISTOGRAM_BINS)
        self._for(t).tmon_histogram(_describe(t), address)
        return out

    def rms_deciles(self, cube: Tensor) -> array[float]:
        """The deciles of the rms along `size`.

        The cube is a finite, contiguous float32 (outer, size, inner) of under 2^32 elements.
        """
        out, address = _doubles(11)
        if not self._for(cube).tmon_rms_deciles(_describe(cube), address):
            raise MemoryError
        return out


def _forked() -> bool:
    """Whether this process is a fork that never called exec, and so may have lost its OpenMP threads."""
    fork_no_exec = 0x40
    try:
        with open("/proc/self/stat", "rb") as stat:
            return bool(int(stat.read().rpartition(b")")[2].split()[6]) & fork_no_exec)
    except (OSError, ValueError, IndexError):
        return False


def _openmp_entry() -> ctypes.c_void_p | None:
    """GOMP_parallel of the runtime that torch uses. Intel's and LLVM's export it too."""
    if not torch.backends.openmp.is_available():
        return None
    # The global scope comes first, as it did when torch's own calls were bound.
    for path in (None, torch._C.__file__):
        try:
            return ctypes.cast(ctypes.CDLL(path, os.RTLD_NOLOAD).GOMP_parallel, ctypes.c_void_p)
        except (OSError, AttributeError):
            continue
    return None


def load() -> Library | None:
    """The build beside this file, whichever Python made it. None where there is none that works."""
    folder = os.path.dirname(os.path.abspath(__file__))
    for name in sorted(os.listdir(folder)):
        if name.startswith("_summary.") and name.endswith(".so"):
            try:
                return Library(os.path.join(folder, name))
            except (OSError, AttributeError):
                continue
    return None
