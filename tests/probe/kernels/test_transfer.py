"""The handling of CUDA streams and events, against stand-ins that record what is asked of them."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch

from tmon.probe.kernels import Skipped, devices, transfer
from tmon.probe.kernels.device_values import DeviceValues, unchanged

GPU = torch.device("cuda", 0)


class Stream:
    def __init__(self):
        self.cuda_stream = id(self)
        self.recorded = self.passed = 0


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, stream):
        stream.recorded += 1
        self.stream, self.position = stream, stream.recorded

    def query(self):
        assert not torch.cuda.is_current_stream_capturing()
        return self.stream.passed >= self.position

    def synchronize(self):
        self.stream.passed = self.position

    def elapsed_time(self, later):
        assert later.query()
        return 2.0


@pytest.fixture
def cuda(monkeypatch):
    state = SimpleNamespace(stream=Stream(), capturing=False, copies=[])

    @contextlib.contextmanager
    def on(stream):
        before, state.stream = state.stream, stream
        yield
        state.stream = before

    def empty(count, dtype, device, pin_memory):
        assert pin_memory
        state.copies.append(state.stream)
        return torch.zeros(count, dtype=dtype, device=device)

    state.on = on
    monkeypatch.setattr(transfer, "_spare_events", {})
    monkeypatch.setattr(transfer, "perf_counter", lambda: 0.0)
    monkeypatch.setattr(torch, "empty", empty)
    for name, stand_in in {
        "Event": Event,
        "stream": on,
        "device": contextlib.nullcontext,
        "current_stream": lambda device: state.stream,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: state.capturing,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda _: state.stream.cuda_stream, raising=False
    )
    return state


def queue(work, *values):
    return work.queue(GPU, lambda: DeviceValues([torch.tensor(values, dtype=torch.float64)], unchanged))


def test_results_arrive_in_one_copy_once_its_event_has_passed(cuda):
    work = devices.DeviceWork(set(), None)
    first, second = queue(work, 1, 2), queue(work, 3)
    work.seal()
    assert cuda.copies == [cuda.stream]
    assert not work.ready()
    cuda.stream.passed = cuda.stream.recorded
    assert work.ready()
    assert (list(first()), list(second())) == ([1, 2], [3])
    assert work.seconds() == pytest.approx(0.006)


def test_the_time_that_an_idle_device_waits_for_the_host_is_not_the_devices(cuda, monkeypatch):
    monkeypatch.setattr(transfer, "perf_counter", itertools.count(step=0.0015).__next__)
    sent = transfer.transfer_for(GPU)
    sent.add(lambda: DeviceValues([torch.ones(1, dtype=torch.float64)], unchanged))
    sent.seal()
    sent.wait()
    assert sent.seconds() == pytest.approx(2 * (0.002 - 0.0015))


def test_results_keep_their_places_after_an_exception_has_struck_while_one_was_added(cuda):
    class Interrupted(DeviceValues):
        strikes = [KeyboardInterrupt]

        @property
        def length(self):
            if self.strikes:
                raise self.strikes.pop()
            return super().length

    work = devices.DeviceWork(set(), None)
    with pytest.raises(KeyboardInterrupt):
        work.queue(GPU, lambda: Interrupted([torch.ones(2, dtype=torch.float64)], unchanged))
    later = queue(work, 3, 4)
    work.wait()
    assert list(later()) == [3, 4]


def test_few_short_kernels_are_timed_and_they_stand_for_the_rest(cuda):
    sent = transfer.transfer_for(GPU)
    for _ in range(26):
        sent.carry(sent.timed(True, DeviceValues, [torch.ones(1, dtype=torch.float64)], unchanged))
    sent.seal()
    sent.wait()
    assert cuda.stream.recorded == 6
    assert sent.seconds() == pytest.approx(27 * 0.002)


def test_a_side_stream_carries_its_own_results(cuda):
    work, side = devices.DeviceWork(set(), None), Stream()
    queue(work, 1)
    with cuda.on(side):
        aside = queue(work, 2)
    work.seal()
    assert cuda.copies == [cuda.stream, side]
    cuda.stream.passed = cuda.stream.recorded
    assert not work.ready()
    work.wait()
    assert list(aside()) == [2]


def test_large_results_leave_the_device_early(cuda, monkeypatch):
    monkeypatch.setattr(devices, "MOST_VALUES", 2)
    work = devices.DeviceWork(set(), None)
    large, small = queue(work, 1, 2, 3), queue(work, 4)
    assert len(cuda.copies) == 1
    work.wait()
    assert (list(large()), list(small())) == ([1, 2, 3], [4])


def test_nothing_touches_the_device_during_graph_capture(cuda):
    sealed, unsealed = devices.DeviceWork(set(), None), devices.DeviceWork(set(), None)
    queue(sealed, 1), queue(unsealed, 1)
    sealed.seal()
    cuda.capturing, recorded = True, cuda.stream.recorded
    assert not sealed.ready()
    for action in (lambda: queue(unsealed, 2), unsealed.seal, sealed.wait):
        with pytest.raises(Skipped):
            action()
    assert cuda.stream.recorded == recorded


def test_running_out_of_device_memory_skips_the_sample(cuda):
    def exhaust():
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")

    with pytest.raises(Skipped):
        devices.DeviceWork(set(), None).queue(GPU, exhaust)
