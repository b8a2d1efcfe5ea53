"""Ordinary jobs that are easy for a monitor to harm or to misread.

    hazards.py CASE [FILE]

With a FILE, the job waits until that exists, so that a viewer can attach first.
"""

import dataclasses
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

os.environ["OMP_NUM_THREADS"] = "1"  # As torchrun sets it. The job then has no thread but its own.

import torch
import torch.nn.functional as F
from torch import nn

CASES = {}


def case(job):
    CASES[job.__name__.replace("_", "-")] = job
    return job


def classifier():
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
    return model, torch.optim.Adam(model.parameters())


def batch(rows=8):
    x = torch.randn(rows, 8)
    return x, x[:, :4].argmax(1)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item().hex(), flush=True)


def train(model, optimizer, steps):
    for _ in range(steps):
        x, y = batch()
        update(optimizer, F.cross_entropy(model(x), y))


# ---- Easy to harm ----


@case
def compiles_its_backward():
    """Dynamo holds its lock while it calls back for the lazy compilation of backward."""
    model, optimizer = classifier()

    @torch.compile(backend="aot_eager", dynamic=False)
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    for number in range(12):
        optimizer.zero_grad()
        print(step(*batch(5 if number == 10 else 8)).item().hex(), flush=True)
        optimizer.step()


@case
def drops_its_models():
    """Cross-validation, in which each fold's weights, gradients and optimizer must be freed."""
    earlier = []

    def fold():
        model, optimizer = classifier()
        train(model, optimizer, 12)
        earlier.extend(weakref.ref(each) for each in (model[0].weight.untyped_storage(), optimizer))

    for _ in range(3):
        fold()
        gc.collect()
        print("still alive:", sum(each() is not None for each in earlier))


@case
def collects_during_a_collection():
    """The job allocates nothing for a second, so only another thread can start a collection and free the garbage."""
    freeing = []

    class Garbage:
        def __del__(self):
            freeing.append(True)
            time.sleep(0.1)  # Freeing a tensor releases the GIL too, for a shorter time.

    model, optimizer = classifier()
    train(model, optimizer, 3)
    model.cycle = [model]
    alive = weakref.ref(model)
    gc.collect()
    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    deadline = time.monotonic() + 1
    gc.set_threshold(1)
    while not freeing and time.monotonic() < deadline:
        time.sleep(0.001)
    del model
    gc.collect()
    gc.set_threshold(700)
    print("still alive:", alive() is not None, gc.collect)


@case
def forks_during_a_collection():
    """A child that is forked while another thread is collecting could never collect."""
    freeing = []

    class Garbage:
        def __del__(self):
            freeing.append(True)
            time.sleep(0.1)

    train(*classifier(), 3)
    gc.collect()
    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    deadline = time.monotonic() + 1
    gc.set_threshold(1)
    while not freeing and time.monotonic() < deadline:
        time.sleep(0.001)
    child = os.fork()
    if not child:
        gc.disable()
        cycle = []
        cycle.append(cycle)
        del cycle
        os._exit(gc.collect() == 0)
    gc.set_threshold(700)
    print("the child could collect:", os.waitpid(child, 0)[1] == 0)


@case
def validates_in_inference_mode():
    """One batch has no label, and inference mode restores the dispatch keys as it is left."""
    model, optimizer = classifier()
    for step in range(40):
        x, y = batch()
        update(optimizer, F.cross_entropy(model(x), torch.full_like(y, -100) if step == 13 else y))
        if step % 5 == 4:
            with torch.inference_mode():
                model.eval()(x)
            model.train()


@case
def skips_a_bad_batch():
    """A hunt would change the backward of prod, and so all later losses."""
    model, optimizer = classifier()
    for step in range(60):
        chance = model(batch()[0]).sigmoid()
        loss = ((chance * (1 - chance).cumprod(-1)).sum(-1) - chance.prod(-1) - 0.5).square().mean()
        if step == 5:
            loss = loss + (loss * 0).log()
        optimizer.zero_grad()
        loss.backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
        print(loss.item().hex())


@case
def exports_strictly():
    model, optimizer = classifier()
    train(model, optimizer, 20)
    print(len(torch.export.export(model.eval(), (batch()[0],), strict=True).graph.nodes))


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 4)

    def forward(self, x, y):
        return F.cross_entropy(self.head(x).softmax(-1), y)


@case
def scripts_its_loss():
    """TorchScript compiles cross_entropy while tmon is looking into this job's second softmax."""
    model = WithLoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        update(optimizer, model(*batch()))
    print(torch.jit.script(model)(*batch()).item())


@case
def joins_all_threads():
    threading.Thread(target=time.sleep, args=(0.2,)).start()
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
    print("joined")


@case
def holds_back_sigterm():
    """The signal goes to any thread that has not blocked it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.5)
    print("saved", flush=True)


@case
def swaps_a_tensor():
    """swap_tensors refuses a tensor to which there is a weak reference."""
    model, prompt = nn.Linear(8, 1), nn.Parameter(torch.ones(8))
    optimizer = torch.optim.SGD([*model.parameters(), prompt], 0.1)
    for _ in range(3):
        update(optimizer, model(prompt).sum())
    torch.utils.swap_tensors(prompt, nn.Parameter(torch.zeros(8)))
    print("swapped")


@case
def frees_its_model():
    """Python code that runs as an object is freed would swallow a signal handler's exception."""
    called = []

    def note_call(frame, event, _):
        if event == "call":
            called.append(frame.f_code.co_name)

    for _ in range(2):
        job = list(classifier())
        for _ in range(3):
            train(*job, 8)
            with torch.no_grad():
                job[0].eval()(batch()[0])
            job[0].train()
        gc.collect()
        sys.setprofile(note_call)
        job.clear()
        gc.collect()
        sys.setprofile(None)
    print("called:", called)


# ---- Easy to misread ----


class Incomparable:
    """Its subclasses have no hash, as a dataclass has none."""

    def __eq__(self, other):
        raise TypeError("it cannot be compared")


@dataclasses.dataclass
class ScaledLoss(nn.Module):
    scale: float

    def __post_init__(self):
        super().__init__()
        self.inner = nn.CrossEntropyLoss()

    def forward(self, logits, y):
        return self.scale * self.inner(logits, y)


@case
def has_objects_without_a_hash():
    def incomparable(kind):
        return type(kind.__name__, (Incomparable, kind), {})

    model, _ = classifier()  # An optimizer that never steps.
    criterion = ScaledLoss(0.5)
    criterion(torch.zeros(1, 4), torch.zeros(1, dtype=torch.long))  # The first module that is called.
    optimizer = incomparable(torch.optim.Adam)(model.parameters())
    scheduler = incomparable(torch.optim.lr_scheduler.StepLR)(optimizer, 20)
    dataset = incomparable(torch.utils.data.TensorDataset)(*batch(160))
    loader = incomparable(torch.utils.data.DataLoader)(dataset, 8, shuffle=True)
    for epoch in range(3):
        for step, (x, y) in enumerate(loader, 20 * epoch):
            update(optimizer, criterion(model(x), y) * (float("nan") if step == 50 else 1))
            scheduler.step()


@case
def calls_a_frozen_module():
    extract = torch.jit.freeze(torch.jit.script(nn.Linear(8, 8).eval()))
    model, optimizer = classifier()
    for step in range(20):
        x, y = batch()
        with torch.no_grad():
            x = extract(x)
        update(optimizer, F.cross_entropy(model(x), y) * (float("nan") if step == 10 else 1))


@case
def exits_hard():
    model, optimizer = classifier()
    train(model, optimizer, 999)
    update(optimizer, (model(batch()[0]).mean() * 0).log())
    os._exit(0)


@case
def closes_its_descriptors():
    model, optimizer = classifier()
    train(model, optimizer, 30)
    time.sleep(0.5)
    os.closerange(3, 1024)
    train(model, optimizer, 30)


@case
def updates_by_autograd_grad():
    model, _ = classifier()
    weights = list(model.parameters())
    for step in range(60):
        loss = model(batch()[0]).square().mean()
        if step == 30:
            loss = loss + (loss * 0).log()
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights)):
            weight.data -= 0.1 * gradient
        print(loss.item().hex())


@case
def compiled_gradient_spike():
    model = nn.Sequential(*[nn.Linear(512, 512) for _ in range(8)])
    optimizer, compiled = torch.optim.SGD(model.parameters(), 1e-3), torch.compile(model, backend="aot_eager")
    for step in range(300):
        compiled(torch.randn(4, 512)).square().mean().backward()
        if step == 251:
            for weight in model.parameters():
                weight.grad.mul_(1000)
        print(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()


@case
def fails_with_a_secret():
    train(*classifier(), 3)
    subprocess.run(["false", "--token", "made-up-secret"], check=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    while sys.argv[2:] and not os.path.exists(sys.argv[2]):
        time.sleep(0.01)
    CASES[sys.argv[1]]()
