"""The work of one sampled step, on any mix of devices."""

from __future__ import annotations

import itertools
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...summary import Summary, unpack
from . import native, portable
from .reading import Reading
from .whitening import whitening

import os
_library = None if os.environ.get("TMON_BACKEND") == "torch" else native.load()
_DT = frozenset(native.DTYPES if _library else ())


class Skipped(Exception):
    """This sample cannot be taken, and a later one may be."""


def capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class Batch:
    def __init__(self) -> None:
        self._results = {}
        self._slots = itertools.count()
        self.backends = set()

    def _keep(self, values):
        slot = next(self._slots)
        self._results[slot] = values
        return slot

    def _run(self, name, t, *args):
        if t.is_cpu and t.dtype in _DT:
            self.backends.add("C")
            return self._keep(getattr(_library, name)(t, *args))
        self.backends.add("torch")
        return self._keep(array("d", getattr(portable, name)(t, *args).now()))

    def summary(self, t): return self._run("summary", t)
    def summaries(self, ts): return [self.summary(t) for t in ts]
    def finite(self, ts): return self._keep([float(not all_finite(t)) for t in ts])
    def channels(self, t, dim): return self._run("channels", t, dim)
    def in_range(self, t, lo, hi): return self._run("in_range", t, lo, hi)
    def compare(self, x, previous, rtol, atol): return self._run("compare", x, previous, rtol, atol)
    def histogram(self, t): return self._run("histogram", t)
    def whitening(self, t, num_groups): return self._keep(whitening(t, num_groups).now())
    def elements(self, t, start, count): return self._keep(portable.elements(t, start, count).now())
    def seal(self): pass
    def ready(self): return True
    def wait(self): pass
    def values(self, slot): return self._results[slot][:]
    def packed(self, slots): return b"".join([self._results[slot] for slot in slots])
    def device_seconds(self): return 0.0


def all_finite(t):
    if t.is_cpu and t.dtype in _DT:
        return not _library.non_finite(t)
    return not portable.finite([t]).now()[0]


def summarize(t):
    batch = Batch()
    return unpack(batch.values(batch.summary(t)))
