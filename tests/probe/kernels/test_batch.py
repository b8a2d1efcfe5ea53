"""Batch as the probe uses it."""

import gc
import math
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from probe.kernels.reference import arrange, check_summary, make
from tmon.probe.kernels import Batch, Skipped, all_finite, batch, capturing, portable, summarize


def ask_everything(work, t):
    return [
        work.summary(t),
        *work.summaries([t, t[0]]),
        work.finite([t, t[:, ::2]]),
        work.channels(t, 0),
        work.channels(t, -1),
        work.in_range(t, -1, 1),
        work.compare(t, t, 1e-5, 1e-8),
        work.histogram(t),
        work.whitening(t, 1),
        work.elements(t, 5, 100),
    ]


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made under it held at once."""

    def __init__(self):
        super().__init__()
        self.peak = self._held = 0

    def _release(self, nbytes):
        self._held -= nbytes

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not any(value.alias_info for value in func._schema.returns):
            for t in tree_leaves(result):
                self._held += t.nbytes
                weakref.finalize(t.untyped_storage(), self._release, t.nbytes)
            self.peak = max(self.peak, self._held)
        return result


@pytest.mark.parametrize("measure", ["c", "torch"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.filterwarnings("error")
def test_reading_leaves_no_trace_on_the_tensor_or_on_torch(measure, dtype):
    t = make((20, 16), dtype, specials=[math.nan]).requires_grad_()
    before = t.detach().clone(), t._version, torch.get_rng_state()
    work = Batch()
    ask_everything(work, t)
    torch.testing.assert_close((t, t._version, torch.get_rng_state()), before, rtol=0, atol=0, equal_nan=True)
    alive = weakref.ref(t.untyped_storage())
    del t
    assert alive() is None


@pytest.mark.parametrize("measure", ["c", "torch"], indirect=True)
def test_a_tensor_may_be_overwritten_straight_after(measure):
    t, early, late = make((20, 16), torch.float64), Batch(), Batch()
    expected = [early.values(slot) for slot in ask_everything(early, t.clone())]
    slots = ask_everything(late, t)
    t.zero_()
    late.seal()
    assert [late.values(slot) for slot in slots] == expected


@pytest.mark.parametrize("measure", ["torch"], indirect=True)
def test_the_jobs_default_device_and_dtype_do_not_matter(measure):
    t, usual, unusual = make((20, 16)), Batch(), Batch()
    expected = usual.packed(ask_everything(usual, t))
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            assert unusual.packed(ask_everything(unusual, t)) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_packed_summaries_are_rows_of_native_doubles():
    work = Batch()
    slots = work.summaries([torch.ones(2), torch.ones(3).to(torch.float8_e5m2)])
    assert struct.unpack("24d", work.packed(slots[::-1])) == (*work.values(slots[1]), *work.values(slots[0]))
    assert (work.backends, work.device_seconds(), work.ready()) == ({"C", "torch"}, 0.0, True)


def test_a_missing_c_kernel_is_named_as_the_reason(monkeypatch):
    monkeypatch.setattr(batch, "library", None)
    work = Batch()
    work.summary(torch.ones(2))
    assert work.backends == {"torch (no C kernel)"}


def test_two_threads_can_fill_one_batch():
    work = Batch()
    with ThreadPoolExecutor(2) as pool:
        slots = list(pool.map(lambda value: work.summary(torch.full((70_000,), value)), range(100)))
    assert [work.values(slot)[9] for slot in slots] == list(range(100))


def test_the_synchronous_helpers_answer_at_once():
    assert all_finite(torch.tensor([1, 2]))
    assert not all_finite(torch.tensor([1.0, math.inf], dtype=torch.float64))
    assert summarize(torch.tensor([math.nan])).mean is None
    assert not capturing()


def test_tensors_of_different_shapes_cannot_be_compared():
    with pytest.raises(ValueError, match="one shape"):
        Batch().compare(torch.ones(4), torch.ones(3), 0, 0)


def test_running_out_of_memory_skips_the_sample():
    with pytest.raises(Skipped):
        Batch().elements(torch.ones(1).expand(1 << 58), 0, 1 << 58)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64], ids=str)
def test_the_torch_path_asks_a_device_for_no_value_until_its_one_copy(dtype):
    # The meta device has no values, so anything that would wait for one raises.
    work = Batch()
    ask_everything(work, torch.empty(3, 40, 16, dtype=dtype, device="meta").transpose(0, 1))
    assert work.backends == {"torch"}
    assert not work.ready()
    with pytest.raises(NotImplementedError, match="meta"):
        work.seal()


@pytest.mark.parametrize("layout", ["contiguous", "stepped"])
def test_the_torch_path_holds_far_less_than_64_mb(layout):
    t = arrange(torch.empty(1024, 4096, device="meta"), layout)
    assert t.numel() >= 4 * portable.CHUNK
    gc.collect()
    with PeakMemory() as memory:
        ask_everything(Batch(), t)
    assert 0 < memory.peak < 48 << 20


class CountedOps(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def test_the_torch_path_needs_few_ops_for_a_large_tensor_or_for_many_small_ones():
    large = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    with CountedOps() as ops:
        portable.summary(large)
    assert 0.8 * portable.summary_ops(large) <= ops.count <= portable.summary_ops(large) <= 7 * 16
    small = [torch.empty(shape, device="meta") for shape in [(64,), (64, 64)] * 200]
    with CountedOps() as ops:
        portable.summaries(small)
    assert ops.count < 60


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64], ids=str)
def test_tensors_that_share_the_torch_paths_ops_keep_their_own_summaries(monkeypatch, dtype):
    monkeypatch.setattr(portable, "CHUNK", 50)
    shapes = [(3, 4), (5,), (), (3, 4), (0,), (60,)] * 5
    ts = [
        make(shape, dtype, seed=seed, specials=[math.nan, -math.inf, 0.0])
        for seed, shape in enumerate(shapes)
    ]
    values = portable.summaries(ts).now()
    for at, t in enumerate(ts):
        check_summary(values[12 * at : 12 * at + 12], t)


def test_many_summaries_in_one_call_equal_those_made_one_by_one():
    ts = [make((4, 6), dtype, seed=seed) for seed, dtype in enumerate([torch.float32, torch.bfloat16] * 3)]
    ts += [ts[0].T, ts[1][:, ::2], torch.empty(0), make((70_000,))]
    work = Batch()
    assert work.packed(work.summaries(ts)) == work.packed(map(work.summary, ts))
