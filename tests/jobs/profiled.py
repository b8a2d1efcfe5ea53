"""Jobs for `tmon trace`. They know nothing of tmon."""

import ctypes
import itertools
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from driver import main, update
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        if x.isnan().any():  # origin: bool
            raise ValueError
        return self.linear(x).tanh()


class Rows(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.randn(16) * torch.rand(()).item()


class Picky(torch.Tensor):
    """Like a quantized tensor, it knows the methods that it supports by their identity."""

    SUPPORTED = (torch.Tensor.cpu,)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function in cls.SUPPORTED
        return args[0]


def steps(wrap=lambda model: model):
    model = nn.Sequential(Block(), Block())
    model.add_module('naïve "head"', nn.Linear(16, 1))
    model = wrap(model)
    optimizer = torch.optim.Adam(model.parameters())
    picky = torch.ones(1).as_subclass(Picky)
    while True:
        for x in DataLoader(Rows(), 4):
            loss = model(x).square().mean()
            loss.item()  # origin: item
            loss.detach().tolist()  # origin: tolist
            picky.cpu()
            yield update(optimizer, loss)


def tells_its_state():
    """Writes down after each step whether anything of a profiler is on."""
    item = torch.Tensor.item
    sys.setprofile(own_profile_function)
    for loss in steps():
        assert sys.getprofile() is own_profile_function
        tell(torch.autograd._profiler_enabled() or torch.Tensor.item is not item)
        yield loss


def own_profile_function(*_):
    pass


def tell(profiled):
    Path("state.new").write_text("on" if profiled else "off")
    os.replace("state.new", "state")


def stops_training():
    """Once it is profiled, it runs only ops, and so calls no hook."""
    yield from itertools.takewhile(lambda _: not torch.autograd._profiler_enabled(), steps())
    while True:
        torch.ones(1).neg()
        tell(torch.autograd._profiler_enabled())
        time.sleep(0.01)


def after_two_profiled_steps(action):
    training = steps()
    yield from itertools.takewhile(lambda _: not torch.autograd._profiler_enabled(), training)
    yield from itertools.islice(training, 2)
    yield from action(training)


def own_profiler(training):
    with torch.profiler.profile() as profile:
        yield next(training)
    assert sum(event.name == "aten::addmm" for event in profile.events()) == 3
    assert not any(event.name.startswith("tmon") for event in profile.events())
    yield from training


def fork_and_wait(leave):
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # Any second thread causes it.
    child = os.fork()
    if not child:
        signal.alarm(60)
        torch.ones(1).item()
        leave(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def forks(training):
    fork_and_wait(os._exit)  # As a DataLoader's worker does.
    yield from itertools.takewhile(lambda _: torch.autograd._profiler_enabled(), training)
    fork_and_wait(ctypes.CDLL(None).exit)  # As the interpreter does, which runs the destructors of C++.
    yield from training


def already_profiled():
    with torch.profiler.profile():
        yield from steps()


def lacks_a_profiler():
    del torch.autograd.profiler.profile
    yield from steps()


def warming_up():
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=10**9, active=1)):
        yield from steps()


def two_ranks():
    rank = int(not os.fork())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    yield from steps(nn.parallel.DistributedDataParallel)


if __name__ == "__main__":
    main(
        {
            "plain": steps,
            "tells-its-state": tells_its_state,
            "stops-training": stops_training,
            "own-profiler": lambda: after_two_profiled_steps(own_profiler),
            "forks": lambda: after_two_profiled_steps(forks),
            "ends": lambda: after_two_profiled_steps(lambda _: ()),
            "already-profiled": already_profiled,
            "lacks-a-profiler": lacks_a_profiler,
            "warming-up": warming_up,
            "two-ranks": two_ranks,
        }
    )
