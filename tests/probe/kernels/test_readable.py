import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from tmon.probe.kernels import readable, readable_gradient, readable_output, readable_weights, summarize


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} reached the job's subclass")


class Weight(nn.Parameter):
    pass


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} reached the job's subclass")


def shrunk(t, nbytes):
    t.untyped_storage().resize_(nbytes)
    return t


UNREADABLE = {
    "a list": lambda: [1.0],
    "None": lambda: None,
    "meta": lambda: torch.ones(3, device="meta"),
    "fake": lambda: FakeTensorMode().from_tensor(torch.ones(3)),
    "functional": lambda: torch._to_functional_tensor(torch.ones(3)),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "compressed sparse": lambda: torch.eye(3).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
    "mkldnn": lambda: torch.ones(3, 3).to_mkldnn(),
    "complex": lambda: torch.ones(3, dtype=torch.complex64),
    "raw bits": lambda: torch.ones(4, dtype=torch.uint8).view(torch.bits8),
    "zero tensor": lambda: torch._efficientzerotensor(3),
    "lazy parameter": nn.UninitializedParameter,
    "lazy buffer": nn.UninitializedBuffer,
    "wrapper subclass": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (3,)),
    "freed storage": lambda: shrunk(nn.Parameter(torch.ones(8)), 0),
    "freed storage of a scalar": lambda: shrunk(torch.tensor(1.0), 0),
    "storage one byte short": lambda: shrunk(torch.ones(8)[2:], 31),
    "parameter one byte short": lambda: shrunk(nn.Parameter(torch.ones(8)[2:]), 31),
    "output one byte short": lambda: shrunk(torch.ones(8, requires_grad=True) * 2, 31),
    "storage short of a stride": lambda: shrunk(torch.ones(4, 4)[:, 0], 48),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_what_is_not_plain_memory_is_refused(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        value = UNREADABLE[kind]()
    assert readable(value) is None
    assert readable_output(value) is None
    assert readable_weights([value]) == [None]


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad, torch.func.functionalize])
def test_tensors_inside_function_transforms_are_refused(transform):
    seen = []
    transform(lambda x: (seen.append(readable(x)), x.sum())[1])(torch.ones(3))
    assert seen == [None]


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int64, torch.uint16, torch.float8_e4m3fn, torch.float8_e5m2fnuz], ids=str
)
def test_masks_integers_and_fp8_are_read(dtype):
    assert summarize(readable(torch.tensor([0.0, 1.0]).to(dtype))).mean == 0.5
    assert summarize(readable(torch.empty(0, 3, dtype=dtype))).total == 0


@pytest.mark.parametrize(
    "check", [readable, readable_gradient, readable_output, lambda t: readable_weights([t])]
)
def test_an_exception_of_the_jobs_signal_handler_is_passed_on(monkeypatch, raising_handler, check):
    t = torch.ones(3, requires_grad=True)
    signals = [raising_handler]

    def is_contiguous(_):
        if signals:
            signal.raise_signal(signals.pop())
        return True

    monkeypatch.setattr(torch.Tensor, "is_contiguous", is_contiguous)
    with pytest.raises(RuntimeError, match="preempted"):
        check(t)


def test_harmless_subclasses_are_read_without_running_their_code():
    for value in (torch.ones(3).as_subclass(Tagged), Weight(torch.ones(3))):
        assert summarize(readable(value)).mean == 1


def test_a_tensor_made_in_inference_mode_is_read():
    with torch.inference_mode():
        t = torch.ones(3)
    assert summarize(readable(t)).mean == 1


def test_a_view_with_the_neg_bit_reads_as_its_values():
    t = torch.tensor([1 + 2j, 1 + 4j]).conj().imag
    assert t.is_neg()
    assert summarize(readable(t)).mean == -3


@pytest.mark.skipif(not hasattr(torch._C, "_storage_Use_Count"), reason="this torch cannot count them")
def test_no_reference_to_the_storage_is_left_behind():
    t = torch.ones(3)
    summarize(readable(t))
    summarize(readable_output(t))
    assert torch._C._storage_Use_Count(torch._C._storage_address(t)) == 1


def test_a_dtensor_gives_its_local_shard():
    from torch.distributed._tensor import DeviceMesh, DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        sharded = DTensor.from_local(torch.ones(3), DeviceMesh("cpu", [0, 1]), [Shard(0)])
        assert sharded.numel() == 6
        assert summarize(readable(nn.Parameter(sharded))).total == 3
    finally:
        dist.destroy_process_group()
