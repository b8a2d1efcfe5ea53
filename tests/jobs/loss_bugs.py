"""Silent bugs of the loss, of the data and in the course of a run, and the healthy jobs that look like them."""

import random
from itertools import count

import torch
from classifier import adam, batch, classifier, loss_of, train
from driver import main, scaled_update, update
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import nll_loss
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    default_collate,
    get_worker_info,
)


def minimise(loss):
    """`loss` takes the logits, the labels and the inputs."""

    def loss_of_batch(model):
        x, y = batch()
        return loss(model(x), y, x)

    return train(classifier(), loss_of_batch)


# ---- What goes into the loss ----


def softmax_through_views():
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)

    def loss(logits, y, x):
        sequences = logits.view(4, 8, 4).softmax(dim=-1)[:, :-1].transpose(1, 2)
        return criterion(sequences, y.view(4, 8)[:, :-1]) / 2  # origin: softmax_through_views

    return minimise(loss)


def softmax_with_soft_targets():
    return minimise(lambda logits, y, x: F.cross_entropy(logits.softmax(1), x[:, :4].softmax(1)))


def softmax_under_a_scaler():
    model, scaler = nn.Sequential(classifier(), nn.Softmax(dim=1)), torch.amp.GradScaler("cpu")
    optimizer = adam(model)
    while True:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = loss_of(model)
        yield scaled_update(scaler, optimizer, loss)


def sigmoid_into_a_module():
    criterion = nn.BCEWithLogitsLoss()
    return minimise(lambda logits, y, x: criterion(logits.sigmoid()[:, 0], (y == 0).float()))


def logits_into_nll():
    return minimise(lambda logits, y, x: nll_loss(logits, y))  # origin: logits_into_nll


def probabilities_into_nll():
    return minimise(lambda logits, y, x: nn.NLLLoss()(logits.softmax(1), y))


def log_softmax_over_the_batch():
    return minimise(lambda logits, y, x: nll_loss(logits.log_softmax(0), y))


def logits_into_ctc():
    return minimise(
        lambda logits, y, x: F.ctc_loss(logits.view(8, 4, 4), y[:4, None] % 3 + 1, [8] * 4, [1] * 4)
    )


def soft_targets():
    return minimise(lambda logits, y, x: F.cross_entropy(logits, x[:, :4].softmax(1)))


def log_of_a_mixture():
    return minimise(
        lambda logits, y, x: nll_loss((logits.softmax(1) / 2 + (2 * logits).softmax(1) / 2).log(), y)
    )


def log_softmax_twice():
    return minimise(lambda logits, y, x: F.cross_entropy(logits.log_softmax(1), y))


def log_softmax_through_views():
    return minimise(lambda logits, y, x: nll_loss(logits.view(4, 8, 4).log_softmax(-1).mT, y.view(4, 8)))


def focal():
    return minimise(lambda logits, y, x: nll_loss((1 - logits.softmax(1)) ** 2 * logits.log_softmax(1), y))


# ---- Broadcasting ----


def column_against_a_row():
    criterion = nn.SmoothL1Loss()
    return minimise(lambda logits, y, x: criterion(logits[:, :1], x[:, 0]))  # origin: column_against_a_row


def row_against_a_column():
    return minimise(lambda logits, y, x: F.l1_loss(logits[:, 0], x[:, :1]))


def output_as_the_target():
    return minimise(lambda logits, y, x: F.mse_loss(x[:, 0], logits[:, :1]))


def broadcast_under_autocast():
    def loss(logits, y, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return F.mse_loss(logits[:, :1].bfloat16(), x[:, 0].bfloat16())

    return minimise(loss)


def scalar_target():
    return minimise(lambda logits, y, x: F.mse_loss(logits, torch.tensor(1.0)))


def scalar_as_the_input():
    return minimise(lambda logits, y, x: F.mse_loss(torch.tensor(1.0), logits) + F.l1_loss(x[:, :1], logits))


def target_for_each_example():
    return minimise(lambda logits, y, x: F.mse_loss(logits, x[:, :1]) + F.l1_loss(logits, x[:, :1]))


def pairwise_by_hand():
    def loss(logits, y, x):
        differences = logits[:, :1] - x[:, 0]
        return differences.abs().amin(1).mean() + differences.square().amin(0).mean()

    return minimise(loss)


# ---- The data ----


def train_on(loader, each_epoch=int):
    model = classifier()
    optimizer = adam(model)
    for epoch in count():
        each_epoch(epoch)
        for example in loader:  # origin: loader
            x, y = example.values() if isinstance(example, dict) else example
            yield update(optimizer, F.cross_entropy(model(x), y))


def sharded(data, **options):
    return DataLoader(data, 8, sampler=DistributedSampler(data, 2, 0, **options))


def same_order_again():
    return train_on(sharded(TensorDataset(*batch(160)), seed=3))


def order_never_set():
    return train_on(sharded(TensorDataset(*batch(160))))


class Stream(IterableDataset):
    def __init__(self, own_seed):
        self.own_seed, self.random = own_seed, random.Random(0)
        self.data = TensorDataset(*(each.cpu() for each in batch(4096)))

    def __iter__(self):  # origin: stream
        if self.own_seed:
            self.random.seed(get_worker_info().id)
        return (dict(zip("xy", self.random.choice(self.data))) for _ in count())


def workers_share_a_seed():
    return train_on(DataLoader(Stream(own_seed=False), 8, num_workers=3))


def workers_with_own_seeds():
    return train_on(DataLoader(Stream(own_seed=True), 8, num_workers=2))


def workers_with_opaque_batches():
    loader = DataLoader(Stream(own_seed=False), 8, num_workers=2, collate_fn=lambda rows: (object(), rows))
    return train_on(default_collate(rows) for _, rows in loader)


def full_batch():
    data = TensorDataset(*batch(64))
    return train_on(DataLoader(data, 64, sampler=DistributedSampler(data, 1, 0)))


def no_shuffling():
    return train_on(sharded(TensorDataset(*batch(160)), shuffle=False))


def validation_in_one_order():
    data = TensorDataset(*batch(160))
    loader, validation = sharded(data), sharded(data)
    for step, loss in enumerate(train_on(loader, loader.sampler.set_epoch)):
        for _ in validation if step % 7 == 6 else ():
            pass
        yield loss


# ---- The course of the run ----


def validates_on_every_step():
    model = classifier(nn.Dropout(0.1))
    for loss in train(model):
        with torch.no_grad():
            model.eval()(batch()[0])
        model.train()
        yield loss


def wide():
    return classifier(nn.GELU(), nn.Linear(32, 32))


def noisy_loss(model):
    x, y = batch()
    return F.cross_entropy(model(x + torch.randn(x.shape)), y)


def rate_far_too_high():
    model = wide()
    return train(model, noisy_loss, adam(model, 3.0))


def rate_that_grows_too_high():
    model = wide()
    optimizer = adam(model, 3.0)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-3, total_iters=600)
    for loss in train(model, noisy_loss, optimizer):
        warm_up.step()
        yield loss


def rate_100_times_too_high():
    model = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 4))
    return train(model, optimizer=adam(model, 0.1))


def far_above_chance():
    model = nn.Linear(16, 4)
    return train(
        model, lambda model: loss_of(lambda x: model(x + 3 * torch.randn(x.shape))), adam(model, 1.0)
    )


def regression_diverges():
    def loss(model):
        x, _ = batch()
        return (model(x) - x[:, :4]).square().mean()

    model = wide()
    return train(model, loss, adam(model, 1.0))


def weighted_regression_diverges():
    def loss(model):
        x = batch()[0]
        return (F.mse_loss(model(x), x[:, :4], reduction="none").mean(dim=1) * torch.rand(32)).mean()

    model = wide()
    return train(model, loss, adam(model, 10))


def shuffled_labels():
    return minimise(lambda logits, y, x: F.cross_entropy(logits, y[torch.randperm(len(y))]))


def shuffled_labels_accumulated():
    model = classifier()
    optimizer = adam(model)
    while True:
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y.flip(0)).backward()
        loss = F.cross_entropy(model(x), y.roll(1))
        loss.backward()
        optimizer.step()
        yield loss


def one_bad_batch():
    model = classifier()
    optimizer = adam(model)
    for step in count():
        x, y = batch()
        yield update(optimizer, F.cross_entropy(model(x * (300 if step == 80 else 1)), y))


def nan_in_a_batch():
    model = classifier()
    optimizer = adam(model)
    for step in count():
        x, y = batch()
        x[0, :2] = torch.nan if step == 8 else 7
        yield update(optimizer, F.cross_entropy(model(x), y))


def long_warm_up():
    model = classifier()
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 1e6)
    for loss in train(model, optimizer=optimizer):
        schedule.step()
        yield loss


def falls_slowly():
    model = classifier()
    return train(model, optimizer=torch.optim.SGD(model.parameters(), 1e-3))


def rewards_grow():
    model = classifier()
    optimizer = adam(model, 1e-5)
    for step in count():
        policy = torch.distributions.Categorical(logits=model(batch()[0]))
        yield update(optimizer, -(policy.log_prob(policy.sample()) * torch.full((32,), 1 + step / 10)).mean())


def rewards_of_a_gaussian_grow():
    model = classifier()
    optimizer = adam(model, 1e-5)
    for step in count():
        policy = torch.distributions.Normal(model(batch()[0]), 1.0)
        yield update(
            optimizer, -(policy.log_prob(policy.sample()) * torch.full((32, 1), 1 + step / 10)).mean()
        )


def episodes_grow_longer():
    model = classifier()
    optimizer = adam(model, 1e-5)
    for step in count():
        policy = torch.distributions.Categorical(logits=model(batch(200 if 60 <= step < 65 else 20)[0]))
        yield update(optimizer, -policy.log_prob(policy.sample()).sum())


def values_grow():
    model, target = classifier(), classifier()
    optimizer = adam(model, 1e-4)
    for step in count():
        x, actions = batch()
        with torch.no_grad():
            wanted = step / 20 * torch.rand(32, 1) + target(x).amax(1, keepdim=True)
        yield update(optimizer, F.mse_loss(model(x).gather(1, actions[:, None]), wanted))


def policy_wears(since):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = adam(model, 1e-5)
    for step in count():
        if step == since:
            model[0].bias.data += 12
            model[2].bias.data[:20] = -40
        policy = torch.distributions.Categorical(logits=model(batch()[0]))
        yield update(optimizer, -(policy.log_prob(policy.sample()) * torch.randn(32)).mean())


def policy_wears_as_it_trains():
    return policy_wears(30)


def policy_worn_from_the_start():
    return policy_wears(0)


def large_first_gradients():
    model = classifier()
    optimizer = adam(model)
    for step in count():
        yield update(optimizer, loss_of(model) * (100 if step == 3 else 1))


def adapter_that_starts_at_zero():
    model = classifier().requires_grad_(False)
    down, up = nn.Linear(16, 8, bias=False), nn.Linear(8, 16, bias=False)
    nn.init.zeros_(up.weight)
    whole = nn.ModuleList([model, down, up])
    optimizer = torch.optim.AdamW([down.weight, up.weight], 2e-4)
    return train(whole, lambda _: loss_of(lambda x: model(x + up(down(x)))), optimizer)


def converged_lbfgs():
    model, (x, _) = nn.Linear(16, 1), batch(64)
    target, optimizer = (
        torch.randn(64, 1),
        torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe"),
    )

    def evaluate():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), target)
        loss.backward()
        return loss

    while True:
        yield optimizer.step(evaluate)


def compiled():
    return train(torch.compile(classifier(), backend="aot_eager"))


def overfits():
    import tmon

    for step, loss in enumerate(train(classifier())):
        if step % 10 == 9:
            tmon.log("valid", epoch=step // 10, loss=1 + abs(step // 10 - 2) / 10)
        tmon.log("train", epoch=step // 10, loss=2 - step / 100)
        yield loss


if __name__ == "__main__":
    main(globals())
