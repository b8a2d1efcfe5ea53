"""Trains a small network to tell noisy tones apart. An ordinary script, with faults to choose from."""

from __future__ import annotations

import argparse
import logging
import math
import time

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CLASSES, FRAMES, FEATURES, WIDTH = 8, 12, 16, 48
BATCH, STEPS_PER_EPOCH, FAULT_STEP = 32, 25, 90


class Balancer(nn.Module):
    """Declares limits for each channel, as icefall's does. Unlike that one, it does not enforce them."""

    def __init__(self, min_positive: float, max_positive: float, min_abs: float, max_abs: float) -> None:
        super().__init__()
        self.channel_dim = -1
        self.min_positive, self.max_positive = min_positive, max_positive
        self.min_abs, self.max_abs = min_abs, max_abs

    def forward(self, x: Tensor) -> Tensor:
        return x


class AbsValuePenalizer(nn.Module):
    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit

    def forward(self, x: Tensor) -> Tensor:
        return x


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.balancer = Balancer(0.2, 0.8, 0.2, 1.0)
        self.act = nn.ReLU(inplace=True)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        hidden: Tensor = self.down(self.act(self.balancer(self.up(self.norm(x)))))
        return x + hidden


class AttentionPool(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.score = nn.Linear(WIDTH, 1)

    def forward(self, x: Tensor) -> Tensor:
        weights: Tensor = self.score(x).exp()
        return (x * weights).sum(dim=1) / weights.sum(dim=1)


class Loudness(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        level = (x * x).mean(dim=-1, keepdim=True).sqrt()
        return x / (level.clamp(max=1) + 0.1)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(FEATURES, WIDTH, bias=False)
        self.loudness = Loudness()
        self.layers = nn.Sequential(*(Block() for _ in range(3)))
        self.pool = AttentionPool()
        self.head = nn.Linear(WIDTH, CLASSES)
        self.logit_limit = AbsValuePenalizer(5.0)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.layers(self.loudness(self.embed(x)))
        logits: Tensor = self.logit_limit(self.head(self.pool(hidden)))
        return logits


def tones(count: int) -> tuple[Tensor, Tensor]:
    labels = torch.randint(CLASSES, (count,))
    phase = 2 * math.pi * torch.rand(count, FRAMES, 1)
    pitch = 0.4 + 0.22 * labels.view(-1, 1, 1)
    return torch.sin(pitch * torch.arange(FEATURES) + phase) + 1.3 * torch.randn(
        count, FRAMES, FEATURES
    ), labels


def spoil(x: Tensor, fault: str | None, step: int) -> None:
    if fault == "exp-overflow" and step == FAULT_STEP:
        x[3] *= 30_000  # A recording that was never normalised.
    elif (fault == "zero-length" and step == FAULT_STEP) or (
        fault == "scale-collapse" and step >= FAULT_STEP
    ):
        x[3, -1] = 0  # A frame of padding.
    elif fault == "bad-batch" and step == FAULT_STEP:
        x[3, 2, 1] = math.nan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=400)
    parser.add_argument("--fault")
    parser.add_argument("--log")
    parser.add_argument("--pause", type=float, default=0.08, help="seconds that loading a batch takes")
    args = parser.parse_args()
    logging.basicConfig(filename=args.log, level=logging.INFO, format="%(asctime)s %(message)s")
    torch.set_num_threads(1)
    torch.manual_seed(0)

    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cpu", enabled=args.fault == "scale-collapse")
    if args.fault == "dead-relu":
        model.get_parameter("layers.1.up.bias").data[:70] = -30
    if args.fault == "not-in-optimizer":
        model.head = nn.Linear(WIDTH, CLASSES)
    valid_x, valid_y = tones(512)

    for epoch in range(1, args.epochs + 1):
        model.train()
        total = 0.0
        for batch in range(STEPS_PER_EPOCH):
            step = (epoch - 1) * STEPS_PER_EPOCH + batch
            x, y = tones(BATCH)
            spoil(x, args.fault, step)
            if args.fault == "adam-eps" and step == FAULT_STEP:
                optimizer.param_groups[0]["eps"] = 0.0  # As it is in float16.
                optimizer.state.clear()
                model.get_parameter("layers.1.up.bias").data[0] = -30
            time.sleep(args.pause)
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            total += loss.item()
        if epoch < 25:
            schedule.step()

        model.eval()
        with torch.no_grad():
            logits = model(valid_x)
        logging.info(
            "epoch %d train_loss %.5f valid_loss %.5f valid_accuracy %.4f",
            epoch,
            total / STEPS_PER_EPOCH,
            F.cross_entropy(logits, valid_y).item(),
            (logits.argmax(dim=1) == valid_y).float().mean().item(),
        )


if __name__ == "__main__":
    main()
