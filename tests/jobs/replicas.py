"""Two ranks without DistributedDataParallel: replicas that drift, and the healthy jobs that look like them."""

import os
from itertools import count

import torch
import torch.distributed as dist
from classifier import classifier
from driver import main
from torch import nn
from torch.nn import functional as F


def passes(model, x):
    loss = F.cross_entropy(model(x), x[:, :4].argmax(dim=1))
    loss.backward()
    return loss


def fit(model, shares_batches=False, after_backward=None, after_update=None, lr=3e-3, passes=passes):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    torch.manual_seed(0 if shares_batches else dist.get_rank())
    for step in count():
        x = torch.randn(32, 16)
        optimizer.zero_grad()
        loss = passes(model, x)
        if after_backward:
            after_backward(model, step)
        optimizer.step()  # origin: update
        if after_update:
            after_update(model, optimizer, step)
        yield loss


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


def average_gradients(model, _):
    average(parameter.grad for parameter in model.parameters())


def decay_on_rank_0(model, optimizer, step):
    if dist.get_rank() == 0:
        optimizer.param_groups[0]["lr"] *= 0.99


def own(make):
    """Makes a module whose weights are this rank's own."""
    with torch.random.fork_rng():
        torch.manual_seed(1 + dist.get_rank())
        return make()


# ---- Data parallelism by hand ----


def never_broadcast():
    return fit(own(classifier), after_backward=average_gradients)


def scheduler_on_rank_0():
    return fit(classifier(), after_backward=average_gradients, after_update=decay_on_rank_0)


def clipped_on_rank_0():
    def clip(model, step):
        average_gradients(model, step)
        if dist.get_rank() == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    return fit(classifier(), after_backward=clip)


def never_broadcast_under_compiled_autograd():
    torch._dynamo.config.compiled_autograd = True
    compiled = torch.compile(passes, backend="aot_eager")
    return fit(own(classifier), after_backward=average_gradients, passes=compiled)


def averaged_by_hand():
    return fit(classifier(), after_backward=average_gradients)


def local_sgd_after_a_shared_warm_up():
    def warm_up(model, step):
        if step < 10:
            average_gradients(model, step)

    def meet(model, optimizer, step):
        if step % 8 == 7:
            average(parameter.data for parameter in model.parameters())

    return fit(classifier(), after_backward=warm_up, after_update=meet)


def ensemble():
    return fit(own(classifier), shares_batches=True)


def sweep_of_learning_rates():
    return fit(classifier(), shares_batches=True, lr=1e-3 * (1 + dist.get_rank()))


# ---- Tensor parallelism ----


class Summed(nn.Module):
    def forward(self, x):
        total = x.detach().clone()
        dist.all_reduce(total)
        return total + (x - x.detach())


def split_model():
    shard = own(lambda: nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32)))
    return nn.Sequential(shard, Summed(), nn.LayerNorm(32), nn.Linear(32, 4))


def copies_decay_on_rank_0():
    return fit(split_model(), shares_batches=True, after_update=decay_on_rank_0)


def tensor_parallel():
    return fit(split_model(), shares_batches=True)


# ---- FSDP ----


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def fully_sharded(model, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), **options)


def wrapped(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True, **options)


def adapter_after(shard):
    inner = classifier()
    model = shard(inner)
    inner[0] = Adapted(inner[0])
    return fit(model)


def adapter_before(shard):
    model = classifier()
    model[0] = Adapted(model[0])
    return fit(shard(model))


def adapter_after_fully_shard():
    return adapter_after(fully_sharded)


def adapter_after_the_wrapper():
    return adapter_after(wrapped)


def adapter_before_fully_shard():
    return adapter_before(fully_sharded)


def adapter_before_the_wrapper():
    return adapter_before(wrapped)


def own_expert_that_the_wrapper_ignores():
    model = classifier(nn.Linear(32, 32))
    return fit(wrapped(model, ignored_modules=[model[1]]))


def own_expert_that_fully_shard_ignores():
    model = classifier(own(lambda: nn.Linear(32, 32)))
    return fit(fully_sharded(model, ignored_params=set(model[1].parameters())))


def rank_main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    if rank:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    main(globals())
    dist.barrier()
    dist.destroy_process_group()


torch.multiprocessing.start_processes(rank_main, (os.getcwd(),), nprocs=2, start_method="fork")
