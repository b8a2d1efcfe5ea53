"""Residual models of many small modules, on which the host's time is all that counts."""

from itertools import count

import torch
from driver import main
from torch import nn
from torch.nn import functional as F

FAULT_STEP = 12


class Block(nn.Module):
    fault = ""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Faulty(Block):
    def forward(self, x):
        energy = x.square().sum(dim=-1, keepdim=True) * (self.fault != "backward")
        return (
            super().forward(x) + energy.sqrt() / 1e3 + (x * 0 + 100 * (self.fault == "forward")).exp() / 1e3
        )


def train(blocks, fault="", micro_batches=1):
    model = nn.Sequential(*(Faulty() if fault and at == blocks // 2 else Block() for at in range(blocks)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for step in count():
        Block.fault = fault if step == FAULT_STEP else ""
        optimizer.zero_grad()
        for _ in range(micro_batches):
            x = torch.randn(16, 8)
            loss = F.cross_entropy(model(x), x.argmax(dim=1))
            loss.backward()
        optimizer.step()
        yield loss


def modules_101():
    return train(20)


def modules_1001():
    return train(200)


def accumulating():
    return train(2, micro_batches=8)


def forward_fault():
    return train(60, "forward")


def backward_fault():
    return train(60, "backward")


main(globals())
