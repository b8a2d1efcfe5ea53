"""Healthy jobs whose step is not one backward and one optimizer. They know nothing of tmon.

Each step prints what a monitor must show for it: its number, its loss, its rate and its gradient norm.
"""

import argparse
import copy
import math
from itertools import count, islice

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer


class Net(nn.Module):
    """Its modules are declared in another order than they run in."""

    def __init__(self):
        super().__init__()
        self.head, self.act, self.embed = nn.Linear(32, 4), nn.GELU(), nn.Linear(16, 32)

    def forward(self, x):
        return self.head(self.act(self.embed(x)))


def batch():
    x = torch.randn(64, 16)
    return x, x[:, :4].argmax(1)


def loss_of(model):
    x, y = batch()
    return F.cross_entropy(model(x), y)


def norm_of(parameters):
    grads = [p.grad.to_dense() for p in parameters if p.grad is not None]
    return math.sqrt(sum(grad.double().square().sum().item() for grad in grads))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    norm = norm_of(p for group in optimizer.param_groups for p in group["params"])
    optimizer.step()
    return loss, norm


def actor_and_critic(actor_every, actor_first=False):
    critic, actor = Net(), Net()
    for_critic, for_actor = Adam(critic.parameters(), 1e-3), Adam(actor.parameters(), 1e-4)
    for step in count():
        if actor_first and step % actor_every == 0:
            update(for_actor, 9 * loss_of(actor))
        loss, norm = update(for_critic, loss_of(critic))
        if not actor_first and step % actor_every == actor_every - 1:
            update(for_actor, 9 * loss_of(actor))
        yield loss, 1e-3, norm


def two_optimizers():
    return actor_and_critic(1)


def uneven_optimizers():
    return actor_and_critic(5)


def rare_optimizer_first():
    return actor_and_critic(3, actor_first=True)


def three_optimizers():
    """As soft actor-critic: the third trains a tensor that no module holds."""
    critic, actor, log_alpha = Net(), Net(), torch.zeros(1, requires_grad=True)
    for_critic, for_actor = Adam(critic.parameters(), 1e-3), Adam(actor.parameters(), 1e-4)
    for_alpha = Adam([log_alpha], 3e-4)
    for step in count():
        loss, norm = update(for_critic, loss_of(critic))
        for _ in range(step % 2):
            update(for_actor, 9 * loss_of(actor))
            update(for_alpha, (log_alpha.exp() - 2).square().sum())
        yield loss, 1e-3, norm


def gan():
    """Its two networks, and the optimizer of each."""
    generator, discriminator = nn.Linear(4, 16), Net()
    for_g, for_d = Adam(generator.parameters(), 1e-4), Adam(discriminator.parameters(), 2e-4)
    return generator, discriminator, for_g, for_d


def adversaries():
    """The generator's backward also leaves gradients in the discriminator, which makes two backward calls."""
    generator, discriminator, for_g, for_d = gan()
    while True:
        fake = generator(torch.randn(64, 4))
        for_d.zero_grad()
        real_loss = F.softplus(-discriminator(batch()[0])).mean()
        real_loss.backward()
        fake_loss = F.softplus(discriminator(fake.detach())).mean()
        fake_loss.backward()
        norm = norm_of(discriminator.parameters())
        for_d.step()
        update(for_g, F.softplus(-discriminator(fake)).mean())
        yield real_loss + fake_loss, 2e-4, norm


def two_backwards_then_two_updates():
    critic, actor = Net(), Net()
    for_critic, for_actor = Adam(critic.parameters(), 1e-3), Adam(actor.parameters(), 1e-4)
    while True:
        losses = []
        for _ in range(2):
            losses.append(loss_of(critic))
            losses[-1].backward()
            (9 * loss_of(actor)).backward()
        norm = norm_of(critic.parameters())
        for optimizer in (for_critic, for_actor):
            optimizer.step()
            optimizer.zero_grad()
        yield sum(losses), 1e-3, norm


def adversaries_that_step_together():
    """The generator's backward leaves gradients in the discriminator, which are cleared before its own."""
    generator, discriminator, for_g, for_d = gan()
    while True:
        fake = generator(torch.randn(64, 4))
        for_g.zero_grad()
        loss = F.softplus(-discriminator(fake)).mean()
        loss.backward()
        for_d.zero_grad(set_to_none=False)
        (F.softplus(-discriminator(batch()[0])) + F.softplus(discriminator(fake.detach()))).mean().backward()
        norm = norm_of(generator.parameters())
        for_g.step()
        for_d.step()
        yield loss, 1e-4, norm


def accumulating_for_two_optimizers():
    """The second micro-batch does not reach the second optimizer's weights. It is still one loss."""
    model, extra = Net(), nn.Linear(16, 16)
    for_extra, for_model = Adam(extra.parameters(), 1e-4), Adam(model.parameters(), 1e-3)
    while True:
        losses = loss_of(lambda x: model(extra(x))), loss_of(model)
        for loss in losses:
            loss.backward()
        norm = norm_of([*model.parameters(), *extra.parameters()])
        for optimizer in (for_extra, for_model):
            optimizer.step()
            optimizer.zero_grad()
        yield sum(losses), 1e-4, norm


def one_backward_two_optimizers():
    model = Net()
    matrices = SGD([p for p in model.parameters() if p.dim() > 1], 2e-2)
    vectors = Adam([p for p in model.parameters() if p.dim() == 1], 1e-3)
    while True:
        loss = loss_of(model)
        loss.backward()
        norm = norm_of(model.parameters())
        matrices.step()
        vectors.step()
        model.zero_grad()
        yield loss, 2e-2, norm


def new_optimizer_each_phase():
    model, retired = Net(), []
    for phase in count(1):
        retired.append(Adam(model.parameters(), 1e-3 / phase))
        for _ in range(20):
            loss, norm = update(retired[-1], loss_of(model))
            yield loss, 1e-3 / phase, norm


def accumulating_and_clipping():
    """The last step of each epoch has fewer micro-batches."""
    model = Net()
    optimizer = AdamW(model.parameters(), 1e-3)
    for step in count():
        losses = []
        for _ in range(2 if step % 4 == 3 else 3):
            losses.append(loss_of(model) / 3)
            losses[-1].backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        yield sum(losses), 1e-3, norm


def step_for_each_group():
    """As DeepSpeed's ZeRO does."""
    model = Net()
    groups = [{"params": [p for p in model.parameters() if (p.dim() > 1) == wide]} for wide in (True, False)]
    optimizer = AdamW(groups, 1e-3)
    groups = optimizer.param_groups
    while True:
        loss = loss_of(model)
        loss.backward()
        norm = norm_of(model.parameters())
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
        optimizer.param_groups = groups
        model.zero_grad()
        yield loss, 1e-3, norm


def closure():
    """It converges, and then rightly stands still."""
    model, (x, _) = nn.Linear(16, 1), batch()
    target = x.sum(1, keepdim=True) + torch.randn(64, 1)
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
    norms = []

    def evaluate():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), target)
        loss.backward()
        norms.append(norm_of(model.parameters()))
        return loss

    while True:
        norms.clear()
        yield optimizer.step(evaluate), 1.0, norms[0]


def second_pass_at_moved_weights(through_data=False):
    """Sharpness-aware minimisation."""
    model = Net()
    optimizer = SGD(model.parameters(), 5e-2)
    weights = [p.data if through_data else p for p in model.parameters()]
    while True:
        x, y = batch()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        norm = norm_of(model.parameters())
        with torch.no_grad():
            moves = [0.05 * p.grad for p in model.parameters()]
            torch._foreach_add_(weights, moves)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            torch._foreach_sub_(weights, moves)
        optimizer.step()
        optimizer.zero_grad()
        yield loss, 5e-2, norm


def second_pass_at_weights_moved_through_data():
    return second_pass_at_moved_weights(through_data=True)


def optimizer_in_backward(bad_step=None):
    model, squares = Net(), []
    optimizers = {p: Adam([p], 1e-3) for p in model.parameters()}

    def apply(parameter):
        squares.append(norm_of([parameter]) ** 2)
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(apply)
    for step in count():
        squares.clear()
        loss = loss_of(model) * (math.nan if step == bad_step else 1)
        loss.backward()
        yield loss, 1e-3, math.sqrt(sum(squares))


class Container(Optimizer):
    """As torchtitan's: schedulers drive the inner optimizer, and the outer groups never change."""

    def __init__(self, model):
        self.optimizers = [AdamW(model.parameters(), 1e-3)]
        super().__init__(model.parameters(), {"lr": 1e-3})

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


def container():
    model = Net()
    optimizer = Container(model)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer.optimizers[0], lambda step: (step + 1) / 2000)
    while True:
        loss, norm = update(optimizer, loss_of(model))
        yield loss, warm_up.get_last_lr()[0], norm
        warm_up.step()


def sharded_scaler():
    """What Accelerate and Lightning use for FSDP in float16. It overrides `scale`."""
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model, scaler = Net(), ShardedGradScaler(device="cpu", growth_interval=7)
    optimizer = Adam(model.parameters(), 1e-3)
    while True:
        loss = loss_of(model)
        scaler.scale(loss).backward()
        norm = norm_of(model.parameters()) / scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield loss, 1e-3, norm


def one_scaler_two_optimizers():
    first, second, scaler = Net(), Net(), torch.amp.GradScaler("cpu", growth_interval=7)
    optimizers = Adam(first.parameters(), 1e-3), Adam(second.parameters(), 1e-4)
    while True:
        figures = []
        for model, optimizer in zip((first, second), optimizers):
            optimizer.zero_grad()
            loss = loss_of(model)
            scaler.scale(loss).backward()
            figures.append((loss, 1e-3, norm_of(model.parameters()) / scaler.get_scale()))
            scaler.step(optimizer)
        scaler.update()
        yield figures[0]


def engine_and_main_grads():
    """As Megatron does: the engine is called directly, and the optimizer holds copies of the weights."""
    model = Net()
    copies = {p: p.detach().clone().requires_grad_() for p in model.parameters()}
    optimizer = AdamW(copies.values(), 1e-3)

    def move_gradient(parameter):
        parameter.main_grad, parameter.grad = parameter.grad, None

    for parameter in copies:
        parameter.register_post_accumulate_grad_hook(move_gradient)
    while True:
        loss = loss_of(model)
        torch.autograd.Variable._execution_engine.run_backward(
            (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
        for parameter, master in copies.items():
            master.grad = parameter.main_grad
        optimizer.step()
        for parameter, master in copies.items():
            parameter.data.copy_(master)
        yield loss, 1e-3, norm_of(copies.values())


def by_hand():
    """Each epoch's last step is followed by validation, and belongs to that epoch."""
    model = Net()
    for epoch in count(1):  # noqa: B007
        model.train()
        for _ in range(10):
            model.zero_grad()
            loss = loss_of(model)
            loss.backward()
            for parameter in model.parameters():
                parameter.data.add_(parameter.grad, alpha=-0.1)
            yield loss, None, norm_of(model.parameters())
        model.eval()
        with torch.no_grad():
            loss_of(model)


def inner_epochs():
    """As PPO does: `epoch` starts again for each rollout, so it is not the run's epoch."""
    model = Net()
    optimizer = Adam(model.parameters(), 1e-3)
    while True:
        x, y = batch()
        for epoch in range(4):  # noqa: B007
            loss, norm = update(optimizer, F.cross_entropy(model(x), y))
            yield loss, 1e-3, norm


def loose_and_sparse():
    """A trained tensor that no module holds, and a sparse gradient."""
    model = nn.Sequential(nn.Embedding(50, 16, sparse=True), nn.Linear(16, 4))
    log_temperature = torch.zeros(1, requires_grad=True)
    optimizer = SGD([*model.parameters(), log_temperature], 5e-2)
    while True:
        words = torch.randint(50, (64,))
        loss, norm = update(optimizer, F.cross_entropy(model(words) * log_temperature.exp(), words % 4))
        yield loss, 5e-2, norm


def sparse_without_waiting():
    """Each table's gradient has 3 in row 0 and 1 in row 1. The first stores more rows than it has."""

    def wait(_):
        raise AssertionError("coalesce() waits for a GPU")

    torch.Tensor.coalesce = wait
    model = nn.ModuleList(nn.Embedding(rows, 2, sparse=True) for rows in (3, 10))
    optimizer = SGD(model.parameters(), 5e-2)
    while True:
        loss, norm = update(optimizer, sum(table(torch.tensor([0, 1, 0, 0])).sum() for table in model))
        yield loss, 5e-2, norm


class Averager(nn.Module):
    """As ema-pytorch's: it holds the trained model beside its average."""

    def __init__(self, model):
        super().__init__()
        self.online_model, self.ema_model = model, copy.deepcopy(model).requires_grad_(False)

    def update(self):
        for average, parameter in zip(self.ema_model.parameters(), self.online_model.parameters()):
            average.lerp_(parameter.detach(), 0.1)


def averaged():
    model = Net()
    ema, optimizer = Averager(model), Adam(model.parameters(), 1e-3)
    while True:
        loss, norm = update(optimizer, loss_of(model))
        ema.update()
        yield loss, 1e-3, norm


class Sharpness(Optimizer):
    """SAM as it is usually packaged: the first backward is the job's, and the second is in a closure."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = Adam(self.param_groups, 1e-3)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure):
        parameters = self.param_groups[0]["params"]
        earlier = [p.data.clone() for p in parameters]
        for parameter in parameters:
            parameter.add_(parameter.grad, alpha=0.05)
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for parameter, value in zip(parameters, earlier):
            parameter.data = value
        self.base.step()


def sharpness_optimizer():
    model = Net()
    optimizer = Sharpness(model.parameters())
    while True:
        x, y = batch()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        norm = norm_of(model.parameters())
        optimizer.step(lambda: F.cross_entropy(model(x), y).backward())  # noqa: B023
        optimizer.zero_grad()
        yield loss, 1e-3, norm


def gradient_penalty():
    """The critic takes three steps for each of the generator's, and is frozen for that one."""
    generator, critic = nn.Linear(4, 16), Net()
    for_g, for_c = Adam(generator.parameters(), 1e-4), Adam(critic.parameters(), 2e-4)
    for step in count(1):
        with torch.no_grad():
            fake = generator(torch.randn(64, 4))
        real = batch()[0].requires_grad_()
        score = critic(real).mean()
        (slope,) = torch.autograd.grad(score, real, create_graph=True)
        loss, norm = update(for_c, critic(fake).mean() - score + 10 * slope.square().sum())
        if step % 3 == 0:
            critic.requires_grad_(False)
            update(for_g, -critic(generator(torch.randn(64, 4))).mean())
            critic.requires_grad_(True)
        yield loss, 2e-4, norm


def two_losses_on_one_graph():
    model = Net()
    optimizer = Adam(model.parameters(), 1e-3)
    while True:
        x, y = batch()
        logits = model(x)
        losses = F.cross_entropy(logits, y), logits.square().mean() / 10
        losses[0].backward(retain_graph=True)
        losses[1].backward()
        norm = norm_of(model.parameters())
        optimizer.step()
        optimizer.zero_grad()
        yield sum(losses), 1e-3, norm


def dropping_some_gradients():
    """Every fifth batch is thrown away after its backward, and makes no step."""
    model = Net()
    optimizer = Adam(model.parameters(), 1e-3)
    for at in count():
        if at % 5 == 4:
            optimizer.zero_grad()
            (9 * loss_of(model)).backward()
        else:
            loss, norm = update(optimizer, loss_of(model))
            yield loss, 1e-3, norm


def fresh_optimizer_each_step():
    model = Net()
    while True:
        loss, norm = update(SGD(model.parameters(), 5e-2), loss_of(model))
        yield loss, 5e-2, norm


def torchs_optimizer_in_backward():
    from torch.distributed.optim import _apply_optimizer_in_backward

    model, squares = Net(), []
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: squares.append(grad.double().square().sum().item()))
    _apply_optimizer_in_backward(Adam, model.parameters(), {"lr": 1e-3})
    while True:
        squares.clear()
        loss = loss_of(model)
        loss.backward()
        yield loss, 1e-3, math.sqrt(sum(squares))


def optimizer_for_each_layer():
    model = Net()
    optimizers = [Adam([p], 1e-3) for p in model.parameters()]
    while True:
        loss = loss_of(model)
        loss.backward()
        norm = norm_of(model.parameters())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        yield loss, 1e-3, norm


def weights_given_to_backward():
    """As the first WGAN's code, which ascends one term, and as a loss for each example that backward averages."""
    model = Net()
    optimizer = Adam(model.parameters(), 1e-3)
    while True:
        optimizer.zero_grad()
        x, y = batch()
        each, score = F.cross_entropy(model(x), y, reduction="none"), model(x).sigmoid().mean()
        each.backward(torch.full_like(each, 1 / len(each)))
        score.backward(torch.tensor(-0.1))
        norm = norm_of(model.parameters())
        optimizer.step()
        yield each.mean() - 0.1 * score, 1e-3, norm


def actor_in_bursts():
    """As SAC does: on every second step, the actor takes two."""
    critic, actor = Net(), Net()
    for_critic, for_actor = Adam(critic.parameters(), 1e-3), Adam(actor.parameters(), 1e-4)
    for step in count():
        loss, norm = update(for_critic, loss_of(critic))
        for _ in range(2 * (step % 2 == 0)):
            update(for_actor, 9 * loss_of(actor))
        yield loss, 1e-3, norm


def dividing_the_gradients():
    """As torchtune and fairseq do, after a varying number of summed losses."""
    model = Net()
    optimizer = Adam(model.parameters(), 1e-3)
    for step in count():
        optimizer.zero_grad()
        losses = [loss_of(model) for _ in range(1 + step % 2)]
        for loss in losses:
            loss.backward()
        for parameter in model.parameters():
            parameter.grad /= 4 * len(losses)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01).item()
        optimizer.step()
        yield sum(losses), 1e-3, norm


def stepping_before_training():
    """As the users of some warm-up schedulers are told to."""
    model = Net()
    optimizer = Adam(model.parameters(), 1e-3)
    optimizer.step()
    while True:
        loss, norm = update(optimizer, loss_of(model))
        yield loss, 1e-3, norm


def sharing_with_one_that_keeps_no_count():
    model = Net()
    optimizers = Adam(model.embed.parameters(), 1e-3), SGD(model.head.parameters(), 0.1)
    while True:
        model.zero_grad()
        loss = loss_of(model)
        loss.backward()
        norm = norm_of(model.parameters())
        for optimizer in optimizers:
            optimizer.step()
        yield loss, 1e-3, norm


HEALTHY = [
    sharing_with_one_that_keeps_no_count,
    dividing_the_gradients,
    stepping_before_training,
    weights_given_to_backward,
    actor_in_bursts,
    sharpness_optimizer,
    gradient_penalty,
    two_losses_on_one_graph,
    dropping_some_gradients,
    fresh_optimizer_each_step,
    torchs_optimizer_in_backward,
    optimizer_for_each_layer,
    two_optimizers,
    uneven_optimizers,
    rare_optimizer_first,
    three_optimizers,
    adversaries,
    two_backwards_then_two_updates,
    adversaries_that_step_together,
    accumulating_for_two_optimizers,
    one_backward_two_optimizers,
    new_optimizer_each_phase,
    accumulating_and_clipping,
    step_for_each_group,
    closure,
    second_pass_at_moved_weights,
    second_pass_at_weights_moved_through_data,
    optimizer_in_backward,
    container,
    sharded_scaler,
    one_scaler_two_optimizers,
    engine_and_main_grads,
    by_hand,
    inner_epochs,
    loose_and_sparse,
    averaged,
]
CASES = {case.__name__: case for case in HEALTHY} | {"nan_in_backward": lambda: optimizer_in_backward(50)}
CASES["sparse_without_waiting"] = sparse_without_waiting

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for step, (loss, lr, norm) in enumerate(islice(CASES[args.case](), args.steps)):
        print(step, loss.item(), lr, norm, flush=True)
