"""Faults on step 12 that are easy to blame on the wrong op or module. `# origin` marks the line to blame."""

import math
import sys
from itertools import count
from types import SimpleNamespace

import numpy as np
import torch
from driver import main, update
from torch import distributed, nn
from torch.nn import functional as F

FAULT_STEP = 12


class Net(nn.Module):
    def __init__(self, middle=None, last=None):
        super().__init__()
        self.up, self.middle, self.act = nn.Linear(10, 24), middle or nn.GELU(), nn.ReLU()
        self.down, self.last = nn.Linear(24, 3), last or nn.Identity()

    def forward(self, x):
        return self.last(self.down(self.act(self.middle(self.up(x)))))


class Fault:
    on = False


def train(model, loss_of=None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in count():
        x = torch.randn(48, 10)
        Fault.on, y = step == FAULT_STEP, x[:, :3].argmax(dim=1)
        yield update(optimizer, loss_of(model, x, y) if loss_of else F.cross_entropy(model(x), y))


def calling(function):
    return type("Calling", (nn.Module,), {"forward": lambda self, x: function(x)})()


def copy_unseen(out, x, spoil):
    """As a Triton kernel writes: behind the dispatcher's back."""
    np.copyto(out.detach().numpy(), x.detach().numpy())
    if spoil:
        out.detach().numpy()[3, 5] = math.nan
    return out


def function(forward, backward=lambda grad: grad):
    methods = {"forward": lambda _, x: forward(x), "backward": lambda _, grad: backward(grad)}
    return type("Fused", (torch.autograd.Function,), {k: staticmethod(v) for k, v in methods.items()}).apply


def overflow(x):
    return (x * (1000 if Fault.on else 1)).exp()  # origin: overflow


# ---- In the loss ----


def focal(probabilities, y):
    right = probabilities.gather(1, y[:, None]).clamp(min=1.0 if Fault.on else 0.0) + 0 * probabilities[:, :1]
    return -((1 - right) ** 0.5 * right.log()).mean()  # origin: focal


def focal_loss():
    return train(Net(), lambda model, x, y: focal(model(x).sigmoid(), y))


def focal_loss_after_a_sigmoid_module():
    return train(Net(last=nn.Sigmoid()), lambda model, x, y: focal(model(x), y))


def root_in_the_last_module():
    def lengthen(x):
        return x + (x.square() * (not Fault.on)).sqrt()  # origin: last_root

    return train(Net(last=calling(lengthen)))


def penalty_on_one_layer():
    def loss_of(model, x, y):
        penalty = (model.down.weight.square().sum() * (not Fault.on)).sqrt()  # origin: penalty
        return F.cross_entropy(model(x), y) + penalty / 100

    return train(Net(), loss_of)


def summed_over_no_labels():
    def loss_of(model, x, y):
        y = y.masked_fill(torch.tensor(Fault.on), -100)
        return F.cross_entropy(model(x), y, reduction="sum") / (y >= 0).sum()  # origin: no_labels

    return train(Net(), loss_of)


def mean_of_no_rows():
    def loss_of(model, x, y):
        logits = model(x)
        chosen = logits[y < (0 if Fault.on else 9)].pow(2)
        return F.cross_entropy(logits, y) + chosen.mean()  # origin: no_rows

    return train(Net(), loss_of)


# ---- Before the model ----


def spread_of(x):
    return x[: 1 if Fault.on else None, 0].std()  # origin: spread


def divided_by_a_bad_spread():
    return train(Net(), lambda model, x, y: spread_of(x).reciprocal() * F.cross_entropy(model(x), y))


def added_to_a_bad_spread():
    return train(Net(), lambda model, x, y: spread_of(x) + F.cross_entropy(model(x), y))


def normalised_by_a_bad_spread():
    return train(Net(), lambda model, x, y: F.cross_entropy(model(x / spread_of(x)), y))


# ---- The job ends before backward ----


def checking(fail):
    def loss_of(model, x, y):
        loss = F.cross_entropy(model(x), y)
        if not math.isfinite(loss.item()):
            fail(loss)
        return loss

    return loss_of


def refuse(loss):
    raise ValueError("the loss is NaN")


def raises_on_a_bad_weight():
    model = Net()
    model.up.weight.data[3, 7] = math.nan
    return train(model, checking(refuse))


def raises_on_an_overflow():
    return train(Net(calling(overflow)), checking(refuse))


def exits_on_an_overflow():
    return train(Net(calling(overflow)), checking(lambda loss: sys.exit(1)))


def raises_on_a_loss_in_a_dict():
    def loss_of(model, x, y):
        state = SimpleNamespace(losses={"total": F.cross_entropy(model(x), y).view(1)})
        assert state.losses["total"].isfinite()
        return state.losses["total"].sum()

    return train(Net(calling(overflow)), loss_of)


def raises_on_its_logits():
    def loss_of(model, x, y):
        return -torch.distributions.Categorical(logits=model(x), validate_args=True).log_prob(y).mean()

    return train(Net(calling(overflow)), loss_of)


def raises_on_its_gradients():
    model = Net(calling(lambda x: x + (x.square() * (not Fault.on)).sqrt()))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in count():
        Fault.on, x = step == FAULT_STEP, torch.randn(48, 10)
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), x[:, :3].argmax(dim=1))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
        optimizer.step()
        yield loss


def raises_for_another_reason():
    def loss_of(model, x, y):
        logits = model(x)
        ratios = logits / 0 * 0
        return F.cross_entropy(logits, y) + ([][0] if Fault.on else 0 * len(ratios))

    return train(Net(), loss_of)


def skips_bad_batches():
    model = Net(calling(overflow))
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in count():
        Fault.on, x = batch in (FAULT_STEP, FAULT_STEP + 1), torch.randn(48, 10)
        loss = F.cross_entropy(model(x), x[:, :3].argmax(dim=1))
        if loss.isfinite():
            yield update(optimizer, loss)


def breaks_and_validates():
    model = Net(calling(overflow))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in count():
        Fault.on, x = step == FAULT_STEP, torch.randn(48, 10)
        loss = F.cross_entropy(model(x), x[:, :3].argmax(dim=1))
        if loss.isnan():
            break
        yield update(optimizer, loss)
    with torch.no_grad():
        model.eval()(x / 1000)


# ---- Code whose ops are not seen ----


def through(collective):
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    exchange = function(collective)
    return train(Net(calling(lambda x: exchange(overflow(x)))))


def through_all_to_all():
    def exchange(x):
        received = torch.empty_like(x)
        distributed.all_to_all_single(received, x)
        return received

    return through(exchange)


def through_all_gather():
    def gather(x):
        parts = [torch.zeros_like(x)]
        distributed.all_gather(parts, x)
        return torch.cat(parts)

    return through(gather)


def through_all_reduce():
    def reduce(x):
        total = x.clone()
        distributed.all_reduce(total, async_op=True).wait()
        return total

    return through(reduce)


def through_a_kernel():
    fused = function(lambda x: copy_unseen(torch.empty_like(x), x, spoil=False))
    return train(Net(calling(lambda x: fused(overflow(x)))))


def fused_attention():
    def attend(x):
        keys = x.view(1, 1, 48, 24) * (1e25 if Fault.on else 1)
        return F.scaled_dot_product_attention(keys, keys, x.view_as(keys)).view_as(x)

    return train(Net(calling(attend)))


def kernel():
    return train(Net(calling(function(lambda x: copy_unseen(torch.empty_like(x), x, Fault.on)))))


def kernel_where_empty_gives_nans():
    torch.use_deterministic_algorithms(True)
    return kernel()


def kernel_that_fills_zeros():
    return train(Net(calling(function(lambda x: copy_unseen(torch.zeros_like(x), x, Fault.on)))))


def kernel_outside_a_function():
    torch.use_deterministic_algorithms(True)
    return train(Net(calling(lambda x: x + copy_unseen(torch.empty(x.shape), x, Fault.on))))


def kernel_in_backward():
    fused = function(torch.clone, lambda grad: copy_unseen(torch.empty_like(grad), grad, Fault.on))
    return train(Net(calling(fused)))


def kernel_that_gives_the_loss():
    def loss_of(model, x, y):
        fused = function(lambda loss: copy_unseen(torch.empty(4, 6), loss, Fault.on)[3, 5])
        return fused(F.cross_entropy(model(x), y))

    return train(Net(), loss_of)


def half_filled():
    torch.use_deterministic_algorithms(True)  # It fills `empty` with NaN.

    def padded(x):
        padding = torch.empty(x.shape)  # origin: half_filled
        padding[: 5 if Fault.on else None] = 0
        return x + padding

    return train(Net(calling(padded)))


def compiled_part():
    return train(Net(calling(torch.compile(lambda x: overflow(x).clamp(min=0), backend="aot_eager"))))


main(globals())
