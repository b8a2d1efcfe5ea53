"""A training job made of ordinary features, which prints all that it can observe. It knows nothing of tmon.

    combination.py FEATURE[,FEATURE...] [--device DEVICE]

`GROUPS` lists the features. Some combinations fail by themselves; then they must fail in the same way under tmon.
With one of `PARALLELISMS` among its features, it runs as two ranks on the CPU, and prints what each has shown.
Lines that start with `~` hold numbers that op tracing may move in their last bits.
"""

import argparse
import contextlib
import copy
import datetime
import gc
import hashlib
import io
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
import types
import warnings
import weakref
from pathlib import Path
from sys import exit as bound_exit

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

STEPS, WIDTH, CLASSES, ROWS = 48, 8, 4, 8
VOCABULARY = 32
BAD_STEP = 29
# A job has at most one feature of each group. The number is the chance that it has one.
GROUPS = (
    (0.5, "attention batch-norm dropout frozen-extractor loose-parameter"),
    (0.6, "sgd fused-adam closure by-hand by-autograd-grad in-backward two-optimizers"),
    (0.25, "autocast"),
    (0.2, "scaler"),
    (0.25, "accumulation"),
    (0.4, "clipping"),
    (0.3, "scheduler"),
    (0.25, "checkpoint reentrant-checkpoint saved-tensor-hooks"),
    (0.5, "no-grad-validation inference-validation generation teacher"),
    (0.09, "compile-model compile-loss compile-optimizer compile-step compiled-autograd compile-backward"),
    (0.15, "short-batch"),
    (0.04, "export strict-export"),
    (0.2, "script trace fx func"),
    (0.35, "loader loader loader workers"),
    (0.15, "thread"),
    (0.15, "blocked-signal signal-handler"),
    (0.1, "fork"),
    (0.3, "nan-loss nan-input nan-skipped spike"),
    (0.3, "no-zero-grad no-step stuck-in-eval softmax-twice broadcast cut-off repeated-data"),
    (0.2, "folds"),
    (0.3, "save swap pickle-exit warning caught-error penalty profiler flop-counter anomaly-mode"),
    (0.2, "exit-code exception hard-exit"),
    (0.1, "collections"),
    (0.3, "tokens"),
    (0.15, "experts"),
    (0.2, "dropout-in-eval"),
    (0.15, "frozen-layer"),
    (0.25, "wild-targets constant-output idle-clipping no-backward sequence-first"),
    (0.15, "sorted-classes one-logit"),
    (0.2, "masked-loss"),
)
FEATURES = sorted({name for _, names in GROUPS for name in names.split()})
# `features_of` gives none of these, since two ranks take several times as long as one process.
PARALLELISMS = ("ddp", "averaged-by-hand", "partly-sharded")
RANKS = 2


def features_of(seed):
    chooser = random.Random(seed)
    return [chooser.choice(names.split()) for chance, names in GROUPS if chooser.random() < chance]


def reach(point):
    """Marks a point of a step. A harness that attaches there replaces this function."""


def show(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


def shard_of(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def digest(tensors):
    shards = (shard_of(each).detach().cpu() for each in tensors)
    data = (each.contiguous().reshape(-1).view(torch.uint8).tolist() for each in shards)
    return hashlib.sha1(b"".join(map(bytes, data))).hexdigest()


class Attention(nn.Module):
    def forward(self, x):
        heads = x.reshape(-1, 1, 2, 8)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 3)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        share, choice = self.router(x).softmax(-1).topk(1)
        outputs = torch.stack([expert(x) for expert in self.experts], 1)
        return share * (outputs * (choice == torch.arange(3, device=x.device))[..., None]).sum(1)


class Language(nn.Module):
    """Makes a language model of the net."""

    def __init__(self, net):
        super().__init__()
        self.config = types.SimpleNamespace(vocab_size=VOCABULARY, pad_token_id=0, eos_token_id=1)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.net = net
        self.head = nn.Linear(CLASSES, VOCABULARY)

    def forward(self, input_ids, attention_mask):
        x = self.embedding(input_ids) * attention_mask[..., None]
        return self.head(self.net(x.flatten(0, 1))).unflatten(0, input_ids.shape)


def tokens_of(x):
    """Turns rows of numbers into padded ids and their mask, and gives the next token of each as its target."""
    ids = (x.nan_to_num().abs() * 8).clamp(2, VOCABULARY - 1).long()
    ids = F.pad(F.pad(ids, (0, 1), value=1), (0, 2))
    targets = F.pad(ids[:, 1:], (0, 1))
    return {"input_ids": ids, "attention_mask": ids != 0}, targets.masked_fill(targets == 0, -100).flatten()


class StubbornDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 8)

    def forward(self, x):
        return self.gru(x.reshape(-1, 2, 8))[0].reshape(x.shape)


class Net(nn.Module):
    def __init__(self, has):
        super().__init__()
        extras = {"attention": Attention, "batch-norm": lambda: nn.BatchNorm1d(16), "dropout": nn.Dropout}
        extras["experts"] = Experts
        extras["dropout-in-eval"] = StubbornDropout
        extras["sequence-first"] = Recurrent
        extras["constant-output"] = lambda: nn.Hardtanh(20, 21)
        self.first = nn.Linear(WIDTH, 16)
        self.block = nn.Sequential(
            *(make() for name, make in extras.items() if name in has), nn.Linear(16, 16), nn.ReLU()
        )
        self.head = nn.Linear(16, CLASSES)
        self.block[-2].weight.requires_grad_("frozen-layer" not in has)
        self.reentrant = "reentrant-checkpoint" in has
        self.checkpoints = self.reentrant or "checkpoint" in has
        self.cuts_off = "cut-off" in has

    def forward(self, x):
        x = self.first(x)
        if not torch.jit.is_scripting() and self.checkpoints and self.training:
            x = checkpoint(self.block, x, use_reentrant=self.reentrant)
        else:
            x = self.block(x)
        return self.head(x.detach() if self.cuts_off else x)


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, y):
        return F.cross_entropy(self.model(x), y)


class Training:
    """One model, from its construction to its last step."""

    def __init__(self, has, device, alive):
        self.has, self.device, self.alive = has, device, alive
        self.model = Net(has).to(device)
        self.whole = self.forward = Language(self.model).to(device) if "tokens" in has else self.model
        self.parallelize()
        self.shift = torch.zeros(WIDTH, device=device, requires_grad="loose-parameter" in has)
        self.weights = [*self.whole.parameters(), *([self.shift] if self.shift.requires_grad else [])]
        self.optimizers = self.make_optimizers()
        self.schedulers = [
            torch.optim.lr_scheduler.StepLR(each, 16) for each in self.optimizers if "scheduler" in has
        ]
        self.scaler = torch.amp.GradScaler(device, enabled="scaler" in has)
        self.teacher = copy.deepcopy(self.model).eval() if "teacher" in has else None
        self.extractor = None
        if "frozen-extractor" in has:
            self.extractor = torch.jit.freeze(torch.jit.script(nn.Linear(WIDTH, WIDTH).to(device).eval()))
        self.batches = self.make_batches()
        self.compile()
        self.watch("model", self.model)
        for weight in self.weights:
            self.watch("weight", shard_of(weight).untyped_storage())
        for optimizer in self.optimizers:
            self.watch("optimizer", optimizer)

    def watch(self, name, value):
        self.alive.append((name, weakref.ref(value)))

    def parallelize(self):
        if "ddp" in self.has:
            self.forward = nn.parallel.DistributedDataParallel(self.whole)
        if "partly-sharded" in self.has:
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.model.first, mesh=dist.device_mesh.init_device_mesh("cpu", (RANKS,)))
        if dist.is_initialized():
            torch.manual_seed(1 + dist.get_rank())  # The ranks have equal weights, and different batches.

    def average_gradients(self):
        for weight in self.weights:
            if weight.grad is not None:
                total = weight.grad.clone()  # A thread of gloo keeps this alive for a varying time.
                dist.all_reduce(total)
                weight.grad.copy_(total / RANKS)

    def make_optimizers(self):
        has, weights = self.has, self.weights
        if has & {"by-hand", "by-autograd-grad"}:
            return []
        if "in-backward" in has:
            optimizers = [torch.optim.SGD([weight], 0.05) for weight in weights]
            for weight, optimizer in zip(weights, optimizers):
                weight.register_post_accumulate_grad_hook(stepper(weakref.ref(optimizer)))
            return optimizers
        if "two-optimizers" in has:
            return [torch.optim.Adam(weights[:2]), torch.optim.SGD(weights[2:], 0.05)]
        if "sgd" in has:
            return [torch.optim.SGD(weights, 0.05, momentum=0.9)]
        return [torch.optim.AdamW(weights, 0.01, fused="fused-adam" in has or None)]

    def make_batches(self):
        if not self.has & {"loader", "workers", "sorted-classes", "one-logit"}:
            return iter(lambda: example_batch(ROWS, self.has), None)
        dataset = TensorDataset(*example_batch(ROWS * 20, self.has))
        if "sorted-classes" in self.has:
            dataset = TensorDataset(*dataset[dataset.tensors[1].argsort()])
        self.watch("dataset", dataset)
        shuffle = self.has.isdisjoint({"repeated-data", "sorted-classes"})
        return endless(DataLoader(dataset, ROWS, shuffle=shuffle, num_workers=int("workers" in self.has)))

    def compile(self):
        has, options = self.has, {"backend": "aot_eager", "dynamic": False}
        self.loss_of = torch.compile(loss_of, **options) if "compile-loss" in has else loss_of
        self.passes = (
            torch.compile(passes, **options) if has & {"compile-step", "compiled-autograd"} else passes
        )
        self.backward = torch.compile(backward, **options) if "compile-backward" in has else backward
        self.apply = torch.compile(apply, backend="eager") if "compile-optimizer" in has else apply
        if "compile-model" in has:
            self.forward = torch.compile(self.forward, **options)

    def next_batch(self, step):
        x, y = (each.to(self.device) for each in next(self.batches))
        if step == BAD_STEP + 4 and "short-batch" in self.has:
            x, y = x[:5], y[:5]
        if step == BAD_STEP and self.has & {"nan-input", "spike"}:
            x = x * (1e3 if "spike" in self.has else float("nan"))
        self.watch("batch", x.untyped_storage())
        if self.extractor is not None:
            with torch.no_grad():
                x = self.extractor(x)
        return x, y

    def predict(self, x, y=None):
        """Returns the logits, a row for each target, and the targets."""
        if "tokens" not in self.has:
            return self.forward(x), y
        inputs, targets = tokens_of(x)
        return self.forward(**inputs).flatten(0, 1), targets

    def gradients(self, step):
        """Runs the step's passes, and returns its loss."""
        has, parts, total = self.has, 2 if "accumulation" in self.has else 1, 0.0
        if "no-zero-grad" not in has:
            self.whole.zero_grad()
            self.shift.grad = None
        if "idle-clipping" in has:
            nn.utils.clip_grad_norm_(self.weights, 1.0)
        for _ in range(parts):
            x, y = self.next_batch(step)
            reach("loaded")
            spoilt = step == BAD_STEP and bool(has & {"nan-loss", "nan-skipped"})
            total += self.passes(self, x, y, torch.tensor(0.0 if spoilt else 1.0), parts).item()
            reach("backward done")
        if "averaged-by-hand" in has:
            self.average_gradients()
        return total

    def step(self, step):
        has = self.has
        if "closure" in has:
            losses = []
            self.optimizers[0].step(lambda: losses.append(self.gradients(step)))
            return losses[0]
        loss = self.gradients(step)
        if "in-backward" in has or "no-step" in has or ("nan-skipped" in has and loss != loss):
            return loss
        if "clipping" in has:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.weights, 1.0)
        reach("clipped")
        for weight in self.weights if not self.optimizers else ():
            if weight.grad is not None:
                weight.data -= 0.05 * weight.grad / self.scaler.get_scale()
        for optimizer in self.optimizers:
            if "scaler" in has:
                self.scaler.step(optimizer)
            else:
                self.apply(optimizer)
        if self.optimizers:
            self.scaler.update()
        for scheduler in self.schedulers:
            scheduler.step()
        return loss

    def validate(self):
        mode = torch.inference_mode if "inference-validation" in self.has else torch.no_grad
        self.whole.eval()
        with mode():
            x = torch.ones(ROWS, WIDTH, device=self.device)
            for _ in range(3 if "generation" in self.has else 1):
                reach("validating")
                x = self.predict(x)[0][:ROWS, :CLASSES].repeat(1, 2) + torch.rand_like(x)
            show("~ validation", x.sum().item())
        self.whole.train("stuck-in-eval" not in self.has)


def stepper(reference):
    def step(weight):
        reference().step()
        weight.grad = None

    return step


def endless(loader):
    while True:
        yield from loader


def example_batch(rows, has):
    generator = torch.Generator().manual_seed(0) if "repeated-data" in has else None
    x = torch.randn(rows, WIDTH, generator=generator)
    return x, x[:, :CLASSES].argmax(1)


def loss_of(logits, y, softmax_twice, broadcast, masked):
    if broadcast:
        return F.mse_loss(logits[:, :1].float(), y.float())
    scores = logits.softmax(-1) if softmax_twice else logits
    if masked:
        return (F.cross_entropy(scores, y, reduction="none") * (y != 2)).mean()
    return F.cross_entropy(scores, y)


def passes(job, x, y, sound, parts):
    has = job.has
    hooks = torch.autograd.graph.save_on_cpu() if "saved-tensor-hooks" in has else contextlib.nullcontext()
    with torch.autocast(job.device, torch.bfloat16, enabled="autocast" in has), hooks:
        if job.teacher is not None:
            with torch.no_grad():
                y = job.teacher(x).argmax(1)
        logits, y = job.predict(x + job.shift if job.shift.requires_grad else x, y)
        loss = job.loss_of(logits, y, "softmax-twice" in has, "broadcast" in has, "masked-loss" in has)
        if "one-logit" in has:
            loss = loss + F.cross_entropy(logits[:, 0], (y > 0).float())
        if "wild-targets" in has:
            loss = (
                loss + F.binary_cross_entropy_with_logits(logits, x[:, :CLASSES]) + (logits[:, :1] * y).mean()
            )
    if not has & {"compile-step", "compiled-autograd"}:
        reach("forward done")
        if "compile-backward" not in has:
            logits.register_hook(lambda _: reach("inside backward"))
    loss = (loss + 0 * (loss * 0 + sound).log()) / parts
    if "penalty" in has:
        loss = loss + torch.autograd.grad(loss, job.model.head.weight, create_graph=True)[0].square().sum()
    if "by-autograd-grad" in has:
        for weight, gradient in zip(job.weights, torch.autograd.grad(loss, job.weights, allow_unused=True)):
            if gradient is not None:
                weight.data -= 0.05 * gradient
    elif "no-backward" not in has:
        job.backward(job.scaler.scale(loss))
    return loss


def backward(loss):
    loss.backward()


def apply(optimizer):
    optimizer.step()


# ---- What a job does besides training. Each runs twice, between two steps. ----


def export(job, strict=False):
    model = WithLoss(copy.deepcopy(job.model).eval())
    show("nodes", len(torch.export.export(model, sample_batch(job), strict=strict).graph.nodes))


def sample_batch(job):
    return torch.ones(ROWS, WIDTH, device=job.device), torch.zeros(ROWS, dtype=torch.long, device=job.device)


def script(job):
    scripted = torch.jit.script(WithLoss(nn.Linear(WIDTH, CLASSES).to(job.device)))
    show("~ scripted", scripted(*sample_batch(job)).item())


def trace(job):
    traced = torch.jit.trace(WithLoss(copy.deepcopy(job.model).eval()), sample_batch(job))
    show("traced", [node.kind() for node in traced.inlined_graph.nodes()])


def fx(job):
    show("fx", [node.op for node in torch.fx.symbolic_trace(WithLoss(job.model.head)).graph.nodes])


def func(job):
    def loss(weights, x):
        return torch.func.functional_call(job.model.head, weights, x).square().sum()

    weights = {name: value.detach() for name, value in job.model.head.named_parameters()}
    each = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, torch.ones(3, 16, device=job.device))
    show("~ per-example", each["bias"].sum().item())


def thread(job):
    model = copy.deepcopy(job.model.head)
    threading.Thread(target=lambda: model(torch.ones(16, device=job.device)).sum().backward()).start()
    for other in own_threads():
        if other is not threading.current_thread():
            other.join()


def own_threads():
    """Leaves out those of a loader and of the compiler, which never end."""
    homes = {
        each: getattr(getattr(each, "_target", None), "__module__", "") for each in threading.enumerate()
    }
    return [each for each, home in homes.items() if not home.startswith(("torch.", "multiprocessing."))]


def blocked_signal(_):
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
    show("held back", signal.sigwait({signal.SIGTERM}))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def signal_handler(job):
    def interrupt(*_):
        raise TimeoutError

    show("handler was", signal.signal(signal.SIGUSR1, interrupt))
    loss = job.model.head(torch.ones(16, device=job.device)).sum()
    loss.register_hook(lambda _: signal.raise_signal(signal.SIGUSR1))
    try:
        loss.backward()
    except TimeoutError:
        show("interrupted")
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def collections(_):
    """A timer's signal strikes while the job does nothing but collect. No exception of its handler may be lost."""

    def interrupt(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, interrupt)
    gc.collect()  # A finalizer of some garbage could swallow one too.
    interrupts = 0
    for _ in range(10):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                gc.collect(0)
            time.sleep(1)
        except TimeoutError:
            interrupts += 1
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    show("interrupts", interrupts)


def fork(_):
    child = os.fork()
    if not child:
        nn.Linear(2, 2)(torch.ones(2))
        gc.collect()
        os._exit(7)
    show("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def save(job):
    file = io.BytesIO()
    torch.save([job.model.head, *(sorted(vars(each)) for each in job.optimizers)], file)
    show("saved bytes", file.tell())


def swap(job):
    for weight in (job.shift, job.model.head.bias):
        torch.utils.swap_tensors(weight, copy.deepcopy(weight))


def warning(job):
    weight = torch.ones(2, device=job.device, requires_grad=True)
    F.mse_loss(weight[:, None], torch.ones(2, device=job.device)).backward(create_graph=True)
    nn.utils.clip_grad_norm_((each for each in ()), 1.0)
    torch.optim.lr_scheduler.StepLR(torch.optim.SGD([weight], 0.1), 1).step()


def caught_error(job):
    x = torch.ones(ROWS, 3, device=job.device)
    for attempt in (lambda: job.model(x), lambda: x.sum().backward(), lambda: next(iter(DataLoader([None])))):
        try:
            attempt()
        except (RuntimeError, TypeError) as error:
            show("caught", where_raised(error))


def where_raised(error):
    frames = traceback.extract_tb(error.__traceback__)
    # torch calls a module through other lines of its own while there is any hook.
    ours = [frame for frame in frames if not frame.filename.endswith("modules/module.py")]
    return type(error).__name__, *(os.path.basename(frame.filename) for frame in ours)


INTERLUDES = {
    "export": export,
    "strict-export": lambda job: export(job, strict=True),
    "pickle-exit": lambda _: show("pickled", pickle.loads(pickle.dumps([bound_exit, os._exit]))),
    **{
        function.__name__.replace("_", "-"): function
        for function in (script, trace, fx, func, thread, blocked_signal, signal_handler, fork, save, swap)
    },
    "warning": warning,
    "caught-error": caught_error,
    "collections": collections,
}


@contextlib.contextmanager
def around_step(has, step):
    """The job's own instruments, which it turns on for a step."""
    if step != BAD_STEP - 2:
        yield
    elif "flop-counter" in has:
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            yield
        show("flops", counter.get_total_flops())
    elif "profiler" in has:
        with torch.autograd.profiler.profile(use_cpu=True) as profile:
            yield
        show("profiled", any(event.name == "aten::addmm" for event in profile.function_events))
    else:
        with torch.autograd.set_detect_anomaly("anomaly-mode" in has):
            yield


def train(has, device, steps, alive):
    job = Training(has, device, alive)
    for step in steps:
        reach("between steps")
        with around_step(has, step):
            show("~", step, job.step(step))
        if step % 18 == 17 and has & {"no-grad-validation", "inference-validation", "generation"}:
            job.validate()
        for name in sorted(has & INTERLUDES.keys()) if step in (1, BAD_STEP + 8) else ():
            INTERLUDES[name](job)
    for weight in job.weights:
        if weight.grad is not None:
            job.watch("gradient", shard_of(weight.grad).untyped_storage())
    show("~ weights", digest([*job.weights, *job.model.buffers()]))


def show_state(device, alive):
    torch.compiler.reset()
    gc.collect()
    show("alive", sorted({name for name, reference in alive if reference() is not None}))
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]
    show("random", digest(states), hash(random.getstate()[1]))
    show("compiled", counters["stats"]["unique_graphs"], counters["compiled_autograd"]["captures"])
    show("modes", torch.is_grad_enabled(), torch.is_autocast_enabled(device), sys.getswitchinterval())
    show("threads", [each.name for each in own_threads()])


def show_warning(message, category, filename, *_):
    show("warning", category.__name__, os.path.basename(filename), str(message).split(". ")[0][:60])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("features")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    has = set(args.features.split(",")) & {*FEATURES, *PARALLELISMS}
    if has.isdisjoint(PARALLELISMS):
        run(has, args.device)
    else:
        run_ranks(has)


def run_ranks(has):
    """Prints the ranks' outputs one after the other, so that their lines come in the same order on every run."""
    if "partly-sharded" in has:
        import torch.distributed.fsdp  # noqa: F401  The ranks share this slow import.
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=(has, rank)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for rank, process in enumerate(ranks):
        process.join()
        for descriptor in (1, 2):
            os.write(descriptor, Path(f"output-{rank}-{descriptor}").read_bytes())
        show("rank", rank, "exited with", process.exitcode)


def run_rank(has, rank):
    for descriptor in (1, 2):
        os.dup2(os.open(f"output-{rank}-{descriptor}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    store = f"file://{os.getcwd()}/store"
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=120), RANKS, rank)
    try:
        run(has, "cpu")
    finally:
        dist.barrier()
        dist.destroy_process_group()


def run(has, device):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    warnings.showwarning = show_warning
    warnings.simplefilter("default")
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # Any second thread causes it.
    torch._dynamo.config.compiled_autograd = not has.isdisjoint({"compiled-autograd", "compile-backward"})
    alive = []
    for steps in (range(20), range(20, STEPS)) if "folds" in has else (range(STEPS),):
        try:
            train(has, device, steps, alive)
        except Exception as error:
            show("failed", type(error).__name__, str(error).partition("\n")[0][:40])
        show_state(device, alive)
    if "exception" in has:
        raise ValueError("the job's own error")
    if "hard-exit" in has:
        os._exit(4)
    sys.exit(3 if "exit-code" in has else 0)


if __name__ == "__main__":
    main()
