"""A regular loop that does something else on one late step. It prints its figures, and its count of tmon's calls.

regular.py EVENT [--steps N] [--acts]
"""

import argparse
import json
import os
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ODD_STEP, BATCHES = 77, 50


class CallCounter:
    """Counts the training thread's Python calls that are tmon's, or that tmon's code makes."""

    def __init__(self):
        self.calls = 0

    def __call__(self, frame, event, _):
        if event == "call":
            wrapped = frame.f_back is not None and "patches.py" in frame.f_back.f_code.co_filename
            by_ours = frame.f_back is not None and "/tmon/" in frame.f_back.f_code.co_filename and not wrapped
            self.calls += by_ours or "/tmon/" in frame.f_code.co_filename

    def take(self):
        calls, self.calls = self.calls, 0
        return calls


def fail(*_):
    raise ZeroDivisionError("made up")


def class_of_probe(module, name):
    loaded = next(
        each for key, each in sys.modules.items() if key.startswith("_tmon") and key.endswith(module)
    )
    return getattr(loaded, name)


def break_task(module, name, method):
    setattr(class_of_probe(module, name), method, fail)


def interrupt_once(module, name, method, grad_enabled=True):
    """Has Ctrl-C strike as the probe next calls this method."""
    kind = class_of_probe(module, name)
    original = getattr(kind, method)

    def interrupted(*_):
        setattr(kind, method, original)
        torch.set_grad_enabled(grad_enabled)
        raise KeyboardInterrupt

    setattr(kind, method, interrupted)


def kinds_in(value):
    return set().union(*map(kinds_in, value)) if type(value) is tuple else {type(value).__name__}


def kinds_in_queue():
    """The types in the entries of the logged steps that wait for their rows, plain tuples aside."""
    queue = list(class_of_probe("service.agent", "current").watcher._lifecycle.rows.queue)
    return sorted(kinds_in(tuple(step for routine in queue for step in list(getattr(routine, "steps", ())))))


def upset_the_probe(event):
    if event == "fault-at-end":
        break_task("steps.step_memory", "StepMemory", "read")
    elif event == "interrupt-at-end":
        interrupt_once("steps.step_memory", "StepMemory", "read")
    elif event == "interrupt-at-countdown":
        interrupt_once("steps.lifecycle", "Lifecycle", "begin_step", grad_enabled=False)
    else:
        return
    time.sleep(0.03)  # So that this step reads the memory.


def train(event, steps, acts):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=event == "fused-overflows")
    extra = torch.optim.SGD(model[0].parameters(), 1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    scaler = torch.amp.GradScaler("cpu", enabled=event in ("overflow", "fused-overflows"))
    x = torch.randn(8 * BATCHES, 8)
    loader = DataLoader(TensorDataset(x, x[:, :4].argmax(1)), 8, shuffle=True)
    counter, step, dropped = CallCounter(), 0, False
    sys.setprofile(counter if event.startswith("counted") else None)
    for epoch in range(steps):
        for x, y in loader:
            odd = event if step == ODD_STEP and not dropped else None
            if odd == "validation" or acts:
                with torch.no_grad():
                    model.eval()(x)
                model.train()
            if step == 5 and event == "broken-task":
                break_task("sample.sampler", "Sampler", "on_call")
            upset_the_probe(odd)
            if odd == "fused-overflows":
                model[2].weight.register_hook(lambda grad: grad * float("inf"))
            if event == "fused-overflows" and step > ODD_STEP and os.environ.get("TMON_TEST_DEVICE"):
                time.sleep(0.15)  # A GPU tells of the skip only when the step's row is made.
            if event == "counted-numpy-rate":
                optimizer.param_groups[0]["lr"] = np.float64(0.01)
            optimizer.zero_grad(set_to_none=event != "zeroed")
            logits = model(x * float("nan") if odd == "nan-input" else x)
            if odd == "no-backward":
                dropped = True
                continue
            loss = F.cross_entropy(logits, y)
            if odd in ("nan-loss", "broken-task"):
                loss = (loss * 0).log()
            scaler.scale(loss).backward()
            if odd in ("dropped", "zeroed"):
                dropped = True
                continue
            if odd in ("overflow", "nan-gradient"):
                model[2].weight.grad[0, 0] = float("inf")
            scaler.unscale_(optimizer)
            norm = torch.zeros(())
            if event != "fused-overflows":
                norm = nn.utils.clip_grad_norm_(model.parameters(), 100.0)
            try:
                scaler.step(optimizer)
            except KeyboardInterrupt:
                print("interrupted", file=sys.stderr)
            scaler.update()
            if odd == "second-optimizer":
                extra.step()
            figures = {
                "step": step,
                "epoch": epoch,
                "loss": loss.item(),
                "grad_norm": norm.item(),
                "samples": 8,
            }
            if event == "queued":
                figures["kinds"] = kinds_in_queue()
            print(json.dumps({**figures, "lr": scheduler.get_last_lr()[0], "calls": counter.take()}))
            scheduler.step()
            step += 1
            if step == steps:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("event")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--acts", action="store_true", help="run a pass without gradients on every step")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    train(args.event, args.steps, args.acts)
    sys.setprofile(None)
