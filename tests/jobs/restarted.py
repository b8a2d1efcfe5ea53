"""For `torchrun --max-restarts 1`. Rank 1 fails once `end-1` exists, and the next launch has other weights."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from driver import update
from torch import nn

launch, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1, int(os.environ["RANK"])
dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{launch}", rank=rank, world_size=2)
torch.manual_seed(launch)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
ending = torch.zeros(1)
while not ending:
    update(optimizer, model(torch.randn(8, 4)).square().mean())
    Path("training").touch()
    time.sleep(0.05)
    if launch == rank == 1 and Path("end-1").exists():
        raise RuntimeError("a bad batch")
    dist.all_reduce(ending.fill_(Path("end-2").exists()))
dist.destroy_process_group()
