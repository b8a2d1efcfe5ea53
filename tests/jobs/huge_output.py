"""A job with a module whose output would take hours to go through, and takes no memory."""

import torch
from driver import main, update
from torch import nn


class Huge(nn.Module):
    def forward(self, x):
        return x.detach()[:1, :1].expand(1 << 20, 1 << 20)


class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.huge = Huge()

    def forward(self, x):
        self.huge(x)
        return super().forward(x)


def fit():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    while True:
        yield update(optimizer, model(torch.randn(2, 4)).square().mean())


if __name__ == "__main__":
    main(globals())
