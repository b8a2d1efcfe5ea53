"""The small classifier that the jobs with silent bugs, and their healthy look-alikes, train."""

import torch
from driver import update
from torch import nn
from torch.nn import functional as F


def classifier(*middle):
    return nn.Sequential(nn.Linear(16, 32), *middle, nn.GELU(), nn.Linear(32, 4))


def batch(size=32):
    x = torch.randn(size, 16)
    return x, x[:, :4].argmax(dim=1)


def loss_of(model):
    x, y = batch()
    return F.cross_entropy(model(x), y)


def adam(model, lr=2e-3):
    return torch.optim.Adam(model.parameters(), lr)


def train(model, loss=loss_of, optimizer=None):
    optimizer = optimizer or adam(model)
    while True:
        yield update(optimizer, loss(model))


def descend(model, lr=0.1):
    for parameter in model.parameters():
        parameter.data.add_(parameter.grad, alpha=-lr)
