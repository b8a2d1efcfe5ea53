"""Jobs for which a finding could easily claim more, or other, than what was seen."""

import itertools
import math

import torch
from driver import main, update
from torch import nn

KEPT = []  # As a script's globals do, this keeps a model until the exit.


def accumulates(spoil, width=8):
    """The third of the four micro-batches of step 40 is spoilt. Each has a number of rows of its own."""
    model = nn.Sequential(nn.Linear(width, 8), nn.GELU(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    for step in itertools.count():
        optimizer.zero_grad()
        for number in range(4):
            x = torch.randn(30 + number, width)
            if (step, number) == (40, 2):
                x *= spoil
            loss = (model(x) - 1).square().mean()
            loss.backward()
        optimizer.step()
        yield loss


def spike_in_a_micro_batch():
    return accumulates(1000)


def spike_in_a_large_micro_batch():
    return accumulates(1000, width=4096)


def nan_in_a_micro_batch():
    return accumulates(math.nan)


def steady_with_a_large_gradient():
    """The loss is 1 on every step, and the norm of the gradients is 300."""
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    while True:
        output = model(torch.ones(1, 8)).sum()
        yield update(optimizer, 1 + 100 * (output - output.detach()))


def no_labels_on_any_step():
    model = nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    while True:
        yield update(optimizer, nn.functional.cross_entropy(model(torch.randn(4, 8)), torch.full((4,), -100)))


def skips_a_batch_of_its_loader():
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rows = torch.randn(200, 8)
    rows[120, 0] = math.nan
    for x in torch.utils.data.DataLoader(rows, 4):
        loss = model(x).square().mean()
        if loss.isfinite():
            yield update(optimizer, loss)


def spoilt_at_the_end(name):
    """A large tensor that the loss hardly uses is spoilt on the last step but one of 300."""
    model = nn.Sequential(nn.Embedding(200_000, 16, sparse=True), nn.Linear(16, 1))
    model.register_buffer("statistics", torch.zeros(3_000_000))
    KEPT.append(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in itertools.count():
        if step == 298:
            model.state_dict()[name].view(-1)[-1] = math.nan
        yield update(optimizer, model(torch.arange(4)).square().mean())


def weight_spoilt_at_the_end():
    return spoilt_at_the_end("0.weight")


def buffer_spoilt_at_the_end():
    return spoilt_at_the_end("statistics")


main(globals())
