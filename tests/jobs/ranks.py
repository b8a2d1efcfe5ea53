"""Distributed jobs on gloo. Rank 0 prints the losses."""

import os
import sys
import time
from itertools import count

import torch
import torch.distributed as dist
from driver import main, update
from styles import Net
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel


def fit(model, optimizer=None, before=lambda step, x: None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    for step in count():
        x = torch.randn(4, 8)
        before(step, x)
        yield update(optimizer, F.mse_loss(model(x), torch.ones(4, 3)))


def replicated():
    return fit(DistributedDataParallel(Net()))


def same_batches():
    return fit(DistributedDataParallel(Net()), before=lambda step, x: x.copy_(torch.arange(8) + step))


def same_full_batch():
    return fit(DistributedDataParallel(Net()), before=lambda step, x: x.copy_(torch.arange(8)))


def tensor_parallel():
    """The ranks share each batch, and each is a data-parallel group of its own."""
    groups = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    model = DistributedDataParallel(Net(), process_group=groups[dist.get_rank()])
    return fit(model, before=lambda step, x: x.copy_(torch.arange(8) + step))


def nan_in_the_data_of_rank_1():
    return fit(
        DistributedDataParallel(Net()),
        before=lambda step, x: x.mul_(torch.nan if (step, dist.get_rank()) == (6, 1) else 1),
    )


def nan_in_the_backward_of_rank_1():
    class Root(nn.Module):
        factor = 1

        def forward(self, x):
            return (x.square().sum(dim=-1, keepdim=True) * self.factor).sqrt() + x

    model = nn.Sequential(nn.Linear(8, 3), Root(), nn.Linear(3, 3))
    return fit(
        DistributedDataParallel(model),
        before=lambda step, x: setattr(Root, "factor", (step, dist.get_rank()) != (6, 1)),
    )


def overflow_on_rank_1_that_is_sent_to_rank_0():
    class Exchange(nn.Module):
        scale = 1

        def forward(self, x):
            sent, received = (x.detach() * self.scale).exp(), torch.empty_like(x)
            dist.all_to_all_single(received, sent)
            return x + received

    model = nn.Sequential(nn.Linear(8, 3), Exchange(), nn.Linear(3, 3))
    return fit(
        model, before=lambda step, x: setattr(Exchange, "scale", 1e4 ** ((step, dist.get_rank()) == (6, 1)))
    )


def bypassed():
    global wrapper
    wrapper = DistributedDataParallel(Net())
    return fit(wrapper.module)


def bypassed_under_sgd():
    model = DistributedDataParallel(Net())

    def drift(step, x):
        model.module.up.bias.data += 1e-6 * dist.get_rank()

    return fit(model, torch.optim.SGD(model.parameters(), lr=0.01), drift)


def slow_rank_1():
    return fit(DistributedDataParallel(Net()), before=lambda step, x: time.sleep(0.06 * dist.get_rank()))


def slow_loader_on_rank_1():
    """BatchNorm's buffers are sent as forward begins, so that is where the other rank waits."""

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(0.03 * dist.get_rank())  # origin: slow_loader_on_rank_1
                yield torch.randn(8)

    model = DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(8), Net()))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    return (update(optimizer, model(x).square().mean()) for x in torch.utils.data.DataLoader(Rows(), 4))


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = Net(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model.up, model):
        fully_shard(module, mesh=mesh)
    return fit(model)


def rank_main(rank=None, folder=None):
    if rank is None:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    if dist.get_rank():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    main(globals())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        rank_main()
    else:
        method = sys.argv.pop()
        torch.multiprocessing.start_processes(rank_main, (os.getcwd(),), nprocs=2, start_method=method)
