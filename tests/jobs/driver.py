"""Runs one case of a file of training jobs, and prints each step's loss exactly. It knows nothing of tmon."""

import argparse
import os
import random
import time
from itertools import islice

import torch


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def scaled_update(scaler, optimizer, loss):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss


def main(cases):
    parser = argparse.ArgumentParser()
    parser.add_argument("case")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--pause", type=float, default=0)
    parser.add_argument("--until", help="stop once this file exists")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    for step, loss in enumerate(islice(cases[args.case](), args.steps)):
        os.write(1, f"{step} {loss.item().hex()}\n".encode())
        time.sleep(args.pause)
        if args.until and os.path.exists(args.until):
            break
