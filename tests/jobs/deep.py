"""Residual models of many small modules, on which the host's time is all that counts."""

import gc
import sys
import weakref
from itertools import count

import torch
from driver import main, update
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
    if "lagging" in sys.modules:
        sys.modules["lagging"].current.begin()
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
    return train(20, "forward")


def backward_fault():
    return train(20, "backward")


# ---- Only for the lagging device ----


def stuck_behind_a_dead_peer():
    for step, loss in enumerate(train(2)):
        if step == 3:
            torch.cuda._sleep(1e15)
            raise TimeoutError("the collective timed out")
        yield loss


def device_side_assert():
    import lagging

    def fail(*_):
        lagging.current.fault = "CUDA error: device-side assert triggered"

    for step, loss in enumerate(train(2)):
        if step == 3:
            Block.forward = lambda self, x, forward=Block.forward: fail() or forward(self, x)
        yield loss


def short_of_memory():
    import lagging

    lagging.current.memory.update(reserved=80 << 30, peak=80 << 30)
    return train(2, "forward")


def hunted_without_a_collector():
    """Its loss is how many tensors have outlived their step by two more."""
    gc.disable()
    model, held = nn.Sequential(Block(), Block()), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    while True:
        harmless = model(torch.randn(16, 8))
        held.append(weakref.ref(harmless.untyped_storage()))
        update(optimizer, harmless.detach().log().nan_to_num(0).mean() + harmless.square().mean())
        yield torch.tensor(float(sum(reference() is not None for reference in held[:-2])))


main(globals())
