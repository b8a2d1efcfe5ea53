"""Trains a small network to tell noisy tones apart. An ordinary script, with faults to choose from."""

from __future__ import annotations

import argparse
import contextlib
import logging
import math
import queue
import time

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

CLASSES, FEATURES, WIDTH, LAYERS = 8, 16, 128, 8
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


class Block(nn.Module):
    """A residual feed-forward layer."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.balancer = Balancer(0.0, 1.0, 0.05, 8.0)
        self.act = nn.ReLU(inplace=True)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        hidden: Tensor = self.down(self.act(self.balancer(self.up(self.norm(x)))))
        return x + hidden


class AttentionPool(nn.Module):
    """A weighted mean over the frames, with a softmax that is written by hand and can overflow."""

    def __init__(self) -> None:
        super().__init__()
        self.score = nn.Linear(WIDTH, 1)

    def forward(self, x: Tensor) -> Tensor:
        weights: Tensor = self.score(x).exp()
        return (x * weights).sum(dim=1) / weights.sum(dim=1)


class Loudness(nn.Module):
    """Raises quiet frames."""

    def forward(self, x: Tensor) -> Tensor:
        level = (x * x).mean(dim=-1, keepdim=True).sqrt()
        return x / (level.clamp(max=1) + 0.1)


class Classifier(nn.Module):
    """Maps frames of features to the logits of their pitch."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(FEATURES, WIDTH, bias=False)
        self.loudness = Loudness()
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.pool = AttentionPool()
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.layers(self.loudness(self.embed(x)))
        logits: Tensor = self.head(self.pool(hidden))
        return logits


class Tones(Dataset[tuple[Tensor, Tensor]]):
    """Fresh examples each time, so that the model never overfits."""

    def __init__(self, frames: int, decoding_s: float = 0.0) -> None:
        self.frames, self.decoding_s = frames, decoding_s

    def __len__(self) -> int:
        return BATCH * STEPS_PER_EPOCH

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        label = torch.randint(CLASSES, ())
        phase = 2 * math.pi * torch.rand(self.frames, 1)
        tone = torch.sin((0.4 + 0.22 * label) * torch.arange(FEATURES) + phase)
        return self.decode(tone + 2 * torch.randn(self.frames, FEATURES)), label

    def decode(self, example: Tensor) -> Tensor:
        if self.decoding_s:
            time.sleep(self.decoding_s)
        return example


def build(fault: str | None) -> tuple[Classifier, torch.optim.Optimizer]:
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    if fault == "dead-relu":
        model.get_parameter("layers.1.up.bias").data[: WIDTH * 3 // 2] = -5
    elif fault == "broken-limit":
        model.get_parameter("layers.5.up.weight").data[:40] *= 30
    elif fault == "not-in-optimizer":
        model.head = nn.Linear(WIDTH, CLASSES)
    return model, optimizer


def spoil(x: Tensor, fault: str | None, step: int) -> None:
    if fault == "exp-overflow" and step == FAULT_STEP:
        x[3] *= 30_000  # A recording that was never normalised.
    elif (fault == "zero-length" and step == FAULT_STEP) or (
        fault == "scale-collapse" and step >= FAULT_STEP
    ):
        x[3, -1] = 0  # A frame of padding.
    elif fault == "bad-batch" and step == FAULT_STEP:
        x[3, 1, 1] = math.nan


def validate(model: Classifier, x: Tensor, y: Tensor) -> tuple[float, float]:
    """The loss and the accuracy."""
    model.eval()
    with torch.no_grad():
        logits = model(x)
    model.train()
    return F.cross_entropy(logits, y).item(), (logits.argmax(dim=1) == y).float().mean().item()


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=400)
    parser.add_argument("--frames", type=int, default=64, help="in each example")
    parser.add_argument("--fault")
    parser.add_argument("--hang-s", type=float, default=300, help="after so long, a hang gives up")
    parser.add_argument("--log")
    args = parser.parse_args()
    if args.fault == "leak":
        args.epochs = min(args.epochs, 40)  # It ends once it has leaked a gigabyte.
    return args


def main() -> None:
    args = options()
    logging.basicConfig(filename=args.log, level=logging.INFO, format="%(asctime)s %(message)s")
    torch.set_num_threads(1)
    torch.manual_seed(0)

    model, optimizer = build(args.fault)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cpu", enabled=args.fault == "scale-collapse")
    loader = DataLoader(Tones(args.frames, 0.004 if args.fault == "slow-loader" else 0.0), BATCH)
    valid_x, valid_y = next(iter(DataLoader(Tones(args.frames), 4 * BATCH)))
    levels: list[Tensor] = []
    replies: queue.Queue[str] = queue.Queue()

    for epoch in range(1, args.epochs + 1):
        total = 0.0
        for step, (x, y) in enumerate(loader, (epoch - 1) * STEPS_PER_EPOCH):
            spoil(x, args.fault, step)
            if args.fault == "adam-eps" and step == FAULT_STEP:
                optimizer.param_groups[0]["eps"] = 0.0  # As it is in float16.
                optimizer.state.clear()
                model.get_parameter("layers.1.up.bias").data[0] = -5
            if args.fault == "hang" and step == FAULT_STEP:
                with contextlib.suppress(queue.Empty):
                    replies.get(timeout=args.hang_s)
            loss = F.cross_entropy(model(x), y)
            if args.fault != "no-zero-grad":
                optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            total += loss.item()
            if args.fault == "leak":
                levels.append(model.embed(x[:8]).relu().add(1).log().mean())  # It lacks .item().
        if epoch < 25:
            schedule.step()
        figures = epoch, total / STEPS_PER_EPOCH, *validate(model, valid_x, valid_y)
        logging.info("epoch %d train_loss %.5f valid_loss %.5f valid_accuracy %.4f", *figures)


if __name__ == "__main__":
    main()
