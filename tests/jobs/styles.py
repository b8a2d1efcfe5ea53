"""Healthy jobs, in the many ways that people write them."""

import copy
import dataclasses
import io
import os
import queue
import signal
import sys
import threading
import warnings
from collections import OrderedDict
from itertools import count

import torch
from driver import main, scaled_update, update
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, width), nn.ReLU(inplace=True), nn.Linear(width, 3)
        self.register_buffer("shift", torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, x):
        return self.down(self.act(self.up(x))) + self.shift


def loss_of(model, size=4):
    x = torch.randn(size, 5, 8)
    return F.mse_loss(model(x), x[..., :3])


def fit(model, call=None, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2)
    while True:
        yield update(optimizer, loss_of(model if call is None else call))


def plain():
    return fit(Net())


def with_idle_modules():
    model = Net()
    model.unused_dropout, model.adapters, model.unused_head = nn.Dropout(), nn.ModuleDict(), nn.Linear(3, 1)
    model.tied_head = nn.Linear(3, 1, bias=False)  # As the head of a language model under a fused loss.
    model.tied_head.weight = model.unused_head.weight
    return fit(model)


def with_lazy_modules():
    model = nn.Sequential(OrderedDict(up=nn.LazyLinear(16), down=nn.LazyLinear(3)))
    model.up.never_called = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    return fit(model)


def built_around_a_called_part():
    backbone = nn.Sequential(nn.Linear(8, 16), nn.Tanh())
    width = backbone(torch.zeros(1, 8)).shape[1]
    return fit(nn.Sequential(OrderedDict(backbone=backbone, head=nn.Linear(width, 3))))


def taken_from_a_dropped_model():
    pretrained = nn.Sequential(Net(), nn.Linear(3, 1))
    with torch.no_grad():
        pretrained(torch.zeros(1, 8))
    model = pretrained[0]
    del pretrained
    return fit(model)


def nudged():
    model = Net()
    model.down.weight.data[1, 2] += 0.01
    return fit(model)


def extra_op():
    model = Net()
    model.up.register_forward_pre_hook(lambda module, args: args[0].clone().view(4, 5, 8))
    return fit(model)


def in_bfloat16():
    model = Net().bfloat16()
    return fit(model, lambda x: model(x.bfloat16()).float())


def busy():
    """Spends its time in vector code, and saves and copies its model as it goes."""
    model = Net(width=512)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in count():
        yield update(optimizer, loss_of(model, size=64))
        if step % 3 == 0:
            torch.save(model, io.BytesIO())
            assert not copy.deepcopy(model).up._forward_hooks


def ten_megabytes():
    model = nn.Linear(2500, 1000)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    while True:
        yield update(optimizer, model(torch.randn(2, 2500)).square().mean())


def known_values():
    """The same batch on every step, and no learning, so that a test can work out every number."""
    model, x = Net(), torch.randn(4, 5, 8)
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    hidden = model.up(x).detach().requires_grad_()
    (model.down(hidden.relu()) + model.shift).square().mean().backward()
    truth = {
        "up.output": hidden,
        "up.grad": hidden.grad,
        "down.weight.param_grad": model.down.weight.grad.clone(),
    }
    torch.save(truth | {"up.bias.param_value": model.up.bias, "shift.buffer": model.shift}, "truth.pt")
    while True:
        optimizer.zero_grad()
        loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        scaler.step(optimizer)
        scaler.update()
        yield loss


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    note: str


def structured():
    class Pair(nn.Module):
        def forward(self, x):
            return x * 2, None, {"mask": x > 0, "empty": x[:0]}

    class Model(Net):
        def __init__(self):
            super().__init__()
            self.pair = Pair()
            self.add_module("odd'\"\n[red]=name", nn.Tanh())

        def forward(self, x):
            return Result(self._modules["odd'\"\n[red]=name"](self.pair(super().forward(x))[0]), "text")

    model = Model()
    return fit(model, lambda x: model(x).logits)


def exotic_tensors():
    class Exotic(nn.Module):
        def forward(self, x):
            nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
            return (
                x.to_sparse(),
                torch.empty(3, device="meta"),
                nested,
                torch.view_as_complex(torch.ones(2, 2)),
            )

    warnings.simplefilter("ignore")
    model = nn.ModuleDict({"net": Net(), "exotic": Exotic(), "table": nn.Embedding(5, 8, sparse=True)})

    def call(x):
        model["exotic"](x)
        torch.vmap(model["net"])(x)
        return model["net"](x + model["table"](torch.arange(5)))

    return fit(model, call, torch.optim.SGD(model.parameters(), lr=0.01))


def mixed_precision():
    model = Net()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    while True:
        with torch.autocast("cpu", dtype=torch.float16):
            loss = loss_of(model)
        yield scaled_update(scaler, optimizer, loss)


def checkpointed(reentrant=False):
    model = Net()
    return fit(model, lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=reentrant))


def checkpointed_reentrantly():
    return checkpointed(reentrant=True)


def accumulating():
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        optimizer.zero_grad()
        losses = []
        for _ in range(3):
            losses.append(loss_of(model) / 3)
            losses[-1].backward()
        optimizer.step()
        yield sum(loss.double() for loss in losses)


def called_twice():
    model = Net()
    return fit(model, lambda x: model(x) + model(-x))


def adversarial():
    generator, critic = Net(), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
    while True:
        fake = generator(torch.randn(4, 8))
        update(
            optimizers[0],
            F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(torch.randn(4, 3))).mean(),
        )
        yield update(optimizers[1], F.softplus(-critic(fake)).mean())


def two_optimizers():
    model = Net()
    optimizers = torch.optim.Adam(model.up.parameters()), torch.optim.SGD(model.down.parameters(), lr=0.1)
    while True:
        model.zero_grad()
        loss = loss_of(model)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        yield loss


def averaged_for_validation():
    """The job first calls its average on step 9."""
    model = Net()
    ema = copy.deepcopy(model).requires_grad_(False).eval()
    for step, loss in enumerate(fit(model)):
        if step == 9:
            with torch.no_grad():
                ema(torch.zeros(4, 8))
        yield loss


def averaged():
    model = Net()
    ema = copy.deepcopy(model).requires_grad_(False)
    for loss in fit(model, lambda x: model(x) + ema(x) / 10):
        for average, parameter in zip(ema.parameters(), model.parameters()):
            average.lerp_(parameter.detach(), 0.1)
        yield loss


def validating():
    model = Net()
    steps = fit(model)
    for epoch in count(1):  # noqa: B007 (tmon reads it)
        model.train()
        yield from (next(steps) for _ in range(4))
        model.eval()
        with torch.inference_mode():
            model(torch.full((7, 8), 1e6))


def in_a_thread():
    losses = queue.Queue(1)

    def train():
        for loss in fit(Net()):
            losses.put(loss.detach())

    threading.Thread(target=train, daemon=True).start()
    while True:
        yield losses.get()


def joined():
    """The main thread only waits."""

    def train():
        sys.argv[1] = "plain"
        main(globals())

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    return iter(())


def subclassed_optimizer():
    class Counting(torch.optim.Adam):
        def step(self, closure=None):
            return super().step(closure)

    model = Net()
    torch.optim.Adam(model.parameters())  # Both classes now run the hooks.
    return fit(model, optimizer=Counting(model.parameters()))


def with_a_closure():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    while True:
        yield optimizer.step(closure)


def sharpness_aware():
    """Moves its weights, and clears its gradients, between two backwards of one step."""
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    while True:
        loss_of(model).backward()
        with torch.no_grad():
            model.up.weight += model.up.weight.grad / 100
        yield update(optimizer, loss_of(model))


def with_a_scripted_part():
    warnings.simplefilter("ignore")
    model = nn.Sequential(Net(), torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(5))))
    return fit(model)


def by_hand():
    model = Net()
    while True:
        model.zero_grad()
        loss = loss_of(model)
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
        yield loss


class Noise(nn.Module):
    def forward(self, items):
        return torch.stack([item[0] for item in items]) + torch.randn(5, 8)


def loading(start="fork"):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    data = TensorDataset(torch.randn(16, 5, 8))
    collate = Noise() if start == "fork" else None
    loader = DataLoader(
        data,
        4,
        num_workers=1,
        collate_fn=collate,
        multiprocessing_context=start,
        persistent_workers=start != "fork",
    )
    while True:
        for x in loader:
            x = x if start == "fork" else x[0]
            yield update(optimizer, F.mse_loss(model(x), x[..., :3]))


def loading_from_spawned_workers():
    return loading("spawn")


def graphs_of(model, call):
    """Adds to each loss the number of graphs compiled so far, so that one more shows as another loss."""
    from torch._dynamo.utils import counters

    warnings.filterwarnings("error", ".*global hooks.*")
    return (loss + counters["stats"]["unique_graphs"] for loss in fit(model, call))


def compiled(backend="aot_eager"):
    model = torch.compile(Net(), fullgraph=True, backend=backend)
    return graphs_of(model, model)


def compiled_by_inductor():
    return compiled("inductor")


def compiled_function():
    model = Net()
    return graphs_of(model, torch.compile(lambda x: model(x) * 2, fullgraph=True, backend="aot_eager"))


def compiled_with_a_break():
    class Broken(Net):
        def forward(self, x):
            hidden = self.up(x)
            torch._dynamo.graph_break()
            return self.down(hidden)

    model = torch.compile(Broken(), backend="aot_eager")
    return graphs_of(model, model)


def only_inference():
    model = Net().eval()
    while True:
        with torch.no_grad():
            loss = loss_of(model)
        yield loss


def crashing():
    yield from (loss for loss, _ in zip(plain(), range(5)))
    raise RuntimeError("the data ran out")


def leftovers():
    """Its loss is the number of things in the process that torch did not put there."""
    from torch.nn.modules import module
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    def functions():
        classes = torch.amp.GradScaler, DataLoader, torch.utils.data.DistributedSampler
        return [
            torch.autograd.backward,
            *(value for kind in (*classes, module) for value in vars(kind).values()),
        ]

    Net()(torch.ones(8)).sum().backward()  # CUDA opens descriptors of its own as it starts.
    originals, descriptors = functions(), len(os.listdir("/proc/self/fd"))
    tables = (
        module._global_forward_hooks,
        module._global_forward_pre_hooks,
        _global_optimizer_pre_hooks,
        _global_optimizer_post_hooks,
    )
    for _ in plain():
        hooks = sum(map(len, tables)) + torch._C._len_torch_dispatch_stack()
        hooks += sum(now is not before for now, before in zip(functions(), originals) if callable(now))
        others = threading.active_count() - 1 + (len(os.listdir("/proc/self/fd")) > descriptors)
        yield torch.tensor(hooks + others / 100)


def interrupted_by_signals():
    """Its handler raises, and it counts the times that the exception never reached it."""

    class Alarm(Exception):
        pass

    def ring(*_):
        rung.append(1)
        raise Alarm

    model, rung, caught = Net(), [], 0
    signal.signal(signal.SIGALRM, ring)
    for _ in fit(model):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0003)
            while len(rung) == caught:
                model(torch.ones(8))
        except Alarm:
            caught += 1
        yield torch.tensor(float(len(rung) - caught))
        caught = len(rung)


def unnameable():
    """Breaks the probe as soon as it looks at the model."""

    class Hostile(Net):
        def modules(self):
            raise RuntimeError("not today")

    return fit(Hostile())


def probe_fault():
    """Breaks the probe on step 3."""
    for step, loss in enumerate(plain()):
        losses = sys.modules.get("_tmon_probe_3.probe.steps.losses")
        if step == 3 and losses:
            losses.Scalars = None
        yield loss


if __name__ == "__main__":
    main(globals())
