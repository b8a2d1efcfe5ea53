"""Two ranks save a model and its optimizer with torch.distributed.checkpoint, and whole with torch.save."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing as mp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh


def save(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    whole = {"fc.weight": torch.randn(301, 500), "fc.bias": torch.randn(1), "head.weight": torch.randn(3, 4)}
    model = {
        name: distribute_tensor(each, mesh, [Shard(int("head" in name))]) for name, each in whole.items()
    }
    spoilt = distribute_tensor(torch.tensor([0.0, 0.0, 0.0, torch.nan]), mesh, [Shard(0)])
    state = {"state": {"fc.weight": {"exp_avg": spoilt}}, "param_groups": [{"lr": 0.1}]}
    dcp.save({"model": model, "adam": state, "epoch": 3}, checkpoint_id=folder / "sharded")
    if rank == 0:
        torch.save(whole, folder / "whole.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.start_processes(save, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
