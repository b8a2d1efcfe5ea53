"""Jobs for a probe whose checks do not all fit its budget."""

from itertools import count
from pathlib import Path

import torch
from driver import main
from torch import nn
from torch.nn import functional as F

FAULT_STEP = 37


class Root(nn.Module):
    shift = 1.0

    def forward(self, x):
        return x + (x.square().sum() * 0 + self.shift).sqrt() - 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.GELU(), Root(), nn.Linear(8, 8))
        self.spare = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.body(x)


def train(model, on_fault_step=lambda: 0, clipped=None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for step in count():
        extra = on_fault_step() if step == FAULT_STEP else 0
        optimizer.zero_grad()
        x = torch.randn(64, 8)
        loss = F.cross_entropy(model(x), x.argmax(dim=1))
        (loss + extra if torch.is_tensor(extra) else loss).backward()
        if clipped is not None:
            with Path("norms").open("a") as norms:
                print(nn.utils.clip_grad_norm_(clipped.parameters(), 0.1).item(), file=norms)
        optimizer.step()
        yield loss


def healthy():
    return train(Net())


def clipping():
    model = Net()
    return train(model, clipped=model)


def clipping_a_part():
    model = Net()
    return train(model, clipped=model.body[0])


def bad_forward():
    return train(Net(), lambda: setattr(Root, "shift", -1.0))


def bad_gradient():
    return train(Net(), lambda: setattr(Root, "shift", 0.0))


def bad_gradient_off_the_path():
    """The weight that goes bad is in no later loss. The model is still there when the job exits."""
    global model
    model = Net()
    return train(model, lambda: (model.spare * 0).sqrt().sum())


def dead_in_a_deep_model():
    first = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    with torch.no_grad():
        first[0].bias[2:] = -100
    return train(nn.Sequential(first, nn.Linear(8, 8), *(nn.PReLU(init=1.0) for _ in range(400))))


main(globals())
